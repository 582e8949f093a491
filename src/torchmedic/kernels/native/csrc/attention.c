/* Scaled dot-product attention. A task is one block of queries of one head.
 *
 * A head's keys and values are packed as panels in scratch memory. A block's scores stay in the
 * cache from the first product, through the softmax, to the second.
 */
#include <math.h>

#include "exponential.h"
#include "lanes.h"
#include "product.h"
#include "shapes.h"
#include "threads.h"

static const int64_t BLOCK_QUERIES = 24;

struct plan {
    struct attention attention;
    int64_t blocks;
    int64_t key_floats, value_floats, score_stride;
};

static float *row_of(const struct heads *tensor, struct place head, int64_t row) {
    return tensor->values + head.image * tensor->batch_stride + head.y * tensor->head_stride +
           row * tensor->row_stride;
}

/* The keys become the columns of panels. */
static void pack_keys(const struct attention *a, struct place head, float *panels) {
    int64_t depth = a->depth, stride = a->key.row_stride;
    for (int64_t first = 0; first < a->keys; first += PANEL) {
        int64_t keys = min(PANEL, a->keys - first), width = round_up(keys, LANES);
        const float *source = row_of(&a->key, head, first);
        float *target = panels + first * depth;
        for (int64_t key = 0; key < keys; key += LANES) {
            for (int64_t d = 0; d < depth; d += LANES) {
                vec square[LANES];
                UNROLL
                for (int i = 0; i < LANES; i++) {
                    square[i] = splat(0);
                    if (key + i < keys)
                        square[i] = load_up_to(source + (key + i) * stride + d, depth - d);
                }
                transpose(square);
                UNROLL
                for (int i = 0; i < LANES; i++) {
                    if (d + i < depth)
                        store(target + (d + i) * width + key, square[i]);
                }
            }
        }
    }
}

static void pack_values(const struct attention *a, struct place head, float *panels) {
    for (int64_t first = 0; first < a->depth; first += PANEL) {
        int64_t columns = min(PANEL, a->depth - first);
        for (int64_t key = 0; key < a->keys; key++) {
            const float *source = row_of(&a->value, head, key) + first;
            for (int64_t c = 0; c < columns; c += LANES, panels += LANES)
                store(panels, load_up_to(source + c, columns - c));
        }
    }
}

/* Scales and masks one row of scores, and fills it with minus infinity from `visible` up to whole
 * vectors. Returns what to subtract before the exponential. */
static vec prepare_scores(float *scores, int64_t keys, int64_t visible, float scale,
                          const float *mask) {
    vec largest = splat(-INFINITY);
    for (int64_t i = 0; i < keys; i += LANES) {
        vec score = load(scores + i) * scale;
        if (mask)
            score += load_up_to(mask + i, keys - i);
        if (visible - i < LANES)
            score = keep_first(score, visible - i, splat(-INFINITY));
        store(scores + i, score);
        largest = at_least(largest, score);
    }
    largest = largest_lane(largest);
    return largest[0] == -INFINITY ? splat(0) : largest;
}

/* The softmax but for its division. Returns the factor that is left: as in torch, 0 for a query
 * whose keys are all masked. */
static float exponentiate(float *scores, int64_t keys, vec shift) {
    vec sum = splat(0);
    for (int64_t i = 0; i < keys; i += LANES) {
        vec weight = exponential(load(scores + i) - shift);
        store(scores + i, weight);
        sum += weight;
    }
    float total = sum_of_lanes(sum)[0];
    return total == 0 ? 0 : 1 / total;
}

static void attend(const struct plan *plan, struct place head, int64_t first, int64_t queries,
                   float *scratch) {
    const struct attention *a = &plan->attention;
    const float *keys = scratch, *values = scratch + plan->key_floats;
    float *scores = scratch + plan->key_floats + plan->value_floats;
    struct prefetcher idle;
    clear_spans(&idle);
    int64_t used_keys = a->causal ? min(a->keys, first + queries) : a->keys;

    for (int64_t key = 0; key < used_keys; key += PANEL) {
        multiply(&(struct product){
            .rows = queries,
            .depth = a->depth,
            .columns = round_up(min(PANEL, a->keys - key), LANES),
            .input = row_of(&a->query, head, first),
            .input_stride = a->query.row_stride,
            .panel = keys + key * a->depth,
            .output = scores + key,
            .output_stride = plan->score_stride,
            .ahead = &idle,
        });
    }

    vec shifts[queries];
    float factors[queries];
    for (int64_t row = 0; row < queries; row++) {
        const float *mask = a->mask.values ? row_of(&a->mask, head, first + row) : NULL;
        int64_t visible = a->causal ? min(used_keys, first + row + 1) : used_keys;
        shifts[row] = prepare_scores(scores + row * plan->score_stride, used_keys, visible,
                                     (float)a->scale, mask);
    }
    for (int64_t row = 0; row < queries; row++)
        factors[row] = exponentiate(scores + row * plan->score_stride, used_keys, shifts[row]);

    for (int64_t column = 0; column < a->depth; column += PANEL) {
        multiply(&(struct product){
            .rows = queries,
            .depth = used_keys,
            .columns = min(PANEL, a->depth - column),
            .input = scores,
            .input_stride = plan->score_stride,
            .panel = values + column * a->keys,
            .output = row_of(&a->output, head, first) + column,
            .output_stride = a->output.row_stride,
            .ahead = &idle,
        });
    }
    for (int64_t row = 0; row < queries; row++) {
        float *output = row_of(&a->output, head, first + row);
        for (int64_t c = 0; c < a->depth; c += LANES)
            store_up_to(output + c, load_up_to(output + c, a->depth - c) * factors[row],
                        a->depth - c);
    }
}

static enum status run_attention_tasks(const void *context, int64_t begin, int64_t end,
                                       float *scratch) {
    const struct plan *plan = context;
    const struct attention *a = &plan->attention;
    struct place at = place_at(begin, a->heads, plan->blocks);
    for (int64_t task = begin; task < end; task++, advance(&at, a->heads, plan->blocks)) {
        if (task == begin || (at.x == 0 && at.y % a->group == 0)) {
            struct place shared = {at.image, at.y / a->group, 0};
            pack_keys(a, shared, scratch);
            pack_values(a, shared, scratch + plan->key_floats);
        }
        int64_t first = at.x * BLOCK_QUERIES;
        attend(plan, at, first, min(BLOCK_QUERIES, a->queries - first), scratch);
    }
    return OK;
}

enum status tm_attention(const struct attention *a) {
    struct plan plan = {.attention = *a, .blocks = divide_up(a->queries, BLOCK_QUERIES)};
    plan.key_floats = spread_stride(round_up(a->keys, LANES) * a->depth);
    plan.value_floats = spread_stride(round_up(a->depth, LANES) * a->keys);
    plan.score_stride = spread_stride(a->keys);
    int64_t scratch = plan.key_floats + plan.value_floats + BLOCK_QUERIES * plan.score_stride;
    int64_t heads = a->batch * a->heads;
    int64_t threads = threads_for(2 * heads * a->queries * a->keys * a->depth);
    return run_tasks(run_attention_tasks, &plan, heads * plan.blocks, threads, scratch);
}
