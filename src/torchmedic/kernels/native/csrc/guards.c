/* Checks that Python's objects and torch's tensors are as they were. guards.py makes the lists.
 *
 * This uses only functions that Python and torch export, and is handed their addresses, so one
 * library serves every version of both.
 */
#include "executor.h"
#include "vector.h"

typedef void object;

struct host {
    int (*dict_next)(object *, intptr_t *, object **, object **);
    intptr_t (*dict_size)(object *);
    object *(*dict_item)(object *, object *);
    object *(*attribute)(object *, object *);
    object *(*call)(object *, object *const *, size_t, object *);
    object *(*next)(object *);
    int (*compare)(object *, object *, int);
    void (*drop)(object *);
    void (*clear_error)(void);
    int32_t (*tensor_data)(const void *, const void **);
    int32_t (*tensor_type)(const void *, int32_t *);
    int32_t (*tensor_rank)(const void *, int64_t *);
    int32_t (*tensor_sizes)(const void *, const int64_t **);
    int32_t (*tensor_strides)(const void *, const int64_t **);
    /* Where a torch.Tensor holds its at::Tensor. */
    int64_t tensor_offset;
    /* Where a dict holds a tag that each write changes, or 0 if this Python has none. */
    int64_t tag_offset;
};

static struct host host;

EXPORT void tm_use_host(const struct host *given) {
    host = *given;
}

enum status read_tensor(const void *python_object, struct value *out) {
    const void *tensor = (const char *)python_object + host.tensor_offset;
    const int64_t *sizes, *strides;
    int64_t rank;
    REQUIRE(host.tensor_rank(tensor, &rank) == 0 && rank <= MAX_RANK);
    REQUIRE(host.tensor_sizes(tensor, &sizes) == 0 && host.tensor_strides(tensor, &strides) == 0);
    REQUIRE(host.tensor_type(tensor, &out->type) == 0);
    REQUIRE(host.tensor_data(tensor, (const void **)&out->data) == 0);
    out->rank = (int32_t)rank;
    for (int d = 0; d < rank; d++) {
        out->sizes[d] = sizes[d];
        out->strides[d] = strides[d];
    }
    REQUIRE(out->data || element_count(out) == 0);
    return OK;
}

EXPORT enum status tm_read_tensor(const void *python_object, struct value *out) {
    return read_tensor(python_object, out);
}

/* Each step is reversible, so a change of any one word always changes the result. */
EXPORT uint64_t tm_digest(const char *data, int64_t bytes) {
    enum { WAYS = 4 };
    vec_bits states[WAYS] = {{0}}, words[WAYS];
    for (int64_t done = 0; done < bytes; done += (int64_t)sizeof words) {
        if (bytes - done >= (int64_t)sizeof words) {
            memcpy(words, data + done, sizeof words);
        } else {
            memset(words, 0, sizeof words);
            memcpy(words, data + done, (size_t)(bytes - done));
        }
        UNROLL
        for (int way = 0; way < WAYS; way++) {
            vec_bits mixed = (states[way] ^ words[way]) * 0x9e3779b1u;
            states[way] = mixed ^ mixed >> 15;
        }
    }
    uint64_t parts[sizeof states / (sizeof(uint64_t))], digest = 0;
    memcpy(parts, states, sizeof parts);
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        digest = (digest ^ parts[i]) * 0x9e3779b97f4a7c15u;
        digest ^= digest >> 29;
    }
    return digest;
}

/* With `bytes`, the tensor's storage must also have this digest. */
struct tensor_guard {
    const void *tensor;
    const char *storage;
    int64_t bytes;
    uint64_t digest;
    struct value value;
};

EXPORT int tm_tensors_hold(const struct tensor_guard *guards, int64_t count) {
    for (const struct tensor_guard *guard = guards; guard < guards + count; guard++) {
        const struct value *before = &guard->value;
        struct value now;
        if (read_tensor(guard->tensor, &now) != OK || now.data != before->data)
            return 0;
        if (now.type != before->type || now.rank != before->rank)
            return 0;
        for (int d = 0; d < now.rank; d++) {
            if (now.sizes[d] != before->sizes[d] || now.strides[d] != before->strides[d])
                return 0;
        }
        if (guard->bytes && tm_digest(guard->storage, guard->bytes) != guard->digest)
            return 0;
    }
    return 1;
}

/* A guard is its kind, the object, a key, a function or an offset, and a counted list of what is
 * expected. */
enum guard { FIELD, DICT, ITEM, ATTRIBUTE, ITERATION, CALL, EQUAL_CALL };
struct guard_record {
    int64_t kind;
    object *owner;
    union {
        object *key;
        uint64_t tag;
        int64_t offset;
    };
    int64_t count;
    object *expected[];
};

static int is_expected(object *found, object *expected) {
    if (found)
        host.drop(found);
    else
        host.clear_error();
    return found == expected;
}

/* Keys and values in turn. A value of NULL stands for any. */
static int entries_hold(const struct guard_record *guard) {
    if (2 * host.dict_size(guard->owner) != guard->count)
        return 0;
    intptr_t position = 0;
    for (int64_t i = 0; i < guard->count; i += 2) {
        object *key, *value;
        host.dict_next(guard->owner, &position, &key, &value);
        if (key != guard->expected[i] ||
            (guard->expected[i + 1] && value != guard->expected[i + 1]))
            return 0;
    }
    return 1;
}

/* An ITEM has its value, and then its key. */
static int dict_holds(struct guard_record *guard) {
    uint64_t tag = *(const uint64_t *)((const char *)guard->owner + host.tag_offset);
    if (host.tag_offset && tag == guard->tag)
        return 1;
    int holds = guard->kind == DICT
                    ? entries_hold(guard)
                    : host.dict_item(guard->owner, guard->expected[1]) == guard->expected[0];
    if (holds)
        guard->tag = tag;
    return holds;
}

static int iteration_holds(const struct guard_record *guard) {
    object *iterator = host.call(guard->key, &guard->owner, 1, NULL);
    if (!iterator)
        return is_expected(NULL, guard->owner);
    int holds = 1;
    for (int64_t i = 0; holds && i <= guard->count; i++)
        holds = is_expected(host.next(iterator), i < guard->count ? guard->expected[i] : NULL);
    host.drop(iterator);
    return holds;
}

static int guard_holds(struct guard_record *guard) {
    const int equal = 2; /* Py_EQ */
    switch (guard->kind) {
    case FIELD:
        return *(object **)((char *)guard->owner + guard->offset) == guard->expected[0];
    case DICT:
    case ITEM:
        return dict_holds(guard);
    case ATTRIBUTE:
        return is_expected(host.attribute(guard->owner, guard->key), guard->expected[0]);
    case ITERATION:
        return iteration_holds(guard);
    }
    object *result = host.call(guard->owner, &guard->key, guard->key ? 1 : 0, NULL);
    int is_equal =
        result && guard->kind == EQUAL_CALL && host.compare(result, guard->expected[0], equal) == 1;
    return is_expected(result, guard->expected[0]) || is_equal;
}

static struct guard_record *next_record(struct guard_record *guard) {
    return (struct guard_record *)(guard->expected + guard->count);
}

/* The last call's weights have pushed all of this out of the caches, so it is fetched early. */
static const int64_t GUARDS_AHEAD = 48, RECORD_BYTES_AHEAD = 2048;

/* Returns the index of the first guard that fails, or -1. The caller holds the GIL.
 *
 * The list owns few of its objects. Each is known to be alive because a guard before it has found
 * it in its place. */
EXPORT int64_t tm_failing_guard(struct guard_record *guard, int64_t count) {
    struct guard_record *ahead = guard;
    for (int64_t index = -GUARDS_AHEAD; index < count; index++) {
        if (index + GUARDS_AHEAD < count) {
            __builtin_prefetch(ahead->owner);
            __builtin_prefetch((char *)ahead + RECORD_BYTES_AHEAD);
            ahead = next_record(ahead);
        }
        if (index < 0)
            continue;
        if (!guard_holds(guard))
            return index;
        guard = next_record(guard);
    }
    return -1;
}
