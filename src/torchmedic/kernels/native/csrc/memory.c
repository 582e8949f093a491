/* Places buffers in the workspace. The list of instructions says when each is free again. */
#include <stdlib.h>
#include <string.h>

#include "executor.h"

/* No tensor is larger, so sums of sizes and offsets cannot overflow. */
static const int64_t MAX_BYTES = (int64_t)1 << 46;

static int is_in_workspace(const struct frame *frame, const char *start) {
    return (uintptr_t)start - (uintptr_t)frame->workspace < (uintptr_t)frame->workspace_bytes;
}

/* The lowest gap keeps the pages that were ever touched few, and those in use warm. */
static char *place(struct frame *frame, int64_t bytes, int64_t owner) {
    if (frame->buffer_count == frame->buffer_limit)
        return NULL;
    int64_t index = 0, offset = 0, padded = round_up(max(bytes, 1), CACHE_LINE);
    for (; index < frame->buffer_count; index++) {
        const struct buffer *next = &frame->buffers[index];
        if (!is_in_workspace(frame, next->start))
            break;
        if (offset + padded <= next->start - frame->workspace)
            break;
        offset = next->start - frame->workspace + next->bytes;
    }
    void *start;
    if (offset + padded <= frame->workspace_bytes)
        start = frame->workspace + offset;
    else if (posix_memalign(&start, CACHE_LINE, (size_t)max(bytes, 1)) == 0)
        index = frame->buffer_count;
    else
        return NULL;
    struct buffer *buffer = &frame->buffers[index];
    memmove(buffer + 1, buffer, (size_t)(frame->buffer_count++ - index) * sizeof *buffer);
    *buffer = (struct buffer){start, padded, owner};
    return start;
}

void release(struct frame *frame, int64_t slot) {
    int64_t kept = 0;
    for (int64_t index = 0; index < frame->buffer_count; index++) {
        struct buffer buffer = frame->buffers[index];
        if (buffer.owner != slot)
            frame->buffers[kept++] = buffer;
        else if (!is_in_workspace(frame, buffer.start))
            free(buffer.start);
    }
    frame->buffer_count = kept;
}

void tm_end_call(struct frame *frame) {
    while (frame->buffer_count)
        release(frame, frame->buffers[0].owner);
}

static enum status set_strides(struct value *value, const int *order, int64_t *bytes) {
    int64_t stride = 1;
    for (int i = value->rank - 1; i >= 0; i--) {
        int d = order ? order[i] : i;
        value->strides[d] = stride;
        REQUIRE(value->sizes[d] >= 0);
        REQUIRE(!__builtin_mul_overflow(stride, value->sizes[d], &stride) && stride < MAX_BYTES);
    }
    *bytes = stride * element_bytes(value->type);
    return OK;
}

enum status allocate(struct frame *frame, struct value *value, const int *order,
                     enum lifetime lifetime) {
    int64_t bytes;
    TRY(set_strides(value, order, &bytes));
    value->data = place(frame, bytes, lifetime == RESULT ? frame->slot : TEMPORARY_SLOT);
    return value->data ? OK : OUT_OF_MEMORY;
}

enum status allocate_in_place(struct frame *frame, struct value *value, const int *order) {
    if (frame->spare_slot < 0)
        return allocate(frame, value, order, RESULT);
    const struct value *spare = &frame->slots[frame->spare_slot];
    int alike = spare->type == value->type && has_sizes_of(spare, value) && is_dense(spare, order);
    for (int64_t index = 0; alike && index < frame->buffer_count; index++) {
        struct buffer *buffer = &frame->buffers[index];
        if (buffer->owner == frame->spare_slot && buffer->start == spare->data) {
            int64_t bytes;
            buffer->owner = frame->slot;
            value->data = buffer->start;
            return set_strides(value, order, &bytes);
        }
    }
    return allocate(frame, value, order, RESULT);
}

void memory_order(const struct value *value, int *order) {
    int64_t keys[MAX_RANK], inner = 0;
    /* A dimension that is not stored stays in front of the one after it. */
    for (int d = value->rank - 1; d >= 0; d--)
        inner = keys[d] = value->sizes[d] > 1 && value->strides[d] ? value->strides[d] : inner;
    for (int d = 0; d < value->rank; d++) {
        int i = d;
        for (; i > 0 && keys[order[i - 1]] < keys[d]; i--)
            order[i] = order[i - 1];
        order[i] = d;
    }
}

int is_dense(const struct value *value, const int *order) {
    int64_t stride = 1;
    for (int i = value->rank - 1; i >= 0; i--) {
        int d = order ? order[i] : i;
        if (value->sizes[d] != 1 && value->strides[d] != stride)
            return 0;
        stride *= value->sizes[d];
    }
    return 1;
}

int has_sizes_of(const struct value *value, const struct value *shape) {
    return value->rank == shape->rank &&
           !memcmp(value->sizes, shape->sizes, (size_t)shape->rank * sizeof(int64_t));
}

enum status to_dense(struct frame *frame, struct value *out, const struct value *source, int type,
                     const int *order, enum lifetime lifetime) {
    *out = *source;
    if (source->type == type && is_dense(source, order)) {
        int64_t bytes;
        return set_strides(out, order, &bytes);
    }
    out->type = type;
    TRY(allocate(frame, out, order, lifetime));
    return copy_into(out, source);
}

enum status dense_rows(struct frame *frame, struct value *x, const struct value *given,
                       int64_t depth) {
    REQUIRE(given->rank >= 1 && is_float(given->type) && element_count(given) > 0);
    REQUIRE(given->sizes[given->rank - 1] == depth);
    return to_dense(frame, x, given, FLOAT32, NULL, TEMPORARY);
}

enum status with_consecutive_rows(struct frame *frame, struct value *out, const struct value *x,
                                  int type) {
    *out = *x;
    if (x->type == type && (x->strides[x->rank - 1] == 1 || x->sizes[x->rank - 1] == 1))
        return OK;
    return to_dense(frame, out, x, type, NULL, TEMPORARY);
}

static void add_outer_dimensions(struct value *value, int rank) {
    int added = rank - value->rank;
    for (int d = rank - 1; d >= 0 && added > 0; d--) {
        value->sizes[d] = d < added ? 1 : value->sizes[d - added];
        value->strides[d] = d < added ? 0 : value->strides[d - added];
    }
    value->rank = (int32_t)max(rank, value->rank);
}

enum status broadcast_sizes(struct value *shape, const struct value *other) {
    add_outer_dimensions(shape, other->rank);
    int64_t *sizes = shape->sizes + shape->rank - other->rank, count = 1;
    for (int d = 0; d < other->rank; d++) {
        if (sizes[d] == 1)
            sizes[d] = other->sizes[d];
        REQUIRE(other->sizes[d] == 1 || other->sizes[d] == sizes[d]);
    }
    for (int d = 0; d < shape->rank; d++)
        REQUIRE(!__builtin_mul_overflow(count, max(shape->sizes[d], 1), &count) &&
                count < MAX_BYTES);
    return OK;
}

enum status expand_to(struct value *value, const struct value *shape) {
    REQUIRE(value->rank <= shape->rank);
    add_outer_dimensions(value, shape->rank);
    for (int d = 0; d < shape->rank; d++) {
        if (value->sizes[d] == shape->sizes[d])
            continue;
        REQUIRE(value->sizes[d] == 1);
        value->sizes[d] = shape->sizes[d];
        value->strides[d] = 0;
    }
    return OK;
}

enum status read_vector(struct frame *frame, const struct value *vector, int64_t length,
                        const float **values) {
    *values = NULL;
    if (vector->type == NO_TYPE)
        return OK;
    REQUIRE(vector->rank == 1 && vector->sizes[0] == length);
    struct value dense;
    TRY(to_dense(frame, &dense, vector, FLOAT32, NULL, TEMPORARY));
    *values = floats(&dense);
    return OK;
}
