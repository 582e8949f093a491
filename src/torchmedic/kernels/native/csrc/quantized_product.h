/* The matrix product of the quantised kernels. */
#pragma once

#include "product.h"
#include "quantize.h"

/* A panel is [depth][width] words, where depth runs over (y, x, word of the input channels). Two
 * more rows follow: each column's scale, and the sum of its integers. */
#define PANEL_EXTRA_ROWS 2

/* The quantised input of one output pixel, from the first tap of its window on. */
struct input_row {
    const uint8_t *bytes;
    float scale;
    uint32_t zero;
};

/* output = activation(inputs x panel + bias + addend) */
struct quantized_product {
    const struct layer *layer;
    const struct input_row *inputs;
    int64_t rows;
    int64_t columns; /* At most PANEL. */
    struct walk walk;
    const float *panel, *bias;
    /* `addend` may be NULL or the output. The rows of both are the layer's channels apart. */
    const float *addend;
    float *output;
    /* Memory to fetch meanwhile. */
    uintptr_t upcoming;
    int64_t upcoming_bytes;
};

void multiply_quantized(const struct quantized_product *product);
