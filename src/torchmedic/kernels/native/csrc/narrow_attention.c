/* Attention whose two products take bfloat16, for a model that is quantised. Sums are float32.
 *
 * A word holds two numbers that lie LANES apart along the dimension that is summed, so that two
 * vectors become one without a shuffle.
 */
#include <float.h>
#include <math.h>

#include "attention.h"
#include "half.h"
#include "microkernel.h"
#include "softmax.h"
#include "words.h"

/* The places in scratch memory. The panels of the keys come first. */
struct parts {
    int64_t depth_words, key_words, score_stride;
    int64_t values, rows, scores, end;
};

static struct parts parts_of(const struct attention *a) {
    struct parts p = {.depth_words = divide_up(a->depth, 2 * LANES) * LANES,
                      .key_words = divide_up(a->keys, 2 * LANES) * LANES};
    p.score_stride = spread_stride(2 * p.key_words);
    p.values = spread_stride(round_up(a->keys, LANES) * p.depth_words);
    p.rows = p.values + spread_stride(round_up(a->depth, LANES) * p.key_words);
    p.scores = p.rows + PANEL * p.depth_words;
    p.end = p.scores + REGISTER_ROWS * p.score_stride;
    return p;
}

int64_t narrow_scratch_floats(const struct attention *a) {
    return parts_of(a).end;
}

/* Ties round away from zero. The NaNs that arithmetic makes stay NaNs. */
INLINE vec as_words(vec low, vec high) {
    const uint32_t half_step = 0x8000;
    return (vec)(((vec_bits)low + half_step) >> 16 | (((vec_bits)high + half_step) & 0xffff0000));
}

INLINE vec load_or_zeros(int type, const char *row, int64_t column, int64_t columns) {
    const char *source = row + column * element_bytes(type);
    return column < columns ? load_as_float(type, source, columns - column) : splat(0);
}

static void pack_rows(const struct heads *tensor, struct place head, int64_t first, int64_t rows,
                      int64_t depth, float *words) {
    int type = (int)tensor->type;
    for (int64_t row = first; row < first + rows; row++) {
        const char *source = row_of(tensor, head, row);
        for (int64_t c = 0; c < depth; c += 2 * LANES, words += LANES)
            store(words, as_words(load_or_zeros(type, source, c, depth),
                                  load_or_zeros(type, source, c + LANES, depth)));
    }
}

void pack_narrow(const struct attention *a, struct place head, float *scratch) {
    struct parts parts = parts_of(a);
    for (int64_t first = 0; first < a->keys; first += PANEL) {
        int64_t keys = min(PANEL, a->keys - first), words = parts.depth_words;
        pack_rows(&a->key, head, first, keys, a->depth, scratch + parts.rows);
        pack_transposed(scratch + first * words, scratch + parts.rows, words, keys, words);
    }
    float *panels = scratch + parts.values;
    int type = (int)a->value.type;
    for (int64_t first = 0; first < a->depth; first += PANEL) {
        int64_t end = min(first + PANEL, a->depth);
        for (int64_t word = 0; word < parts.key_words; word++) {
            int64_t key = word + word / LANES * LANES, other = key + LANES;
            const char *low = row_of(&a->value, head, min(key, a->keys - 1));
            const char *high = row_of(&a->value, head, min(other, a->keys - 1));
            for (int64_t c = first; c < end; c += LANES, panels += LANES)
                store(panels, as_words(load_or_zeros(type, low, c, key < a->keys ? end : 0),
                                       load_or_zeros(type, high, c, other < a->keys ? end : 0)));
        }
    }
}

/* These rows of the next head, which has mostly left the second-level cache since it was made. */
INLINE void prefetch_rows(const struct heads *tensor, struct place head, int64_t first, int64_t end,
                          int64_t depth) {
    int64_t bytes = element_bytes((int)tensor->type);
    for (int64_t row = first; row < end; row++) {
        uintptr_t start = (uintptr_t)row_of(tensor, head, row) + tensor->head_stride * bytes;
        for (int64_t byte = 0; byte < depth * bytes; byte += CACHE_LINE)
            prefetch(start + byte);
    }
}

static void start_pass(struct pass *pass, const struct walk *walk, const float *words,
                       int64_t stride, int64_t rows) {
    for (int64_t row = 0; row < REGISTER_ROWS; row++)
        pass->rows[row] = (const uint8_t *)(words + min(row, rows - 1) * stride);
    pass->count = rows;
    pass->walk = walk;
    pass->ahead = (uintptr_t)words;
    pass->pace = pass->streams = 0;
}

/* Of one query and one panel. Returns the largest of each lane. */
INLINE vec write_scores(float *scores, const vec_bits *sums, int64_t count, int64_t visible,
                        float scale, const float *mask) {
    vec largest = splat(-INFINITY);
    UNROLL
    for (int64_t i = 0; i < PANEL; i += LANES) {
        if (i >= count)
            break;
        vec score = store_score(scores, (vec)sums[i / LANES], i, count, visible, scale, mask);
        largest = at_least(largest, score);
    }
    return largest;
}

/* The scores become their weights, as words. Returns the sum of those. */
INLINE vec weigh(float *scores, int64_t count, vec shift) {
    vec sum = splat(0);
    for (int64_t i = 0; i < count; i += 2 * LANES) {
        vec low = decay(load(scores + i) - shift, 1);
        vec high = i + LANES < count ? decay(load(scores + i + LANES) - shift, 1) : splat(0);
        store(scores + i / 2, as_words(low, high));
        sum += low + high;
    }
    return sum;
}

/* As many queries as the microkernel takes at once. */
static void attend_rows(const struct attention *a, const struct parts *parts, struct place head,
                        int64_t first, int64_t rows, struct span keys, float *scratch) {
    float *queries = scratch + parts->rows, *scores = scratch + parts->scores;
    int64_t stride = parts->score_stride, count = keys.end - keys.begin;
    struct walk walk = {.lines = 1, .runs = 1, .words = parts->depth_words};
    struct pass pass;
    vec largest[REGISTER_ROWS], totals[REGISTER_ROWS];
    const float *masks[REGISTER_ROWS];
    for (int64_t row = 0; row < rows; row++) {
        largest[row] = splat(-INFINITY);
        masks[row] = a->mask.values ? row_of(&a->mask, head, first + row) : NULL;
    }
    pack_rows(&a->query, head, first, rows, a->depth, queries);
    struct place shared = {head.image, head.y / a->group, 0};
    prefetch_rows(&a->query, head, first, first + rows, a->depth);
    prefetch_rows(&a->key, shared, first, min(first + rows, a->keys), a->depth);
    start_pass(&pass, &walk, queries, parts->depth_words, rows);
    for (int64_t key = keys.begin; key < keys.end; key += PANEL) {
        pass.columns = min(PANEL, a->keys - key);
        pass.panel = scratch + key * parts->depth_words;
        a->microkernel->sum(&pass);
        for (int64_t row = 0; row < rows; row++) {
            float *target = scores + row * stride + key - keys.begin, scale = (float)a->scale;
            int64_t visible = (a->causal ? min(keys.end, first + row + 1) : keys.end) - key;
            vec found = visible >= PANEL && !masks[row]
                            ? write_scores(target, pass.sums[row], PANEL, PANEL, scale, NULL)
                            : write_scores(target, pass.sums[row], keys.end - key, visible, scale,
                                           masks[row] ? masks[row] + key : NULL);
            largest[row] = at_least(largest[row], found);
        }
    }
    for (int64_t row = 0; row < rows; row++)
        largest[row] = at_least(largest_lane(largest[row]), splat(-FLT_MAX));
    for (int64_t row = 0; row < rows; row++)
        totals[row] = weigh(scores + row * stride, count, largest[row]);
    /* As in torch, a query whose keys are all masked gets zeros. Any other sum is at least 1. */
    for (int64_t row = 0; row < rows; row++)
        totals[row] = 1.0f / at_least(sum_of_lanes(totals[row]), splat(1));

    prefetch_rows(&a->value, shared, first, min(first + rows, a->keys), a->depth);
    walk.words = count / (2 * LANES) * LANES + min(count % (2 * LANES), LANES);
    start_pass(&pass, &walk, scores, stride, rows);
    for (int64_t column = 0; column < a->depth; column += PANEL) {
        int64_t columns = pass.columns = min(PANEL, a->depth - column);
        pass.panel = scratch + parts->values + column * parts->key_words +
                     keys.begin / 2 * round_up(columns, LANES);
        a->microkernel->sum(&pass);
        for (int64_t row = 0; row < rows; row++) {
            float *output = (float *)row_of(&a->output, head, first + row) + column;
            for (int64_t c = 0; c < columns; c += LANES)
                store_up_to(output + c, (vec)pass.sums[row][c / LANES] * totals[row], columns - c);
        }
    }
}

void attend_narrow(const struct attention *a, struct place head, int64_t first, int64_t queries,
                   struct span keys, float *scratch) {
    struct parts parts = parts_of(a);
    for (int64_t row = 0, most = a->microkernel->rows; row < queries; row += most)
        attend_rows(a, &parts, head, first + row, min(most, queries - row), keys, scratch);
}
