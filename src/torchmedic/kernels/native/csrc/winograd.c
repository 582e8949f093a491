/* 3x3 convs of stride 1 by Winograd's algorithm.
 *
 * The output is cut into tiles. Each tile's input is transformed into (tile + 2)^2 points, each
 * point is multiplied by a matrix of transformed weights, and the products are transformed back.
 * All three stages run on one block of tiles before the next, so the points stay in the cache.
 * A task is one block and one panel of output channels.
 *
 * The lean form keeps the weight as [panel][input channel][y][x][panel width], and transforms a
 * slice at a time. The others have [panel][point][input channel][panel width], and then that too.
 */
#include "winograd.h"

#include "threads.h"

/* Weights up to this size stay in the second-level cache beside a small block. Larger ones come
 * from memory, or are transformed, once for each block, which takes a larger block to pay for. */
static const int64_t CACHED_POINT_FLOATS = 160 * 1024;
static const int64_t SMALL_BLOCK_TILES = 18;

static enum status run_winograd_tasks(const void *context, int64_t begin, int64_t end,
                                      float *scratch) {
    const struct plan *plan = context;
    struct block block = {.products = scratch};
    block.inputs = scratch + (plan->lean ? plan->points : 1) * plan->product_point_stride;
    block.slice = block.inputs + plan->points * plan->input_point_stride;
    for (int64_t task = begin; task < end;) {
        int64_t index = task / plan->panels, first_panel = task % plan->panels;
        if (task == begin || first_panel == 0) {
            block.first_tile = plan->tiles * index / plan->blocks;
            block.tiles = plan->tiles * (index + 1) / plan->blocks - block.first_tile;
            transform_inputs(plan, &block);
        }
        int64_t panels = plan->lean ? 1 : min(plan->panels - first_panel, end - task);
        int64_t first_channel = first_panel * PANEL;
        int64_t end_channel = min(first_channel + panels * PANEL, plan->call.layer->out_channels);
        if (plan->lean)
            multiply_points_lean(plan, &block, first_channel);
        else
            multiply_points(plan, &block, first_channel, end_channel);
        transform_outputs(plan, &block, first_channel, end_channel);
        task += panels;
    }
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
    plan.weights_are_cached = !lean && weights <= CACHED_POINT_FLOATS;
    int64_t block_tiles = plan.weights_are_cached ? SMALL_BLOCK_TILES : MAX_BLOCK_TILES;
    int64_t threads = threads_for(plan.tiles * weights);
    plan.blocks = count_blocks(plan.tiles, block_tiles, plan.panels, threads);
    int64_t scratch = lay_out_scratch(&plan);
    return run_tasks(run_winograd_tasks, &plan, plan.blocks * plan.panels, threads, scratch);
}
