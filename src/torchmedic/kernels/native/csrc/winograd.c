/* 3x3 convs of stride 1 by Winograd's algorithm.
 *
 * The output is cut into tiles. Each tile's input is transformed into (tile + 2)^2 points, each
 * point is multiplied by a matrix of transformed weights, and the products are transformed back.
 * All three stages run on one block of tiles before the next, so the points stay in the cache.
 * A task is one block and one panel of output channels.
 *
 * The weight is [panel][point][input channel][panel width]. The lean form keeps it untransformed,
 * as [panel][input channel][y][x][panel width], and transforms a slice at a time.
 */
#include "activation.h"
#include "call.h"
#include "product.h"
#include "shapes.h"
#include "threads.h"
#include "winograd_transforms.h"

/* Weights up to this size stay in the second-level cache beside a small block. Larger ones come
 * from memory, or are transformed, once for each block, which takes a larger block to pay for. */
static const int64_t CACHED_POINT_FLOATS = 160 * 1024;
static const int64_t SMALL_BLOCK_TILES = 18;
static const int64_t LARGE_BLOCK_TILES = 48;
static const int64_t LEAN_BLOCK_TILES = 48;
/* The input channels whose weights the lean form transforms at once. */
static const int64_t LEAN_SLICE = 32;

#define TAPS 9

struct plan {
    struct call call;
    int tile, points, lean;
    int64_t tiles_down, tiles_across, tiles;
    int64_t blocks, panels;
    int weights_are_cached;
    /* In scratch memory, inputs and products are [point][tile][channel]. Except in the lean form,
     * a point's products take the place of the inputs of the point before. */
    int64_t input_stride, input_point_stride;
    int64_t product_stride, product_point_stride;
    int64_t slice_point_stride;
};

struct block {
    int64_t first_tile, tiles;
    float *inputs, *products, *slice;
};

/* One vector of channels of the tile whose input starts at (top, left) of `image`. */
INLINE void transform_input_tile(int tile, int at_edge, int64_t lanes, const struct plan *plan,
                                 const float *image, int64_t top, int64_t left, float *target) {
    int side = tile + 2;
    int64_t height = plan->call.height, width = plan->call.width;
    int64_t channels = plan->call.layer->in_channels, point_stride = plan->input_point_stride;
    vec half_done[MAX_SIDE][MAX_SIDE], line[MAX_SIDE], points[MAX_SIDE];
    UNROLL
    for (int i = 0; i < side; i++) {
        UNROLL
        for (int j = 0; j < side; j++) {
            int64_t y = top + i, x = left + j;
            if (at_edge && !(is_inside(y, height) && is_inside(x, width)))
                line[j] = splat(0);
            else
                line[j] = load_up_to(image + (y * width + x) * channels, lanes);
        }
        transform_input(tile, line, half_done[i]);
    }
    UNROLL
    for (int j = 0; j < side; j++) {
        UNROLL
        for (int i = 0; i < side; i++)
            line[i] = half_done[i][j];
        transform_input(tile, line, points);
        UNROLL
        for (int i = 0; i < side; i++)
            store(target + (i * side + j) * point_stride, points[i]);
    }
}

INLINE void transform_inputs(int tile, const struct plan *plan, const struct block *block) {
    const struct call *call = &plan->call;
    int64_t channels = call->layer->in_channels;
    struct place at = place_at(block->first_tile, plan->tiles_down, plan->tiles_across);
    for (int64_t index = 0; index < block->tiles; index++) {
        const float *image = call->input + at.image * call->height * call->width * channels;
        float *target = block->inputs + index * plan->input_stride;
        int64_t top = at.y * tile - call->layer->y.padding;
        int64_t left = at.x * tile - call->layer->x.padding;
        int at_edge =
            top < 0 || top + tile + 2 > call->height || left < 0 || left + tile + 2 > call->width;
        for (int64_t c = 0; c < channels; c += LANES) {
            if (at_edge || c + LANES > channels)
                transform_input_tile(tile, 1, channels - c, plan, image + c, top, left, target + c);
            else
                transform_input_tile(tile, 0, LANES, plan, image + c, top, left, target + c);
        }
        advance(&at, plan->tiles_down, plan->tiles_across);
    }
}

/* One vector of channels of a tile, of which `rows` by `columns` pixels are inside the output. */
INLINE void transform_output_tile(int tile, int64_t rows, int64_t columns, int64_t lanes,
                                  const struct plan *plan, const float *source, vec bias,
                                  int64_t offset) {
    int side = tile + 2;
    vec half_done[MAX_SIDE][MAX_TILE], line[MAX_SIDE], pixels[MAX_TILE];
    UNROLL
    for (int j = 0; j < side; j++) {
        UNROLL
        for (int i = 0; i < side; i++)
            line[i] = load(source + (i * side + j) * plan->product_point_stride);
        transform_output(tile, line, half_done[j]);
    }

    const struct call call = plan->call;
    int64_t channels = call.layer->out_channels;
    float low = call.layer->activation.low, high = call.layer->activation.high;
    UNROLL
    for (int i = 0; i < tile; i++) {
        UNROLL
        for (int j = 0; j < side; j++)
            line[j] = half_done[j][i];
        transform_output(tile, line, pixels);
        UNROLL
        for (int j = 0; j < tile; j++) {
            if (i >= rows || j >= columns)
                continue;
            int64_t at = offset + (i * call.out_width + j) * channels;
            vec value = pixels[j] + bias;
            if (call.residual)
                value += load_up_to(call.residual + at, lanes);
            store_up_to(call.output + at, clamp(value, low, high), lanes);
        }
    }
}

INLINE void transform_outputs(int tile, const struct plan *plan, const struct block *block,
                              int64_t first_channel, int64_t channels) {
    const struct call *call = &plan->call;
    const struct layer *layer = call->layer;
    struct place at = place_at(block->first_tile, plan->tiles_down, plan->tiles_across);
    for (int64_t index = 0; index < block->tiles; index++) {
        int64_t top = at.y * tile, left = at.x * tile;
        int64_t rows = min(tile, call->out_height - top);
        int64_t columns = min(tile, call->out_width - left);
        int64_t pixel = (at.image * call->out_height + top) * call->out_width + left;
        int64_t offset = pixel * layer->out_channels + first_channel;
        for (int64_t c = 0; c < channels; c += LANES) {
            const float *source = block->products + index * plan->product_stride + c;
            int64_t lanes = channels - c;
            vec bias = load_up_to(layer->bias + first_channel + c, lanes);
            if (rows < tile || columns < tile || lanes < LANES)
                transform_output_tile(tile, rows, columns, lanes, plan, source, bias, offset + c);
            else
                transform_output_tile(tile, tile, tile, LANES, plan, source, bias, offset + c);
        }
        for (int64_t i = 0; i < rows; i++) {
            float *line = call->output + offset + i * call->out_width * layer->out_channels;
            finish_activation(&layer->activation, line, columns, channels, layer->out_channels);
        }
        advance(&at, plan->tiles_down, plan->tiles_across);
    }
}

/* Adds the pixels of `images` that belong to the tiles from `first` on. */
static void add_tile_spans(const struct plan *plan, int64_t first, int64_t tiles, int is_input,
                           const float *images, struct prefetcher *ahead) {
    const struct call *call = &plan->call;
    const struct layer *layer = call->layer;
    int64_t height = is_input ? call->height : call->out_height;
    int64_t width = is_input ? call->width : call->out_width;
    int64_t channels = is_input ? layer->in_channels : layer->out_channels;
    int64_t halo = is_input ? 2 : 0;
    for (int64_t end = min(first + tiles, plan->tiles); first < end;) {
        struct place at = place_at(first, plan->tiles_down, plan->tiles_across);
        int64_t across = min(end - first, plan->tiles_across - at.x);
        int64_t top = at.y * plan->tile - (is_input ? layer->y.padding : 0);
        int64_t left = at.x * plan->tile - (is_input ? layer->x.padding : 0);
        /* The first rows of an input were read for the tiles above. */
        for (int64_t y = top + halo; y < min(top + plan->tile + halo, height); y++) {
            int64_t pixel = (at.image * height + y) * width + left;
            add_span(ahead, images, pixel * channels, (across * plan->tile + halo) * channels);
        }
        first += across;
    }
}

/* With the weights in the cache, what the transforms would wait for is the image. */
static void prefetch_image(const struct plan *plan, const struct block *block,
                           struct prefetcher *ahead) {
    const struct call *call = &plan->call;
    add_tile_spans(plan, block->first_tile, block->tiles, 0, call->output, ahead);
    if (call->residual && call->residual != call->output)
        add_tile_spans(plan, block->first_tile, block->tiles, 0, call->residual, ahead);
    add_tile_spans(plan, block->first_tile + block->tiles, block->tiles, 1, call->input, ahead);
    int64_t steps = product_steps(block->tiles, call->layer->in_channels);
    spread_spans(ahead, steps * plan->points * plan->panels);
}

/* The product of one point's inputs, still without its weights. */
static struct product point_product(const struct plan *plan, const struct block *block, int point) {
    return (struct product){
        .rows = block->tiles,
        .input = block->inputs + point * plan->input_point_stride,
        .input_stride = plan->input_stride,
        .output = block->products + point * plan->product_point_stride,
        .output_stride = plan->product_stride,
    };
}

static int64_t panel_width(const struct plan *plan, int64_t channel) {
    return round_up(min(PANEL, plan->call.layer->out_channels - channel), LANES);
}

/* Where the weights of one point and the panel from `channel` on begin. */
static int64_t weight_offset(const struct plan *plan, int point, int64_t channel) {
    return (channel * plan->points + point * panel_width(plan, channel)) *
           plan->call.layer->in_channels;
}

/* For the output channels from `begin` up to `end`. */
static void multiply_points(const struct plan *plan, const struct block *block, int64_t begin,
                            int64_t end) {
    const float *weights = plan->call.layer->weight;
    int64_t depth = plan->call.layer->in_channels;
    struct prefetcher ahead;
    clear_spans(&ahead);
    if (plan->weights_are_cached)
        prefetch_image(plan, block, &ahead);
    for (int point = 0; point < plan->points; point++) {
        for (int64_t channel = begin; channel < end; channel += PANEL) {
            struct product product = point_product(plan, block, point);
            product.depth = depth;
            product.columns = panel_width(plan, channel);
            product.panel = weights + weight_offset(plan, point, channel);
            product.output += channel - begin;
            product.ahead = plan->tiles > REGISTER_ROWS ? &ahead : NULL;
            if (!plan->weights_are_cached) {
                int is_last = channel + PANEL >= end;
                int64_t next = is_last ? weight_offset(plan, (point + 1) % plan->points, begin)
                                       : weight_offset(plan, point, channel + PANEL);
                clear_spans(&ahead);
                add_span(&ahead, weights, next, depth * product.columns);
                spread_spans(&ahead, product_steps(block->tiles, depth));
            }
            multiply(&product);
        }
    }
}

/* From [channel][y][x][width] to [point][channel][width]. */
static void transform_slice(const float *weights, int64_t depth, int64_t width, float *slice,
                            int64_t point_stride) {
    for (int64_t channel = 0; channel < depth; channel++) {
        for (int64_t column = 0; column < width; column += LANES) {
            const float *source = weights + channel * TAPS * width + column;
            float *target = slice + channel * width + column;
            vec half_done[3][MAX_SIDE], line[3], points[MAX_SIDE];
            UNROLL
            for (int j = 0; j < 3; j++) {
                UNROLL
                for (int i = 0; i < 3; i++)
                    line[i] = load(source + (i * 3 + j) * width);
                transform_weight(line, half_done[j]);
            }
            UNROLL
            for (int i = 0; i < MAX_SIDE; i++) {
                UNROLL
                for (int j = 0; j < 3; j++)
                    line[j] = half_done[j][i];
                transform_weight(line, points);
                UNROLL
                for (int j = 0; j < MAX_SIDE; j++, target += point_stride)
                    store(target, points[j]);
            }
        }
    }
}

/* For the panel from `channel` on. */
static void multiply_points_lean(const struct plan *plan, const struct block *block,
                                 int64_t channel) {
    int64_t inputs = plan->call.layer->in_channels, width = panel_width(plan, channel);
    const float *weights = plan->call.layer->weight + channel * inputs * TAPS;
    for (int64_t done = 0; done < inputs; done += LEAN_SLICE) {
        int64_t depth = min(LEAN_SLICE, inputs - done);
        transform_slice(weights, depth, width, block->slice, plan->slice_point_stride);
        weights += depth * TAPS * width;

        struct prefetcher ahead;
        clear_spans(&ahead);
        add_span(&ahead, weights, 0, LEAN_SLICE * TAPS * width);
        spread_spans(&ahead, product_steps(block->tiles, depth) * plan->points);
        for (int point = 0; point < plan->points; point++) {
            struct product product = point_product(plan, block, point);
            product.depth = depth;
            product.columns = width;
            product.input += done;
            product.panel = block->slice + point * plan->slice_point_stride;
            product.addend = done ? product.output : NULL;
            product.ahead = &ahead;
            multiply(&product);
        }
    }
}

INLINE void run_block_tasks(int tile, const struct plan *plan, int64_t begin, int64_t end,
                            float *scratch) {
    struct block block = {.products = scratch};
    block.inputs = scratch + (plan->lean ? plan->points : 1) * plan->product_point_stride;
    block.slice = block.inputs + plan->points * plan->input_point_stride;
    for (int64_t task = begin; task < end;) {
        int64_t index = task / plan->panels, first_panel = task % plan->panels;
        if (task == begin || first_panel == 0) {
            block.first_tile = plan->tiles * index / plan->blocks;
            block.tiles = plan->tiles * (index + 1) / plan->blocks - block.first_tile;
            transform_inputs(tile, plan, &block);
        }
        int64_t panels = plan->lean ? 1 : min(plan->panels - first_panel, end - task);
        int64_t first_channel = first_panel * PANEL;
        int64_t channels = min(panels * PANEL, plan->call.layer->out_channels - first_channel);
        if (plan->lean)
            multiply_points_lean(plan, &block, first_channel);
        else
            multiply_points(plan, &block, first_channel, first_channel + channels);
        transform_outputs(tile, plan, &block, first_channel, channels);
        task += panels;
    }
}

static enum status run_winograd_tasks(const void *context, int64_t begin, int64_t end,
                                      float *scratch) {
    const struct plan *plan = context;
    if (plan->tile == 2)
        run_block_tasks(2, plan, begin, end, scratch);
    else
        run_block_tasks(4, plan, begin, end, scratch);
    return OK;
}

/* Sets the strides, and returns the number of floats. */
static int64_t lay_out_scratch(struct plan *plan) {
    const struct layer *layer = plan->call.layer;
    int64_t tiles = divide_up(plan->tiles, plan->blocks);
    plan->input_stride = round_up(layer->in_channels, LANES);
    plan->product_stride = plan->lean ? panel_width(plan, 0) : round_up(layer->out_channels, LANES);
    plan->input_point_stride = spread_stride(tiles * plan->input_stride);
    plan->product_point_stride = spread_stride(tiles * plan->product_stride);
    if (plan->lean) {
        plan->slice_point_stride = spread_stride(LEAN_SLICE * plan->product_stride);
        return plan->points *
               (plan->input_point_stride + plan->product_point_stride + plan->slice_point_stride);
    }
    int64_t shared_stride = max(plan->input_point_stride, plan->product_point_stride);
    plan->input_point_stride = plan->product_point_stride = shared_stride;
    return (plan->points + 1) * shared_stride;
}

enum status run_winograd(const struct call *call) {
    const struct layer *layer = call->layer;
    int tile = layer->kernel == WINOGRAD2 ? 2 : 4, lean = layer->kernel == WINOGRAD4_LEAN;
    struct plan plan = {
        .call = *call, .tile = tile, .points = (tile + 2) * (tile + 2), .lean = lean};
    plan.tiles_down = divide_up(call->out_height, tile);
    plan.tiles_across = divide_up(call->out_width, tile);
    plan.tiles = call->batch * plan.tiles_down * plan.tiles_across;
    plan.panels = divide_up(layer->out_channels, PANEL);

    int64_t weights = plan.points * layer->in_channels * layer->out_channels;
    plan.weights_are_cached = weights <= CACHED_POINT_FLOATS;
    int64_t block_tiles = plan.weights_are_cached ? SMALL_BLOCK_TILES : LARGE_BLOCK_TILES;
    if (lean)
        block_tiles = LEAN_BLOCK_TILES;
    int64_t threads = threads_for(plan.tiles * weights);
    plan.blocks = count_blocks(plan.tiles, block_tiles, plan.panels, threads);
    int64_t scratch = lay_out_scratch(&plan);
    return run_tasks(run_winograd_tasks, &plan, plan.blocks * plan.panels, threads, scratch);
}
