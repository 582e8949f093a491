/* Runs one layer, or a chain of them in bands of rows.
 *
 * What one layer of a chain hands to the next is never whole in memory: it lives in a small buffer
 * that stays in the cache. Each thread takes a share of the last layer's rows.
 */
#include <string.h>

#include "call.h"
#include "shapes.h"
#include "threads.h"

/* The buffers of a band together stay in the second-level cache. */
static const int64_t BAND_FLOATS = 64 * 1024;
/* Up to this size, an image's buffers are left whole, and each layer shares out its own work. */
static const int64_t WHOLE_FLOATS = 192 * 1024;

static kernel_function *const KERNELS[] = {
    [CONV] = run_conv,          [STEM] = run_stem,          [DEPTHWISE] = run_depthwise,
    [WINOGRAD2] = run_winograd, [WINOGRAD4] = run_winograd, [WINOGRAD4_LEAN] = run_winograd,
    [MAX_POOL] = run_max_pool,  [INT8] = run_quantized,     [INT8_WEIGHTS] = run_quantized,
    [INT4] = run_quantized,     [BFLOAT16] = run_quantized, [TRANSPOSED] = run_transposed,
};

struct chain {
    struct call calls[MAX_CHAIN]; /* As for whole images. */
    int64_t last, band_rows;
    int64_t buffer_floats[MAX_CHAIN], total_floats;
};

/* The rows from `begin` up to `end` of an image. */
struct rows {
    float *values;
    int64_t begin, end;
};

static int64_t row_floats(const struct call *call) {
    return call->out_width * call->layer->out_channels;
}

/* Computes `wanted` of the output of the layer `stage`. */
static enum status compute_rows(const struct chain *chain, int64_t stage, int64_t image,
                                struct rows wanted, struct rows *buffers);

/* Moves the buffer of the layer `stage` on, so that it holds the rows from `begin` up to `end`. */
static enum status slide_buffer(const struct chain *chain, int64_t stage, int64_t image,
                                int64_t begin, int64_t end, struct rows *buffers) {
    struct rows *buffer = &buffers[stage];
    int64_t floats = row_floats(&chain->calls[stage]);
    int64_t kept = max(0, buffer->end - begin);
    if (kept) {
        const float *source = buffer->values + (begin - buffer->begin) * floats;
        memmove(buffer->values, source, (size_t)(kept * floats) * sizeof(float));
    }
    buffer->begin = begin;
    buffer->end = end;
    struct rows missing = {buffer->values + kept * floats, begin + kept, end};
    return missing.begin < end ? compute_rows(chain, stage, image, missing, buffers) : OK;
}

static enum status compute_rows(const struct chain *chain, int64_t stage, int64_t image,
                                struct rows wanted, struct rows *buffers) {
    struct call band = chain->calls[stage];
    struct layer layer = *band.layer;
    int64_t top = window_start(&layer.y, wanted.begin);
    int64_t begin = max(top, 0);
    int64_t end = min(window_start(&layer.y, wanted.end - 1) + window_span(&layer.y), band.height);

    if (stage == 0) {
        band.input += image * band.height * band.width * layer.in_channels;
        band.input += begin * band.width * (band.plane_stride ? 1 : layer.in_channels);
    } else {
        enum status status = slide_buffer(chain, stage - 1, image, begin, end, buffers);
        if (status != OK)
            return status;
        band.input = buffers[stage - 1].values;
    }
    if (band.residual)
        band.residual += (image * band.out_height + wanted.begin) * row_floats(&band);
    layer.y.padding = begin - top;
    band.layer = &layer;
    band.output = wanted.values;
    band.batch = 1;
    band.height = end - begin;
    band.out_height = wanted.end - wanted.begin;
    return KERNELS[layer.kernel](&band);
}

/* A task is one row of the last layer's output. */
static enum status run_chain_tasks(const void *context, int64_t begin, int64_t end,
                                   float *scratch) {
    const struct chain *chain = context;
    const struct call *last = &chain->calls[chain->last];
    struct rows buffers[MAX_CHAIN];
    for (int64_t task = begin; task < end;) {
        int64_t image = task / last->out_height, row = task % last->out_height;
        if (task == begin || row == 0) {
            float *values = scratch;
            for (int64_t stage = 0; stage < chain->last; values += chain->buffer_floats[stage++])
                buffers[stage] = (struct rows){values, 0, 0};
        }
        int64_t rows = min(chain->band_rows, min(end - task, last->out_height - row));
        struct rows wanted = {last->output + task * row_floats(last), row, row + rows};
        enum status status = compute_rows(chain, chain->last, image, wanted, buffers);
        if (status != OK)
            return status;
        task += rows;
    }
    return OK;
}

static void size_buffers(struct chain *chain, int64_t band_rows) {
    chain->band_rows = band_rows;
    chain->total_floats = 0;
    int64_t rows = band_rows;
    for (int64_t stage = chain->last - 1; stage >= 0; stage--) {
        const struct call *call = &chain->calls[stage];
        const struct window *reader = &chain->calls[stage + 1].layer->y;
        rows = min((rows - 1) * reader->stride + window_span(reader), call->out_height);
        chain->buffer_floats[stage] = spread_stride(rows * row_floats(call));
        chain->total_floats += chain->buffer_floats[stage];
    }
}

static enum status run_chain(struct chain *chain) {
    const struct call *last = &chain->calls[chain->last];
    int64_t tasks = last->batch * last->out_height;
    size_buffers(chain, last->out_height);
    int64_t whole_floats = chain->total_floats, threads = 1;
    if (whole_floats > WHOLE_FLOATS) {
        size_buffers(chain, divide_up(last->out_height * BAND_FLOATS, whole_floats));
        threads = threads_for(last->batch * whole_floats);
    }
    return run_tasks(run_chain_tasks, chain, tasks, threads, chain->total_floats);
}

int64_t length_after(const struct layer *layer, const struct window *window, int64_t length) {
    if (layer->kernel == TRANSPOSED)
        return length * window->stride;
    return output_length(window, length);
}

enum status tm_run(const struct request *request) {
    struct chain chain = {.last = request->count - 1};
    int64_t height = request->height, width = request->width;
    for (int64_t stage = 0; stage <= chain.last; stage++) {
        const struct layer *layer = &request->layers[stage];
        struct call *call = &chain.calls[stage];
        *call = (struct call){
            .layer = layer, .batch = request->batch, .height = height, .width = width};
        height = call->out_height = length_after(layer, &layer->y, height);
        width = call->out_width = length_after(layer, &layer->x, width);
    }
    struct call *first = &chain.calls[0], *last = &chain.calls[chain.last];
    first->input = request->input;
    first->plane_stride = request->planar ? first->height * first->width : 0;
    last->residual = request->residual;
    last->output = request->output;
    return first == last ? KERNELS[first->layer->kernel](first) : run_chain(&chain);
}
