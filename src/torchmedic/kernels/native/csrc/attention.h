#pragma once

#include "executor.h"

/* A tensor of [batch][head][row][column], whose columns are consecutive. */
struct heads {
    char *values;
    int64_t type, batch_stride, head_stride, row_stride;
};

/* output = softmax(scale * query x key^T + mask) x value. `mask.values` may be NULL.
 *
 * Keys and values are of any float type, and the rest is float32. Each of their heads serves
 * `group` heads of the query. If `causal`, no query sees a key that comes later than itself. */
struct attention {
    struct heads query, key, value, mask, output;
    int64_t batch, heads, queries, keys, depth, group, causal;
    double scale;
    /* If not NULL, of [batch][query]: a query that is not live may get zeros. */
    const char *live;
};

enum status run_attention(const struct attention *attention);
