/* The exponential function, to about one unit in the last place. A NaN stays a NaN. */
#pragma once

#include "vector.h"

/* e^x = power * (1 + excess), where `power` is a power of two. */
struct exponential {
    vec power, excess;
};

INLINE struct exponential split_exponential(vec x) {
    const float log2_e = 1.44269504f;
    /* The first part has so few bits that its product with `n` is exact. */
    const float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
    /* Adding 1.5 * 2^23 rounds to a whole number, which is left in the low bits. */
    const float rounder = 12582912.0f;
    const uint32_t exponent_bias = 127, mantissa_bits = 23;

    /* At these limits `power` becomes zero and infinity. */
    x = clamp(x, -88.0f, 89.0f);
    vec shifted = x * log2_e + rounder;
    vec n = shifted - rounder;
    vec r = x - n * ln2_high - n * ln2_low;

    /* Taylor's series, for |r| <= ln(2) / 2. */
    vec series = r * (1.0f / 5040) + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 1.0f / 2;
    series = series * r + 1.0f;
    vec power = (vec)(((vec_bits)shifted + exponent_bias) << mantissa_bits);
    return (struct exponential){power, series * r};
}

INLINE vec exponential(vec x) {
    struct exponential parts = split_exponential(x);
    return parts.power * (parts.excess + 1.0f);
}

/* e^x - 1, which keeps its precision near zero. */
INLINE vec exponential_minus_one(vec x) {
    struct exponential parts = split_exponential(x);
    return parts.power * parts.excess + (parts.power - 1.0f);
}
