/* Norms, softmax and rotary embeddings, over the last dimension. A task is one row. */
#include "executor.h"
#include "softmax.h"
#include "threads.h"

/* Each value is read three times, and takes about as long as this many multiply-adds. */
#define RELATIVE_COST 4

struct plan {
    const float *input, *gain, *bias;
    float *output;
    int64_t length;
    float epsilon;
    int is_centred;
};

/* A vector of `values` less `mean`, with zeros after the first `count`. */
INLINE vec centred(const float *values, int64_t count, vec mean) {
    vec difference = load_up_to(values, count) - mean;
    return count >= LANES ? difference : keep_first(difference, count, splat(0));
}

static enum status run_norm_tasks(const void *context, int64_t begin, int64_t end, float *scratch) {
    (void)scratch;
    const struct plan plan = *(const struct plan *)context;
    int64_t length = plan.length;
    for (int64_t row = begin; row < end; row++) {
        const float *source = plan.input + row * length;
        vec sum = splat(0), drift = splat(0), squares = splat(0);
        for (int64_t c = 0; plan.is_centred && c < length; c += LANES)
            sum += load_up_to(source + c, length - c);
        vec mean = sum_of_lanes(sum) / (float)length;

        /* What the differences add up to is the rounding error of the mean. */
        for (int64_t c = 0; c < length; c += LANES) {
            vec difference = centred(source + c, length - c, mean);
            drift += difference;
            squares += difference * difference;
        }
        drift = plan.is_centred ? sum_of_lanes(drift) / (float)length : splat(0);
        vec variance = at_least(sum_of_lanes(squares) / (float)length - drift * drift, splat(0));
        vec scale = 1.0f / square_root(variance + plan.epsilon);

        for (int64_t c = 0; c < length; c += LANES) {
            int64_t count = length - c;
            vec value = (load_up_to(source + c, count) - mean - drift) * scale;
            if (plan.gain)
                value *= load_up_to(plan.gain + c, count);
            if (plan.bias)
                value += load_up_to(plan.bias + c, count);
            store_up_to(plan.output + row * length + c, value, count);
        }
    }
    return OK;
}

static enum status run_softmax_tasks(const void *context, int64_t begin, int64_t end,
                                     float *scratch) {
    const struct plan *plan = context;
    int64_t length = plan->length;
    for (int64_t row = begin; row < end; row++) {
        for (int64_t c = 0; c < length; c += LANES)
            store(scratch + c, load_up_to(plan->input + row * length + c, length - c));
        vec largest = prepare_scores(scratch, length, length, 1, NULL);
        float total = exponentiate(scratch, length, largest);
        for (int64_t c = 0; c < length; c += LANES)
            store_up_to(plan->output + row * length + c, load(scratch + c) / total, length - c);
    }
    return OK;
}

static enum status run_rows(struct frame *frame, struct value *out, const struct value *x,
                            task_function *function, struct plan *plan) {
    REQUIRE(x->rank > 0 && is_float(x->type) && element_count(x) > 0);
    struct value dense;
    TRY(to_dense(frame, &dense, x, FLOAT32, NULL, TEMPORARY));
    *out = dense;
    TRY(allocate_in_place(frame, out, NULL));
    plan->input = floats(&dense);
    plan->output = floats(out);
    plan->length = x->sizes[x->rank - 1];
    int64_t total = element_count(x), scratch = round_up(plan->length, LANES);
    return run_tasks(function, plan, total / plan->length, threads_for(total * RELATIVE_COST),
                     scratch);
}

/* (tensor, gain, bias, epsilon, whether the mean is subtracted) */
OPERATOR(norm) {
    struct plan plan = {.epsilon = (float)real(in[3]), .is_centred = (int)integer(in[4])};
    REQUIRE(in[0]->rank > 0);
    TRY(read_vector(frame, in[1], in[0]->sizes[in[0]->rank - 1], &plan.gain));
    TRY(read_vector(frame, in[2], in[0]->sizes[in[0]->rank - 1], &plan.bias));
    return run_rows(frame, out, in[0], run_norm_tasks, &plan);
}

OPERATOR(softmax) {
    return run_rows(frame, out, in[0], run_softmax_tasks, &(struct plan){0});
}

enum { ROTATED, COSINE, SINE, ROTATION_PARTS };

/* Each part has the sizes of the output. */
struct rotation {
    struct value parts[ROTATION_PARTS];
    float *output;
};

static enum status run_rotation_tasks(const void *context, int64_t begin, int64_t end,
                                      float *scratch) {
    (void)scratch;
    const struct rotation *plan = context;
    const struct value *shape = plan->parts;
    int64_t half = shape->sizes[shape->rank - 1] / 2;
    for (int64_t row = begin; row < end; row++) {
        const float *x = floats(shape), *cosine = floats(&plan->parts[COSINE]);
        const float *sine = floats(&plan->parts[SINE]);
        for (int64_t d = shape->rank - 2, rest = row; d >= 0; rest /= shape->sizes[d--]) {
            int64_t index = rest % shape->sizes[d];
            x += index * shape->strides[d];
            cosine += index * plan->parts[COSINE].strides[d];
            sine += index * plan->parts[SINE].strides[d];
        }
        float *output = plan->output + row * 2 * half;
        for (int64_t c = 0; c < half; c += LANES) {
            int64_t count = half - c, other = half + c;
            vec a = load_up_to(x + c, count), b = load_up_to(x + other, count);
            vec first = a * load_up_to(cosine + c, count) - b * load_up_to(sine + c, count);
            vec second =
                b * load_up_to(cosine + other, count) + a * load_up_to(sine + other, count);
            store_up_to(output + c, first, count);
            store_up_to(output + other, second, count);
        }
    }
    return OK;
}

/* (x, cos, sin, half): x * cos + cat(-x[..., half:], x[..., :half]) * sin */
OPERATOR(rotate) {
    struct rotation plan;
    *out = *in[ROTATED];
    out->type = FLOAT32;
    REQUIRE(out->rank > 0 && element_count(out) > 0);
    int64_t length = out->sizes[out->rank - 1], total = element_count(out);
    REQUIRE(length == 2 * integer(in[3]));
    TRY(allocate(frame, out, NULL, RESULT));
    for (int i = 0; i < ROTATION_PARTS; i++) {
        REQUIRE(in[i]->rank > 0 && in[i]->sizes[in[i]->rank - 1] == length);
        TRY(with_consecutive_rows(frame, &plan.parts[i], in[i], FLOAT32));
        TRY(expand_to(&plan.parts[i], out));
    }
    plan.output = floats(out);
    return run_tasks(run_rotation_tasks, &plan, total / length, threads_for(total * RELATIVE_COST),
                     0);
}
