/* Reductions across the lanes of a vector. Each gives its result in every lane. */
#pragma once

#include "vector.h"

INLINE vec largest_lane(vec x) {
    UNROLL
    for (int turn = LANES / 2; turn > 0; turn /= 2)
        x = at_least(x, exchange_lanes(x, turn));
    return x;
}

INLINE vec sum_of_lanes(vec x) {
    UNROLL
    for (int turn = LANES / 2; turn > 0; turn /= 2)
        x += exchange_lanes(x, turn);
    return x;
}
