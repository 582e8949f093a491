/* Arm's dot product extension: four products of signed bytes, added in 32 bits. */
#define ROWS 6
#define STEP_WORDS 1
#include <sys/auxv.h>

#include "tile.h"

static int is_supported(void) {
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
}

INLINE vec_bits dot(enum kernel kernel, vec_bits sums, vec_bits inputs, vec_bits weights) {
    (void)kernel;
    __asm__(".arch armv8.2-a+dotprod\n"
            "sdot %0.4s, %1.16b, %2.4b[0]"
            : "+w"(sums)
            : "w"(weights), "w"(inputs[0]));
    return sums;
}

MICROKERNEL(tm_sdot_int8, INT8)
MICROKERNEL(tm_sdot_int8_weights, INT8_WEIGHTS)
MICROKERNEL(tm_sdot_int4, INT4)
