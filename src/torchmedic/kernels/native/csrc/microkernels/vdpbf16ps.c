/* AVX-512 BF16: two products of bfloat16 numbers, added to a float. */
#define ROWS 6
#define STEP_WORDS 1
#include "tile.h"

static int is_supported(void) {
    return extended_features(1).eax >> 5 & 1;
}

INLINE vec_bits dot(enum kernel kernel, vec_bits sums, vec_bits inputs, vec_bits weights) {
    (void)kernel;
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
    return sums;
}

MICROKERNEL(tm_vdpbf16ps_bfloat16, BFLOAT16)
