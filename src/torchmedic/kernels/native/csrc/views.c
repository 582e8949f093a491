/* Operators that only change sizes and strides, where they can. No dimension is negative here. */
#include "executor.h"

static enum status take_sizes(struct value *out, operands sizes, int64_t count) {
    REQUIRE(count <= MAX_RANK);
    out->rank = (int32_t)count;
    for (int d = 0; d < count; d++) {
        REQUIRE(sizes[d]->type == INT64);
        out->sizes[d] = integer(sizes[d]);
    }
    return OK;
}

/* Whether the elements of `in` can be walked in the sizes of `out`. It sets the strides if so. */
static int find_strides(struct value *out, const struct value *in) {
    int to = out->rank - 1;
    for (int from = in->rank - 1; from >= 0;) {
        if (in->sizes[from] == 1) {
            from--;
            continue;
        }
        /* Dimensions that follow each other in memory are one run, which the new ones divide. */
        int64_t step = in->strides[from], run = in->sizes[from--], taken = 1;
        while (from >= 0 && (in->sizes[from] == 1 || in->strides[from] == run * step))
            run *= in->sizes[from--];
        for (; to >= 0 && taken < run; taken *= out->sizes[to--])
            out->strides[to] = taken * step;
        if (taken != run)
            return 0;
    }
    for (; to >= 0; to--)
        out->strides[to] = to + 1 < out->rank ? out->strides[to + 1] * out->sizes[to + 1] : 1;
    return 1;
}

/* (tensor, sizes...), of which one may be -1. */
OPERATOR(reshape) {
    TRY(take_sizes(out, in + 1, count - 1));
    int64_t known = 1, total = element_count(in[0]), *open = NULL;
    for (int d = 0; d < out->rank; d++) {
        if (out->sizes[d] == -1 && !open)
            open = &out->sizes[d];
        else
            REQUIRE(out->sizes[d] > 0 && !__builtin_mul_overflow(known, out->sizes[d], &known));
    }
    REQUIRE(total > 0 && (open ? total % known == 0 : total == known));
    if (open)
        *open = total / known;
    struct value source = *in[0];
    if (!find_strides(out, &source)) {
        TRY(to_dense(frame, &source, in[0], in[0]->type, NULL, RESULT));
        find_strides(out, &source);
    }
    out->type = source.type;
    out->data = source.data;
    return OK;
}

/* (tensor, dimensions...). A dimension of -1 is a new one, of size 1. */
OPERATOR(permute) {
    REQUIRE(count - 1 <= MAX_RANK);
    *out = (struct value){.data = in[0]->data, .type = in[0]->type, .rank = (int32_t)count - 1};
    for (int d = 0; d < out->rank; d++) {
        int64_t from = integer(in[d + 1]);
        REQUIRE(from < in[0]->rank);
        out->sizes[d] = from < 0 ? 1 : in[0]->sizes[from];
        out->strides[d] = from < 0 ? 0 : in[0]->strides[from];
    }
    REQUIRE(element_count(out) == element_count(in[0]));
    return OK;
}

/* (tensor, sizes...), where -1 keeps a size. */
OPERATOR(expand) {
    struct value shape = {0}, checked = {0};
    TRY(take_sizes(&shape, in + 1, count - 1));
    for (int d = 0, from = in[0]->rank - shape.rank; d < shape.rank; d++, from++) {
        if (shape.sizes[d] == -1 && from >= 0)
            shape.sizes[d] = in[0]->sizes[from];
        REQUIRE(shape.sizes[d] >= 0);
    }
    TRY(broadcast_sizes(&checked, &shape));
    *out = *in[0];
    return expand_to(out, &shape);
}

/* (tensor, dimension, start, stop, step), as in Python. */
OPERATOR(slice) {
    int64_t d = integer(in[1]), step = integer(in[4]);
    REQUIRE(is_inside(d, in[0]->rank) && step > 0 && step <= INT32_MAX);
    *out = *in[0];
    int64_t size = out->sizes[d], start = slice_edge(in[2], size, 0);
    out->sizes[d] = divide_up(max(slice_edge(in[3], size, size) - start, 0), step);
    if (element_count(out))
        out->data += start * out->strides[d] * element_bytes(out->type);
    if (out->sizes[d] > 1)
        out->strides[d] *= step;
    return OK;
}

/* (tensor, dimension, index) */
OPERATOR(select) {
    int64_t d = integer(in[1]), index = integer(in[2]);
    REQUIRE(is_inside(d, in[0]->rank));
    *out = *in[0];
    index += index < 0 ? out->sizes[d] : 0;
    REQUIRE(is_inside(index, out->sizes[d]));
    if (element_count(out))
        out->data += index * out->strides[d] * element_bytes(out->type);
    for (out->rank--; d < out->rank; d++) {
        out->sizes[d] = out->sizes[d + 1];
        out->strides[d] = out->strides[d + 1];
    }
    return OK;
}

/* (tensor, type, dimensions from the outermost...): the tensor, dense in that order. */
OPERATOR(arrange) {
    int order[MAX_RANK];
    REQUIRE(in[0]->rank == count - 2);
    for (int d = 0; d < in[0]->rank; d++)
        order[d] = (int)integer(in[d + 2]);
    return to_dense(frame, out, in[0], (int)integer(in[1]), order, RESULT);
}

/* (type, number, sizes...). Only one element is stored. */
OPERATOR(full) {
    *out = (struct value){.type = (int32_t)integer(in[0])};
    TRY(allocate(frame, out, NULL, RESULT));
    TRY(copy_into(out, in[1]));
    struct value shape = {0}, checked = {0};
    TRY(take_sizes(&shape, in + 2, count - 2));
    for (int d = 0; d < shape.rank; d++)
        REQUIRE(shape.sizes[d] >= 0);
    TRY(broadcast_sizes(&checked, &shape));
    return expand_to(out, &shape);
}
