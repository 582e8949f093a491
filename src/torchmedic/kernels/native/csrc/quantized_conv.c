/* Convs of one group, and linear layers, in INT8, INT8_WEIGHTS or BFLOAT16, and the latter in INT4.
 *
 * The weight is each input channel's balance, and then the panels of quantized_product.h. A task
 * multiplies one block of output pixels by one panel, and each block's input is first quantised
 * into scratch memory. No sample's grid depends on another sample: under a window of one pixel,
 * each pixel has its own, and under a larger window each image has.
 */
#include "call.h"
#include "quantized_product.h"
#include "shapes.h"
#include "threads.h"

/* As in conv.c, small weights go with small blocks, and others with blocks as large as will stay
 * in the second-level cache. */
static const int64_t CACHED_WEIGHT_BYTES = 256 * 1024;
static const int64_t MIN_ROWS_FOR_CACHING = 512;
static const int64_t SMALL_BLOCK_ROWS = 48;
static const int64_t LARGE_BLOCK_BYTES = 256 * 1024;
static const int64_t MIN_LARGE_BLOCK_ROWS = 132, MAX_BLOCK_ROWS = 1024;
#define GRIDS_AT_A_TIME 4

struct plan {
    struct call call;
    int is_pointwise, weights_are_cached;
    int64_t pixel_bytes, panel_depth;
    int64_t blocks, block_rows, panels, channels;
    /* Under a larger window, a block is a band of an image's lines, or a piece of one line. */
    int64_t bands, pieces;
    struct walk walk;
};

/* Consecutive output pixels, and their quantised input. */
struct block {
    int64_t first_row, rows;
    struct input_row *inputs;
    uint8_t *bytes;
    /* The grid of the image `image`, which the next block may use again. */
    int64_t image;
    struct grid grid;
};

static void quantize_rows(const struct plan *plan, int64_t index, struct block *block) {
    const struct call *call = &plan->call;
    const struct layer *layer = call->layer;
    int64_t rows = call->batch * call->out_height * call->out_width;
    block->first_row = rows * index / plan->blocks;
    block->rows = rows * (index + 1) / plan->blocks - block->first_row;

    struct place at = place_at(block->first_row, call->out_height, call->out_width);
    /* Finding a grid ends in a long chain of dependent steps, so several are found at a time. */
    for (int64_t first = 0; first < block->rows; first += GRIDS_AT_A_TIME) {
        int64_t count = min(GRIDS_AT_A_TIME, block->rows - first);
        const float *sources[GRIDS_AT_A_TIME];
        struct grid grids[GRIDS_AT_A_TIME];
        for (int64_t i = 0; i < count; i++, advance(&at, call->out_height, call->out_width)) {
            int64_t line = at.image * call->height + at.y * layer->y.stride;
            int64_t pixel = line * call->width + at.x * layer->x.stride;
            sources[i] = call->input + pixel * layer->in_channels;
            grids[i] = find_grid(layer, sources[i], 1);
        }
        for (int64_t i = 0; i < count; i++) {
            uint8_t *target = block->bytes + (first + i) * plan->walk.line_stride;
            quantize_pixels(layer, grids[i], sources[i], 1, target, plan->walk.digit_stride);
            block->inputs[first + i] = (struct input_row){target, grids[i].scale, grids[i].zero};
        }
    }
}

/* The input, with its padding, that so many outputs read along one axis. */
static int64_t input_length(const struct window *window, int64_t outputs) {
    return (outputs - 1) * window->stride + window_span(window);
}

static int64_t line_bytes(const struct plan *plan) {
    int64_t columns = divide_up(plan->call.out_width, plan->pieces);
    return input_length(&plan->call.layer->x, columns) * plan->pixel_bytes;
}

/* The pixels from `left` up to `right` of the line `y`, any of which may be padding. */
static void quantize_line(const struct plan *plan, const struct block *block, int64_t y,
                          int64_t left, int64_t right, uint8_t *target) {
    const struct call *call = &plan->call;
    for (int64_t x = left, end; x < right; x = end) {
        const float *source = NULL;
        end = x < 0 ? min(0, right) : right;
        if (is_inside(y, call->height) && is_inside(x, call->width)) {
            int64_t pixel = (block->image * call->height + y) * call->width + x;
            source = call->input + pixel * call->layer->in_channels;
            end = min(call->width, right);
        }
        quantize_pixels(call->layer, block->grid, source, end - x,
                        target + (x - left) * plan->pixel_bytes, plan->walk.digit_stride);
    }
}

static void quantize_tile(const struct plan *plan, int64_t index, struct block *block) {
    const struct call *call = &plan->call;
    const struct layer *layer = call->layer;
    struct place at = place_at(index, plan->bands, plan->pieces);
    int64_t first_y = call->out_height * at.y / plan->bands;
    int64_t lines = call->out_height * (at.y + 1) / plan->bands - first_y;
    int64_t first_x = call->out_width * at.x / plan->pieces;
    int64_t columns = call->out_width * (at.x + 1) / plan->pieces - first_x;
    block->first_row = (at.image * call->out_height + first_y) * call->out_width + first_x;
    block->rows = lines * columns;

    if (block->image != at.image) {
        int64_t pixels = call->height * call->width;
        block->image = at.image;
        block->grid =
            find_grid(layer, call->input + at.image * pixels * layer->in_channels, pixels);
    }
    int64_t top = window_start(&layer->y, first_y), left = window_start(&layer->x, first_x);
    int64_t right = left + input_length(&layer->x, columns), stride = line_bytes(plan);
    for (int64_t line = 0; line < input_length(&layer->y, lines); line++)
        quantize_line(plan, block, top + line, left, right, block->bytes + line * stride);

    struct input_row *input = block->inputs;
    for (int64_t y = 0; y < lines; y++) {
        const uint8_t *line = block->bytes + y * layer->y.stride * stride;
        for (int64_t x = 0; x < columns; x++) {
            const uint8_t *bytes = line + x * layer->x.stride * plan->pixel_bytes;
            *input++ = (struct input_row){bytes, block->grid.scale, block->grid.zero};
        }
    }
}

static void multiply_by_panel(const struct plan *plan, const struct block *block, int64_t panel) {
    const struct call *call = &plan->call;
    const struct layer *layer = call->layer;
    int64_t channel = panel * PANEL, offset = 0;
    for (; channel >= layer->out_channels; layer++) {
        channel -= round_up(layer->out_channels, PANEL);
        offset += joined_floats(call->out_width, layer->out_channels);
    }
    offset += block->first_row * layer->out_channels + channel;
    const float *panels = layer->weight + round_up(layer->in_channels, PANEL);
    struct quantized_product product = {
        .layer = layer,
        .inputs = block->inputs,
        .rows = block->rows,
        .columns = min(PANEL, layer->out_channels - channel),
        .walk = plan->walk,
        .panel = panels + channel * plan->panel_depth,
        .bias = layer->bias + channel,
        .addend = call->residual ? call->residual + offset : NULL,
        .output = call->output + offset,
    };
    if (plan->weights_are_cached) {
        /* Each panel fetches its share of the next block's input. */
        int64_t row_bytes = layer->in_channels * sizeof(float);
        product.upcoming_bytes = block->rows * row_bytes / plan->panels;
        product.upcoming = (uintptr_t)call->input + (block->first_row + block->rows) * row_bytes +
                           panel * product.upcoming_bytes;
    } else {
        product.upcoming_bytes = plan->panel_depth * PANEL * WORD;
        product.upcoming = (uintptr_t)product.panel + product.upcoming_bytes;
    }
    multiply_quantized(&product);
}

static int64_t table_bytes(const struct plan *plan) {
    return round_up(plan->block_rows * sizeof(struct input_row), CACHE_LINE);
}

static enum status run_quantized_tasks(const void *context, int64_t begin, int64_t end,
                                       float *scratch) {
    const struct plan *plan = context;
    struct block block = {.image = -1};
    block.inputs = (struct input_row *)scratch;
    block.bytes = (uint8_t *)scratch + table_bytes(plan);
    for (int64_t task = begin; task < end; task++) {
        int64_t panel = task % plan->panels;
        if (task == begin || panel == 0) {
            if (plan->is_pointwise)
                quantize_rows(plan, task / plan->panels, &block);
            else
                quantize_tile(plan, task / plan->panels, &block);
        }
        multiply_by_panel(plan, &block, panel);
    }
    return OK;
}

static int64_t large_block_rows(int64_t row_bytes) {
    return min(MAX_BLOCK_ROWS, max(MIN_LARGE_BLOCK_ROWS, LARGE_BLOCK_BYTES / row_bytes));
}

static void plan_rows(struct plan *plan, int64_t rows, int64_t threads) {
    const struct layer *layer = plan->call.layer;
    int is_strided = layer->y.stride > 1 || layer->x.stride > 1;
    int is_small = plan->pixel_bytes * plan->channels <= CACHED_WEIGHT_BYTES;
    plan->weights_are_cached = is_small && !is_strided && rows >= MIN_ROWS_FOR_CACHING;
    int64_t limit = large_block_rows(plan->pixel_bytes * digit_count(layer));
    if (plan->weights_are_cached)
        limit = SMALL_BLOCK_ROWS;
    plan->blocks = count_blocks(rows, limit, plan->panels, threads);
    plan->block_rows = divide_up(rows, plan->blocks);

    int64_t row_stride = spread_stride(pixel_words(layer)) * WORD;
    plan->walk = (struct walk){.lines = 1, .line_stride = row_stride, .runs = 1};
    plan->walk.words = weight_words(layer);
    plan->walk.digit_stride = plan->block_rows * row_stride + OVERRUN;
}

static void plan_tiles(struct plan *plan, int64_t threads) {
    const struct call *call = &plan->call;
    const struct window *down = &call->layer->y, *across = &call->layer->x;
    int64_t row_bytes = plan->pixel_bytes * digit_count(call->layer);
    int64_t limit = large_block_rows(row_bytes * down->stride * across->stride);
    plan->pieces = divide_up(call->out_width, limit);
    int64_t tasks_per_band = call->batch * plan->pieces * plan->panels;
    plan->bands =
        count_blocks(call->out_height, max(1, limit / call->out_width), tasks_per_band, threads);
    plan->blocks = call->batch * plan->bands * plan->pieces;
    int64_t lines = divide_up(call->out_height, plan->bands);
    plan->block_rows = lines * divide_up(call->out_width, plan->pieces);

    int taps_adjoin = across->dilation == 1;
    plan->walk = (struct walk){
        .lines = down->size,
        .line_stride = down->dilation * line_bytes(plan),
        .runs = taps_adjoin ? 1 : across->size,
        .run_stride = across->dilation * plan->pixel_bytes,
        .words = pixel_words(call->layer) * (taps_adjoin ? across->size : 1),
        .digit_stride = input_length(down, lines) * line_bytes(plan) + OVERRUN,
    };
}

static int is_one_pixel(const struct window *window) {
    return window->size == 1 && window->padding == 0;
}

enum status run_quantized(const struct call *call) {
    const struct layer *layer = call->layer;
    struct plan plan = {.call = *call};
    int64_t depth = layer->y.size * layer->x.size * weight_words(layer);
    plan.is_pointwise = is_one_pixel(&layer->y) && is_one_pixel(&layer->x);
    plan.pixel_bytes = pixel_words(layer) * WORD;
    plan.panel_depth = depth + PANEL_EXTRA_ROWS;
    for (int64_t i = 0; i <= call->joined; i++) {
        plan.panels += divide_up(layer[i].out_channels, PANEL);
        plan.channels += layer[i].out_channels;
    }

    /* A word takes as long as a float does, and reading it as long as using it for several rows. */
    int64_t rows = call->batch * call->out_height * call->out_width;
    int64_t words = layer->y.size * layer->x.size * pixel_words(layer);
    int64_t threads = threads_for(max(rows, REGISTER_ROWS) * words * plan.channels);
    if (plan.is_pointwise)
        plan_rows(&plan, rows, threads);
    else
        plan_tiles(&plan, threads);

    int64_t bytes = table_bytes(&plan) + digit_count(layer) * plan.walk.digit_stride;
    return run_tasks(run_quantized_tasks, &plan, plan.blocks * plan.panels, threads,
                     divide_up(bytes, sizeof(float)));
}
