/* Linear layers that share an input, as one job. The input is packed or rounded once for all.
 *
 * Their results lie one after another in one buffer, each dense. `joined_part` is a view of one.
 */
#include "call.h"
#include "matmul.h"
#include "product.h"
#include "threads.h"

/* As in join.py. */
#define MAX_JOINED 4

/* It has the sizes of `x`, for `joined_part` to read. */
static enum status allocate_results(struct frame *frame, struct value *out, const struct value *x,
                                    int64_t total_floats) {
    struct value flat = {.type = FLOAT32, .rank = 1, .sizes = {total_floats}};
    TRY(allocate(frame, &flat, NULL, RESULT));
    *out = *x;
    out->data = flat.data;
    return OK;
}

static enum status run_joined_tasks(const void *first, int64_t begin, int64_t end, float *scratch) {
    choose_method(first).run(first, begin, end, scratch);
    return OK;
}

/* (tensor, their activations, and for each layer its weight and its bias) */
OPERATOR(joined_matmul) {
    struct matmul products[MAX_JOINED] = {0};
    int64_t layers = count / 2 - 1, depth = in[2]->sizes[0], total = 0;
    struct value x;
    REQUIRE(layers <= MAX_JOINED);
    TRY(dense_rows(frame, &x, in[0], depth));
    int64_t rows = element_count(&x) / depth;
    for (int64_t i = 0; i < layers; i++) {
        const struct value *weight = in[2 + 2 * i];
        REQUIRE(weight->rank == 2 && weight->sizes[0] == depth && weight->strides[0] == 1);
        products[i] = (struct matmul){.rows = rows,
                                      .depth = depth,
                                      .columns = weight->sizes[1],
                                      .left = floats(&x),
                                      .left_stride = depth,
                                      .right = weight->data,
                                      .right_type = weight->type,
                                      .depth_stride = 1,
                                      .column_stride = weight->strides[1],
                                      .output_stride = weight->sizes[1],
                                      .activation = (const struct activation *)pointer(in[1]) + i,
                                      .next = i + 1 < layers ? &products[i + 1] : NULL};
        TRY(read_vector(frame, in[3 + 2 * i], weight->sizes[1], &products[i].bias));
        total += joined_floats(rows, weight->sizes[1]);
    }
    TRY(allocate_results(frame, out, &x, total));
    for (int64_t i = 0, offset = 0; i < layers;
         offset += joined_floats(rows, products[i++].columns))
        products[i].output = floats(out) + offset;
    struct matmul_method method = choose_method(products);
    int64_t threads = threads_for(max(rows, REGISTER_ROWS) * depth * (total / rows));
    return run_tasks(run_joined_tasks, products, method.tasks, threads, method.scratch_floats);
}

/* (tensor, quantised layers, how many) */
OPERATOR(joined_packed) {
    const struct layer *layers = pointer(in[1]);
    struct value x;
    TRY(dense_rows(frame, &x, in[0], layers->in_channels));
    int64_t rows = element_count(&x) / layers->in_channels, total = 0;
    for (int64_t i = 0; i < integer(in[2]); i++)
        total += joined_floats(rows, layers[i].out_channels);
    TRY(allocate_results(frame, out, &x, total));
    return run_quantized(&(struct call){.layer = layers,
                                        .input = floats(&x),
                                        .output = floats(out),
                                        .batch = 1,
                                        .height = 1,
                                        .width = rows,
                                        .out_height = 1,
                                        .out_width = rows,
                                        .joined = integer(in[2]) - 1});
}

/* (joined results, the columns of each layer up to the one that is wanted) */
OPERATOR(joined_part) {
    *out = *in[0];
    int last = out->rank - 1;
    int64_t rows = element_count(out) / out->sizes[last];
    for (int64_t i = 1; i < count - 1; i++)
        out->data += joined_floats(rows, integer(in[i])) * (int64_t)sizeof(float);
    out->sizes[last] = integer(in[count - 1]);
    for (int d = last - 1; d >= 0; d--)
        out->strides[d] = out->strides[d + 1] * out->sizes[d + 1];
    return OK;
}
