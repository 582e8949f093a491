/* Winograd's middle stage: each point of a block times that point's weights. */
#include "winograd.h"
#include "winograd_transforms.h"

#define TAPS 9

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

/* Where the weights of one point and the panel from `channel` on begin. */
static int64_t weight_offset(const struct plan *plan, int point, int64_t channel) {
    return (channel * plan->points + point * panel_width(plan, channel)) *
           plan->call.layer->in_channels;
}

void multiply_points(const struct plan *plan, const struct block *block, int64_t begin,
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

/* For one panel. */
void multiply_points_lean(const struct plan *plan, const struct block *block, int64_t begin) {
    int64_t inputs = plan->call.layer->in_channels, width = panel_width(plan, begin);
    const float *weights = plan->call.layer->weight + begin * inputs * TAPS;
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
