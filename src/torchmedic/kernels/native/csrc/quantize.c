#include "quantize.h"

#include <math.h>

#include "shapes.h"
#include "words.h"

#define SIGN_BIT 0x80000000u
/* Values that all lie closer together get the grid for this range, whose inverse is finite. */
static const double MIN_RANGE = 1e-30;

static uint32_t largest_integer(const struct layer *layer) {
    return layer->kernel == INT8_WEIGHTS ? UINT16_MAX : UINT8_MAX;
}

/* The balance comes first in the packed weight, filled up to whole vectors. */
INLINE vec load_balanced(const float *balance, const float *pixel, int64_t channel,
                         int64_t channels) {
    return load_up_to(pixel + channel, channels - channel) * load(balance + channel);
}

struct grid find_grid(const struct layer *layer, const float *values, int64_t pixels) {
    if (layer->kernel == BFLOAT16)
        return (struct grid){1, 1, 0};

    /* As signed integers, positive floats keep their order. As unsigned ones, negative floats come
     * after them, by size. A NaN is beyond the infinity of its sign, so it is never lost. */
    vec_bits highest = splat_bits(0), lowest = splat_bits(SIGN_BIT);
    int64_t channels = layer->in_channels;
    for (int64_t pixel = 0; pixel < pixels; pixel++, values += channels) {
        for (int64_t c = 0; c < channels; c += LANES) {
            vec_bits bits = (vec_bits)load_balanced(layer->weight, values, c, channels);
            highest = larger_signed(highest, bits);
            lowest = larger_unsigned(lowest, bits);
        }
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

INLINE void quantize_as(enum kernel kernel, const struct layer *layer, struct grid grid,
                        const float *source, int64_t pixels, uint8_t *target,
                        int64_t digit_stride) {
    const float *balance = layer->weight;
    int64_t channels = layer->in_channels, pixel_bytes = pixel_words(layer) * WORD;
    vec_bits largest = splat_bits(largest_integer(layer));
    for (int64_t pixel = 0; pixel < pixels; pixel++, target += pixel_bytes) {
        for (int64_t c = 0; c < channels; c += LANES) {
            vec x = splat(0);
            if (source)
                x = load_balanced(balance, source + pixel * channels, c, channels);
            if (kernel == BFLOAT16) {
                store_halves(target + 2 * c, round_to_bfloat16(x));
                continue;
            }
            /* Where both ends of the range are rounded outwards, it is one step too long. */
            vec_bits integers = round_to_integers(x * grid.inverse) + grid.zero;
            integers = smaller_unsigned(integers, largest);
            store_bytes(target + c, integers - INPUT_BIAS);
            if (kernel == INT8_WEIGHTS)
                store_bytes(target + digit_stride + c, (integers >> 8) - INPUT_BIAS);
        }
    }
}

void quantize_pixels(const struct layer *layer, struct grid grid, const float *source,
                     int64_t pixels, uint8_t *target, int64_t digit_stride) {
    if (layer->kernel == INT8)
        quantize_as(INT8, layer, grid, source, pixels, target, digit_stride);
    else if (layer->kernel == INT8_WEIGHTS)
        quantize_as(INT8_WEIGHTS, layer, grid, source, pixels, target, digit_stride);
    else
        quantize_as(BFLOAT16, layer, grid, source, pixels, target, digit_stride);
}
