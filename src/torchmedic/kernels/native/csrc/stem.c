/* A network's first conv: few input channels, one group, and no dilation across.
 *
 * Its patches are too small to gather quickly. Instead a band of the input is copied once, padded
 * and channels-last, in which each row of a patch is a consecutive segment. That copy reads either
 * layout. The weight is packed as for conv.c. A task is one row of the output.
 */
#include "call.h"
#include "product.h"
#include "shapes.h"
#include "threads.h"

/* The output rows that share one copy of their input. */
static const int64_t STEM_BAND_ROWS = 8;

struct plan {
    struct call call;
    int64_t line_floats; /* Of one padded row of the input. */
};

INLINE void interleave(int64_t channels, const float *restrict source, int64_t plane_stride,
                       int64_t width, float *restrict target) {
    for (int64_t x = 0; x < width; x++) {
        for (int64_t c = 0; c < channels; c++)
            target[x * channels + c] = source[c * plane_stride + x];
    }
}

static void copy_line(const struct plan *plan, int64_t image, int64_t y, float *target) {
    const struct call *call = &plan->call;
    int64_t channels = call->layer->in_channels, width = call->width;
    if (!is_inside(y, call->height)) {
        memset(target, 0, (size_t)plan->line_floats * sizeof(float));
        return;
    }
    int64_t margin = call->layer->x.padding * channels;
    memset(target, 0, (size_t)margin * sizeof(float));
    target += margin;
    memset(target + width * channels, 0, (size_t)margin * sizeof(float));

    const float *source = call->input + image * call->height * width * channels;
    if (!call->plane_stride)
        memcpy(target, source + y * width * channels, (size_t)(width * channels) * sizeof(float));
    else if (channels == 3)
        interleave(3, source + y * width, call->plane_stride, width, target);
    else
        interleave(channels, source + y * width, call->plane_stride, width, target);
}

static void compute_row(const struct plan *plan, const float *lines, int64_t row) {
    const struct call *call = &plan->call;
    const struct layer *layer = call->layer;
    int64_t segment_depth = layer->x.size * layer->in_channels;
    int64_t row_floats = call->out_width * layer->out_channels;
    struct prefetcher ahead;
    clear_spans(&ahead);
    add_span(&ahead, call->output, (row + 1) * row_floats, row_floats);
    spread_spans(&ahead, product_steps(call->out_width, layer->y.size * segment_depth));
    for (int64_t channel = 0; channel < layer->out_channels; channel += PANEL) {
        int64_t offset = row * row_floats + channel;
        multiply(&(struct product){
            .rows = call->out_width,
            .depth = segment_depth,
            .columns = min(PANEL, layer->out_channels - channel),
            .input = lines,
            .input_stride = layer->x.stride * layer->in_channels,
            .more_segments = layer->y.size - 1,
            .segment_stride = layer->y.dilation * plan->line_floats,
            .panel = layer->weight + channel * layer->y.size * segment_depth,
            .output = call->output + offset,
            .output_stride = layer->out_channels,
            .bias = layer->bias + channel,
            .addend = call->residual ? call->residual + offset : NULL,
            .activation = &layer->activation,
            .ahead = &ahead,
        });
    }
}

static int64_t lines_for(const struct window *down, int64_t rows) {
    return (rows - 1) * down->stride + window_span(down);
}

static enum status run_stem_tasks(const void *context, int64_t begin, int64_t end, float *scratch) {
    const struct plan *plan = context;
    const struct window *down = &plan->call.layer->y;
    int64_t out_height = plan->call.out_height;
    for (int64_t task = begin; task < end;) {
        int64_t image = task / out_height, first_row = task % out_height;
        int64_t rows = min(STEM_BAND_ROWS, min(end - task, out_height - first_row));
        int64_t top = window_start(down, first_row);
        for (int64_t line = 0; line < lines_for(down, rows); line++)
            copy_line(plan, image, top + line, scratch + line * plan->line_floats);
        for (int64_t row = 0; row < rows; row++, task++)
            compute_row(plan, scratch + row * down->stride * plan->line_floats, task);
    }
    return OK;
}

enum status run_stem(const struct call *call) {
    const struct layer *layer = call->layer;
    struct plan plan = {*call, (call->width + 2 * layer->x.padding) * layer->in_channels};
    int64_t rows = call->batch * call->out_height;
    int64_t weights = layer->y.size * layer->x.size * layer->in_channels * layer->out_channels;
    int64_t lines = lines_for(&layer->y, min(STEM_BAND_ROWS, call->out_height));
    int64_t threads = threads_for(rows * call->out_width * weights);
    return run_tasks(run_stem_tasks, &plan, rows, threads, lines * plan.line_floats);
}
