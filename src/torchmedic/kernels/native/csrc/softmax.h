/* The two halves of a softmax over a row in scratch memory, which has room for whole vectors. */
#pragma once

#include <math.h>

#include "exponential.h"
#include "lanes.h"

/* Scales and masks the vector at `i` of `count` sums, and stores it among the scores. Those from
 * `visible` on become minus infinity. */
INLINE vec store_score(float *scores, vec sums, int64_t i, int64_t count, int64_t visible,
                       float scale, const float *mask) {
    vec score = sums * scale;
    if (mask)
        score += load_up_to(mask + i, count - i);
    if (visible - i < LANES)
        score = keep_first(score, visible - i, splat(-INFINITY));
    store(scores + i, score);
    return score;
}

/* That for a whole row, in place. Returns the largest in every lane. */
INLINE vec prepare_scores(float *scores, int64_t count, int64_t visible, float scale,
                          const float *mask) {
    vec largest = splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES) {
        vec score = store_score(scores, load(scores + i), i, count, visible, scale, mask);
        largest = at_least(largest, score);
    }
    return largest_lane(largest);
}

/* Returns the sum. */
INLINE float exponentiate(float *scores, int64_t count, vec shift) {
    vec sum = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        vec weight = decay(load(scores + i) - shift, 0);
        store(scores + i, weight);
        sum += weight;
    }
    return sum_of_lanes(sum)[0];
}
