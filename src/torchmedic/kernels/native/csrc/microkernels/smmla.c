/* Arm's i8mm extension: a matrix product of signed bytes, added in 32 bits. */
#define INSTRUCTION ".arch armv8.2-a+i8mm\nsmmla %0.4s, %1.16b, %2.16b"
#include "mmla.h"

static int is_supported(void) {
    return (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
}

MICROKERNEL(tm_smmla_int8, INT8)
MICROKERNEL(tm_smmla_int8_weights, INT8_WEIGHTS)
MICROKERNEL(tm_smmla_int4, INT4)
