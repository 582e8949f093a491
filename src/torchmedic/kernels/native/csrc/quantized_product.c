/* A few rows at a time are summed in registers, exactly if they are integers, and then scaled. */
#include "quantized_product.h"

#include "activation.h"
#include "shapes.h"
#include "words.h"

/* A pass fetches at most one cache line a step. Fewer passes cannot fetch a whole panel so. */
#define MIN_PASSES_FOR_PREFETCHING PANEL_VECTORS

/* The sum of (input - zero) * weight, for one byte of the inputs and of their zero. */
INLINE vec centered(vec_bits sum, uint32_t zero, vec_bits weight_sums) {
    return __builtin_convertvector((vec_ints)(sum - (zero - INPUT_BIAS) * weight_sums), vec);
}

static int64_t depth_of(const struct walk *walk) {
    return walk->lines * walk->runs * walk->words;
}

// clang-format off
#define FOR_EACH_VECTOR(v) \
    UNROLL for (int v = 0; v < PANEL_VECTORS; v++) if (v * LANES < columns)
// clang-format on

/* `columns` is the product's, or PANEL as a constant. */
INLINE void write_rows_as(enum kernel kernel, int64_t columns, const struct quantized_product *p,
                          const struct pass *pass, int64_t first_row, int64_t rows) {
    int64_t width = round_up(columns, LANES), stride = p->layer->out_channels;
    const float *extra_rows = p->panel + depth_of(&p->walk) * width;
    vec scales[PANEL_VECTORS] = {0}, bias[PANEL_VECTORS] = {0};
    vec_bits weight_sums[PANEL_VECTORS] = {0};
    FOR_EACH_VECTOR (v) {
        scales[v] = load(extra_rows + v * LANES);
        weight_sums[v] = (vec_bits)load(extra_rows + width + v * LANES);
        bias[v] = load_up_to(p->bias + v * LANES, columns - v * LANES);
    }
    uint32_t digit_bits = (uint32_t)p->layer->microkernel->digit_bits, base = 1u << digit_bits;
    const float *addend = p->addend;
    float *output = p->output, low = p->layer->activation.low, high = p->layer->activation.high;
    for (int64_t row = 0; row < rows; row++) {
        struct input_row input = p->inputs[first_row + row];
        FOR_EACH_VECTOR (v) {
            vec value;
            if (kernel == BFLOAT16) /* Or INT4, whose sums are floats too. */
                value = (vec)pass->sums[row][v];
            else if (kernel == INT8)
                value = centered(pass->sums[row][v], input.zero, weight_sums[v]);
            else
                value =
                    centered(pass->sums[2 * row][v], input.zero & (base - 1), weight_sums[v]) +
                    centered(pass->sums[2 * row + 1][v], input.zero >> digit_bits, weight_sums[v]) *
                        (float)base;
            value = value * scales[v] * input.scale + bias[v];
            int64_t at = (first_row + row) * stride + v * LANES, count = columns - v * LANES;
            if (addend)
                value += load_up_to(addend + at, count);
            store_up_to(output + at, clamp(value, low, high), count);
        }
    }
}

INLINE void write_rows(int64_t columns, const struct quantized_product *p, const struct pass *pass,
                       int64_t first_row, int64_t rows) {
    if (p->layer->kernel == INT8)
        write_rows_as(INT8, columns, p, pass, first_row, rows);
    else if (p->layer->kernel == INT8_WEIGHTS)
        write_rows_as(INT8_WEIGHTS, columns, p, pass, first_row, rows);
    else
        write_rows_as(BFLOAT16, columns, p, pass, first_row, rows);
}

/* While the sums are made, the place where they will go comes into the cache. */
INLINE void prefetch_outputs(const struct quantized_product *p, int64_t first_row, int64_t rows) {
    const int64_t stride = p->layer->out_channels * (int64_t)sizeof(float);
    const float *arrays[] = {p->output, p->addend == p->output ? NULL : p->addend};
    for (int i = 0; i < 2 && arrays[i]; i++) {
        uintptr_t start = (uintptr_t)arrays[i] + first_row * stride;
        for (int64_t row = 0; row < rows; row++, start += stride) {
            UNROLL
            for (size_t byte = 0; byte < PANEL * sizeof(float); byte += CACHE_LINE)
                prefetch(start + byte);
        }
    }
}

static void start_fetching(const struct quantized_product *p, int64_t pass_rows,
                           struct pass *pass) {
    int64_t depth = depth_of(&p->walk), passes = divide_up(p->rows, pass_rows);
    pass->streams = passes < MIN_PASSES_FOR_PREFETCHING * p->layer->microkernel->step_words;
    if (pass->streams) {
        /* Each pass fetches its share of a panel, but the first one reads all of it. */
        int64_t panel_bytes = depth * round_up(p->columns, LANES) * WORD;
        int64_t head_start = panel_bytes * max(0, p->rows - pass_rows) / p->rows;
        pass->ahead = (uintptr_t)p->panel + head_start + STREAMING_DISTANCE;
    } else {
        pass->ahead = p->upcoming;
        pass->pace = min(CACHE_LINE, p->upcoming_bytes / (passes * depth) + 1);
    }
}

void multiply_quantized(const struct quantized_product *p) {
    const struct layer *layer = p->layer;
    const struct microkernel *microkernel = layer->microkernel;
    int64_t digits = digit_count(layer), pass_rows = microkernel->rows / digits;

    struct pass pass;
    pass.columns = p->columns;
    pass.walk = &p->walk;
    pass.panel = p->panel;
    start_fetching(p, pass_rows, &pass);

    for (int64_t first = 0; first < p->rows; first += pass_rows) {
        int64_t rows = min(pass_rows, p->rows - first);
        for (int64_t row = 0; row < pass_rows; row++) {
            const uint8_t *bytes = p->inputs[first + min(row, rows - 1)].bytes;
            for (int64_t digit = 0; digit < digits; digit++)
                pass.rows[row * digits + digit] = bytes + digit * p->walk.digit_stride;
        }
        pass.count = rows * digits;
        if (pass.streams)
            pass.pace = divide_up(round_up(p->columns, LANES) * WORD * rows, p->rows);
        prefetch_outputs(p, first, rows);
        microkernel->sum(&pass);
        if (p->columns == PANEL)
            write_rows(PANEL, p, &pass, first, rows);
        else
            write_rows(p->columns, p, &pass, first, rows);
        float *output = p->output + first * layer->out_channels;
        finish_activation(&layer->activation, output, rows, p->columns, layer->out_channels);
    }
}
