/* Arm's matrix instructions multiply two words of two rows by two words of two columns, and add to
 * the four sums. A microkernel's file names its INSTRUCTION, and includes this in place of tile.h.
 *
 * The weights are packed with each square of two columns by two words transposed. Of four columns,
 * a step's first word then holds the even ones, and its second the odd ones.
 */
#pragma once

#define ROWS 6
#define STEP_WORDS 2
#define HAS_OWN_STEP
#define ROWS_IN_PAIRS
#include <sys/auxv.h>

#include "tile.h"

/* Of a pair of rows, the first's place has both rows' even columns, and the second's the odd.
 * `volatile` keeps the compiler from loading all the weights first, which takes too many registers.
 */
INLINE void add_step(struct step step, tile sums) {
    int rows = step.rows, vectors = step.vectors;
    uint8x16_t pairs[ROWS / 2];
    UNROLL
    for (int row = 0; row < rows; row += 2) {
        const uint8_t *first = step.inputs[row], *second = step.inputs[row + 1];
        pairs[row / 2] = vcombine_u8(vld1_u8(first + step.offset), vld1_u8(second + step.offset));
    }
    UNROLL
    for (int v = 0; v < vectors; v++) {
        UNROLL
        for (int row = 0; row < rows; row++)
            __asm__ volatile(INSTRUCTION
                             : "+w"(sums[row][v])
                             : "w"(pairs[row / 2]), "w"(step_weights(step, row % 2, v)));
    }
}

INLINE void finish_sums(struct step step, tile sums) {
    UNROLL
    for (int row = 0; row < step.rows; row += 2) {
        UNROLL
        for (int v = 0; v < step.vectors; v++) {
            vec_bits even = sums[row][v], odd = sums[row + 1][v];
            sums[row][v] = vzip1q_u32(even, odd);
            sums[row + 1][v] = vzip2q_u32(even, odd);
        }
    }
}
