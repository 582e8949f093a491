/* Functions of up to three broadcast operands, and copies.
 *
 * The operands are walked in the order of the result's memory, a run at a time. A run that is not
 * consecutive in the type that is computed in is first gathered in a buffer.
 */
#include <math.h>

#include "activation.h"
#include "convert.h"
#include "exponential.h"
#include "lanes.h"
#include "threads.h"

#define INPUTS 3
#define RUN 512
/* An element waits for memory, so it takes as long as this many multiply-adds. */
#define RELATIVE_COST 2

/* executor.py lists these too. */
enum function {
    COPY,
    ADD,
    SUBTRACT,
    MULTIPLY,
    DIVIDE,
    MULTIPLY_ADD,
    MINIMUM,
    MAXIMUM,
    EQUAL,
    NOT_EQUAL,
    LESS,
    LESS_OR_EQUAL,
    WHERE,
    ABSOLUTE,
    AND,
    OR,
    FLOOR_DIVIDE,
    SQUARE_ROOT,
    EXPONENTIAL,
    SINE,
    COSINE,
};

/* The result comes first in `data`, `types` and `strides`. The innermost dimension comes last. */
struct walk {
    int function, inputs, rank, in_floats;
    const struct activation *activation;
    char *data[INPUTS + 1];
    int types[INPUTS + 1];
    int64_t sizes[MAX_RANK], strides[INPUTS + 1][MAX_RANK];
    int64_t runs_per_row;
};

INLINE vec as_number(vec_bits is_true) {
    return (vec)(is_true & (vec_bits)splat(1));
}

INLINE vec choose(vec condition, vec a, vec b) {
    vec_bits is_true = (vec_bits)(condition != 0);
    return (vec)(((vec_bits)a & is_true) | ((vec_bits)b & ~is_true));
}

#define X load_up_to(in[0] + i, count - i)
#define Y load_up_to(in[1] + i, count - i)
#define Z load_up_to(in[2] + i, count - i)
#define FLOAT_CASE(name, result)                                                                   \
    case name:                                                                                     \
        for (int64_t i = 0; i < count; i += LANES)                                                 \
            store_up_to(out + i, result, count - i);                                               \
        break
#define SCALAR_CASE(name, result)                                                                  \
    case name:                                                                                     \
        for (int64_t i = 0; i < count; i++)                                                        \
            out[i] = result;                                                                       \
        break

static void compute_floats(int function, float *out, const float *const *in, int64_t count) {
    switch (function) {
        FLOAT_CASE(COPY, X);
        FLOAT_CASE(ADD, X + Y);
        FLOAT_CASE(SUBTRACT, X - Y);
        FLOAT_CASE(MULTIPLY, X * Y);
        FLOAT_CASE(DIVIDE, X / Y);
        FLOAT_CASE(MULTIPLY_ADD, X * Y + Z);
        FLOAT_CASE(MINIMUM, -maximum(-X, -Y));
        FLOAT_CASE(MAXIMUM, maximum(X, Y));
        FLOAT_CASE(EQUAL, as_number((vec_bits)(X == Y)));
        FLOAT_CASE(NOT_EQUAL, as_number((vec_bits)(X != Y)));
        FLOAT_CASE(LESS, as_number((vec_bits)(X < Y)));
        FLOAT_CASE(LESS_OR_EQUAL, as_number((vec_bits)(X <= Y)));
        FLOAT_CASE(WHERE, choose(X, Y, Z));
        FLOAT_CASE(ABSOLUTE, (vec)((vec_bits)X & 0x7fffffff));
        FLOAT_CASE(SQUARE_ROOT, square_root(X));
        SCALAR_CASE(EXPONENTIAL, expf(in[0][i]));
        SCALAR_CASE(SINE, sinf(in[0][i]));
        SCALAR_CASE(COSINE, cosf(in[0][i]));
    }
}

#define A in[0][i]
#define B in[1][i]
#define WRAPPING(sign) (int64_t)((uint64_t)A sign(uint64_t) B)

static enum status compute_integers(int function, int64_t *out, const int64_t *const *in,
                                    int64_t count) {
    for (int64_t i = 0; function == FLOOR_DIVIDE && i < count; i++)
        REQUIRE(B != 0 && A != INT64_MIN);
    switch (function) {
        SCALAR_CASE(COPY, A);
        SCALAR_CASE(ADD, WRAPPING(+));
        SCALAR_CASE(SUBTRACT, WRAPPING(-));
        SCALAR_CASE(MULTIPLY, WRAPPING(*));
        SCALAR_CASE(MINIMUM, min(A, B));
        SCALAR_CASE(MAXIMUM, max(A, B));
        SCALAR_CASE(EQUAL, A == B);
        SCALAR_CASE(NOT_EQUAL, A != B);
        SCALAR_CASE(LESS, A < B);
        SCALAR_CASE(LESS_OR_EQUAL, A <= B);
        SCALAR_CASE(WHERE, A ? B : in[2][i]);
        SCALAR_CASE(ABSOLUTE, A < 0 ? (int64_t)(0 - (uint64_t)A) : A);
        SCALAR_CASE(AND, A & B);
        SCALAR_CASE(OR, A | B);
        SCALAR_CASE(FLOOR_DIVIDE, A / B - (A % B != 0 && (A < 0) != (B < 0)));
    default:
        return DECLINED;
    }
    return OK;
}

/* What a task keeps from run to run. A buffer that holds the right run is not filled again. */
struct buffers {
    _Alignas(CACHE_LINE) int64_t elements[INPUTS + 1][RUN];
    const char *sources[INPUTS + 1];
    int64_t counts[INPUTS + 1];
};

static enum status compute_run(const struct walk *walk, char *const *at, int64_t count,
                               struct buffers *buffers) {
    int inner = walk->rank - 1, type = walk->in_floats ? FLOAT32 : INT64;
    void *runs[INPUTS + 1] = {0};
    for (int i = 0; i <= walk->inputs; i++) {
        int64_t stride = walk->strides[i][inner];
        runs[i] = walk->types[i] == type && stride == 1 ? (void *)at[i] : buffers->elements[i];
        if (i == 0 || runs[i] == at[i])
            continue;
        if (buffers->sources[i] == at[i] && buffers->counts[i] >= count)
            continue;
        buffers->sources[i] = at[i];
        buffers->counts[i] = count;
        if (walk->in_floats)
            read_floats(runs[i], at[i], walk->types[i], stride, count);
        else
            read_integers(runs[i], at[i], walk->types[i], stride, count);
    }
    if (!walk->in_floats) {
        const int64_t *inputs[] = {runs[1], runs[2], runs[3]};
        TRY(compute_integers(walk->function, runs[0], inputs, count));
        if (runs[0] != at[0])
            write_integers(at[0], walk->types[0], walk->strides[0][inner], runs[0], count);
        return OK;
    }
    const float *inputs[] = {runs[1], runs[2], runs[3]};
    float *out = runs[0];
    compute_floats(walk->function, out, inputs, count);
    activate(walk->activation, out, 1, count, 0);
    if (runs[0] != at[0])
        write_floats(at[0], walk->types[0], walk->strides[0][inner], out, count);
    return OK;
}

/* Where the row with this number starts, counting rows over the first `rank` dimensions. */
static void find_row(const struct walk *walk, int rank, int64_t row, int64_t *index, char **at) {
    memcpy(at, walk->data, sizeof walk->data);
    for (int d = rank - 1; d >= 0; row /= walk->sizes[d--]) {
        index[d] = row % walk->sizes[d];
        for (int i = 0; i <= walk->inputs; i++)
            at[i] += index[d] * walk->strides[i][d] * element_bytes(walk->types[i]);
    }
}

/* A task is one run. */
static enum status run_walk_tasks(const void *context, int64_t begin, int64_t end, float *scratch) {
    (void)scratch;
    const struct walk *walk = context;
    struct buffers buffers;
    memset(buffers.sources, 0, sizeof buffers.sources);
    int inner = walk->rank - 1, outer = inner - 1;
    int64_t index[MAX_RANK], bytes[INPUTS + 1], length = walk->sizes[inner];
    for (int i = 0; i <= walk->inputs; i++)
        bytes[i] = element_bytes(walk->types[i]);
    char *row_start[INPUTS + 1], *at[INPUTS + 1] = {0};
    int64_t row = begin / walk->runs_per_row, done = begin % walk->runs_per_row * RUN;
    find_row(walk, inner, row, index, row_start);
    for (int64_t task = begin; task < end; task++, done += RUN) {
        if (done >= length) {
            done = 0;
            row++;
            if (++index[outer] == walk->sizes[outer])
                find_row(walk, inner, row, index, row_start);
            else
                for (int i = 0; i <= walk->inputs; i++)
                    row_start[i] += walk->strides[i][outer] * bytes[i];
        }
        for (int i = 0; i <= walk->inputs; i++)
            at[i] = row_start[i] + done * walk->strides[i][inner] * bytes[i];
        TRY(compute_run(walk, at, min(RUN, length - done), &buffers));
    }
    return OK;
}

/* A copy whose source has the last two dimensions the other way round. A task is LANES rows. */
static enum status run_transpose_tasks(const void *context, int64_t begin, int64_t end,
                                       float *scratch) {
    (void)scratch;
    const struct walk *walk = context;
    int outer = walk->rank - 2;
    int64_t rows = walk->sizes[outer], columns = walk->sizes[outer + 1], index[MAX_RANK];
    int64_t target_stride = walk->strides[0][outer], source_stride = walk->strides[1][outer + 1];
    for (int64_t task = begin; task < end; task++) {
        char *at[INPUTS + 1];
        find_row(walk, outer, task / divide_up(rows, LANES), index, at);
        int64_t row = task % divide_up(rows, LANES) * LANES;
        for (int64_t column = 0; column < columns; column += LANES) {
            vec square[LANES];
            load_transposed(square, (float *)at[1] + column * source_stride + row, source_stride,
                            columns - column, rows - row);
            float *target = (float *)at[0] + row * target_stride + column;
            UNROLL
            for (int i = 0; i < LANES; i++) {
                if (row + i < rows)
                    store_up_to(target + i * target_stride, square[i], columns - column);
            }
        }
    }
    return OK;
}

/* Moves the dimension in which the source is consecutive next to the last, if that helps. */
static int prepare_transpose(struct walk *walk) {
    int inner = walk->rank - 1, found = 0;
    if (walk->function != COPY || walk->activation || walk->strides[0][inner] != 1)
        return 0;
    if (walk->types[0] != FLOAT32 || walk->types[1] != FLOAT32 || walk->strides[1][inner] <= 1)
        return 0;
    while (found < inner && walk->strides[1][found] != 1)
        found++;
    int64_t *lists[] = {walk->sizes, walk->strides[0], walk->strides[1]};
    for (int i = 0; i < 3 && found < inner; i++) {
        int64_t moved = lists[i][found];
        lists[i][found] = lists[i][inner - 1];
        lists[i][inner - 1] = moved;
    }
    return found < inner;
}

/* `values` are the result and the inputs, all of one shape. */
static enum status run_walk(struct walk *walk, const struct value *values) {
    int64_t total = element_count(&values[0]);
    if (total == 0)
        return OK;
    int order[MAX_RANK];
    memory_order(&values[0], order);
    walk->rank = 0;
    for (int place = 0; place < values[0].rank; place++) {
        int d = order[place], joins = walk->rank > 0;
        int64_t size = values[0].sizes[d];
        if (size == 1)
            continue;
        for (int i = 0; joins && i <= walk->inputs; i++)
            joins = walk->strides[i][walk->rank - 1] == size * values[i].strides[d];
        walk->rank += !joins;
        walk->sizes[walk->rank - 1] = joins ? walk->sizes[walk->rank - 1] * size : size;
        for (int i = 0; i <= walk->inputs; i++)
            walk->strides[i][walk->rank - 1] = values[i].strides[d];
    }
    if (walk->rank == 0)
        walk->sizes[walk->rank++] = 1;
    for (int i = 0; i <= walk->inputs; i++) {
        walk->data[i] = values[i].data;
        walk->types[i] = values[i].type;
    }

    int64_t threads = threads_for(total * RELATIVE_COST), length = walk->sizes[walk->rank - 1];
    if (prepare_transpose(walk)) {
        int64_t rows = walk->sizes[walk->rank - 2];
        int64_t tasks = total / length / rows * divide_up(rows, LANES);
        return run_tasks(run_transpose_tasks, walk, tasks, threads, 0);
    }
    walk->runs_per_row = divide_up(length, RUN);
    int64_t tasks = total / length * walk->runs_per_row;
    return threads == 1 ? run_walk_tasks(walk, 0, tasks, NULL)
                        : run_tasks(run_walk_tasks, walk, tasks, threads, 0);
}

enum status copy_into(const struct value *target, const struct value *source) {
    struct value values[] = {*target, *source};
    TRY(expand_to(&values[1], target));
    if (target->type == source->type && is_dense(target, NULL) && is_dense(&values[1], NULL)) {
        int64_t bytes = element_count(target) * element_bytes(target->type);
        if (bytes)
            memcpy(target->data, source->data, (size_t)bytes);
        return OK;
    }
    int from_floats = is_float(source->type) || source->type == FLOAT64;
    int in_floats = is_float(target->type) || (target->type == BOOL && from_floats);
    return run_walk(&(struct walk){.function = COPY, .inputs = 1, .in_floats = in_floats}, values);
}

static int64_t stored_count(const struct value *value) {
    int64_t count = 1;
    for (int d = 0; d < value->rank; d++)
        count *= value->strides[d] ? value->sizes[d] : 1;
    return count;
}

/* (function, type computed in, type of the result, activation, the number of an input that must
 * not be broadcast or -1, inputs...) */
OPERATOR(elementwise) {
    struct walk walk = {.function = (int)integer(in[0]),
                        .inputs = (int)count - 5,
                        .in_floats = integer(in[1]) == FLOAT32,
                        .activation = pointer(in[3])};
    struct value shape = {0}, values[INPUTS + 1];
    REQUIRE(walk.inputs <= INPUTS);
    for (int i = 0; i < walk.inputs; i++)
        TRY(broadcast_sizes(&shape, in[5 + i]));
    REQUIRE(integer(in[4]) < 0 || has_sizes_of(in[5 + integer(in[4])], &shape));
    int largest = 1;
    for (int i = 1; i <= walk.inputs; i++) {
        values[i] = *in[4 + i];
        TRY(expand_to(&values[i], &shape));
        if (stored_count(&values[i]) > stored_count(&values[largest]))
            largest = i;
    }
    /* What all inputs repeat along a dimension, as masks do, is computed and stored once. */
    *out = shape;
    out->type = (int32_t)integer(in[2]);
    for (int d = 0; d < shape.rank; d++) {
        int varies = shape.sizes[d] == 0;
        for (int i = 1; i <= walk.inputs; i++)
            varies |= values[i].strides[d] != 0;
        if (!varies)
            out->sizes[d] = 1;
    }
    int order[MAX_RANK];
    memory_order(&values[largest], order);
    TRY(allocate_in_place(frame, out, order));
    values[0] = *out;
    TRY(run_walk(&walk, values));
    return expand_to(out, &shape);
}
