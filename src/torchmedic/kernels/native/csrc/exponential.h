/* Exponential functions. A NaN stays a NaN. */
#pragma once

#include "vector.h"

#define LOG2_E 1.44269504f

/* 2^x = power * (1 + excess), where `power` is a power of two. */
struct exponential {
    vec power, excess;
};

/* For x from -127, where `power` is zero, to 128, where it is infinite. A rough result is good to
 * 2e-4, which is more than bfloat16 holds. */
INLINE struct exponential split_power_of_two(vec x, int is_rough) {
    /* Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the low bits. With the
     * exponent's bias added as well, those bits are the exponent of `power`. */
    const float rounder = 12582912.0f + 127;
    const int mantissa_bits = 23;
    vec shifted = x + rounder;
    vec fraction = x - (shifted - rounder), series;

    /* Fits of (2^f - 1) / f for |f| <= 1/2. The fine one has a relative error of 1e-8. */
    if (is_rough) {
        series = (fraction * 5.459282e-2f + 2.422178e-1f) * fraction + 6.933686e-1f;
    } else {
        series = fraction * 1.54035215e-4f + 1.33907407e-3f;
        series = series * fraction + 9.61823749e-3f;
        series = series * fraction + 5.55035742e-2f;
        series = series * fraction + 2.40226498e-1f;
        series = series * fraction + 6.93147188e-1f;
    }
    return (struct exponential){(vec)((vec_bits)shifted << mantissa_bits), series * fraction};
}

/* For x from -127 to 128. */
INLINE vec power_of_two(vec x) {
    struct exponential parts = split_power_of_two(x, 0);
    return parts.power * (parts.excess + 1.0f);
}

INLINE vec exponential(vec x) {
    return power_of_two(clamp(x * LOG2_E, -127, 128));
}

/* For x up to 0. */
INLINE vec decay(vec x, int is_rough) {
    struct exponential parts = split_power_of_two(at_least(x * LOG2_E, splat(-127)), is_rough);
    return parts.power * parts.excess + parts.power;
}

/* e^x - 1, which keeps its precision near zero. For |x| up to 87. */
INLINE vec exponential_minus_one(vec x) {
    struct exponential parts = split_power_of_two(x * LOG2_E, 0);
    return parts.power * parts.excess + (parts.power - 1.0f);
}
