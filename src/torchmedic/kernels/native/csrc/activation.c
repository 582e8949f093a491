#include "activation.h"

#include <math.h>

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

/* x times the normal distribution function, from that distribution's tail beyond |x|. */
INLINE vec gelu(vec x) {
    /* Beyond 9 the tail is negligible, and it would soon be a slow subnormal number. */
    vec distance = at_most(at_least(x, -x), splat(9));
    /* A minimax fit of the tail's base-2 logarithm, which keeps the result within 7e-8. */
    vec series = distance * 6.4674626e-6f - 3.61852448e-5f;
    series = series * distance - 4.79460242e-4f;
    series = series * distance + 7.47753544e-3f;
    series = series * distance - 5.27529243e-2f;
    series = series * distance - 4.59136267e-1f;
    series = series * distance - 1.15111166f;
    vec tail = power_of_two(series * distance - 1.0f);
    return at_least(x, splat(0)) - distance * tail;
}

INLINE vec gelu_tanh(vec x) {
    const float sqrt_8_over_pi = 1.59576912f;
    return times_sigmoid(x, sqrt_8_over_pi * x * (x * x * 0.044715f + 1.0f));
}

/* Each function gets a loop of its own, so that its constants stay in registers. */
#define FOR_EACH_VALUE(result)                                                                     \
    for (int64_t row = 0; row < rows; row++) {                                                     \
        for (int64_t column = 0; column < columns; column += LANES) {                              \
            float *at = values + row * stride + column;                                            \
            vec x = load_up_to(at, columns - column);                                              \
            store_up_to(at, result, columns - column);                                             \
        }                                                                                          \
    }

void apply_function(const struct activation *activation, float *values, int64_t rows,
                    int64_t columns, int64_t stride) {
    float slope = activation->slope;
    switch (activation->kind) {
    case LEAKY_RELU:
        FOR_EACH_VALUE(at_least(x, splat(0)) + slope * at_most(x, splat(0)));
        break;
    case SILU:
        FOR_EACH_VALUE(times_sigmoid(x, x));
        break;
    case GELU:
        FOR_EACH_VALUE(gelu(x));
        break;
    case GELU_TANH:
        FOR_EACH_VALUE(gelu_tanh(x));
        break;
    case HARDSWISH:
        FOR_EACH_VALUE(x * hard_sigmoid(x));
        break;
    case HARDSIGMOID:
        FOR_EACH_VALUE(hard_sigmoid(x));
        break;
    case SIGMOID:
        FOR_EACH_VALUE(times_sigmoid(splat(1), x));
        break;
    case TANH:
        FOR_EACH_VALUE(hyperbolic_tangent(x));
        break;
    }
}

void activate(const struct activation *activation, float *values, int64_t rows, int64_t columns,
              int64_t stride) {
    if (activation && activation->kind == CLAMP) {
        if (activation->low == -INFINITY && activation->high == INFINITY)
            return;
        FOR_EACH_VALUE(clamp(x, activation->low, activation->high));
    } else if (activation) {
        apply_function(activation, values, rows, columns, stride);
    }
}
