/* Winograd's first and last stage: from a block's pixels to points, and back. */
#include "activation.h"
#include "winograd.h"
#include "winograd_transforms.h"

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

INLINE void transform_input_tiles(int tile, const struct plan *plan, struct block *block) {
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
        block->is_uneven[index] = (char)is_uneven(plan, at);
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

INLINE void transform_output_tiles(int tile, const struct plan *plan, const struct block *block,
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
        if (block->is_uneven[index])
            compute_directly(plan, at, first_channel, first_channel + channels);
        for (int64_t c = 0; c < channels && !block->is_uneven[index]; c += LANES) {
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

void transform_inputs(const struct plan *plan, struct block *block) {
    if (plan->tile == 2)
        transform_input_tiles(2, plan, block);
    else
        transform_input_tiles(4, plan, block);
}

void transform_outputs(const struct plan *plan, const struct block *block, int64_t begin,
                       int64_t end) {
    if (plan->tile == 2)
        transform_output_tiles(2, plan, block, begin, end - begin);
    else
        transform_output_tiles(4, plan, block, begin, end - begin);
}
