/* The library's interface. library.py mirrors it.
 *
 * Images are dense, float32 and channels-last. The caller validates shapes and packs weights.
 * Every kernel may be called from many threads at once.
 */
#pragma once

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum status { OK, OUT_OF_MEMORY, DECLINED };

enum kernel {
    CONV,
    STEM,
    DEPTHWISE,
    WINOGRAD2,
    WINOGRAD4,
    WINOGRAD4_LEAN,
    MAX_POOL,
    INT8,
    INT8_WEIGHTS,
    BFLOAT16,
    TRANSPOSED,
    INT4,
};

enum activation_kind {
    CLAMP, /* Also no activation, ReLU and ReLU6. */
    LEAKY_RELU,
    SILU,
    GELU,
    GELU_TANH,
    HARDSWISH,
    HARDSIGMOID,
    SIGMOID,
    TANH,
};

/* A clamp to [low, high], and then the function `kind`. */
struct activation {
    int32_t kind;
    float low, high;
    float slope;
};

/* How a window moves along one axis of an image. */
struct window {
    int64_t size, stride, padding, dilation;
};

struct layer {
    int64_t kernel;
    const float *weight; /* Packed as the kernel's source file describes. */
    const float *bias;
    int64_t in_channels, out_channels, groups;
    struct window y, x;
    struct activation activation;
    const struct microkernel *microkernel; /* Of a quantised kernel. */
};

#define MAX_CHAIN 4

/* Asks for `count` layers to be run, each on the output of the one before.
 *
 * `residual` is NULL, or is added before the last activation; it may be the output itself.
 * A `planar` input is in torch's contiguous layout, which only STEM reads. In a chain of several
 * layers, each one's padding is less than its window's size. */
struct request {
    const struct layer *layers;
    int64_t count;
    const float *input, *residual;
    float *output;
    int64_t batch, height, width, planar;
};

EXPORT enum status tm_run(const struct request *request);

/* The signatures of torch_parallel_for and torch_get_num_threads. Both return 0 on success. */
typedef void range_function(int64_t begin, int64_t end, void *context);
typedef int32_t parallel_for_function(int64_t begin, int64_t end, int64_t grain,
                                      range_function *function, void *context);
typedef int32_t thread_count_function(uint32_t *count);

/* Hands over the thread pool. Call it before any kernel. */
EXPORT void tm_use_pool(parallel_for_function *parallel_for, thread_count_function *thread_count);
