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
    /* For quantised linear layers: so many more follow `layer`, and round the input as it does.
     * Their outputs follow its output. */
    int64_t joined;
};

typedef enum status kernel_function(const struct call *call);

kernel_function run_conv, run_stem, run_depthwise, run_winograd, run_max_pool, run_quantized,
    run_transposed;

/* The size of a layer's output along the axis of `window`. */
int64_t length_after(const struct layer *layer, const struct window *window, int64_t length);
