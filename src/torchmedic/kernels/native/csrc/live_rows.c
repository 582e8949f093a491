/* Operators that let a graph compute only some tokens. `live` is a dense BOOL of [batch][token]. */
#include <string.h>

#include "executor.h"

/* An additive mask hides a key with a value below the first, if its row has one above the second.
 */
static const float HIDDEN = -1e30f, VISIBLE = -1e20f;

static void mark_row(char *live, const struct value *mask, int64_t offset, int64_t keys) {
    if (mask->type == BOOL) {
        for (int64_t key = 0; key < keys; key++)
            live[key] |= mask->data[offset + key] != 0;
        return;
    }
    int sees_any = 0;
    for (int64_t key = 0; key < keys; key++) {
        live[key] |= !(floats(mask)[offset + key] < HIDDEN);
        sees_any |= floats(mask)[offset + key] > VISIBLE;
    }
    if (!sees_any)
        memset(live, 1, (size_t)keys);
}

/* Marks the keys that any query of any head may see. */
static enum status mark_visible(struct frame *frame, struct value *live,
                                const struct value *given) {
    int64_t batch = live->sizes[0], keys = live->sizes[1];
    struct value stored = *given, mask;
    REQUIRE(stored.rank >= 1 && stored.rank <= 4 && stored.sizes[stored.rank - 1] == keys);
    REQUIRE(element_count(&stored) > 0);
    for (int d = 0; d < stored.rank - 1; d++)
        stored.sizes[d] = stored.strides[d] ? stored.sizes[d] : 1;
    TRY(to_dense(frame, &mask, &stored, stored.type == BOOL ? BOOL : FLOAT32, NULL, TEMPORARY));
    int64_t masks = mask.rank == 4 ? mask.sizes[0] : 1, elements = element_count(&mask) / masks;
    REQUIRE(masks == batch || masks == 1 || batch == 1);
    for (int64_t item = 0; item < max(batch, masks); item++) {
        for (int64_t offset = 0; offset < elements; offset += keys)
            mark_row(live->data + item % batch * keys, &mask, item % masks * elements + offset,
                     keys);
    }
    return OK;
}

/* (tensor, its dimension of tokens, start, stop, attention masks...) */
OPERATOR(live_rows) {
    REQUIRE(is_inside(integer(in[1]), in[0]->rank) && element_count(in[0]) > 0);
    int64_t batch = in[0]->sizes[0], tokens = in[0]->sizes[integer(in[1])];
    *out = (struct value){.type = BOOL, .rank = 2, .sizes = {batch, tokens}};
    TRY(allocate(frame, out, NULL, RESULT));
    /* A single token may yet be broadcast to any place. */
    memset(out->data, tokens == 1, (size_t)(batch * tokens));
    int64_t start = slice_edge(in[2], tokens, 0), stop = slice_edge(in[3], tokens, tokens);
    for (int64_t item = 0; start < stop && item < batch; item++)
        memset(out->data + item * tokens + start, 1, (size_t)(stop - start));
    for (int64_t i = 4; tokens > 1 && i < count; i++)
        TRY(mark_visible(frame, out, in[i]));
    return OK;
}

static int64_t count_live(const struct value *live) {
    int64_t count = 0;
    for (int64_t row = 0; row < element_count(live); row++)
        count += live->data[row];
    return count;
}

/* (tensor, live): the live rows, as [1][row][column]. The tensor is broadcast. */
OPERATOR(take_rows) {
    const struct value *live = in[1];
    REQUIRE(live->type == BOOL && live->rank == 2 && in[0]->type != NO_TYPE);
    int64_t columns = in[0]->rank ? in[0]->sizes[in[0]->rank - 1] : 1, tokens = live->sizes[1];
    struct value x = *in[0], shape = {.rank = 3, .sizes = {live->sizes[0], tokens, columns}};
    if (columns > 1 && x.strides[x.rank - 1] != 1)
        TRY(to_dense(frame, &x, in[0], x.type, NULL, TEMPORARY));
    TRY(expand_to(&x, &shape));
    *out = (struct value){.type = x.type, .rank = 3, .sizes = {1, count_live(live), columns}};
    REQUIRE(element_count(out) > 0);
    TRY(allocate(frame, out, NULL, RESULT));
    int64_t bytes = element_bytes(x.type), taken = 0;
    for (int64_t row = 0; row < element_count(live); row++) {
        int64_t offset = row / tokens * x.strides[0] + row % tokens * x.strides[1];
        if (live->data[row])
            memcpy(out->data + taken++ * columns * bytes, x.data + offset * bytes,
                   (size_t)(columns * bytes));
    }
    return OK;
}

/* (rows, live): each row in its place, and zeros elsewhere. */
OPERATOR(spread_rows) {
    const struct value *live = in[1];
    REQUIRE(live->type == BOOL && live->rank == 2 && in[0]->rank == 3);
    REQUIRE(in[0]->sizes[0] == 1 && in[0]->sizes[1] == count_live(live));
    struct value rows;
    TRY(to_dense(frame, &rows, in[0], in[0]->type, NULL, TEMPORARY));
    *out = (struct value){
        .type = rows.type, .rank = 3, .sizes = {live->sizes[0], live->sizes[1], rows.sizes[2]}};
    TRY(allocate(frame, out, NULL, RESULT));
    int64_t bytes = rows.sizes[2] * element_bytes(rows.type), taken = 0;
    for (int64_t row = 0; row < element_count(live); row++) {
        if (live->data[row])
            memcpy(out->data + row * bytes, rows.data + taken++ * bytes, (size_t)bytes);
        else
            memset(out->data + row * bytes, 0, (size_t)bytes);
    }
    return OK;
}

/* (tensor, tensor, dimension of tokens): a reshape has left each token in its place. */
OPERATOR(check_rows) {
    REQUIRE(is_inside(integer(in[2]), min(in[0]->rank, in[1]->rank)));
    for (int d = 0; d <= integer(in[2]); d++)
        REQUIRE(in[0]->sizes[d] == in[1]->sizes[d]);
    return OK;
}
