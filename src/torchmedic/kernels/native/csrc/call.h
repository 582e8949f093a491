/* One call of one kernel. */
#pragma once

#include "kernels.h"

/* The layer's padding is that above and to the left. The rest follows from the output's size. */
struct call {
    const struct layer *layer;
    const float *input, *residual;
    float *output;
    int64_t batch, height, width;
    int64_t out_height, out_width;
    int64_t plane_stride; /* Between the channels of a planar input; otherwise 0. */
};

typedef enum status kernel_function(const struct call *call);

kernel_function run_conv, run_stem, run_depthwise, run_winograd, run_max_pool, run_quantized,
    run_half_linear, run_transposed, run_mean_pool, run_layer_norm, run_rms_norm;
