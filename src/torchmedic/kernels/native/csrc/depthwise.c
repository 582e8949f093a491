/* Depthwise convs, and grouped ones whose groups are a power of two of lanes in one vector.
 *
 * In a group of several channels, the output in lane i meets the input of lane i ^ turn, for each
 * turn below the group's width. The weight is [vector of channels][y][turn][x][LANES], filled up
 * with zeros. A task is one row of the output.
 */
#include "activation.h"
#include "call.h"
#include "shapes.h"
#include "threads.h"
#include "vector.h"

/* The neighbouring output pixels that are computed together, sharing their input. */
#define STRIP 7
/* The widest filter that has code of its own. */
#define MAX_TAPS 7
/* Depthwise arithmetic waits for memory, so it takes this many times as long as a product's. */
#define RELATIVE_COST 4

/* The code is compiled once for each of these. `taps` is 0 for the general code, which takes any
 * window and a last, partial vector of channels. */
struct variant {
    int taps, stride, grouped, at_edge;
};

/* One vector of channels in one row of the input, from the column `left` on. */
struct line {
    const float *values;
    int64_t left, width, channels, lanes;
};

static int64_t group_width(const struct layer *layer) {
    return layer->in_channels / layer->groups;
}

/* Adds one row of the filter to a strip. Each input is loaded once, for all its uses. */
INLINE void add_sliding(struct variant variant, struct line line, int turn, const float *filter,
                        vec *sums) {
    vec weights[MAX_TAPS];
    UNROLL
    for (int tap = 0; tap < variant.taps; tap++)
        weights[tap] = load(filter + tap * LANES);
    UNROLL
    for (int j = 0; j < (STRIP - 1) * variant.stride + variant.taps; j++) {
        if (variant.at_edge && !is_inside(line.left + j, line.width))
            continue;
        vec value = load(line.values + (line.left + j) * line.channels);
        if (variant.grouped)
            value = exchange_lanes(value, turn);
        UNROLL
        for (int pixel = 0; pixel < STRIP; pixel++) {
            int tap = j - pixel * variant.stride;
            if (tap >= 0 && tap < variant.taps)
                sums[pixel] += value * weights[tap];
        }
    }
}

INLINE void add_general(const struct window *across, struct line line, int turn,
                        const float *filter, vec *sums) {
    for (int64_t tap = 0; tap < across->size; tap++) {
        vec weight = load(filter + tap * LANES);
        UNROLL
        for (int pixel = 0; pixel < STRIP; pixel++) {
            int64_t x = line.left + pixel * across->stride + tap * across->dilation;
            if (!is_inside(x, line.width))
                continue;
            vec value = load_up_to(line.values + x * line.channels, line.lanes);
            sums[pixel] += exchange_lanes(value, turn) * weight;
        }
    }
}

/* The channels from `begin` up to `end` of the strip that starts at `at`. */
INLINE void compute_strip(struct variant variant, const struct call *call, struct place at,
                          int64_t begin, int64_t end) {
    const struct layer layer = *call->layer;
    int64_t channels = layer.in_channels, height = call->height, width = call->width;
    int64_t turns = variant.grouped ? group_width(&layer) : 1;
    int64_t top = window_start(&layer.y, at.y), left = window_start(&layer.x, at.x);
    int64_t pixels = variant.at_edge ? call->out_width - at.x : STRIP;
    int64_t offset = ((at.image * call->out_height + at.y) * call->out_width + at.x) * channels;
    const float *image = call->input + at.image * height * width * channels;
    const float *residual = call->residual;
    float *output = call->output;

    for (int64_t c = begin; c < end; c += LANES) {
        int64_t lanes = variant.taps ? LANES : end - c;
        vec sums[STRIP];
        UNROLL
        for (int pixel = 0; pixel < STRIP; pixel++)
            sums[pixel] = load_up_to(layer.bias + c, lanes);
        for (int64_t i = 0; i < layer.y.size; i++) {
            int64_t y = top + i * layer.y.dilation;
            if (!is_inside(y, height))
                continue;
            struct line line = {image + y * width * channels + c, left, width, channels, lanes};
            const float *filter =
                layer.weight + (c * layer.y.size + i * LANES) * turns * layer.x.size;
            for (int turn = 0; turn < turns; turn++, filter += layer.x.size * LANES) {
                if (variant.taps)
                    add_sliding(variant, line, turn, filter, sums);
                else
                    add_general(&layer.x, line, turn, filter, sums);
            }
        }
        UNROLL
        for (int pixel = 0; pixel < STRIP; pixel++) {
            if (pixel >= pixels)
                continue;
            int64_t index = offset + pixel * channels + c;
            vec value = sums[pixel];
            if (residual)
                value += load_up_to(residual + index, lanes);
            value = clamp(value, layer.activation.low, layer.activation.high);
            store_up_to(output + index, value, lanes);
        }
    }
}

/* Does the whole vectors of channels, and returns how many channels those are. */
INLINE int64_t compute_sliding(int taps, int stride, int grouped, const struct call *call,
                               struct place at) {
    int64_t left = window_start(&call->layer->x, at.x);
    int64_t channels = call->layer->in_channels / LANES * LANES;
    if (left < 0 || left + (STRIP - 1) * stride + taps > call->width)
        compute_strip((struct variant){taps, stride, grouped, 1}, call, at, 0, channels);
    else
        compute_strip((struct variant){taps, stride, grouped, 0}, call, at, 0, channels);
    return channels;
}

/* Returns the number of channels that it did, which is 0 for a rare kind of window. */
static int64_t compute_common(const struct call *call, struct place at) {
    const struct window *across = &call->layer->x;
    int64_t taps = across->size, stride = across->stride;
    if (across->dilation != 1 || stride > 2)
        return 0;
    if (call->layer->groups != call->layer->in_channels) {
        if (taps != 3)
            return 0;
        return stride == 1 ? compute_sliding(3, 1, 1, call, at)
                           : compute_sliding(3, 2, 1, call, at);
    }
    if (taps == 3)
        return stride == 1 ? compute_sliding(3, 1, 0, call, at)
                           : compute_sliding(3, 2, 0, call, at);
    if (taps == 5)
        return stride == 1 ? compute_sliding(5, 1, 0, call, at)
                           : compute_sliding(5, 2, 0, call, at);
    if (taps == 7 && stride == 1)
        return compute_sliding(7, 1, 0, call, at);
    return 0;
}

static enum status run_depthwise_tasks(const void *context, int64_t begin, int64_t end,
                                       float *scratch) {
    (void)scratch;
    const struct call *call = context;
    const struct layer *layer = call->layer;
    int64_t channels = layer->in_channels;
    for (int64_t row = begin; row < end; row++) {
        struct place at = {row / call->out_height, row % call->out_height, 0};
        for (; at.x < call->out_width; at.x += STRIP) {
            int64_t done = compute_common(call, at);
            if (done < channels)
                compute_strip((struct variant){.grouped = 1, .at_edge = 1}, call, at, done,
                              channels);

            float *strip = call->output + (row * call->out_width + at.x) * channels;
            int64_t pixels = min(STRIP, call->out_width - at.x);
            finish_activation(&layer->activation, strip, 1, pixels * channels, 0);
        }
    }
    return OK;
}

enum status run_depthwise(const struct call *call) {
    const struct layer *layer = call->layer;
    int64_t rows = call->batch * call->out_height;
    int64_t weights = layer->y.size * layer->x.size * layer->in_channels * group_width(layer);
    int64_t threads = threads_for(rows * call->out_width * weights * RELATIVE_COST);
    return run_tasks(run_depthwise_tasks, call, rows, threads, 0);
}
