/* The matrix product at the heart of the conv, linear and Winograd kernels. */
#pragma once

#include "kernels.h"
#include "prefetch.h"
#include "vector.h"

/* Weights are packed in panels of PANEL output channels, each stored as [depth][PANEL]. The last
 * panel is narrower: its width is its channels rounded up to whole vectors, filled with zeros. */
#define PANEL (PANEL_VECTORS * LANES)
/* The rows whose sums are held in registers at once. */
#define REGISTER_ROWS 6

// clang-format off
#define FOR_EACH_SUM(row, v) \
    UNROLL for (int row = 0; row < rows; row++) UNROLL for (int v = 0; v < vectors; v++)
// clang-format on

/* output = activation(input x panel + bias + addend) */
struct product {
    int64_t rows, depth;
    int64_t columns; /* At most PANEL. */
    const float *input;
    int64_t input_stride;
    /* A row of the input may go on in further segments of `depth` floats each. */
    int64_t more_segments, segment_stride;
    const float *panel;
    float *output;
    int64_t output_stride;
    /* Each of these three may be NULL. `addend` has the output's stride, and may be the output. */
    const float *bias, *addend;
    const struct activation *activation;
    /* NULL where there are so few rows that reading the weights sets the pace, as in decoding.
     * The weights from `panel` on are then fetched as fast as memory allows. */
    struct prefetcher *ahead;
};

void multiply(const struct product *product);

/* The steps that `multiply` moves a prefetcher on by. */
static inline int64_t product_steps(int64_t rows, int64_t depth) {
    return divide_up(rows, REGISTER_ROWS) * depth;
}
