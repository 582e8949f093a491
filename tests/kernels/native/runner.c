/* Runs kernel calls that arrive on stdin, in a library that cannot be loaded into Python: under
 * sanitizers, or for another CPU. Each buffer gets exactly its size, so an overrun is caught. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

/* Followed by each layer's weight and bias, and then by the input and the residual. */
static struct {
    struct layer layers[MAX_CHAIN];
    int64_t weight_floats[MAX_CHAIN];
    int64_t count, batch, height, width, planar, in_place;
    int64_t input_floats, residual_floats, output_floats;
} request;

/* Followed by the query, key, value and mask. */
static struct {
    struct attention attention;
    int64_t floats[5];
} attention_request;

enum message { LAYERS, ATTENTION, MICROKERNEL };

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

static float *read_floats(int64_t count) {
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
        layer->weight = read_floats(request.weight_floats[i]);
        layer->bias = read_floats(layer->bias ? layer->out_channels : 0);
    }
    float *input = read_floats(request.input_floats);
    float *residual = read_floats(request.residual_floats);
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

static void serve_attention(void) {
    read_exactly(&attention_request, sizeof attention_request);
    struct attention *a = &attention_request.attention;
    struct heads *tensors[] = {&a->query, &a->key, &a->value, &a->mask, &a->output};
    for (int i = 0; i < 4; i++)
        tensors[i]->values = read_floats(attention_request.floats[i]);
    a->output.values = malloc(attention_request.floats[4] * sizeof(float));
    if (tm_attention(a) != OK)
        abort();
    fwrite(a->output.values, sizeof(float), attention_request.floats[4], stdout);
    fflush(stdout);
    for (int i = 0; i < 5; i++)
        free(tensors[i]->values);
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
    if (*(int64_t *)message == ATTENTION)
        serve_attention();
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
