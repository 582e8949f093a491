/* Fetches memory into the second-level cache bit by bit, while a product does its arithmetic.
 *
 * Addresses are integers here, since they may lie beyond their arrays: a prefetch never faults.
 */
#pragma once

#include "shapes.h"
#include "vector.h"

#define MAX_PREFETCH_SPANS 48

/* Goes through its spans in order, by `step` bytes for each step of the arithmetic. */
struct prefetcher {
    uintptr_t address, end, step;
    int next, count;
    int64_t total_bytes;
    struct {
        uintptr_t start, end;
    } spans[MAX_PREFETCH_SPANS];
};

/* A function that only prefetches must be INLINE, or GCC drops its calls as having no effect. */
INLINE void prefetch(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 2);
}

/* Into the first-level cache. */
INLINE void prefetch_for_now(uintptr_t address) {
    __builtin_prefetch((const void *)address, 0, 3);
}

/* Memory delivers about this many bytes while a fetch is under way. */
#define STREAMING_DISTANCE 8192

/* For weights that are read in order, `bytes` at a time, as fast as memory allows. */
INLINE void stream_weights(uintptr_t weights, int bytes) {
    UNROLL
    for (int byte = 0; byte < bytes; byte += CACHE_LINE)
        prefetch_for_now(weights + STREAMING_DISTANCE + byte);
}

static inline void clear_spans(struct prefetcher *ahead) {
    ahead->address = ahead->end = (uintptr_t)ahead;
    ahead->step = 0;
    ahead->next = ahead->count = 0;
    ahead->total_bytes = 0;
}

/* Adds `floats` floats from `array[offset]` on, if there is such an array and room in the list. */
static inline void add_span(struct prefetcher *ahead, const float *array, int64_t offset,
                            int64_t floats) {
    if (!array || floats <= 0 || ahead->count == MAX_PREFETCH_SPANS)
        return;
    uintptr_t start = (uintptr_t)array + (uintptr_t)offset * sizeof(float);
    ahead->spans[ahead->count].start = start;
    ahead->spans[ahead->count++].end = start + (uintptr_t)floats * sizeof(float);
    ahead->total_bytes += floats * (int64_t)sizeof(float);
}

/* Sets the pace so as to finish in `steps` steps, but at most at a cache line a step. */
static inline void spread_spans(struct prefetcher *ahead, int64_t steps) {
    /* A span is only left between two passes of the arithmetic, which wastes some steps. */
    const float haste = 1.25f;
    float step = haste * (float)ahead->total_bytes / (float)steps;
    ahead->step = ahead->count ? (uintptr_t)min(CACHE_LINE, (int64_t)step + 1) : 0;
}

static inline void leave_finished_span(struct prefetcher *ahead) {
    if (ahead->address < ahead->end)
        return;
    if (ahead->next == ahead->count) {
        ahead->address = ahead->end = (uintptr_t)ahead;
        ahead->step = 0;
        return;
    }
    ahead->address = ahead->spans[ahead->next].start;
    ahead->end = ahead->spans[ahead->next++].end;
}
