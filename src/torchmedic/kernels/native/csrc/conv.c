/* Any conv as a matrix product, with a row for each output pixel. A linear layer is a 1x1 conv.
 *
 * The weight is [group][panel][depth][panel width], where depth runs over (y, x, input channel).
 * A task multiplies one block of rows by one panel. Unless the input is that matrix already, the
 * block's patches are first gathered in scratch memory.
 */
#include "call.h"
#include "product.h"
#include "shapes.h"
#include "threads.h"

/* Weights up to this size stay in the second-level cache, so blocks can be small enough for the
 * first. Larger ones come from memory once for each block, so blocks are as large as will stay in
 * the second, and never so small that the arithmetic would wait for the weights. */
static const int64_t CACHED_WEIGHT_FLOATS = 64 * 1024;
static const int64_t SMALL_BLOCK_ROWS = 48;
static const int64_t LARGE_BLOCK_FLOATS = 100 * 1024;
static const int64_t MIN_LARGE_BLOCK_ROWS = 132;
/* With fewer rows, even small weights take longer to arrive than the rows do. */
static const int64_t MIN_ROWS_FOR_CACHING = 1024;
/* The part of a panel that all rows of a block go through before the next part. */
static const int64_t MAX_PASS_DEPTH = 512;

struct plan {
    struct call call;
    int64_t group_inputs, group_outputs;
    int64_t rows, depth, pass_depth;
    int64_t blocks, panels;
    int weights_are_cached;
    int64_t patch_stride; /* 0 if the input is used as it is. */
};

/* Copies `count` floats, or zeros without a source. Writes on to the end of the last vector. */
INLINE void copy_floats(float *target, const float *source, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        store(target + i, source ? load_up_to(source + i, count - i) : splat(0));
}

static void gather_patches(const struct plan *plan, int64_t group, int64_t first_row, int64_t rows,
                           float *patches) {
    const struct call call = plan->call;
    const struct window down = call.layer->y, across = call.layer->x;
    int64_t channels = call.layer->in_channels, tap_floats = plan->group_inputs;
    int taps_adjoin = across.dilation == 1 && tap_floats == channels;

    struct place pixel = place_at(first_row, call.out_height, call.out_width);
    for (int64_t row = 0; row < rows; row++) {
        float *target = patches + row * plan->patch_stride;
        int64_t top = window_start(&down, pixel.y), left = window_start(&across, pixel.x);
        int in_one_piece = taps_adjoin && left >= 0 && left + across.size <= call.width;
        for (int64_t i = 0; i < down.size; i++, target += across.size * tap_floats) {
            int64_t y = top + i * down.dilation;
            if (!is_inside(y, call.height)) {
                copy_floats(target, NULL, across.size * tap_floats);
                continue;
            }
            int64_t line_start = (pixel.image * call.height + y) * call.width;
            const float *line = call.input + line_start * channels + group * tap_floats;
            if (in_one_piece) {
                copy_floats(target, line + left * channels, across.size * tap_floats);
                continue;
            }
            for (int64_t j = 0; j < across.size; j++) {
                int64_t x = left + j * across.dilation;
                const float *tap = is_inside(x, call.width) ? line + x * channels : NULL;
                copy_floats(target + j * tap_floats, tap, tap_floats);
            }
        }
        advance(&pixel, call.out_height, call.out_width);
    }
}

/* `product` has the block's rows and input already. */
static void multiply_by_panel(const struct plan *plan, struct product product, int64_t first_row,
                              int64_t group, int64_t panel) {
    const struct layer *layer = plan->call.layer;
    int64_t channel = group * plan->group_outputs + panel * PANEL;
    int64_t offset = first_row * layer->out_channels + channel;
    int64_t packed_channel = group * round_up(plan->group_outputs, LANES) + panel * PANEL;
    product.columns = min(PANEL, plan->group_outputs - panel * PANEL);
    product.output = plan->call.output + offset;
    product.output_stride = layer->out_channels;

    int64_t width = round_up(product.columns, LANES);
    const float *input = product.input, *weights = layer->weight + packed_channel * plan->depth;
    for (int64_t done = 0; done < plan->depth; done += plan->pass_depth) {
        product.depth = min(plan->pass_depth, plan->depth - done);
        product.input = input + done;
        product.panel = weights + done * width;
        if (product.ahead && !plan->weights_are_cached) {
            clear_spans(product.ahead);
            add_span(product.ahead, product.panel, product.depth * width, plan->pass_depth * width);
            spread_spans(product.ahead, product_steps(product.rows, product.depth));
        }
        if (done == 0) {
            product.bias = layer->bias + channel;
            product.addend = plan->call.residual ? plan->call.residual + offset : NULL;
        } else {
            product.bias = NULL;
            product.addend = product.output;
        }
        if (done + product.depth == plan->depth)
            product.activation = &layer->activation;
        multiply(&product);
    }
}

/* With the weights in the cache, what the arithmetic would wait for is the next block. */
static void prefetch_block(const struct plan *plan, int64_t first_row, int64_t rows,
                           struct prefetcher *ahead) {
    const struct call *call = &plan->call;
    int64_t inputs = call->layer->in_channels, outputs = call->layer->out_channels;
    clear_spans(ahead);
    if (!plan->patch_stride)
        add_span(ahead, call->input, first_row * inputs, rows * inputs);
    add_span(ahead, call->output, first_row * outputs, rows * outputs);
    if (call->residual != call->output)
        add_span(ahead, call->residual, first_row * outputs, rows * outputs);
    spread_spans(ahead, product_steps(rows, plan->depth) * plan->panels);
}

static enum status run_conv_tasks(const void *context, int64_t begin, int64_t end, float *scratch) {
    const struct plan *plan = context;
    const struct layer *layer = plan->call.layer;
    for (int64_t task = begin; task < end;) {
        struct place at = place_at(task, layer->groups, plan->panels);
        int64_t block = at.image, group = at.y;
        int64_t first_row = plan->rows * block / plan->blocks;
        struct product product = {.rows = plan->rows * (block + 1) / plan->blocks - first_row};
        if (plan->patch_stride) {
            gather_patches(plan, group, first_row, product.rows, scratch);
            product.input = scratch;
            product.input_stride = plan->patch_stride;
        } else {
            product.input = plan->call.input + first_row * layer->in_channels + group * plan->depth;
            product.input_stride = layer->in_channels;
        }
        struct prefetcher ahead;
        if (plan->rows > REGISTER_ROWS) {
            product.ahead = &ahead;
            clear_spans(&ahead);
            if (plan->weights_are_cached && group == 0 && block + 1 < plan->blocks)
                prefetch_block(plan, first_row + product.rows, product.rows, &ahead);
        }
        for (int64_t panel = at.x; panel < plan->panels && task < end; panel++, task++)
            multiply_by_panel(plan, product, first_row, group, panel);
    }
    return OK;
}

static int is_pointwise(const struct window *window) {
    return window->size == 1 && window->stride == 1 && window->padding == 0;
}

enum status run_conv(const struct call *call) {
    const struct layer *layer = call->layer;
    struct plan plan = {.call = *call};
    plan.group_inputs = layer->in_channels / layer->groups;
    plan.group_outputs = layer->out_channels / layer->groups;
    plan.rows = call->batch * call->out_height * call->out_width;
    plan.depth = layer->y.size * layer->x.size * plan.group_inputs;
    plan.pass_depth = divide_up(plan.depth, divide_up(plan.depth, MAX_PASS_DEPTH));
    plan.panels = divide_up(plan.group_outputs, PANEL);
    if (!is_pointwise(&layer->y) || !is_pointwise(&layer->x))
        plan.patch_stride = spread_stride(plan.depth + LANES);

    int64_t weights = plan.depth * layer->out_channels;
    int64_t block_rows = SMALL_BLOCK_ROWS;
    plan.weights_are_cached = weights <= CACHED_WEIGHT_FLOATS && plan.rows >= MIN_ROWS_FOR_CACHING;
    if (!plan.weights_are_cached)
        block_rows = max(MIN_LARGE_BLOCK_ROWS, LARGE_BLOCK_FLOATS / plan.depth);
    /* Reading a weight takes as long as using it for several rows. */
    int64_t threads = threads_for(max(plan.rows, REGISTER_ROWS) * weights);
    int64_t tasks_per_block = layer->groups * plan.panels;
    plan.blocks = count_blocks(plan.rows, block_rows, tasks_per_block, threads);

    int64_t scratch = divide_up(plan.rows, plan.blocks) * plan.patch_stride;
    return run_tasks(run_conv_tasks, &plan, plan.blocks * tasks_per_block, threads, scratch);
}
