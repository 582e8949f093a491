#include "quantize.h"

#include <math.h>

#include "lanes.h"
#include "shapes.h"
#include "words.h"

/* The values whose bytes fill one vector. */
#define GROUP_VECTORS 4
#define GROUP (GROUP_VECTORS * LANES)
#define SIGN_BIT 0x80000000u
/* Values that all lie closer together get the grid for this range, whose inverse is finite. */
static const double MIN_RANGE = 1e-30;

static uint32_t largest_integer(const struct layer *layer) {
    if (layer->kernel == INT8_WEIGHTS)
        return (1u << 2 * layer->microkernel->digit_bits) - 1;
    return UINT8_MAX;
}

/* The next GROUP channels times their balance. Beyond `count` channels there are zeros. */
INLINE void load_group(vec group[GROUP_VECTORS], const float *source, const float *balance,
                       int64_t count) {
    UNROLL
    for (int v = 0; v < GROUP_VECTORS; v++) {
        int64_t c = v * LANES;
        group[v] = splat(0);
        if (c < count)
            group[v] = load_up_to(source + c, count - c) * load(balance + c);
    }
}

/* As signed integers, positive floats keep their order. As unsigned ones, negative floats come
 * after them, by size. A NaN is beyond the infinity of its sign, so it is never lost. */
INLINE void widen_range(vec_bits *lowest, vec_bits *highest, const float *source,
                        const float *balance, int64_t count) {
    vec group[GROUP_VECTORS];
    load_group(group, source, balance, count);
    vec_bits a = (vec_bits)group[0], b = (vec_bits)group[1];
    vec_bits c = (vec_bits)group[2], d = (vec_bits)group[3];
    *lowest =
        larger_unsigned(*lowest, larger_unsigned(larger_unsigned(a, b), larger_unsigned(c, d)));
    *highest = larger_signed(*highest, larger_signed(larger_signed(a, b), larger_signed(c, d)));
}

struct grid find_grid(const struct layer *layer, const float *values, int64_t pixels) {
    if (layer->kernel == BFLOAT16 || layer->kernel == INT4)
        return (struct grid){1, 1, 0};

    vec_bits lowest = splat_bits(SIGN_BIT), highest = splat_bits(0);
    const float *balance = layer->weight;
    int64_t channels = layer->in_channels;
    for (int64_t pixel = 0; pixel < pixels; pixel++, values += channels) {
        int64_t c = 0;
        for (; c + GROUP <= channels; c += GROUP)
            widen_range(&lowest, &highest, values + c, balance + c, GROUP);
        if (c < channels)
            widen_range(&lowest, &highest, values + c, balance + c, channels - c);
    }
    UNROLL
    for (int turn = LANES / 2; turn > 0; turn /= 2) {
        highest = larger_signed(highest, (vec_bits)exchange_lanes((vec)highest, turn));
        lowest = larger_unsigned(lowest, (vec_bits)exchange_lanes((vec)lowest, turn));
    }

    float low = ((vec)lowest)[0], high = ((vec)highest)[0];
    double range = (double)high - low, steps = largest_integer(layer);
    if (!isfinite(range))
        return (struct grid){NAN, 0, 0};
    if (range < MIN_RANGE)
        range = MIN_RANGE;
    float inverse = (float)(steps / range);
    uint32_t zero = round_to_integers(splat(-low * inverse))[0];
    return (struct grid){(float)(range / steps), inverse, zero};
}

/* To the nearest, and ties to even. As on a grid, an infinity becomes a NaN. */
INLINE vec_bits round_to_bfloat16(vec x) {
    const uint32_t quiet_nan = 0x7fc0;
    vec_bits bits = (vec_bits)x, is_nan = (vec_bits)(x * 0.0f != 0.0f);
    vec_bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (rounded & ~is_nan) | (quiet_nan & is_nan);
}

/* Where both ends of a range are rounded outwards, it is one step too long. That is cut off. */
INLINE void quantize_group(enum kernel kernel, int digit_bits, struct grid grid,
                           const float *source, const float *balance, int64_t count,
                           uint8_t *target, int64_t digit_stride) {
    vec group[GROUP_VECTORS];
    vec_bits rounded[GROUP_VECTORS];
    load_group(group, source, balance, count);
    UNROLL
    for (int v = 0; v < GROUP_VECTORS; v++) {
        if (kernel == BFLOAT16)
            rounded[v] = round_to_bfloat16(group[v]);
        else
            rounded[v] = round_to_integers(group[v] * grid.inverse) + grid.zero;
        if (kernel == INT8_WEIGHTS) /* The smaller of two is the inverse of the larger inverse. */
            rounded[v] = ~larger_unsigned(~rounded[v], splat_bits(~0u << 2 * digit_bits));
    }
    vec_bits first = pack_halves(rounded[0], rounded[1]);
    vec_bits second = pack_halves(rounded[2], rounded[3]);
    const uint32_t bias = INPUT_BIAS * 0x01010101u;
    if (kernel == BFLOAT16) {
        store_words(target, first);
        store_words(target + sizeof first, second);
    } else if (kernel == INT8) {
        store_words(target, pack_bytes(first, second) ^ bias);
    } else {
        uint32_t digit = ((1u << digit_bits) - 1) * 0x00010001;
        store_words(target, pack_bytes(first & digit, second & digit) ^ bias);
        first = first >> digit_bits & digit, second = second >> digit_bits & digit;
        store_words(target + digit_stride, pack_bytes(first, second) ^ bias);
    }
}

INLINE void quantize_as(enum kernel kernel, const struct layer *layer, struct grid grid,
                        const float *source, int64_t pixels, uint8_t *target,
                        int64_t digit_stride) {
    const float *balance = layer->weight;
    int64_t channels = layer->in_channels, pixel_bytes = pixel_words(layer) * WORD;
    int digit_bits = (int)layer->microkernel->digit_bits;
    int64_t value_bytes = kernel == BFLOAT16 ? 2 : 1;
    for (int64_t pixel = 0; pixel < pixels; pixel++, target += pixel_bytes) {
        for (int64_t c = 0; c < channels; c += GROUP) {
            uint8_t *bytes = target + c * value_bytes;
            if (!source) {
                quantize_group(kernel, digit_bits, grid, NULL, NULL, 0, bytes, digit_stride);
                continue;
            }
            const float *values = source + pixel * channels + c;
            if (c + GROUP <= channels)
                quantize_group(kernel, digit_bits, grid, values, balance + c, GROUP, bytes,
                               digit_stride);
            else
                quantize_group(kernel, digit_bits, grid, values, balance + c, channels - c, bytes,
                               digit_stride);
        }
    }
}

/* The largest of a group becomes 127 or -127. Beyond `count` channels there are zeros. */
INLINE void quantize_int4_group(const float *source, const float *balance, int64_t count,
                                struct input_group *target) {
    enum { VECTORS = INT4_GROUP / LANES };
    vec values[VECTORS];
    vec_bits largest = (vec_bits)splat((float)MIN_RANGE);
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
        int64_t c = v * LANES;
        values[v] = c < count ? load_up_to(source + c, count - c) * load(balance + c) : splat(0);
        largest = larger_signed(largest, (vec_bits)values[v] & ~SIGN_BIT);
    }
    UNROLL
    for (int turn = LANES / 2; turn > 0; turn /= 2)
        largest = larger_signed(largest, (vec_bits)exchange_lanes((vec)largest, turn));
    float size = ((vec)largest)[0], inverse = INT8_MAX / size;

    vec_bits integers[VECTORS + GROUP_VECTORS] = {0};
    vec sum = splat(0);
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
        integers[v] = round_to_integers(values[v] * inverse);
        sum += __builtin_convertvector((vec_ints)integers[v], vec);
        integers[v] &= UINT8_MAX;
    }
    UNROLL
    for (int v = 0; v < VECTORS; v += GROUP_VECTORS) {
        vec_bits bytes = pack_bytes(pack_halves(integers[v], integers[v + 1]),
                                    pack_halves(integers[v + 2], integers[v + 3]));
        memcpy(target->integers + v * LANES, &bytes, min(sizeof bytes, INT4_GROUP));
    }
    target->scale = isfinite(size) ? size / INT8_MAX : NAN;
    target->offset = isfinite(size) ? -INT4_ZERO * (int32_t)sum_of_lanes(sum)[0] : 0;
}

/* INT4 is for linear layers, whose pixels come one at a time. */
static void quantize_int4(const struct layer *layer, const float *source,
                          struct input_group *target) {
    int64_t channels = layer->in_channels, c = 0;
    for (; c + INT4_GROUP <= channels; c += INT4_GROUP)
        quantize_int4_group(source + c, layer->weight + c, INT4_GROUP, target++);
    for (; c < round_up(channels, 2 * INT4_GROUP); c += INT4_GROUP)
        quantize_int4_group(source + c, layer->weight + c, channels - c, target++);
}

void quantize_pixels(const struct layer *layer, struct grid grid, const float *source,
                     int64_t pixels, uint8_t *target, int64_t digit_stride) {
    if (layer->kernel == INT4)
        quantize_int4(layer, source, (struct input_group *)target);
    else if (layer->kernel == INT8)
        quantize_as(INT8, layer, grid, source, pixels, target, digit_stride);
    else if (layer->kernel == INT8_WEIGHTS)
        quantize_as(INT8_WEIGHTS, layer, grid, source, pixels, target, digit_stride);
    else
        quantize_as(BFLOAT16, layer, grid, source, pixels, target, digit_stride);
}
