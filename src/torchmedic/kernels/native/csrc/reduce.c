/* Sums, means and extremes over some dimensions, and running sums of integers. */
#include <math.h>

#include "executor.h"
#include "lanes.h"
#include "threads.h"

/* executor.py lists these too. */
enum reduction { SUM, MEAN, LARGEST, ALL, ANY };

/* Rows are summed in runs of this many, which rounds far less than one long sum does. */
static const int64_t RUN_ROWS = 64;
static const int64_t TASK_COLUMNS = 256;

/* The input is [outer][rows][columns], and the rows are reduced. */
struct plan {
    int reduction;
    int64_t rows, columns, tasks_per_outer;
    const char *input;
    char *output;
};

INLINE vec combine(int reduction, vec a, vec b) {
    return reduction == LARGEST ? maximum(a, b) : a + b;
}

/* Of `rows` vectors that lie `stride` apart, each with `lanes` elements. */
static vec reduce_vectors(int reduction, const float *source, int64_t rows, int64_t stride,
                          int64_t lanes) {
    if (rows > RUN_ROWS) {
        int64_t half = rows / 2;
        return combine(
            reduction, reduce_vectors(reduction, source, half, stride, lanes),
            reduce_vectors(reduction, source + half * stride, rows - half, stride, lanes));
    }
    vec total = splat(reduction == LARGEST ? -INFINITY : 0);
    for (int64_t row = 0; row < rows; row++)
        total = combine(reduction, total, load_up_to(source + row * stride, lanes));
    return total;
}

static float reduce_consecutive(int reduction, const float *source, int64_t count) {
    vec total = reduce_vectors(reduction, source, count / LANES, LANES, LANES);
    if (count % LANES) {
        vec rest = load_partial(source + count - count % LANES, count % LANES);
        vec neutral = splat(reduction == LARGEST ? -INFINITY : 0);
        total = combine(reduction, total, keep_first(rest, count % LANES, neutral));
    }
    for (int turn = LANES / 2; turn > 0; turn /= 2)
        total = combine(reduction, total, exchange_lanes(total, turn));
    return total[0];
}

static enum status run_float_tasks(const void *context, int64_t begin, int64_t end,
                                   float *scratch) {
    (void)scratch;
    const struct plan *plan = context;
    int64_t columns = plan->columns;
    float divisor = plan->reduction == MEAN ? (float)plan->rows : 1;
    for (int64_t task = begin; task < end; task++) {
        int64_t outer = task / plan->tasks_per_outer;
        int64_t first = task % plan->tasks_per_outer * TASK_COLUMNS;
        const float *source = (const float *)plan->input + outer * plan->rows * columns;
        float *target = (float *)plan->output + outer * columns;
        if (columns == 1) {
            *target = reduce_consecutive(plan->reduction, source, plan->rows) / divisor;
            continue;
        }
        for (int64_t c = first; c < min(first + TASK_COLUMNS, columns); c += LANES) {
            vec total =
                reduce_vectors(plan->reduction, source + c, plan->rows, columns, columns - c);
            store_up_to(target + c, total / divisor, columns - c);
        }
    }
    return OK;
}

static void reduce_integers(const struct plan *plan, int64_t outers) {
    for (int64_t place = 0; place < outers * plan->columns; place++) {
        int64_t outer = place / plan->columns, column = place % plan->columns;
        const int64_t *source = (const int64_t *)plan->input + outer * plan->rows * plan->columns;
        uint64_t sum = 0;
        int64_t largest = INT64_MIN, nonzero = 0;
        for (int64_t row = 0; row < plan->rows; row++) {
            int64_t value = source[row * plan->columns + column];
            sum += (uint64_t)value;
            largest = max(largest, value);
            nonzero += value != 0;
        }
        if (plan->reduction == ALL || plan->reduction == ANY)
            plan->output[place] = plan->reduction == ALL ? nonzero == plan->rows : nonzero > 0;
        else
            ((int64_t *)plan->output)[place] = plan->reduction == SUM ? (int64_t)sum : largest;
    }
}

/* (reduction, tensor, a bit for each dimension to reduce, whether those are kept) */
OPERATOR(reduce) {
    struct plan plan = {.reduction = (int)integer(in[0]), .rows = 1, .columns = 1};
    const struct value *x = in[1];
    int64_t reduced = integer(in[2]), outers = 1;
    REQUIRE(element_count(x) > 0);

    /* The reduced dimensions are moved together in memory, to the place of the last of them. */
    int found[MAX_RANK], order[MAX_RANK], last = 0, placed = 0;
    memory_order(x, found);
    for (int i = 0; i < x->rank; i++)
        last = reduced >> found[i] & 1 ? i : last;
    int64_t *groups[] = {&outers, &plan.rows, &plan.columns};
    for (int group = 0; group < 3; group++) {
        for (int i = 0; i < x->rank; i++) {
            if (group == (reduced >> found[i] & 1 ? 1 : i < last ? 0 : 2)) {
                order[placed++] = found[i];
                *groups[group] *= x->sizes[found[i]];
            }
        }
    }
    struct value dense;
    TRY(to_dense(frame, &dense, x, is_float(x->type) ? FLOAT32 : INT64, order, TEMPORARY));
    REQUIRE(dense.type == FLOAT32 ? plan.reduction < ALL : plan.reduction != MEAN);
    *out = dense;
    out->type = plan.reduction >= ALL ? BOOL : dense.type;
    for (int d = 0; d < x->rank; d++)
        out->sizes[d] = reduced >> d & 1 ? 1 : x->sizes[d];
    TRY(allocate(frame, out, order, RESULT));
    out->rank = 0;
    for (int d = 0; d < x->rank; d++) {
        if (integer(in[3]) || !(reduced >> d & 1)) {
            out->sizes[out->rank] = out->sizes[d];
            out->strides[out->rank++] = out->strides[d];
        }
    }

    plan.input = dense.data;
    plan.output = out->data;
    if (dense.type == INT64) {
        reduce_integers(&plan, outers);
        return OK;
    }
    plan.tasks_per_outer = divide_up(plan.columns, TASK_COLUMNS);
    int64_t threads = threads_for(element_count(x));
    return run_tasks(run_float_tasks, &plan, outers * plan.tasks_per_outer, threads, 0);
}

/* (integers), along the last dimension. */
OPERATOR(cumsum) {
    REQUIRE(in[0]->rank > 0 && !is_float(in[0]->type));
    *out = *in[0];
    out->type = INT64;
    TRY(allocate(frame, out, NULL, RESULT));
    TRY(copy_into(out, in[0]));
    uint64_t *values = (uint64_t *)out->data;
    int64_t length = out->sizes[out->rank - 1], total = element_count(out);
    for (int64_t start = 0; start < total; start += length) {
        for (int64_t i = start + 1; i < start + length; i++)
            values[i] += values[i - 1];
    }
    return OK;
}
