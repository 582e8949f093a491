/* bfloat16 on any CPU: the numbers are widened to floats, which takes registers from the sums. */
#define ROWS 4
#define STEP_WORDS 1
#include "tile.h"

static int is_supported(void) {
    return 1;
}

INLINE vec_bits dot(enum kernel kernel, vec_bits sums, vec_bits inputs, vec_bits weights) {
    (void)kernel;
    vec partial = (vec)sums + (vec)(inputs & 0xffff0000) * (vec)(weights & 0xffff0000);
    return (vec_bits)(partial + (vec)(inputs << 16) * (vec)(weights << 16));
}

MICROKERNEL(tm_fma_bfloat16, BFLOAT16)
