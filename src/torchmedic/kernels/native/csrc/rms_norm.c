/* Divides each pixel's channels by their root mean square. A task is one pixel.
 * It has no weight, bias, residual or activation. */
#include "call.h"
#include "lanes.h"
#include "threads.h"

/* Each value is read twice, and takes about as long as this many multiply-adds. */
#define RELATIVE_COST 3

static enum status run_rms_tasks(const void *context, int64_t begin, int64_t end, float *scratch) {
    (void)scratch;
    const struct call *call = context;
    int64_t channels = call->layer->in_channels;
    float epsilon = (float)call->layer->epsilon;
    for (int64_t pixel = begin; pixel < end; pixel++) {
        const float *source = call->input + pixel * channels;
        float *target = call->output + pixel * channels;
        vec squares = splat(0);
        for (int64_t c = 0; c < channels; c += LANES) {
            vec value = load_up_to(source + c, channels - c);
            squares += value * value;
        }
        vec scale = 1.0f / square_root(sum_of_lanes(squares) / (float)channels + epsilon);
        for (int64_t c = 0; c < channels; c += LANES)
            store_up_to(target + c, load_up_to(source + c, channels - c) * scale, channels - c);
    }
    return OK;
}

enum status run_rms_norm(const struct call *call) {
    int64_t pixels = call->batch * call->height * call->width;
    int64_t threads = threads_for(pixels * call->layer->in_channels * RELATIVE_COST);
    return run_tasks(run_rms_tasks, call, pixels, threads, 0);
}
