#include "product.h"

#include "activation.h"
#include "shapes.h"

INLINE void add_outer_product(int rows, int vectors, vec sums[][PANEL_VECTORS], const float *input,
                              int64_t input_stride, const float *panel_row) {
    vec weights[PANEL_VECTORS];
    UNROLL
    for (int v = 0; v < vectors; v++)
        weights[v] = load(panel_row + v * LANES);
    UNROLL
    for (int row = 0; row < rows; row++) {
        vec value = splat(input[row * input_stride]);
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[row][v] += value * weights[v];
    }
}

#define COLUMNS(v) ((v) == vectors - 1 ? last_lanes : LANES)

/* `last_lanes` is the number of columns in the last vector. */
INLINE void write_sums(int rows, int vectors, int64_t last_lanes, vec sums[][PANEL_VECTORS],
                       const struct product *p, int64_t first_row) {
    int64_t stride = p->output_stride;
    float *output = p->output + first_row * stride;
    if (p->bias) {
        FOR_EACH_SUM (row, v)
            sums[row][v] += load_up_to(p->bias + v * LANES, COLUMNS(v));
    }
    if (p->addend) {
        const float *addend = p->addend + first_row * stride;
        FOR_EACH_SUM (row, v)
            sums[row][v] += load_up_to(addend + row * stride + v * LANES, COLUMNS(v));
    }
    if (p->activation) {
        FOR_EACH_SUM (row, v)
            sums[row][v] = clamp(sums[row][v], p->activation->low, p->activation->high);
    }
    FOR_EACH_SUM (row, v)
        store_up_to(output + row * stride + v * LANES, sums[row][v], COLUMNS(v));
}

INLINE void multiply_rows(int rows, int vectors, const struct product *p, int64_t first_row) {
    vec sums[REGISTER_ROWS][PANEL_VECTORS];
    FOR_EACH_SUM (row, v)
        sums[row][v] = splat(0);

    int64_t stride = p->input_stride, width = vectors * LANES;
    const float *panel = p->panel;
    for (int64_t segment = 0; segment <= p->more_segments; segment++) {
        const float *input = p->input + first_row * stride + segment * p->segment_stride;
        const float *end = input + p->depth;
        if (p->ahead) {
            uintptr_t address = p->ahead->address, step = p->ahead->step;
            /* A narrow panel has so little arithmetic a step that the loop itself would count. */
            for (; width <= PANEL / 2 && input < end - 1; input += 2, panel += 2 * width) {
                prefetch(address);
                address += step;
                add_outer_product(rows, vectors, sums, input, stride, panel);
                add_outer_product(rows, vectors, sums, input + 1, stride, panel + width);
            }
            for (; input < end; input++, panel += width, address += step) {
                prefetch(address);
                add_outer_product(rows, vectors, sums, input, stride, panel);
            }
            p->ahead->address = address;
        } else {
            for (; input < end; input++, panel += width) {
                stream_weights((uintptr_t)panel, width * sizeof(float));
                add_outer_product(rows, vectors, sums, input, stride, panel);
            }
        }
    }

    if (p->columns == width)
        write_sums(rows, vectors, LANES, sums, p, first_row);
    else
        write_sums(rows, vectors, p->columns % LANES, sums, p, first_row);
}

INLINE void multiply_panel(int vectors, const struct product *p) {
    for (int64_t row = 0; row < p->rows;) {
        /* The last two passes share their rows evenly, since a pass over one or two is slow. */
        int64_t left = p->rows - row;
        int64_t rows = left <= REGISTER_ROWS ? left : min(REGISTER_ROWS, divide_up(left, 2));
        if (p->ahead)
            leave_finished_span(p->ahead);
        switch (rows) {
        case 1:
            multiply_rows(1, vectors, p, row);
            break;
        case 2:
            multiply_rows(2, vectors, p, row);
            break;
        case 3:
            multiply_rows(3, vectors, p, row);
            break;
        case 4:
            multiply_rows(4, vectors, p, row);
            break;
        case 5:
            multiply_rows(5, vectors, p, row);
            break;
        default:
            multiply_rows(REGISTER_ROWS, vectors, p, row);
        }
        if (p->activation) {
            float *output = p->output + row * p->output_stride;
            finish_activation(p->activation, output, rows, p->columns, p->output_stride);
        }
        row += rows;
    }
}

void multiply(const struct product *product) {
    switch (divide_up(product->columns, LANES)) {
    case 1:
        multiply_panel(1, product);
        break;
#if PANEL_VECTORS == 4
    case 2:
        multiply_panel(2, product);
        break;
    case 3:
        multiply_panel(3, product);
        break;
#endif
    default:
        multiply_panel(PANEL_VECTORS, product);
    }
}
