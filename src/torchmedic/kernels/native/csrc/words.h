/* Vectors of 32-bit words, each of which holds four 8-bit integers or two bfloat16 numbers.
 * This is to the quantised kernels what vector.h is to all: the part that knows the instruction
 * set. The dot products are in microkernels/.
 */
#pragma once

#include "vector.h"

typedef int32_t vec_ints __attribute__((vector_size(sizeof(vec))));

INLINE vec_bits splat_bits(uint32_t word) {
    return word + (vec_bits){0};
}

/* One word from memory in every lane. The compiler must not know that the lanes are equal, or it
 * widens the word as a scalar, and then has to broadcast each part from a register. */
INLINE vec_bits load_repeated(const uint8_t *source) {
    uint32_t word;
    memcpy(&word, source, sizeof word);
    vec_bits words = splat_bits(word);
#if defined(__AVX2__)
    __asm__("" : "+v"(words));
#endif
    return words;
}

INLINE void store_words(uint8_t *target, vec_bits words) {
    memcpy(target, &words, sizeof words);
}

/* round_to_integers rounds ties to even. pack_halves and pack_bytes join two vectors in one, whose
 * unsigned numbers have half as many bits. They saturate.
 *
 * The dot products take inputs from 0 to 255, less INPUT_BIAS. */
#if defined(__AVX2__)

#define INPUT_BIAS 0

#if defined(__AVX512F__)
#define X86(name) _mm512_##name
typedef __m512i x86_ints;
#else
#define X86(name) _mm256_##name
typedef __m256i x86_ints;
#endif

INLINE vec_bits larger_signed(vec_bits a, vec_bits b) {
    return (vec_bits)X86(max_epi32)((x86_ints)a, (x86_ints)b);
}

INLINE vec_bits larger_unsigned(vec_bits a, vec_bits b) {
    return (vec_bits)X86(max_epu32)((x86_ints)a, (x86_ints)b);
}

/* x86 packs within each 128 bits, taking 64 from either vector in turn. */
INLINE vec_bits in_order(x86_ints packed) {
#if defined(__AVX512F__)
    return (vec_bits)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed);
#else
    return (vec_bits)_mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0));
#endif
}

INLINE vec_bits pack_halves(vec_bits a, vec_bits b) {
    return in_order(X86(packus_epi32)((x86_ints)a, (x86_ints)b));
}

INLINE vec_bits pack_bytes(vec_bits a, vec_bits b) {
    return in_order(X86(packus_epi16)((x86_ints)a, (x86_ints)b));
}

INLINE vec_bits round_to_integers(vec x) {
    return (vec_bits)X86(cvtps_epi32)(x);
}

#else

#define INPUT_BIAS 128

INLINE vec_bits larger_signed(vec_bits a, vec_bits b) {
    return (vec_bits)vmaxq_s32((int32x4_t)a, (int32x4_t)b);
}

INLINE vec_bits larger_unsigned(vec_bits a, vec_bits b) {
    return vmaxq_u32(a, b);
}

INLINE vec_bits pack_halves(vec_bits a, vec_bits b) {
    return (vec_bits)vqmovun_high_s32(vqmovun_s32((int32x4_t)a), (int32x4_t)b);
}

INLINE vec_bits pack_bytes(vec_bits a, vec_bits b) {
    return (vec_bits)vqmovun_high_s16(vqmovun_s16((int16x8_t)a), (int16x8_t)b);
}

INLINE vec_bits round_to_integers(vec x) {
    return (vec_bits)vcvtnq_s32_f32(x);
}

#endif
