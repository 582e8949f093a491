/* Any Arm CPU: products of signed bytes in 16 bits. Two are at most 2 * 128 * 127, which fits. */
#define ROWS 4
#define STEP_WORDS 1
#include "tile.h"

static int is_supported(void) {
    return 1;
}

INLINE vec_bits dot(enum kernel kernel, vec_bits sums, vec_bits inputs, vec_bits weights) {
    (void)kernel;
    int8x16_t a = (int8x16_t)inputs, b = (int8x16_t)weights;
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (vec_bits)vpadalq_s16((int32x4_t)sums, pairs);
}

MICROKERNEL(tm_smull_int8, INT8)
MICROKERNEL(tm_smull_int8_weights, INT8_WEIGHTS)
MICROKERNEL(tm_smull_int4, INT4)
