/* A few rows at a time are summed in registers, exactly if they are integers, and then scaled. */
#include "quantized_product.h"

#include "activation.h"
#include "shapes.h"
#include "words.h"

enum dot { BYTES, BYTES_WIDENED, HALVES, HALVES_WIDENED };

/* Widening needs registers of its own, which leaves fewer for sums. */
#define WIDENED_ROWS 4
/* A pass fetches at most one cache line a step. Fewer passes cannot fetch a whole panel so. */
#define MIN_PASSES_FOR_PREFETCHING PANEL_VECTORS

/* The rows that are summed at once. Each digit of an input is a row here. */
struct pass {
    const uint8_t *rows[REGISTER_ROWS];
    vec_bits sums[REGISTER_ROWS][PANEL_VECTORS];
    /* What is fetched meanwhile. With a step of 0 it is the weights, as fast as memory allows. */
    uintptr_t ahead, ahead_step;
};

INLINE vec_bits add_dot(enum dot dot, vec_bits sums, vec_bits inputs, vec_bits weights) {
    switch (dot) {
    case BYTES:
        return dot_bytes(sums, inputs, weights);
    case BYTES_WIDENED:
        return dot_bytes_widened(sums, inputs, weights);
    case HALVES:
        return dot_bfloat16(sums, inputs, weights);
    default:
        return dot_bfloat16_widened(sums, inputs, weights);
    }
}

INLINE void add_step(enum dot dot, int rows, int vectors, vec_bits sums[][PANEL_VECTORS],
                     const uint8_t *const inputs[], int64_t offset, const float *panel_row) {
    vec_bits weights[PANEL_VECTORS];
    UNROLL
    for (int v = 0; v < vectors; v++)
        weights[v] = (vec_bits)load(panel_row + v * LANES);
    UNROLL
    for (int row = 0; row < rows; row++) {
        vec_bits words = load_repeated(inputs[row] + offset);
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[row][v] = add_dot(dot, sums[row][v], words, weights[v]);
    }
}

INLINE void sum_rows(enum dot dot, int rows, int vectors, const struct quantized_product *p,
                     struct pass *pass) {
    vec_bits sums[REGISTER_ROWS][PANEL_VECTORS];
    const uint8_t *inputs[REGISTER_ROWS];
    UNROLL
    for (int row = 0; row < rows; row++)
        inputs[row] = pass->rows[row];
    FOR_EACH_SUM (row, v)
        sums[row][v] = splat_bits(0);

    const struct walk *walk = &p->walk;
    const float *panel = p->panel;
    uintptr_t ahead = pass->ahead, ahead_step = pass->ahead_step;
    for (int64_t line = 0; line < walk->lines; line++) {
        for (int64_t run = 0; run < walk->runs; run++) {
            int64_t offset = line * walk->line_stride + run * walk->run_stride;
            int64_t end = offset + walk->words * WORD;
            for (; offset < end; offset += WORD, panel += vectors * LANES, ahead += ahead_step) {
                if (ahead_step)
                    prefetch(ahead);
                else
                    stream_weights(panel, vectors * LANES);
                add_step(dot, rows, vectors, sums, inputs, offset, panel);
            }
        }
    }
    pass->ahead = ahead;
    FOR_EACH_SUM (row, v)
        pass->sums[row][v] = sums[row][v];
}

static inline int64_t register_rows(enum dot dot) {
    return dot == BYTES || dot == HALVES ? REGISTER_ROWS : WIDENED_ROWS;
}

INLINE void sum_any_rows(enum dot dot, int64_t rows, int vectors, const struct quantized_product *p,
                         struct pass *pass) {
    if (rows == 1)
        sum_rows(dot, 1, vectors, p, pass);
    else if (rows == 2)
        sum_rows(dot, 2, vectors, p, pass);
    else if (rows <= WIDENED_ROWS || register_rows(dot) == WIDENED_ROWS)
        sum_rows(dot, WIDENED_ROWS, vectors, p, pass);
    else
        sum_rows(dot, REGISTER_ROWS, vectors, p, pass);
}

INLINE void sum_any_panel(enum dot dot, int64_t rows, const struct quantized_product *p,
                          struct pass *pass) {
    switch (divide_up(p->columns, LANES)) {
    case 1:
        return sum_any_rows(dot, rows, 1, p, pass);
#if PANEL_VECTORS == 4
    case 2:
        return sum_any_rows(dot, rows, 2, p, pass);
    case 3:
        return sum_any_rows(dot, rows, 3, p, pass);
#endif
    default:
        return sum_any_rows(dot, rows, PANEL_VECTORS, p, pass);
    }
}

/* May sum more than `rows` rows, so all of the pass's must be readable. */
static __attribute__((noinline)) void
sum_pass(enum dot dot, int64_t rows, const struct quantized_product *p, struct pass *pass) {
    switch (dot) {
    case BYTES:
        return sum_any_panel(BYTES, rows, p, pass);
    case BYTES_WIDENED:
        return sum_any_panel(BYTES_WIDENED, rows, p, pass);
    case HALVES:
        return sum_any_panel(HALVES, rows, p, pass);
    case HALVES_WIDENED:
        return sum_any_panel(HALVES_WIDENED, rows, p, pass);
    }
}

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
    const float *addend = p->addend;
    float *output = p->output, low = p->layer->activation.low, high = p->layer->activation.high;
    for (int64_t row = 0; row < rows; row++) {
        struct input_row input = p->inputs[first_row + row];
        FOR_EACH_VECTOR (v) {
            vec value;
            if (kernel == BFLOAT16)
                value = (vec)pass->sums[row][v];
            else if (kernel == INT8)
                value = centered(pass->sums[row][v], input.zero, weight_sums[v]);
            else
                value = centered(pass->sums[2 * row][v], input.zero & 0xff, weight_sums[v]) +
                        centered(pass->sums[2 * row + 1][v], input.zero >> 8, weight_sums[v]) * 256;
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
static void prefetch_outputs(const struct quantized_product *p, int64_t first_row, int64_t rows) {
    for (int64_t row = first_row; row < first_row + rows; row++) {
        int64_t start = row * p->layer->out_channels;
        for (int64_t c = 0; c < p->columns; c += CACHE_LINE / sizeof(float)) {
            prefetch((uintptr_t)(p->output + start + c));
            if (p->addend && p->addend != p->output)
                prefetch((uintptr_t)(p->addend + start + c));
        }
    }
}

static enum dot dot_for(const struct layer *layer) {
    if (layer->kernel == BFLOAT16)
        return layer->has_dot_instruction ? HALVES : HALVES_WIDENED;
    return layer->has_dot_instruction ? BYTES : BYTES_WIDENED;
}

void multiply_quantized(const struct quantized_product *p) {
    const struct layer *layer = p->layer;
    enum dot dot = dot_for(layer);
    int64_t digits = digit_count(layer), pass_rows = register_rows(dot) / digits;
    int64_t passes = divide_up(p->rows, pass_rows);

    struct pass pass;
    pass.ahead = p->upcoming;
    pass.ahead_step = 0;
    if (passes >= MIN_PASSES_FOR_PREFETCHING)
        pass.ahead_step = min(CACHE_LINE, p->upcoming_bytes / (passes * depth_of(&p->walk)) + 1);

    for (int64_t first = 0; first < p->rows; first += pass_rows) {
        int64_t rows = min(pass_rows, p->rows - first);
        for (int64_t row = 0; row < pass_rows; row++) {
            const uint8_t *bytes = p->inputs[first + min(row, rows - 1)].bytes;
            for (int64_t digit = 0; digit < digits; digit++)
                pass.rows[row * digits + digit] = bytes + digit * p->walk.digit_stride;
        }
        prefetch_outputs(p, first, rows);
        sum_pass(dot, rows * digits, p, &pass);
        if (p->columns == PANEL)
            write_rows(PANEL, p, &pass, first, rows);
        else
            write_rows(p->columns, p, &pass, first, rows);
        float *output = p->output + first * layer->out_channels;
        finish_activation(&layer->activation, output, rows, p->columns, layer->out_channels);
    }
}
