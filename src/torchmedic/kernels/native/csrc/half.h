/* Vectors of any float type, widened as they are loaded. */
#pragma once

#include "executor.h"
#include "vector.h"

/* As load_up_to. `source` holds elements of `type`. */
INLINE vec load_as_float(int type, const void *source, int64_t count) {
    if (type == FLOAT32)
        return load_up_to(source, count);
    uint16_t padded[LANES];
    if (count < LANES) {
        memset(padded, 0, sizeof padded);
        source = memcpy(padded, source, (size_t)count * sizeof *padded);
    }
    return type == BRAIN16 ? load_bfloat16(source) : load_float16(source);
}

/* Rounds to the nearest, and ties to even. */
INLINE void store_halves(int type, uint16_t target[LANES], vec x) {
    if (type == BRAIN16) {
        const uint32_t quiet_nan = 0x7fc0;
        vec_bits bits = (vec_bits)x, is_nan = (vec_bits)(x != x);
        bits = (((bits + 0x7fff + (bits >> 16 & 1)) >> 16) & ~is_nan) | (quiet_nan & is_nan);
        for (int lane = 0; lane < LANES; lane++)
            target[lane] = (uint16_t)bits[lane];
        return;
    }
#if defined(__AVX512F__)
    _mm256_storeu_si256((void *)target, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    _mm_storeu_si128((void *)target, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
    vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(x)));
#endif
}
