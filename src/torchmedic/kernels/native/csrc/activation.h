/* Kernels clamp their results while those are in registers. Any other activation is a second pass
 * over what was just stored, while that is in the cache. */
#pragma once

#include "kernels.h"

void apply_function(const struct activation *activation, float *values, int64_t rows,
                    int64_t columns, int64_t stride);

/* Both steps as a pass of their own. `activation` may be NULL. */
void activate(const struct activation *activation, float *values, int64_t rows, int64_t columns,
              int64_t stride);

static inline void finish_activation(const struct activation *activation, float *values,
                                     int64_t rows, int64_t columns, int64_t stride) {
    if (activation->kind != CLAMP)
        apply_function(activation, values, rows, columns, stride);
}
