/* Arm's BF16 extension: a matrix product of bfloat16 numbers, added to floats. */
#define INSTRUCTION ".arch armv8.2-a+bf16\nbfmmla %0.4s, %1.8h, %2.8h"
#include "mmla.h"

static int is_supported(void) {
    return (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
}

MICROKERNEL(tm_bfmmla_bfloat16, BFLOAT16)
