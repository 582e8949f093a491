/* A microkernel is the innermost loop of the quantised product, for one kind of dot product
 * instruction. Each is a file in microkernels/, and a row of MICROKERNELS in build.py.
 */
#pragma once

#include "product.h"

#define WORD 4

/* Under INT4, the input channels go in blocks of two groups. Each group has a scale of its own, in
 * each row of the input and in each column of the weights.
 *
 * A block takes INT4_BLOCK_WORDS rows of a panel. The low halves of their bytes are the first
 * group's weights plus INT4_ZERO, and the high halves the second's. The last row holds the two
 * scales, in bfloat16. */
#define INT4_GROUP 32
#define INT4_BLOCK_WORDS (INT4_GROUP / WORD + 1)
#define INT4_ZERO 8

/* value = scale * integer. `offset` is the sum of the integers, times -INT4_ZERO. */
struct input_group {
    int8_t integers[INT4_GROUP];
    float scale;
    int32_t offset;
};

/* How a row goes on in memory: in `lines` times `runs` pieces, each for `words` rows of a panel.
 * Strides are bytes. */
struct walk {
    int64_t lines, line_stride, runs, run_stride, words, digit_stride;
};

/* Some rows of the input, by one panel. Each digit of an input is a row here. */
struct pass {
    /* All of the microkernel's rows must be readable, however few are asked for. */
    const uint8_t *rows[REGISTER_ROWS];
    int64_t count, columns;
    const struct walk *walk;
    const float *panel;
    /* What is fetched meanwhile, and by how many bytes that moves on for each row of the panel.
     * It is a line at a time, unless the pass `streams` weights as fast as memory allows. */
    uintptr_t ahead, pace;
    int streams;
    /* The result: integers under INT8 and INT8_WEIGHTS, and otherwise floats. */
    vec_bits sums[REGISTER_ROWS][PANEL_VECTORS];
};

struct microkernel {
    void (*sum)(struct pass *pass);
    /* The most rows of a pass, and the words of a row that are taken at once: 1 or 2. */
    int64_t rows, step_words;
    /* Of each of an input's two digits, under INT8_WEIGHTS. */
    int64_t digit_bits;
};
