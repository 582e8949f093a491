/* Scaled dot-product attention. A task is one block of queries of one head.
 *
 * A head's keys and values are packed as panels in scratch memory. A block's scores stay in the
 * cache from the first product, through the softmax, to the second. A few queries, as in decoding,
 * do not pay for packing, and read the keys and values where they lie.
 */
#include "attention.h"

#include "convert.h"
#include "half.h"
#include "matmul.h"
#include "product.h"
#include "softmax.h"
#include "threads.h"

#define BLOCK_QUERIES 24
static const int64_t MIN_QUERIES_FOR_PACKING = 6;

struct plan {
    struct attention attention;
    int packs, is_narrow;
    int64_t blocks;
    int64_t key_floats, value_floats, score_stride;
};

/* The keys become the columns of panels. `wide` has room for a panel. */
static void pack_keys(const struct attention *a, struct place head, float *panels, float *wide) {
    for (int64_t first = 0; first < a->keys; first += PANEL) {
        int64_t keys = min(PANEL, a->keys - first), stride = a->key.row_stride;
        const float *source = wide;
        if (a->key.type == FLOAT32) {
            source = row_of(&a->key, head, first);
        } else {
            stride = a->depth;
            for (int64_t key = 0; key < keys; key++)
                read_floats(wide + key * stride, row_of(&a->key, head, first + key),
                            (int)a->key.type, 1, a->depth);
        }
        pack_transposed(panels + first * a->depth, source, stride, keys, a->depth);
    }
}

static void pack_values(const struct attention *a, struct place head, float *panels) {
    int type = (int)a->value.type;
    for (int64_t first = 0; first < a->depth; first += PANEL) {
        int64_t end = min(first + PANEL, a->depth);
        for (int64_t key = 0; key < a->keys; key++) {
            const char *source = row_of(&a->value, head, key);
            for (int64_t c = first; c < end; c += LANES, panels += LANES)
                store(panels, load_as_float(type, source + c * element_bytes(type), end - c));
        }
    }
}

/* Leaves out the keys at either end that the mask hides from all of these queries, as with padding
 * or a sliding window. The span starts a panel. */
static struct span visible_keys(const struct attention *a, struct place head, int64_t first,
                                int64_t queries) {
    int64_t keys = a->causal ? min(a->keys, first + queries) : a->keys;
    if (!a->mask.values)
        return (struct span){0, keys};
    struct span seen = {keys - 1, 1};
    for (int64_t row = 0; row < (a->mask.row_stride ? queries : 1); row++) {
        const float *mask = row_of(&a->mask, head, first + row);
        int64_t begin = 0, end = keys;
        while (begin < seen.begin && mask[begin] == -INFINITY)
            begin++;
        while (end > seen.end && mask[end - 1] == -INFINITY)
            end--;
        seen = (struct span){begin, end};
    }
    return (struct span){min(seen.begin, seen.end - 1) / PANEL * PANEL, seen.end};
}

static void score(const struct plan *plan, struct place head, struct matmul product,
                  struct span keys, const float *panels) {
    const struct attention *a = &plan->attention;
    if (!plan->packs) {
        product.right =
            row_of(&a->key, (struct place){head.image, head.y / a->group, 0}, keys.begin);
        product.right_type = a->key.type;
        product.column_stride = a->key.row_stride;
        multiply_by_dots(&product, 0, keys.end - keys.begin);
        return;
    }
    struct prefetcher idle;
    clear_spans(&idle);
    for (int64_t key = keys.begin; key < keys.end; key += PANEL) {
        multiply(&(struct product){
            .rows = product.rows,
            .depth = a->depth,
            .columns = round_up(min(PANEL, a->keys - key), LANES),
            .input = product.left,
            .input_stride = product.left_stride,
            .panel = panels + key * a->depth,
            .output = product.output + key - keys.begin,
            .output_stride = product.output_stride,
            .ahead = &idle,
        });
    }
}

static void mix_values(const struct plan *plan, struct place head, struct matmul product,
                       struct span keys, const float *panels) {
    const struct attention *a = &plan->attention;
    if (!plan->packs) {
        product.right =
            row_of(&a->value, (struct place){head.image, head.y / a->group, 0}, keys.begin);
        product.right_type = a->value.type;
        product.depth_stride = a->value.row_stride;
        multiply_by_rows(&product, 0, a->depth);
        return;
    }
    struct prefetcher idle;
    clear_spans(&idle);
    for (int64_t column = 0; column < a->depth; column += PANEL) {
        int64_t columns = min(PANEL, a->depth - column);
        multiply(&(struct product){
            .rows = product.rows,
            .depth = product.depth,
            .columns = columns,
            .input = product.left,
            .input_stride = product.left_stride,
            .panel = panels + column * a->keys + keys.begin * round_up(columns, LANES),
            .output = product.output + column,
            .output_stride = product.output_stride,
            .ahead = &idle,
        });
    }
}

static void attend(const struct plan *plan, struct place head, int64_t first, int64_t queries,
                   float *scratch) {
    const struct attention *a = &plan->attention;
    float *scores = scratch + plan->key_floats + plan->value_floats;
    float *output = row_of(&a->output, head, first);
    struct span keys = visible_keys(a, head, first, queries);
    int64_t count = keys.end - keys.begin, stride = plan->score_stride;
    score(plan, head,
          (struct matmul){.rows = queries,
                          .depth = a->depth,
                          .left = row_of(&a->query, head, first),
                          .left_stride = a->query.row_stride,
                          .output = scores,
                          .output_stride = stride},
          keys, scratch);

    vec shifts[BLOCK_QUERIES];
    float totals[BLOCK_QUERIES];
    for (int64_t row = 0; row < queries; row++) {
        const float *mask = NULL;
        if (a->mask.values)
            mask = (const float *)row_of(&a->mask, head, first + row) + keys.begin;
        int64_t visible = a->causal ? min(count, first + row + 1 - keys.begin) : count;
        vec largest = prepare_scores(scores + row * stride, count, visible, (float)a->scale, mask);
        shifts[row] = largest[0] == -INFINITY ? splat(0) : largest;
    }
    for (int64_t row = 0; row < queries; row++)
        totals[row] = exponentiate(scores + row * stride, count, shifts[row]);

    mix_values(plan, head,
               (struct matmul){.rows = queries,
                               .depth = count,
                               .left = scores,
                               .left_stride = stride,
                               .output = output,
                               .output_stride = a->output.row_stride},
               keys, scratch + plan->key_floats);
    for (int64_t row = 0; row < queries; row++, output += a->output.row_stride) {
        /* As in torch, a query whose keys are all masked gets zeros. */
        float factor = totals[row] == 0 ? 0 : 1 / totals[row];
        for (int64_t c = 0; c < a->depth; c += LANES)
            store_up_to(output + c, load_up_to(output + c, a->depth - c) * factor, a->depth - c);
    }
}

static enum status run_attention_tasks(const void *context, int64_t begin, int64_t end,
                                       float *scratch) {
    const struct plan *plan = context;
    const struct attention *a = &plan->attention;
    struct place at = place_at(begin, a->heads, plan->blocks);
    for (int64_t task = begin; task < end; task++, advance(&at, a->heads, plan->blocks)) {
        if (plan->packs && (task == begin || (at.x == 0 && at.y % a->group == 0))) {
            struct place shared = {at.image, at.y / a->group, 0};
            float *values = scratch + plan->key_floats;
            if (plan->is_narrow) {
                pack_narrow(a, shared, scratch);
            } else {
                pack_keys(a, shared, scratch, values);
                pack_values(a, shared, values);
            }
        }
        int64_t first = at.x * BLOCK_QUERIES, last = min(first + BLOCK_QUERIES, a->queries) - 1;
        if (a->live) {
            const char *live = a->live + at.image * a->queries;
            size_t bytes = (size_t)a->depth * sizeof(float);
            while (first <= last && !live[first])
                memset(row_of(&a->output, at, first++), 0, bytes);
            while (first <= last && !live[last])
                memset(row_of(&a->output, at, last--), 0, bytes);
        }
        int64_t queries = last + 1 - first;
        if (queries > 0 && plan->is_narrow)
            attend_narrow(a, at, first, queries, visible_keys(a, at, first, queries), scratch);
        else if (queries > 0)
            attend(plan, at, first, queries, scratch);
    }
    return OK;
}

/* In decoding, the heads that share keys become the queries of one head, which reads those once. */
static void join_group(struct attention *a) {
    struct heads *tensors[] = {&a->query, &a->mask, &a->output};
    for (int i = 0; i < 3; i++) {
        tensors[i]->row_stride = tensors[i]->head_stride;
        tensors[i]->head_stride *= a->group;
    }
    a->queries = a->group;
    a->heads /= a->group;
    a->group = 1;
}

enum status run_attention(const struct attention *given) {
    struct plan plan = {.attention = *given, .packs = given->queries >= MIN_QUERIES_FOR_PACKING};
    struct attention *a = &plan.attention;
    int64_t rows = a->batch * a->heads * max(a->queries, REGISTER_ROWS);
    int64_t threads = threads_for(2 * rows * a->keys * a->depth);
    if (a->queries == 1 && !a->causal && !a->live && a->batch * a->heads >= threads * a->group)
        join_group(a);
    plan.blocks = divide_up(a->queries, BLOCK_QUERIES);
    if (plan.packs) {
        plan.key_floats = spread_stride(round_up(a->keys, LANES) * a->depth);
        plan.value_floats = spread_stride(round_up(a->depth, LANES) * a->keys);
    }
    plan.score_stride = spread_stride(a->keys);
    int64_t scratch = plan.key_floats + plan.value_floats + BLOCK_QUERIES * plan.score_stride;
    plan.is_narrow = plan.packs && a->microkernel;
    if (plan.is_narrow)
        scratch = narrow_scratch_floats(a);
    int64_t tasks = a->batch * a->heads * plan.blocks;
    return run_tasks(run_attention_tasks, &plan, tasks, threads, scratch);
}
