/* Runs kernel calls that arrive on stdin, in a library that cannot be loaded into Python: under
 * sanitizers, or for another CPU. Each buffer gets exactly its size, so an overrun is caught. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "executor.h"

/* Followed by each layer's weight and bias, and then by the input and the residual. */
static struct {
    struct layer layers[MAX_CHAIN];
    int64_t weight_floats[MAX_CHAIN];
    int64_t count, batch, height, width, planar, in_place;
    int64_t input_floats, residual_floats, output_floats;
} request;

enum message { LAYERS, OPERATOR, MICROKERNEL };

static int64_t thread_limit;

struct share {
    range_function *function;
    int64_t index;
    void *context;
};

static void *run_share(void *argument) {
    struct share *share = argument;
    share->function(share->index, share->index + 1, share->context);
    return NULL;
}

static int32_t parallel_for(int64_t begin, int64_t end, int64_t grain, range_function *function,
                            void *context) {
    (void)grain;
    pthread_t threads[end];
    struct share shares[end];
    for (int64_t i = begin; i < end; i++) {
        shares[i] = (struct share){function, i, context};
        if (pthread_create(&threads[i], NULL, run_share, &shares[i]) != 0)
            abort();
    }
    for (int64_t i = begin; i < end; i++)
        pthread_join(threads[i], NULL);
    return 0;
}

static int32_t thread_count(uint32_t *count) {
    *count = (uint32_t)thread_limit;
    return 0;
}

static void read_exactly(void *target, size_t bytes) {
    if (fread(target, bytes, 1, stdin) != 1)
        abort();
}

static float *receive_floats(int64_t count) {
    if (count == 0)
        return NULL;
    float *floats = malloc(count * sizeof(float));
    read_exactly(floats, count * sizeof(float));
    return floats;
}

static void serve_layers(void) {
    read_exactly(&request, sizeof request);
    for (int64_t i = 0; i < request.count; i++) {
        struct layer *layer = &request.layers[i];
        layer->weight = receive_floats(request.weight_floats[i]);
        layer->bias = receive_floats(layer->bias ? layer->out_channels : 0);
    }
    float *input = receive_floats(request.input_floats);
    float *residual = receive_floats(request.residual_floats);
    float *output = request.in_place ? residual : malloc(request.output_floats * sizeof(float));
    if (tm_run(&(struct request){request.layers, request.count, input, residual, output,
                                 request.batch, request.height, request.width, request.planar}) !=
        OK)
        abort();
    fwrite(output, sizeof(float), request.output_floats, stdout);
    fflush(stdout);

    if (output != residual)
        free(output);
    free(input);
    free(residual);
    for (int64_t i = 0; i < request.count; i++) {
        free((void *)request.layers[i].weight);
        free((void *)request.layers[i].bias);
    }
}

/* Each operand is followed by a size and so many bytes: a tensor's elements or, if the size is
 * negative, a structure whose address is the operand. */
static void *receive_operand(struct value *value) {
    int64_t size;
    read_exactly(value, sizeof *value);
    read_exactly(&size, sizeof size);
    value->data = (char *)&value->number;
    if (size == 0)
        return NULL;
    void *memory = malloc(labs(size));
    read_exactly(memory, labs(size));
    if (size > 0)
        value->data = memory;
    else
        value->number.integer = (intptr_t)memory;
    return memory;
}

static void serve_operator(void) {
    char symbol[64];
    int64_t count;
    read_exactly(symbol, sizeof symbol);
    read_exactly(&count, sizeof count);
    struct value values[count], out = {0};
    const struct value *in[count];
    void *memory[count];
    for (int64_t i = 0; i < count; i++) {
        memory[i] = receive_operand(&values[i]);
        in[i] = &values[i];
    }
    /* With no workspace, each buffer is an allocation of its own. */
    struct buffer buffers[16];
    struct frame frame = {
        .buffers = buffers, .buffer_limit = sizeof buffers / sizeof *buffers, .spare_slot = -1};
    operator_function *run = dlsym(RTLD_DEFAULT, symbol);
    int64_t status = run(&frame, &out, in, count), last = 0;
    for (int d = 0; d < out.rank; d++)
        last += (out.sizes[d] - 1) * out.strides[d];
    int64_t bytes = status == OK ? (last + 1) * element_bytes(out.type) : 0;
    fwrite((int64_t[]){status, bytes}, sizeof(int64_t), 2, stdout);
    fwrite(&out, sizeof out, 1, stdout);
    if (bytes)
        fwrite(out.data, bytes, 1, stdout);
    fflush(stdout);
    tm_end_call(&frame);
    for (int64_t i = 0; i < count; i++)
        free(memory[i]);
}

static void serve_microkernel(void) {
    char symbol[64];
    read_exactly(symbol, sizeof symbol);
    void *(*find)(void) = dlsym(RTLD_DEFAULT, symbol);
    void *address = find ? find() : NULL;
    fwrite(&address, sizeof address, 1, stdout);
    fflush(stdout);
}

static void serve(int64_t begin, int64_t end, void *message) {
    (void)begin, (void)end;
    read_exactly(&thread_limit, sizeof thread_limit);
    if (*(int64_t *)message == OPERATOR)
        serve_operator();
    else if (*(int64_t *)message == MICROKERNEL)
        serve_microkernel();
    else
        serve_layers();
}

int main(void) {
    tm_use_pool(parallel_for, thread_count);
    /* On a new thread each time, so that the scratch memory has exactly its size too. */
    int64_t message;
    while (fread(&message, sizeof message, 1, stdin) == 1)
        parallel_for(0, 1, 1, serve, &message);
    return 0;
}
