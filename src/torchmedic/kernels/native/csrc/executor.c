/* The loop over the instructions, and the operators by which values come from and go to Python. */
#include "executor.h"

#include <string.h>
#include <time.h>

#include "threads.h"

/* A list that shared out this many jobs last time keeps its threads from start to end. */
static const int64_t MIN_JOBS_FOR_TEAM = 4;

struct execution {
    struct frame *frame;
    const int64_t *code;
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static enum status run_instructions(void *context) {
    const struct execution *execution = context;
    struct frame *frame = execution->frame;
    const int64_t *word = execution->code;
    const struct value *in[MAX_OPERANDS];
    int64_t instructions = *word++;
    for (int64_t index = 0; index < instructions; index++) {
        int64_t start = frame->times ? nanoseconds() : 0;
        operator_function *run = (operator_function *)(intptr_t)*word++;
        frame->slot = *word++;
        frame->spare_slot = *word++;
        int64_t count = *word++;
        for (int64_t i = 0; i < count; i++, word++)
            in[i] = *word < 0 ? &frame->constants[~*word] : &frame->slots[*word];

        int64_t buffers = frame->buffer_count;
        TRY(run(frame, &frame->slots[frame->slot], in, count));
        if (frame->buffer_count > buffers)
            release(frame, TEMPORARY_SLOT);
        for (int64_t left = *word++; left > 0; left--)
            release(frame, *word++);
        if (frame->times)
            frame->times[index] += nanoseconds() - start;
    }
    return OK;
}

enum status tm_execute(struct frame *frame, int64_t *code, const int64_t *received, int64_t *sent) {
    frame->received = received;
    frame->sent = sent;
    struct execution execution = {frame, code + 1};
    int64_t jobs = shared_job_count(), had_team = __atomic_load_n(code, __ATOMIC_RELAXED);
    enum status status =
        had_team ? run_with_team(run_instructions, &execution) : run_instructions(&execution);
    int64_t wants_team = shared_job_count() - jobs >= MIN_JOBS_FOR_TEAM;
    if (status == OK && wants_team != had_team)
        __atomic_store_n(code, wants_team, __ATOMIC_RELAXED);
    return status;
}

OPERATOR(receive_tensor) {
    return read_tensor((const void *)(intptr_t)*frame->received++, out);
}

/* (type) */
OPERATOR(receive_number) {
    out->type = (int32_t)integer(in[0]);
    out->rank = 0;
    out->number.integer = *frame->received++;
    out->data = (char *)&out->number;
    return OK;
}

/* (tensor, rank): its address, sizes and strides. */
OPERATOR(send_tensor) {
    const struct value *tensor = in[0];
    REQUIRE(tensor->rank == integer(in[1]));
    *frame->sent++ = (intptr_t)tensor->data;
    for (int d = 0; d < tensor->rank; d++)
        *frame->sent++ = tensor->sizes[d];
    for (int d = 0; d < tensor->rank; d++)
        *frame->sent++ = tensor->strides[d];
    return OK;
}

/* (number, type) */
OPERATOR(send_number) {
    REQUIRE(in[0]->type == integer(in[1]));
    *frame->sent++ = in[0]->number.integer;
    return OK;
}

/* (target, source), where Python has just allocated the target. */
OPERATOR(copy_out) {
    return copy_into(in[0], in[1]);
}
