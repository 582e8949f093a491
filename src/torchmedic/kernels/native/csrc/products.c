/* The operators that hand their work to a kernel: products, convs, pools and attention. */
#include <string.h>

#include "attention.h"
#include "call.h"
#include "matmul.h"
#include "product.h"
#include "threads.h"

static const int CHANNELS_LAST[] = {0, 2, 3, 1};

/* Allocates `out`, and gives the residual in the same layout, or NULL. */
static enum status allocate_with_residual(struct frame *frame, struct value *out, const int *order,
                                          const struct value *given, const float **residual) {
    *residual = NULL;
    if (given->type == NO_TYPE)
        return allocate(frame, out, order, RESULT);
    /* The Python may have added into the residual, and torch would not broadcast that. */
    REQUIRE(has_sizes_of(given, out));
    struct value dense;
    TRY(to_dense(frame, &dense, given, FLOAT32, order, TEMPORARY));
    *residual = floats(&dense);
    return allocate_in_place(frame, out, order);
}

struct batched {
    struct matmul first;
    struct matmul_method method;
    /* Of the dimensions before the last two. */
    struct value left, right;
};

static enum status run_batched_tasks(const void *context, int64_t begin, int64_t end,
                                     float *scratch) {
    const struct batched *plan = context;
    int64_t tasks = plan->method.tasks;
    for (int64_t item = begin / tasks; item * tasks < end; item++) {
        struct matmul product = plan->first;
        int64_t rest = item;
        for (int d = plan->left.rank - 1; d >= 0; rest /= plan->left.sizes[d--]) {
            int64_t index = rest % plan->left.sizes[d];
            product.left += index * plan->left.strides[d];
            product.right += index * plan->right.strides[d] * element_bytes(plan->right.type);
        }
        product.output += item * product.rows * product.columns;
        if (product.residual)
            product.residual += item * product.rows * product.columns;
        plan->method.run(&product, max(begin - item * tasks, 0), min(end - item * tasks, tasks),
                         scratch);
    }
    return OK;
}

/* (left, right, bias, residual, activation) */
OPERATOR(matmul) {
    struct batched plan = {.right = *in[1]};
    struct value *left = &plan.left, *right = &plan.right;
    REQUIRE(in[0]->rank >= 1 && right->rank >= 2 && (right->rank == 2 || in[0]->rank >= 2));
    REQUIRE(is_float(in[0]->type) && is_float(right->type));
    REQUIRE(element_count(in[0]) > 0 && element_count(right) > 0);
    int64_t depth = in[0]->sizes[in[0]->rank - 1], columns = right->sizes[right->rank - 1];
    REQUIRE(right->sizes[right->rank - 2] == depth);
    if (right->strides[right->rank - 1] != 1 && right->strides[right->rank - 2] != 1)
        TRY(to_dense(frame, right, in[1], right->type, NULL, TEMPORARY));

    struct matmul *product = &plan.first;
    *product = (struct matmul){.depth = depth,
                               .columns = columns,
                               .right = right->data,
                               .right_type = right->type,
                               .depth_stride = right->strides[right->rank - 2],
                               .column_stride = right->strides[right->rank - 1],
                               .output_stride = columns,
                               .activation = pointer(in[4])};
    right->rank -= 2;
    if (right->rank == 0) {
        TRY(to_dense(frame, left, in[0], FLOAT32, NULL, TEMPORARY));
        *out = *left;
        product->rows = element_count(left) / depth;
        product->left_stride = depth;
        left->rank = 0;
    } else {
        TRY(with_consecutive_rows(frame, left, in[0], FLOAT32));
        left->rank -= 2;
        product->rows = left->sizes[left->rank];
        product->left_stride = left->strides[left->rank];
        *out = *left;
        TRY(broadcast_sizes(out, right));
        TRY(expand_to(left, out));
        TRY(expand_to(right, out));
        out->sizes[out->rank] = product->rows;
        out->rank += 2;
    }
    out->sizes[out->rank - 1] = columns;
    TRY(read_vector(frame, in[2], columns, &product->bias));
    TRY(allocate_with_residual(frame, out, NULL, in[3], &product->residual));
    product->left = floats(left);
    product->output = floats(out);

    plan.method = choose_method(product);
    int64_t items = element_count(left);
    /* Reading a weight takes as long as using it for several rows. */
    int64_t threads = threads_for(items * max(product->rows, REGISTER_ROWS) * depth * columns);
    return run_tasks(run_batched_tasks, &plan, items * plan.method.tasks, threads,
                     plan.method.scratch_floats);
}

/* (tensor, residual, layer): a linear layer whose weight is packed. */
OPERATOR(packed_linear) {
    const struct layer *layer = pointer(in[2]);
    struct value x;
    TRY(dense_rows(frame, &x, in[0], layer->in_channels));
    *out = x;
    out->sizes[out->rank - 1] = layer->out_channels;
    struct request request = {.layers = layer, .count = 1, .batch = 1, .height = 1};
    TRY(allocate_with_residual(frame, out, NULL, in[1], &request.residual));
    request.width = element_count(&x) / layer->in_channels;
    request.input = floats(&x);
    request.output = floats(out);
    return tm_run(&request);
}

/* (images, residual, layers, how many): convs and pools, each on the output of the one before. */
OPERATOR(layers) {
    const struct layer *layers = pointer(in[2]);
    const struct value *x = in[0];
    REQUIRE(x->rank == 4 && is_float(x->type) && element_count(x) > 0);
    *out = *x;
    out->type = FLOAT32;
    for (int64_t i = 0; i < integer(in[3]); i++) {
        REQUIRE(out->sizes[1] == layers[i].in_channels);
        out->sizes[1] = layers[i].out_channels;
        for (int d = 2; d < 4; d++) {
            const struct window *window = d == 2 ? &layers[i].y : &layers[i].x;
            int64_t padded = out->sizes[d] + 2 * window->padding;
            REQUIRE(layers[i].kernel == TRANSPOSED || padded >= window_span(window));
            out->sizes[d] = length_after(&layers[i], window, out->sizes[d]);
        }
    }
    struct request request = {.layers = layers,
                              .count = integer(in[3]),
                              .batch = x->sizes[0],
                              .height = x->sizes[2],
                              .width = x->sizes[3]};
    request.planar = layers->kernel == STEM && !is_dense(x, CHANNELS_LAST);
    struct value images;
    TRY(to_dense(frame, &images, x, FLOAT32, request.planar ? NULL : CHANNELS_LAST, TEMPORARY));
    TRY(allocate_with_residual(frame, out, CHANNELS_LAST, in[1], &request.residual));
    request.input = floats(&images);
    request.output = floats(out);
    return tm_run(&request);
}

static struct heads as_heads(const struct value *x) {
    return (struct heads){x->data, x->type, x->strides[0], x->strides[1], x->strides[2]};
}

/* (query, key, value, additive mask, scale, whether it is causal, whether heads are grouped, a
 * microkernel or none), and maybe which queries are live. */
OPERATOR(attention) {
    struct value parts[3], mask = {0};
    for (int i = 0; i < 3; i++) {
        REQUIRE(in[i]->rank == 4 && is_float(in[i]->type) && element_count(in[i]) > 0);
        TRY(with_consecutive_rows(frame, &parts[i], in[i], i == 0 ? FLOAT32 : in[i]->type));
    }
    const int64_t *query = parts[0].sizes, *key = parts[1].sizes;
    REQUIRE(!memcmp(key, parts[2].sizes, 4 * sizeof *key));
    REQUIRE(key[0] == query[0] && key[3] == query[3]);
    REQUIRE(key[1] == query[1] || key[1] == 1 || (integer(in[6]) && query[1] % key[1] == 0));
    if (in[3]->type != NO_TYPE) {
        REQUIRE(in[3]->rank >= 1 && in[3]->sizes[in[3]->rank - 1] == key[2]);
        TRY(with_consecutive_rows(frame, &mask, in[3], FLOAT32));
        struct value scores = {.rank = 4, .sizes = {query[0], query[1], query[2], key[2]}};
        TRY(expand_to(&mask, &scores));
    }
    const char *live = count > 8 ? in[8]->data : NULL;
    REQUIRE(!live || (in[8]->type == BOOL && in[8]->rank == 2));
    REQUIRE(!live || (in[8]->sizes[0] == query[0] && in[8]->sizes[1] == query[2]));
    /* What follows nearly always wants each token's heads side by side. */
    *out = parts[0];
    TRY(allocate(frame, out, (const int[]){0, 2, 1, 3}, RESULT));
    return run_attention(&(struct attention){
        as_heads(&parts[0]), as_heads(&parts[1]), as_heads(&parts[2]), as_heads(&mask),
        as_heads(out), query[0], query[1], query[2], key[2], query[3], query[1] / key[1],
        integer(in[5]), real(in[4]), live, pointer(in[7])});
}
