/* Layer normalisation over each pixel's channels. The weight is the gain of each channel.
 * A task is one pixel. It has no residual or activation. */
#include "call.h"
#include "lanes.h"
#include "shapes.h"
#include "threads.h"

/* Each value is read three times, and takes about as long as this many multiply-adds. */
#define RELATIVE_COST 4

/* A vector of `values` less `mean`, with zeros after the first `count`. */
INLINE vec centred(const float *values, int64_t count, vec mean) {
    vec difference = load_up_to(values, count) - mean;
    return count >= LANES ? difference : keep_first(difference, count, splat(0));
}

static enum status run_norm_tasks(const void *context, int64_t begin, int64_t end, float *scratch) {
    (void)scratch;
    const struct call *call = context;
    const struct layer layer = *call->layer;
    int64_t channels = layer.in_channels;
    for (int64_t pixel = begin; pixel < end; pixel++) {
        const float *source = call->input + pixel * channels;
        float *target = call->output + pixel * channels;
        vec sum = splat(0);
        for (int64_t c = 0; c < channels; c += LANES)
            sum += load_up_to(source + c, channels - c);
        vec mean = sum_of_lanes(sum) / (float)channels;

        /* What the differences add up to is the rounding error of the mean. */
        vec drift = splat(0), squares = splat(0);
        for (int64_t c = 0; c < channels; c += LANES) {
            vec difference = centred(source + c, channels - c, mean);
            drift += difference;
            squares += difference * difference;
        }
        drift = sum_of_lanes(drift) / (float)channels;
        vec variance = at_least(sum_of_lanes(squares) / (float)channels - drift * drift, splat(0));
        vec scale = 1.0f / square_root(variance + (float)layer.epsilon);

        for (int64_t c = 0; c < channels; c += LANES) {
            int64_t count = channels - c;
            vec value = (load_up_to(source + c, count) - mean - drift) * scale;
            value = value * load_up_to(layer.weight + c, count) + load_up_to(layer.bias + c, count);
            store_up_to(target + c, value, count);
        }
    }
    return OK;
}

enum status run_layer_norm(const struct call *call) {
    int64_t pixels = call->batch * call->height * call->width;
    int64_t threads = threads_for(pixels * call->layer->in_channels * RELATIVE_COST);
    return run_tasks(run_norm_tasks, call, pixels, threads, 0);
}
