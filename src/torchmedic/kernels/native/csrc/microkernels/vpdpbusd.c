/* AVX-512 VNNI and AVX-VNNI: four products of an unsigned and a signed byte, added in 32 bits. */
#define ROWS 6
#define STEP_WORDS 1
#include "tile.h"

#if defined(__AVX512F__)
#define INSTRUCTION "vpdpbusd"
static int is_supported(void) {
    return extended_features(0).ecx >> 11 & 1;
}
#else
#define INSTRUCTION "%{vex%} vpdpbusd"
static int is_supported(void) {
    return extended_features(1).eax >> 4 & 1;
}
#endif

INLINE vec_bits dot(enum kernel kernel, vec_bits sums, vec_bits inputs, vec_bits weights) {
    vec_bits unsigned_bytes = kernel == INT4 ? weights : inputs;
    vec_bits signed_bytes = kernel == INT4 ? inputs : weights;
    __asm__(INSTRUCTION " %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sums;
}

MICROKERNEL(tm_vpdpbusd_int8, INT8)
MICROKERNEL(tm_vpdpbusd_int8_weights, INT8_WEIGHTS)
MICROKERNEL(tm_vpdpbusd_int4, INT4)
