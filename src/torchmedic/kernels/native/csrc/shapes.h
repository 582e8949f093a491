/* Arithmetic on sizes and positions. */
#pragma once

#include "kernels.h"

#define CACHE_LINE 64

static inline int64_t min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t divide_up(int64_t a, int64_t b) {
    return (a + b - 1) / b;
}

static inline int64_t round_up(int64_t a, int64_t multiple) {
    return divide_up(a, multiple) * multiple;
}

static inline int is_inside(int64_t index, int64_t length) {
    return (uint64_t)index < (uint64_t)length;
}

/* A stride of at least `floats` that is an odd number of cache lines. Rows that lie a power of two
 * apart would compete for the same few places in the cache. */
static inline int64_t spread_stride(int64_t floats) {
    int64_t line = CACHE_LINE / sizeof(float);
    return (divide_up(floats, line) | 1) * line;
}

/* The room that one result takes among those of joined products. */
static inline int64_t joined_floats(int64_t rows, int64_t columns) {
    return round_up(rows * columns, CACHE_LINE / sizeof(float));
}

static inline int64_t window_span(const struct window *window) {
    return window->dilation * (window->size - 1) + 1;
}

static inline int64_t output_length(const struct window *window, int64_t length) {
    return (length + 2 * window->padding - window_span(window)) / window->stride + 1;
}

/* The input index under the first tap of the window for the output index `index`. */
static inline int64_t window_start(const struct window *window, int64_t index) {
    return index * window->stride - window->padding;
}

/* A place in a batch of grids, such as an output pixel or a tile. */
struct place {
    int64_t image, y, x;
};

static inline struct place place_at(int64_t index, int64_t height, int64_t width) {
    int64_t row = index / width;
    return (struct place){row / height, row % height, index % width};
}

static inline void advance(struct place *place, int64_t height, int64_t width) {
    if (++place->x < width)
        return;
    place->x = 0;
    if (++place->y < height)
        return;
    place->y = 0;
    place->image++;
}
