/* A vector of LANES floats. This is the only file that knows the instruction set.
 *
 * Arithmetic uses the compiler's vector operators. `a * b + c` becomes a fused multiply-add.
 */
#pragma once

#include <stdint.h>
#include <string.h>

/* A function that is compiled anew for each constant argument, so that its arrays are registers. */
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

/* Keeps the compiler from loading a vector again for each instruction that uses it. */
#if defined(__aarch64__)
#define IN_REGISTER(x) (void)(x)
#else
#define IN_REGISTER(x) __asm__("" : "+v"(x))
#endif

/* build.py lists LANES and PANEL_VECTORS too, for packing. */
#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define PANEL_VECTORS 4
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define PANEL_VECTORS 2
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define PANEL_VECTORS 4
#else
#error "the kernels need AVX-512, AVX2 or NEON"
#endif

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));
typedef uint32_t vec_bits __attribute__((vector_size(LANES * sizeof(float))));

INLINE vec splat(float value) {
    return value - (vec){0};
}

INLINE vec load(const float *source) {
    vec value;
    memcpy(&value, source, sizeof value);
    return value;
}

INLINE void store(float *target, vec value) {
    memcpy(target, &value, sizeof value);
}

/* at_least and at_most keep a NaN in `x`. The partial load and store touch only the first `count`
 * floats, for 0 < count < LANES. exchange_lanes gives lane i the value of lane i ^ turn.
 * load_bfloat16 and load_float16 widen LANES such numbers. */
#if defined(__AVX512F__)

INLINE vec at_least(vec x, vec low) {
    return _mm512_max_ps(low, x);
}

INLINE vec at_most(vec x, vec high) {
    return _mm512_min_ps(high, x);
}

INLINE vec load_partial(const float *source, int64_t count) {
    return _mm512_maskz_loadu_ps((__mmask16)((1u << count) - 1), source);
}

INLINE void store_partial(float *target, vec value, int64_t count) {
    _mm512_mask_storeu_ps(target, (__mmask16)((1u << count) - 1), value);
}

INLINE vec exchange_lanes(vec x, int turn) {
    vec_bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return _mm512_permutexvar_ps((__m512i)(lanes ^ (uint32_t)turn), x);
}

INLINE vec square_root(vec x) {
    return _mm512_sqrt_ps(x);
}

INLINE vec load_bfloat16(const uint16_t *source) {
    return (vec)((vec_bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)source)) << 16);
}

INLINE vec load_float16(const uint16_t *source) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)source));
}

#elif defined(__AVX2__)

INLINE vec at_least(vec x, vec low) {
    return _mm256_max_ps(low, x);
}

INLINE vec at_most(vec x, vec high) {
    return _mm256_min_ps(high, x);
}

INLINE __m256i first_lanes(int64_t count) {
    __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)count), lanes);
}

INLINE vec load_partial(const float *source, int64_t count) {
    return _mm256_maskload_ps(source, first_lanes(count));
}

INLINE void store_partial(float *target, vec value, int64_t count) {
    _mm256_maskstore_ps(target, first_lanes(count), value);
}

INLINE vec exchange_lanes(vec x, int turn) {
    vec_bits lanes = {0, 1, 2, 3, 4, 5, 6, 7};
    return _mm256_permutevar8x32_ps(x, (__m256i)(lanes ^ (uint32_t)turn));
}

INLINE vec square_root(vec x) {
    return _mm256_sqrt_ps(x);
}

INLINE vec load_bfloat16(const uint16_t *source) {
    return (vec)((vec_bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)source)) << 16);
}

INLINE vec load_float16(const uint16_t *source) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)source));
}

#else

INLINE vec at_least(vec x, vec low) {
    return vmaxq_f32(x, low);
}

INLINE vec at_most(vec x, vec high) {
    return vminq_f32(x, high);
}

INLINE vec load_partial(const float *source, int64_t count) {
    return (vec){source[0], count > 1 ? source[1] : 0, count > 2 ? source[2] : 0, 0};
}

INLINE void store_partial(float *target, vec value, int64_t count) {
    for (int lane = 0; lane < LANES - 1; lane++)
        if (lane < count)
            target[lane] = value[lane];
}

INLINE vec exchange_lanes(vec x, int turn) {
    uint8x16_t bytes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vec)vqtbl1q_u8((uint8x16_t)x, bytes ^ vdupq_n_u8((uint8_t)(turn * sizeof(float))));
}

INLINE vec square_root(vec x) {
    return vsqrtq_f32(x);
}

INLINE vec load_bfloat16(const uint16_t *source) {
    return (vec)vshll_n_u16(vld1_u16(source), 16);
}

INLINE vec load_float16(const uint16_t *source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
}

#endif

/* Loads `count` floats and zeros after them, or a whole vector if there are more. */
INLINE vec load_up_to(const float *source, int64_t count) {
    return count >= LANES ? load(source) : load_partial(source, count);
}

INLINE void store_up_to(float *target, vec value, int64_t count) {
    if (count >= LANES)
        store(target, value);
    else
        store_partial(target, value, count);
}

INLINE vec clamp(vec x, float low, float high) {
    return at_most(at_least(x, splat(low)), splat(high));
}

/* The larger of two, or a NaN if either is one. */
INLINE vec maximum(vec a, vec b) {
    return (vec)((vec_bits)at_least(a, b) | (vec_bits)(b != b));
}

/* The first `count` lanes of `x`, and then those of `rest`. */
INLINE vec keep_first(vec x, int64_t count, vec rest) {
    static const float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vec_bits kept = (vec_bits)(load(numbers) < splat((float)count));
    return (vec)(((vec_bits)x & kept) | ((vec_bits)rest & ~kept));
}
