/* Operators that put a tensor together from others: by index, side by side, or from a range. */
#include <string.h>

#include "executor.h"

/* (start, end, step) */
OPERATOR(arange) {
    int64_t start = integer(in[0]), step = integer(in[2]), span;
    REQUIRE(in[0]->type == INT64 && in[1]->type == INT64 && in[2]->type == INT64);
    REQUIRE(step > 0 && step <= INT32_MAX && !__builtin_sub_overflow(integer(in[1]), start, &span));
    REQUIRE(span >= 0 && span < INT64_MAX - step);
    *out = (struct value){.type = INT64, .rank = 1, .sizes = {divide_up(span, step)}};
    TRY(allocate(frame, out, NULL, RESULT));
    for (int64_t i = 0; i < out->sizes[0]; i++)
        ((int64_t *)out->data)[i] = start + i * step;
    return OK;
}

/* As torch does, this passes over an empty tensor of one dimension. */
static int is_left_out(const struct value *part) {
    return part->rank == 1 && part->sizes[0] == 0;
}

/* (type, dimension, tensors...) */
OPERATOR(cat) {
    int64_t dimension = integer(in[1]), length = 0;
    const struct value *largest = in[2];
    for (int64_t i = 2; i < count; i++) {
        const struct value *part = in[i];
        int is_stored = part->rank > 0 && part->strides[part->rank - 1] != 0;
        if (is_left_out(largest) || (is_stored && element_count(part) > element_count(largest)))
            largest = part;
    }
    REQUIRE(is_inside(dimension, largest->rank));
    for (int64_t i = 2; i < count; i++) {
        if (is_left_out(in[i]))
            continue;
        REQUIRE(in[i]->rank == largest->rank);
        for (int d = 0; d < largest->rank; d++)
            REQUIRE(d == dimension || in[i]->sizes[d] == largest->sizes[d]);
        length += in[i]->sizes[dimension];
    }
    int order[MAX_RANK];
    memory_order(largest, order);
    *out = *largest;
    out->type = (int32_t)integer(in[0]);
    out->sizes[dimension] = length;
    TRY(allocate(frame, out, order, RESULT));
    struct value target = *out;
    for (int64_t i = 2; i < count; i++) {
        if (element_count(in[i]) == 0)
            continue;
        target.sizes[dimension] = in[i]->sizes[dimension];
        TRY(copy_into(&target, in[i]));
        target.data += target.sizes[dimension] * out->strides[dimension] * element_bytes(out->type);
    }
    return OK;
}

/* Both are contiguous, so all that lies inside `dimension` is one run of bytes. */
static void copy_runs(const struct value *whole, char *target, const struct value *part,
                      int64_t dimension) {
    int64_t runs = 1;
    for (int d = 0; d < dimension; d++)
        runs *= whole->sizes[d];
    int64_t bytes = element_count(part) / runs * element_bytes(part->type);
    int64_t step = element_count(whole) / runs * element_bytes(whole->type);
    for (int64_t run = 0; bytes && run < runs; run++)
        memcpy(target + run * step, part->data + run * bytes, (size_t)bytes);
}

/* (target, dimension, tensors...): `cat`, into memory that is there already. A tensor may be in
 * its place from the start. */
OPERATOR(append) {
    int64_t dimension = integer(in[1]), done = 0;
    *out = *in[0];
    REQUIRE(is_inside(dimension, out->rank) && element_count(out) > 0);
    for (int64_t i = 2; i < count; i++) {
        struct value target = *out;
        REQUIRE(in[i]->rank == out->rank);
        target.sizes[dimension] = in[i]->sizes[dimension];
        REQUIRE(!memcmp(target.sizes, in[i]->sizes, (size_t)out->rank * sizeof(int64_t)));
        REQUIRE(done + target.sizes[dimension] <= out->sizes[dimension]);
        target.data += done * out->strides[dimension] * element_bytes(out->type);
        done += target.sizes[dimension];
        int is_alike = in[i]->type == out->type;
        if (is_alike && in[i]->data == target.data &&
            !memcmp(target.strides, in[i]->strides, (size_t)out->rank * sizeof(int64_t)))
            continue;
        if (is_alike && is_dense(in[i], NULL) && is_dense(out, NULL))
            copy_runs(out, target.data, in[i], dimension);
        else
            TRY(copy_into(&target, in[i]));
    }
    REQUIRE(done == out->sizes[dimension]);
    return OK;
}

/* (tensor, whether a negative index counts from the end, indices of the first dimensions...) */
OPERATOR(index) {
    int indexed = (int)count - 2;
    struct value table = *in[0], row = {.rank = table.rank - indexed}, offsets = {.type = INT64};
    REQUIRE(row.rank >= 0);
    memcpy(row.sizes, table.sizes + indexed, (size_t)row.rank * sizeof(int64_t));
    memcpy(row.strides, table.strides + indexed, (size_t)row.rank * sizeof(int64_t));
    if (!is_dense(&row, NULL))
        TRY(to_dense(frame, &table, in[0], table.type, NULL, TEMPORARY));

    for (int i = 0; i < indexed; i++)
        TRY(broadcast_sizes(&offsets, in[2 + i]));
    struct value indices = offsets;
    TRY(allocate(frame, &offsets, NULL, TEMPORARY));
    TRY(allocate(frame, &indices, NULL, TEMPORARY));
    int64_t rows = element_count(&offsets), *offset = (int64_t *)offsets.data;
    memset(offset, 0, (size_t)rows * sizeof *offset);
    for (int i = 0; i < indexed; i++) {
        TRY(copy_into(&indices, in[2 + i]));
        for (int64_t place = 0; place < rows; place++) {
            int64_t index = ((const int64_t *)indices.data)[place];
            index += index < 0 && integer(in[1]) ? table.sizes[i] : 0;
            REQUIRE(is_inside(index, table.sizes[i]));
            offset[place] += index * table.strides[i];
        }
    }

    *out = offsets;
    out->type = table.type;
    out->rank += row.rank;
    REQUIRE(out->rank <= MAX_RANK);
    memcpy(out->sizes + offsets.rank, row.sizes, (size_t)row.rank * sizeof(int64_t));
    TRY(allocate(frame, out, NULL, RESULT));
    int64_t bytes = element_bytes(table.type), row_bytes = element_count(&row) * bytes;
    for (int64_t place = 0; row_bytes && place < rows; place++)
        memcpy(out->data + place * row_bytes, table.data + offset[place] * bytes,
               (size_t)row_bytes);
    return OK;
}
