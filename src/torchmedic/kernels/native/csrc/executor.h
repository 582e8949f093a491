/* The executor runs a list of operators over strided tensors. executor.py mirrors this file.
 *
 * An operator works out the size of its result from its operands, so one list serves every shape.
 * It checks those operands before it touches memory, and declines what it does not take. The
 * caller then runs the model's own Python, which raises what torch raises.
 */
#pragma once

#include <stddef.h>

#include "shapes.h"

#define MAX_RANK 8
#define MAX_OPERANDS 256

/* As torch numbers them. An operand that was left out has NO_TYPE. */
enum type {
    NO_TYPE = -1,
    UINT8 = 0,
    INT32 = 3,
    INT64 = 4,
    FLOAT16 = 5,
    FLOAT32 = 6,
    FLOAT64 = 7,
    BOOL = 11,
    BRAIN16 = 15,
};

/* A tensor, whose strides count elements. A number has rank 0, and its data is `number`. */
struct value {
    char *data;
    int32_t type, rank;
    union {
        int64_t integer;
        double real;
    } number;
    int64_t sizes[MAX_RANK], strides[MAX_RANK];
};

/* Memory that the result in the slot `owner` lies in. */
struct buffer {
    char *start;
    int64_t bytes, owner;
};

/* The state of one call. */
struct frame {
    const struct value *constants;
    struct value *slots;
    /* What does not fit in the workspace is allocated on its own. */
    char *workspace;
    int64_t workspace_bytes;
    /* In the order of their addresses. */
    struct buffer *buffers;
    int64_t buffer_count, buffer_limit;
    /* Words that Python sent with this call, and those that it gets back. */
    const int64_t *received;
    int64_t *sent;
    /* If not NULL, each instruction adds its nanoseconds to its entry. */
    int64_t *times;
    /* Of the running instruction: its result's slot, and an operand that it may overwrite. */
    int64_t slot, spare_slot;
};

typedef const struct value *const *operands;
typedef enum status operator_function(struct frame *frame, struct value *out, operands in,
                                      int64_t count);
/* Python finds an operator by its name. */
#define OPERATOR(name)                                                                             \
    EXPORT enum status tm_operator_##name(                                                         \
        struct frame *frame __attribute__((unused)), struct value *out __attribute__((unused)),    \
        operands in __attribute__((unused)), int64_t count __attribute__((unused)))

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return DECLINED;                                                                       \
    } while (0)

#define TRY(call)                                                                                  \
    do {                                                                                           \
        enum status tried = (call);                                                                \
        if (tried != OK)                                                                           \
            return tried;                                                                          \
    } while (0)

/* `code` is a flag that the executor keeps, the number of instructions, and the instructions. Each
 * is its function, its slot, its spare slot, and two counted lists: operands, and slots whose
 * memory is free afterwards. An operand is a slot, or the complement of a constant's index. */
EXPORT enum status tm_execute(struct frame *frame, int64_t *code, const int64_t *received,
                              int64_t *sent);
/* Frees all buffers. */
EXPORT void tm_end_call(struct frame *frame);

/* Whether the memory of a value is the instruction's result, or is needed only during it. */
enum lifetime { RESULT, TEMPORARY };

/* Gives `value`, which has its type and sizes, dense strides and memory. `order` lists the
 * dimensions from the outermost in memory, and is NULL for the contiguous layout. */
enum status allocate(struct frame *frame, struct value *value, const int *order,
                     enum lifetime lifetime);
/* The same, in the memory of the spare operand if that is laid out alike. */
enum status allocate_in_place(struct frame *frame, struct value *value, const int *order);
void release(struct frame *frame, int64_t slot);
#define TEMPORARY_SLOT (-1)

/* `source` if it has this type and is dense in this order, and otherwise a copy that is. */
enum status to_dense(struct frame *frame, struct value *out, const struct value *source, int type,
                     const int *order, enum lifetime lifetime);
/* The input of a linear layer, whose last size must be `depth`, as dense float32. */
enum status dense_rows(struct frame *frame, struct value *x, const struct value *given,
                       int64_t depth);
/* `x` in `type`, with a last dimension that is consecutive. */
enum status with_consecutive_rows(struct frame *frame, struct value *out, const struct value *x,
                                  int type);
/* The float32 values of a vector that must have this length. NULL for one that was left out. */
enum status read_vector(struct frame *frame, const struct value *vector, int64_t length,
                        const float **values);
/* Converts and broadcasts. */
enum status copy_into(const struct value *target, const struct value *source);
/* Reads a torch.Tensor. */
enum status read_tensor(const void *object, struct value *out);

void memory_order(const struct value *value, int *order);
int is_dense(const struct value *value, const int *order);
int has_sizes_of(const struct value *value, const struct value *shape);
/* Widens the sizes of `shape` so that `other` broadcasts to them. */
enum status broadcast_sizes(struct value *shape, const struct value *other);
/* Gives `value` the sizes of `shape`, by strides of zero. */
enum status expand_to(struct value *value, const struct value *shape);

static inline int64_t element_bytes(int type) {
    if (type == INT64 || type == FLOAT64)
        return 8;
    if (type == INT32 || type == FLOAT32)
        return 4;
    return type == FLOAT16 || type == BRAIN16 ? 2 : 1;
}

/* The float types that the executor computes on, always in float32. */
static inline int is_float(int type) {
    return type == FLOAT32 || type == FLOAT16 || type == BRAIN16;
}

static inline int64_t element_count(const struct value *value) {
    int64_t count = 1;
    for (int d = 0; d < value->rank; d++)
        count *= value->sizes[d];
    return count;
}

static inline int64_t integer(const struct value *value) {
    return value->number.integer;
}

/* Where a slice starts or stops, as in Python. */
static inline int64_t slice_edge(const struct value *edge, int64_t size, int64_t absent) {
    if (edge->type == NO_TYPE)
        return absent;
    return integer(edge) < 0 ? max(integer(edge) + size, 0) : min(integer(edge), size);
}

static inline double real(const struct value *value) {
    return value->type == FLOAT64 ? value->number.real : (double)value->number.integer;
}

static inline const void *pointer(const struct value *value) {
    return value->type == NO_TYPE ? NULL : (const void *)(intptr_t)value->number.integer;
}

static inline float *floats(const struct value *value) {
    return (float *)value->data;
}
