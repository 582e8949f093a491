/* Runs kernel calls that arrive on stdin, for builds that cannot be loaded into Python: under
 * sanitizers, or for another CPU. Each buffer gets exactly its size, so an overrun is caught. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

/* Followed by each layer's weight and bias, and then by the input and the residual. */
static struct {
    struct layer layers[MAX_CHAIN];
    int64_t weight_floats[MAX_CHAIN];
    int64_t count, batch, height, width, planar, threads, in_place;
    int64_t input_floats, residual_floats, output_floats;
} request;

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
    *count = (uint32_t)request.threads;
    return 0;
}

static float *read_floats(int64_t count) {
    if (count == 0)
        return NULL;
    float *floats = malloc(count * sizeof(float));
    if (fread(floats, sizeof(float), count, stdin) != (size_t)count)
        abort();
    return floats;
}

static void serve(int64_t begin, int64_t end, void *context) {
    (void)begin, (void)end, (void)context;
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

int main(void) {
    tm_use_pool(parallel_for, thread_count);
    /* On a new thread each time, so that the scratch memory has exactly its size too. */
    while (fread(&request, sizeof request, 1, stdin) == 1)
        parallel_for(0, 1, 1, serve, NULL);
    return 0;
}
