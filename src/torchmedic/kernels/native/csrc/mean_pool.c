/* Each channel's mean over a whole image. A task is one vector of channels of one image. */
#include "call.h"
#include "shapes.h"
#include "threads.h"
#include "vector.h"

/* Pixels are summed in runs of this many, which rounds far less than one long sum does. */
static const int64_t RUN_PIXELS = 128;

static enum status run_mean_tasks(const void *context, int64_t begin, int64_t end, float *scratch) {
    const struct call *call = context;
    int64_t channels = call->layer->in_channels, pixels = call->height * call->width;
    int64_t vectors = divide_up(channels, LANES);
    for (int64_t task = begin; task < end;) {
        int64_t image = task / vectors, first = task % vectors * LANES;
        int64_t count = min(channels - first, (end - task) * LANES);
        const float *source = call->input + image * pixels * channels + first;
        memset(scratch, 0, (size_t)round_up(count, LANES) * sizeof(float));
        for (int64_t start = 0; start < pixels; start += RUN_PIXELS) {
            for (int64_t c = 0; c < count; c += LANES) {
                vec sum = splat(0);
                for (int64_t pixel = start; pixel < min(start + RUN_PIXELS, pixels); pixel++)
                    sum += load_up_to(source + pixel * channels + c, count - c);
                store(scratch + c, load(scratch + c) + sum);
            }
        }
        float *target = call->output + image * channels + first;
        for (int64_t c = 0; c < count; c += LANES, task++)
            store_up_to(target + c, load(scratch + c) / (float)pixels, count - c);
    }
    return OK;
}

enum status run_mean_pool(const struct call *call) {
    int64_t channels = round_up(call->layer->in_channels, LANES);
    int64_t threads = threads_for(call->batch * call->height * call->width * channels);
    return run_tasks(run_mean_tasks, call, call->batch * channels / LANES, threads, channels);
}
