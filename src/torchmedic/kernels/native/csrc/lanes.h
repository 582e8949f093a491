/* Work across the lanes of vectors. */
#pragma once

#include "shapes.h"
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
#if defined(__AVX512F__)
            vec_bits across = (uint32_t)(LANES - turn) & upper;
            vec lower = _mm512_permutex2var_ps(rows[i], (__m512i)(lanes + across), rows[i + turn]);
            vec_bits others = lanes + across + (uint32_t)turn;
            rows[i + turn] = _mm512_permutex2var_ps(rows[i], (__m512i)others, rows[i + turn]);
            rows[i] = lower;
#else
            vec_bits first = (vec_bits)rows[i], second = (vec_bits)rows[i + turn];
            vec_bits moved =
                (vec_bits)exchange_lanes((vec)((first & upper) | (second & ~upper)), turn);
            rows[i] = (vec)((first & ~upper) | (moved & upper));
            rows[i + turn] = (vec)((second & upper) | (moved & ~upper));
#endif
        }
    }
}

/* Up to LANES rows and columns of a matrix, transposed and filled up with zeros. */
INLINE void load_transposed(vec square[LANES], const float *source, int64_t stride, int64_t rows,
                            int64_t columns) {
    UNROLL
    for (int i = 0; i < LANES; i++)
        square[i] = i < rows ? load_up_to(source + i * stride, columns) : splat(0);
    transpose(square);
}

/* Makes `rows` rows of `depth` floats the columns of a panel, as product.h describes it. */
static inline void pack_transposed(float *panel, const float *source, int64_t stride, int64_t rows,
                                   int64_t depth) {
    int64_t width = round_up(rows, LANES);
    for (int64_t row = 0; row < rows; row += LANES) {
        for (int64_t d = 0; d < depth; d += LANES) {
            vec square[LANES];
            load_transposed(square, source + row * stride + d, stride, rows - row, depth - d);
            UNROLL
            for (int i = 0; i < LANES; i++) {
                if (d + i < depth)
                    store(panel + (d + i) * width + row, square[i]);
            }
        }
    }
}
