/* Work across the lanes of vectors. */
#pragma once

#include "vector.h"

/* Both give the result in every lane. */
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

/* Lane i of vector j and lane j of vector i change places. */
INLINE void transpose(vec rows[LANES]) {
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vec_bits lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    UNROLL
    for (int turn = 1; turn < LANES; turn *= 2) {
        vec_bits upper = (vec_bits)((lanes & (uint32_t)turn) != 0);
        UNROLL
        for (int i = 0; i < LANES; i++) {
            if (i & turn)
                continue;
            vec_bits first = (vec_bits)rows[i], second = (vec_bits)rows[i + turn];
            vec_bits moved =
                (vec_bits)exchange_lanes((vec)((first & upper) | (second & ~upper)), turn);
            rows[i] = (vec)((first & ~upper) | (moved & upper));
            rows[i + turn] = (vec)((second & upper) | (moved & ~upper));
        }
    }
}
