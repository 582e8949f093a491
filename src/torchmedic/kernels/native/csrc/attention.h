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
    /* If not NULL, the products of many queries are in bfloat16, on this. */
    const struct microkernel *microkernel;
};

/* The keys from `begin` up to `end`. */
struct span {
    int64_t begin, end;
};

static inline void *row_of(const struct heads *tensor, struct place head, int64_t row) {
    int64_t offset = head.image * tensor->batch_stride + head.y * tensor->head_stride;
    return tensor->values + (offset + row * tensor->row_stride) * element_bytes((int)tensor->type);
}

enum status run_attention(const struct attention *attention);

/* narrow_attention.c. One head's packed keys and values start `scratch`, which has this size. */
int64_t narrow_scratch_floats(const struct attention *attention);
void pack_narrow(const struct attention *attention, struct place head, float *scratch);
void attend_narrow(const struct attention *attention, struct place head, int64_t first,
                   int64_t queries, struct span keys, float *scratch);
