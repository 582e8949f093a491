#include "product.h"

#include "activation.h"
#include "shapes.h"

/* With a single pass over the panel, its weights are fetched this many bytes ahead. */
static const int64_t STREAM_DISTANCE = 4096;

INLINE void prefetch(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 2); /* Into the second-level cache. */
}

/* Walks over a product's upcoming memory, by `step` bytes for each step of the arithmetic. */
struct prefetcher {
    const struct upcoming *next, *last;
    uintptr_t address, end, step;
};

static struct prefetcher start_prefetcher(const struct product *p) {
    int64_t floats = 0;
    for (int i = 0; i < UPCOMING_PARTS; i++)
        floats += p->upcoming[i].floats;
    float steps = (float)(divide_up(p->rows, REGISTER_ROWS) * p->depth);
    int64_t step = (int64_t)((float)floats * sizeof(float) / steps + 0.99f);
    uintptr_t idle = (uintptr_t)p->panel;
    return (struct prefetcher){p->upcoming, p->upcoming + UPCOMING_PARTS - 1, idle, idle,
                               (uintptr_t)min(CACHE_LINE, step)};
}

INLINE void skip_finished_parts(struct prefetcher *ahead) {
    for (; ahead->address >= ahead->end && ahead->next <= ahead->last; ahead->next++) {
        if (ahead->next->floats) {
            ahead->address = (uintptr_t)ahead->next->start;
            ahead->end = ahead->address + ahead->next->floats * sizeof(float);
        }
    }
}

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

/* `last_lanes` is the number of columns in the last vector. */
INLINE void write_sums(int rows, int vectors, int64_t last_lanes, vec sums[][PANEL_VECTORS],
                       const struct product *p, int64_t first_row) {
    int64_t stride = p->output_stride;
    float *output = p->output + first_row * stride;
#define FOR_EACH_SUM                                                                               \
    UNROLL                                                                                         \
    for (int row = 0; row < rows; row++)                                                           \
        UNROLL                                                                                     \
    for (int v = 0; v < vectors; v++)
#define COLUMNS(v) ((v) == vectors - 1 ? last_lanes : LANES)
    if (p->bias) {
        FOR_EACH_SUM
        sums[row][v] += load_up_to(p->bias + v * LANES, COLUMNS(v));
    }
    if (p->addend) {
        const float *addend = p->addend + first_row * stride;
        FOR_EACH_SUM
        sums[row][v] += load_up_to(addend + row * stride + v * LANES, COLUMNS(v));
    }
    if (p->activation) {
        FOR_EACH_SUM
        sums[row][v] = clamp(sums[row][v], p->activation->low, p->activation->high);
    }
    FOR_EACH_SUM
    store_up_to(output + row * stride + v * LANES, sums[row][v], COLUMNS(v));
}

INLINE void multiply_rows(int rows, int vectors, const struct product *p, int64_t first_row,
                          struct prefetcher *ahead) {
    vec sums[REGISTER_ROWS][PANEL_VECTORS];
    FOR_EACH_SUM
    sums[row][v] = splat(0);

    int64_t stride = p->input_stride, width = vectors * LANES;
    const float *panel = p->panel;
    uintptr_t address = ahead->address, step = ahead->step;
    for (int64_t segment = 0; segment <= p->more_segments; segment++) {
        const float *input = p->input + first_row * stride + segment * p->segment_stride;
        const float *end = input + p->depth;
        if (p->rows <= REGISTER_ROWS && !step) {
            /* As in decoding: each weight is used once, and memory sets the pace. */
            for (; input < end; input++, panel += width) {
                UNROLL
                for (int byte = 0; byte < width * (int)sizeof(float); byte += CACHE_LINE)
                    prefetch((uintptr_t)panel + STREAM_DISTANCE + byte);
                add_outer_product(rows, vectors, sums, input, stride, panel);
            }
        } else {
            for (; input < end; input++, panel += width, address += step) {
                prefetch(address);
                add_outer_product(rows, vectors, sums, input, stride, panel);
            }
        }
    }
    ahead->address = address;

    if (p->columns == width)
        write_sums(rows, vectors, LANES, sums, p, first_row);
    else
        write_sums(rows, vectors, p->columns % LANES, sums, p, first_row);
}

INLINE void multiply_panel(int vectors, const struct product *p) {
    struct prefetcher ahead = start_prefetcher(p);
    for (int64_t row = 0; row < p->rows;) {
        /* The last two passes share their rows evenly, since a pass over one or two is slow. */
        int64_t left = p->rows - row;
        int64_t rows = left <= REGISTER_ROWS ? left : min(REGISTER_ROWS, divide_up(left, 2));
        skip_finished_parts(&ahead);
        switch (rows) {
        case 1:
            multiply_rows(1, vectors, p, row, &ahead);
            break;
        case 2:
            multiply_rows(2, vectors, p, row, &ahead);
            break;
        case 3:
            multiply_rows(3, vectors, p, row, &ahead);
            break;
        case 4:
            multiply_rows(4, vectors, p, row, &ahead);
            break;
        case 5:
            multiply_rows(5, vectors, p, row, &ahead);
            break;
        default:
            multiply_rows(REGISTER_ROWS, vectors, p, row, &ahead);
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
