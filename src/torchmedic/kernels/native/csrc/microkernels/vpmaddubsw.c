/* AVX2, and AVX-512 without VNNI: two products of an unsigned and a signed byte, added in 16 bits.
 *
 * That would saturate on full bytes. So each precision keeps its sums within 16 bits:
 * - INT8 adds four products there, from the same half of two words. quantization.py scales the
 *   weights so that those of one sign add up to at most 128, and 128 * 255 fits.
 * - INT8_WEIGHTS keeps its weights whole, and has digits of 7 bits. 2 * 127 * 127 fits.
 * - INT4 adds half of a group's products there. 16 * 15 * 127 fits.
 */
#define ROWS 4
#define STEP_WORDS 2
#define DIGIT_BITS 7
#define HAS_OWN_STEP
#include "tile.h"

static int is_supported(void) {
    return 1;
}

INLINE x86_ints multiply_pairs(vec_bits unsigned_bytes, vec_bits signed_bytes) {
    return X86(maddubs_epi16)((x86_ints)unsigned_bytes, (x86_ints)signed_bytes);
}

INLINE vec_bits add_halves(x86_ints halves) {
    return (vec_bits)X86(madd_epi16)(halves, X86(set1_epi16)(1));
}

/* Left to itself, the compiler makes all the products first, and runs out of registers. */
INLINE vec_bits in_register(vec_bits sums) {
    __asm__ volatile("" : "+v"(sums));
    return sums;
}

INLINE vec_bits dot(enum kernel kernel, vec_bits sums, vec_bits inputs, vec_bits weights) {
    if (kernel == INT4)
        return in_register(
            (vec_bits)X86(add_epi16)((x86_ints)sums, multiply_pairs(weights, inputs)));
    return in_register(sums + add_halves(multiply_pairs(inputs, weights)));
}

INLINE void add_step(struct step step, tile sums) {
    if (step.kernel != INT8)
        return add_dots(dot, step, sums);
    UNROLL
    for (int row = 0; row < step.rows; row++) {
        vec_bits first = step_input(step, 0, row), second = step_input(step, 1, row);
        UNROLL
        for (int v = 0; v < step.vectors; v++) {
            x86_ints halves = X86(add_epi16)(multiply_pairs(first, step_weights(step, 0, v)),
                                             multiply_pairs(second, step_weights(step, 1, v)));
            sums[row][v] = in_register(sums[row][v] + add_halves(halves));
        }
    }
}

INLINE void finish_sums(struct step step, tile sums) {
    int rows = step.rows, vectors = step.vectors;
    if (step.kernel != INT4)
        return;
    FOR_EACH_SUM (row, v)
        sums[row][v] = add_halves((x86_ints)sums[row][v]);
}

MICROKERNEL(tm_vpmaddubsw_int8, INT8)
MICROKERNEL(tm_vpmaddubsw_int8_weights, INT8_WEIGHTS)
MICROKERNEL(tm_vpmaddubsw_int4, INT4)
