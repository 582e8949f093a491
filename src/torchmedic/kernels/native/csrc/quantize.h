/* Rounds a layer's input to the numbers that its product takes. quantization.py does the same in
 * torch, and the two must agree to the bit.
 *
 * Under INT8, each value times its channel's balance becomes an integer from 0 to 255. Under
 * INT8_WEIGHTS it has two digits of 7 or 8 bits, which are multiplied as two rows. Under INT4 it
 * goes from -127 to 127, in a `struct input_group`.
 */
#pragma once

#include "microkernel.h"
#include "shapes.h"

#define OVERRUN 128

/* value = scale * (integer - zero). A NaN or an infinity among the values makes `scale` a NaN. */
struct grid {
    float scale, inverse;
    uint32_t zero;
};

/* The finest grid that holds zero and all values of `pixels` consecutive pixels. */
struct grid find_grid(const struct layer *layer, const float *values, int64_t pixels);

/* Rounds `pixels` consecutive pixels, or writes zeros without a source. An integer's high digit
 * goes `digit_stride` bytes after its low one. Writes up to OVERRUN bytes beyond the last pixel. */
void quantize_pixels(const struct layer *layer, struct grid grid, const float *source,
                     int64_t pixels, uint8_t *target, int64_t digit_stride);

/* The digits of one integer. */
static inline int64_t digit_count(const struct layer *layer) {
    return layer->kernel == INT8_WEIGHTS ? 2 : 1;
}

/* The words that one digit of a pixel's channels fills. */
static inline int64_t pixel_words(const struct layer *layer) {
    if (layer->kernel == INT4)
        return divide_up(layer->in_channels, 2 * INT4_GROUP) * 2 * sizeof(struct input_group) /
               WORD;
    /* This is asked for each pixel, so it divides only by constants. */
    int64_t words = divide_up(layer->in_channels * (layer->kernel == BFLOAT16 ? 2 : 1), WORD);
    return layer->microkernel->step_words == 2 ? round_up(words, 2) : words;
}

/* The rows of a panel that a pixel is multiplied by. */
static inline int64_t weight_words(const struct layer *layer) {
    if (layer->kernel == INT4)
        return divide_up(layer->in_channels, 2 * INT4_GROUP) * INT4_BLOCK_WORDS;
    return pixel_words(layer);
}
