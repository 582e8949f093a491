/* The loops that all microkernels share. A few rows by one panel are summed in registers.
 *
 * A microkernel's file defines ROWS and STEP_WORDS, as in `struct microkernel`, and includes this.
 * It then defines `is_supported` and `dot`, and names what it computes with MICROKERNEL. With
 * HAS_OWN_STEP, it defines `add_step` and `finish_sums` in place of `dot`.
 */
#pragma once

#include "../microkernel.h"
#include "../words.h"

#if !defined(DIGIT_BITS)
#define DIGIT_BITS 8
#endif

typedef vec_bits tile[ROWS][PANEL_VECTORS];

/* STEP_WORDS words of each input row, and as many rows of the panel. */
struct step {
    enum kernel kernel;
    int rows, vectors;
    const uint8_t *const *inputs;
    int64_t offset;
    const float *weights;
    int group; /* Within its block, under INT4. */
};

/* Whether this CPU has the instructions. */
static int is_supported(void);
/* Adds the step's products to `sums`, which start as zeros and may be in any form. */
INLINE void add_step(struct step step, tile sums);
/* Brings `sums` to one number of 32 bits for each row and column. */
INLINE void finish_sums(struct step step, tile sums);

#if defined(__AVX2__)
#include <cpuid.h>

/* The CPU itself is asked, since /proc/cpuinfo does not know what an emulator such as Valgrind
 * lacks. The library in use shows that the system saves registers of this width. */
struct features {
    unsigned eax, ebx, ecx, edx;
};

static inline struct features extended_features(unsigned subleaf) {
    struct features found = {0};
    __get_cpuid_count(7, subleaf, &found.eax, &found.ebx, &found.ecx, &found.edx);
    return found;
}
#endif

INLINE vec_bits step_weights(struct step step, int word, int v) {
    vec_bits weights = (vec_bits)load(step.weights + (word * step.vectors + v) * LANES);
    return step.kernel == INT4 ? weights >> 4 * step.group & 0x0f0f0f0f : weights;
}

/* In every lane. */
INLINE vec_bits step_input(struct step step, int word, int row) {
    return load_repeated(step.inputs[row] + step.offset + word * WORD);
}

/* Adds to each lane the products within that lane's words. */
typedef vec_bits dot_function(enum kernel kernel, vec_bits sums, vec_bits inputs, vec_bits weights);

INLINE void add_dots(dot_function *add_dot, struct step step, tile sums) {
    UNROLL
    for (int word = 0; word < STEP_WORDS; word++) {
        vec_bits weights[PANEL_VECTORS];
        UNROLL
        for (int v = 0; v < step.vectors; v++)
            weights[v] = step_weights(step, word, v);
        UNROLL
        for (int row = 0; row < step.rows; row++) {
            vec_bits inputs = step_input(step, word, row);
            UNROLL
            for (int v = 0; v < step.vectors; v++)
                sums[row][v] = add_dot(step.kernel, sums[row][v], inputs, weights[v]);
        }
    }
}

#if !defined(HAS_OWN_STEP)
INLINE dot_function dot;

INLINE void add_step(struct step step, tile sums) {
    add_dots(dot, step, sums);
}

INLINE void finish_sums(struct step step, tile sums) {
    (void)step, (void)sums;
}
#endif

/* For a step that takes `bytes` of the panel, and moves `ahead` on by `pace`. */
INLINE void fetch_ahead(int streams, int bytes, uintptr_t *ahead, uintptr_t pace) {
    if (streams) {
        UNROLL
        for (int byte = 0; byte < bytes; byte += CACHE_LINE)
            prefetch_for_now(*ahead + byte);
    } else {
        prefetch(*ahead);
    }
    *ahead += pace;
}

INLINE void sum_words(struct step step, struct pass *pass) {
    int rows = step.rows, vectors = step.vectors, streams = pass->streams;
    uintptr_t ahead = pass->ahead, pace = pass->pace;
    const struct walk *walk = pass->walk;
    tile sums;
    FOR_EACH_SUM (row, v)
        sums[row][v] = splat_bits(0);
    for (int64_t line = 0; line < walk->lines; line++) {
        for (int64_t run = 0; run < walk->runs; run++) {
            step.offset = line * walk->line_stride + run * walk->run_stride;
            int64_t end = step.offset + walk->words * WORD;
            do {
                fetch_ahead(streams, STEP_WORDS * vectors * sizeof(vec), &ahead, STEP_WORDS * pace);
                add_step(step, sums);
                step.weights += STEP_WORDS * vectors * LANES;
                step.offset += STEP_WORDS * WORD;
            } while (step.offset < end);
        }
    }
    finish_sums(step, sums);
    pass->ahead = ahead;
    FOR_EACH_SUM (row, v)
        pass->sums[row][v] = sums[row][v];
}

/* Sums one group in integers, and adds that to the pass's floats. `step` is its block's first. */
INLINE void add_group(struct step step, int group, struct pass *pass, uintptr_t *ahead) {
    int rows = step.rows, vectors = step.vectors;
    int64_t start = step.offset + group * sizeof(struct input_group);
    tile sums;
    FOR_EACH_SUM (row, v)
        sums[row][v] = splat_bits(0);
    step.group = group;
    for (int word = 0; word < INT4_GROUP / WORD; word += STEP_WORDS) {
        step.offset = start + word * WORD;
        /* Both groups read these weights, so each fetches half. */
        fetch_ahead(pass->streams, STEP_WORDS * vectors * sizeof(vec) / 2, ahead,
                    (STEP_WORDS * pass->pace + 1) / 2);
        add_step(step, sums);
        step.weights += STEP_WORDS * vectors * LANES;
    }
    finish_sums(step, sums);
    FOR_EACH_SUM (row, v) {
        const struct input_group *input = (const void *)(step.inputs[row] + start);
        vec_bits both = (vec_bits)load(step.weights + v * LANES);
        vec scales = (vec)(group == 0 ? both << 16 : both & 0xffff0000) * input->scale;
        vec sum = __builtin_convertvector((vec_ints)(sums[row][v] + (uint32_t)input->offset), vec);
        pass->sums[row][v] = (vec_bits)((vec)pass->sums[row][v] + sum * scales);
    }
}

INLINE void sum_groups(struct step step, struct pass *pass) {
    int rows = step.rows, vectors = step.vectors;
    uintptr_t ahead = pass->ahead;
    FOR_EACH_SUM (row, v)
        pass->sums[row][v] = splat_bits(0);
    for (int64_t word = 0; word < pass->walk->words; word += INT4_BLOCK_WORDS) {
        add_group(step, 0, pass, &ahead);
        fetch_ahead(pass->streams, vectors * sizeof(vec), &ahead, pass->pace);
        add_group(step, 1, pass, &ahead);
        step.weights += INT4_BLOCK_WORDS * vectors * LANES;
        step.offset += 2 * sizeof(struct input_group);
    }
    pass->ahead = ahead;
}

INLINE void sum_tile(enum kernel kernel, int rows, int vectors, struct pass *pass) {
#if defined(ROWS_IN_PAIRS)
    rows += rows % 2;
#endif
    const uint8_t *inputs[ROWS];
    UNROLL
    for (int row = 0; row < rows; row++)
        inputs[row] = pass->rows[row];
    struct step step = {kernel, rows, vectors, inputs, .weights = pass->panel};
    if (kernel == INT4)
        sum_groups(step, pass);
    else
        sum_words(step, pass);
}

/* Only a layer's last panel is narrow, so that is compiled for one number of rows. */
INLINE void sum_pass(enum kernel kernel, struct pass *pass) {
    int64_t vectors = divide_up(pass->columns, LANES);
    if (vectors == 1)
        sum_tile(kernel, ROWS, 1, pass);
#if PANEL_VECTORS == 4
    else if (vectors == 2)
        sum_tile(kernel, ROWS, 2, pass);
    else if (vectors == 3)
        sum_tile(kernel, ROWS, 3, pass);
#endif
    else if (pass->count == 1)
        sum_tile(kernel, 1, PANEL_VECTORS, pass);
    else if (pass->count == 2)
        sum_tile(kernel, 2, PANEL_VECTORS, pass);
    else if (pass->count <= 4 || ROWS == 4)
        sum_tile(kernel, 4, PANEL_VECTORS, pass);
    else
        sum_tile(kernel, ROWS, PANEL_VECTORS, pass);
}

/* Exports a function that gives the microkernel for `kernel`, or NULL where this CPU cannot run it.
 * library.py looks for `name` as tm_FILE_PRECISION. */
#define MICROKERNEL(name, kernel)                                                                  \
    static void name##_sum(struct pass *pass) {                                                    \
        sum_pass(kernel, pass);                                                                    \
    }                                                                                              \
    EXPORT const struct microkernel *name(void) {                                                  \
        static const struct microkernel record = {name##_sum, ROWS, STEP_WORDS, DIGIT_BITS};       \
        return is_supported() ? &record : NULL;                                                    \
    }
