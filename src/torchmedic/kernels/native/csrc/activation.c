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

/* GELU is x times the normal distribution function. That comes from the tail beyond |x|. */
#if LANES == 16
/* One vector holds a coefficient of 16 polynomials, each of which fits the tail around one multiple
 * of 0.4 at Chebyshev's nodes. The last is zero. This keeps the result within 7e-8. */
#define TAIL_TERMS 6
static const float TAIL[TAIL_TERMS][LANES] = {
    {-9.93857175e-5f, -6.44861357e-5f, 1.03158936e-5f, 5.85012058e-5f, 5.46646552e-5f,
     2.31192516e-5f, -2.89352943e-6f, -1.16550027e-5f, -9.42491806e-6f, -4.88603564e-6f,
     -1.87975297e-6f, -5.65755727e-7f, -1.36722306e-7f, -2.69335541e-8f, -4.36727010e-9f},
    {-2.05426386e-6f, -4.42049262e-4f, -5.78964711e-4f, -3.86419328e-4f, -8.48126583e-5f,
     1.13115719e-4f, 1.57149887e-4f, 1.14326525e-4f, 5.91988428e-5f, 2.36534397e-5f, 7.55015935e-6f,
     1.96134988e-6f, 4.19358827e-7f, 7.43500763e-8f, 1.09877210e-8f},
    {4.25598305e-3f, 3.29964724e-3f, 1.11245597e-3f, -9.11305484e-4f, -1.84568588e-3f,
     -1.72772130e-3f, -1.13706966e-3f, -5.77525760e-4f, -2.34978041e-4f, -7.80599439e-5f,
     -2.14105548e-5f, -4.88362593e-6f, -9.30899716e-7f, -1.48811637e-7f, -2.00022665e-8f},
    {-7.47550075e-8f, 1.17842518e-2f, 1.85398441e-2f, 1.86417364e-2f, 1.41980089e-2f,
     8.63874797e-3f, 4.29985113e-3f, 1.77307019e-3f, 6.10300223e-4f, 1.76204296e-4f, 4.28137537e-5f,
     8.77541152e-6f, 1.51992492e-6f, 2.22749364e-7f, 2.76496799e-8f},
    {-1.59576908e-1f, -1.47308052e-1f, -1.15876622e-1f, -7.76744261e-2f, -4.43683341e-2f,
     -2.15963870e-2f, -8.95781163e-3f, -3.16618010e-3f, -9.53635201e-4f, -2.44760857e-4f,
     -5.35321633e-5f, -9.97702318e-6f, -1.58453133e-6f, -2.14444427e-7f, -2.47310936e-8f},
    {5.00000000e-1f, 3.44578266e-1f, 2.11855412e-1f, 1.15069672e-1f, 5.47992885e-2f, 2.27501299e-2f,
     8.19753483e-3f, 2.55513028e-3f, 6.87138294e-4f, 1.59108909e-4f, 3.16714068e-5f, 5.41260442e-6f,
     7.93345009e-7f, 9.96480196e-8f, 1.07182654e-8f}};

INLINE vec gelu(vec x) {
    /* Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the low bits. */
    const float rounder = 12582912.0f, pieces_per_unit = 2.5f;
    vec distance = at_most((vec)((vec_bits)x & INT32_MAX), splat((LANES - 1) / pieces_per_unit));
    vec piece = distance * pieces_per_unit + rounder;
    vec offset = distance * pieces_per_unit - (piece - rounder);
    vec tail = _mm512_permutexvar_ps((__m512i)piece, load(TAIL[0]));
    UNROLL
    for (int term = 1; term < TAIL_TERMS; term++)
        tail = tail * offset + _mm512_permutexvar_ps((__m512i)piece, load(TAIL[term]));
    return at_least(x, splat(0)) - distance * tail;
}
#else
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
#endif

INLINE vec gelu_tanh(vec x) {
    const float sqrt_8_over_pi = 1.59576912f;
    return times_sigmoid(x, sqrt_8_over_pi * x * (x * x * 0.044715f + 1.0f));
}

/* Each function gets a loop of its own, so that its constants stay in registers. */
#define FOR_EACH_VALUE(result)                                                                     \
    for (int64_t row = 0; row < rows; row++) {                                                     \
        float *at = values + row * stride;                                                         \
        int64_t left = columns;                                                                    \
        for (; left >= LANES; left -= LANES, at += LANES) {                                        \
            vec x = load(at);                                                                      \
            store(at, result);                                                                     \
        }                                                                                          \
        if (left) {                                                                                \
            vec x = load_partial(at, left);                                                        \
            store_partial(at, result, left);                                                       \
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
