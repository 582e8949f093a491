/* The matrix product at the heart of the conv, linear and Winograd kernels. */
#pragma once

#include "kernels.h"
#include "vector.h"

/* Weights are packed in panels of PANEL output channels, each stored as [depth][PANEL]. The last
 * panel is narrower: its width is its channels rounded up to whole vectors, filled with zeros. */
#define PANEL (PANEL_VECTORS * LANES)
/* The rows whose sums are held in registers at once. */
#define REGISTER_ROWS 6

#define UPCOMING_PARTS 2

/* Memory that will be needed soon. It is only prefetched, so it need not be valid. */
struct upcoming {
    const void *start;
    int64_t floats;
};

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
    /* Fetched into the cache bit by bit during the arithmetic. */
    struct upcoming upcoming[UPCOMING_PARTS];
};

void multiply(const struct product *product);
