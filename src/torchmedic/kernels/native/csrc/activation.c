#include "activation.h"

#include "exponential.h"

INLINE vec times_sigmoid(vec factor, vec x) {
    return factor / (exponential(-x) + 1.0f);
}

INLINE vec hard_sigmoid(vec x) {
    return clamp(x + 3.0f, 0, 6) * (1.0f / 6);
}

INLINE vec hyperbolic_tangent(vec x) {
    /* Beyond 10 the result rounds to 1. */
    vec grown = exponential_minus_one(2.0f * clamp(x, -10, 10));
    return grown / (grown + 2.0f);
}

/* The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, good to 7.5e-8. */
INLINE vec gelu(vec x) {
    const float density_at_zero = 0.398942280f;
    /* Beyond 10 the tail is negligible, and it would soon be a slow subnormal number. */
    vec distance = at_most(at_least(x, -x), splat(10));
    vec t = 1.0f / (distance * 0.2316419f + 1.0f);
    vec series = t * 1.330274429f - 1.821255978f;
    series = series * t + 1.781477937f;
    series = series * t - 0.356563782f;
    series = series * t + 0.319381530f;
    vec tail = series * t * density_at_zero * exponential(distance * distance * -0.5f);
    return at_least(x, splat(0)) - distance * tail;
}

INLINE vec gelu_tanh(vec x) {
    const float sqrt_8_over_pi = 1.59576912f;
    return times_sigmoid(x, sqrt_8_over_pi * x * (x * x * 0.044715f + 1.0f));
}

INLINE vec evaluate(int32_t kind, float slope, vec x) {
    switch (kind) {
    case LEAKY_RELU:
        return at_least(x, splat(0)) + slope * at_most(x, splat(0));
    case SILU:
        return times_sigmoid(x, x);
    case GELU:
        return gelu(x);
    case GELU_TANH:
        return gelu_tanh(x);
    case HARDSWISH:
        return x * hard_sigmoid(x);
    case HARDSIGMOID:
        return hard_sigmoid(x);
    case SIGMOID:
        return times_sigmoid(splat(1), x);
    case TANH:
        return hyperbolic_tangent(x);
    default:
        return x;
    }
}

void apply_function(const struct activation *activation, float *values, int64_t rows,
                    int64_t columns, int64_t stride) {
    int32_t kind = activation->kind;
    float slope = activation->slope;
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = 0; column < columns; column += LANES) {
            float *at = values + row * stride + column;
            int64_t left = columns - column;
            store_up_to(at, evaluate(kind, slope, load_up_to(at, left)), left);
        }
    }
}
