/* Matrix products that read both operands where they lie, such as a model's own weights. */
#pragma once

#include "executor.h"

/* output = activation(left x right + bias + residual) */
struct matmul {
    int64_t rows, depth, columns;
    const float *left; /* Its rows are consecutive. */
    int64_t left_stride;
    /* Of any float type. One of its two strides is 1. */
    const char *right;
    int64_t right_type, depth_stride, column_stride;
    float *output;
    int64_t output_stride;
    /* Each of these may be NULL. `residual` has the output's stride, and may be the output. */
    const float *bias, *residual;
    const struct activation *activation;
    /* NULL, or a product of the same `left`, whose tasks follow. Both have a `depth_stride` of 1.
     */
    const struct matmul *next;
};

/* How one kind of product is cut into tasks, and what does them. */
struct matmul_method {
    void (*run)(const struct matmul *product, int64_t begin, int64_t end, float *scratch);
    int64_t tasks, scratch_floats;
};

struct matmul_method choose_method(const struct matmul *product);

/* For few rows, where reading `right` sets the pace. These take a range of columns. */
void multiply_by_dots(const struct matmul *product, int64_t begin, int64_t end);
void multiply_by_rows(const struct matmul *product, int64_t begin, int64_t end);
