/* What the stages of Winograd's algorithm share. winograd.c describes the whole. */
#pragma once

#include "call.h"
#include "product.h"

/* The input channels whose weights the lean form transforms at once. */
#define LEAN_SLICE 32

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

#define MAX_BLOCK_TILES 48

struct block {
    int64_t first_tile, tiles;
    /* The tiles that are computed directly. winograd_direct.c says why. */
    char is_uneven[MAX_BLOCK_TILES];
    float *inputs, *products, *slice;
};

static inline int64_t panel_width(const struct plan *plan, int64_t channel) {
    return round_up(min(PANEL, plan->call.layer->out_channels - channel), LANES);
}

/* The stages, in order. `begin` and `end` are output channels, and `begin` starts a panel. */
void transform_inputs(const struct plan *plan, struct block *block);
void multiply_points(const struct plan *plan, const struct block *block, int64_t begin,
                     int64_t end);
void multiply_points_lean(const struct plan *plan, const struct block *block, int64_t begin);
void transform_outputs(const struct plan *plan, const struct block *block, int64_t begin,
                       int64_t end);

int is_uneven(const struct plan *plan, struct place tile);
void compute_directly(const struct plan *plan, struct place tile, int64_t begin, int64_t end);
