/* The tiles on which Winograd's algorithm would not give what a plain conv gives.
 *
 * It rounds each output in proportion to the largest input of the whole tile. So a window of exact
 * zeros would get noise from its neighbours, and a fill value or a NaN would spoil outputs that
 * do not read it. Such a tile is found by its energy, the sum of its squares, and computed
 * directly.
 */
#include <math.h>

#include "lanes.h"
#include "winograd.h"
#include "winograd_transforms.h"

#define WINDOW 3
/* A tile has four windows' worth of pixels, so this allows values some 64 times as large. */
static const float MAX_ENERGY_RATIO = 4 * 64 * 64;

/* The pixel at (y, x) of the tile's input, or NULL in the padding. */
INLINE const float *pixel_of(const struct plan *plan, struct place tile, int64_t y, int64_t x) {
    const struct call *call = &plan->call;
    y += tile.y * plan->tile - call->layer->y.padding;
    x += tile.x * plan->tile - call->layer->x.padding;
    if (!is_inside(y, call->height) || !is_inside(x, call->width))
        return NULL;
    return call->input +
           ((tile.image * call->height + y) * call->width + x) * call->layer->in_channels;
}

INLINE int is_uneven_tile(int size, const struct plan *plan, struct place tile) {
    int64_t channels = plan->call.layer->in_channels;
    vec energy[MAX_SIDE][MAX_SIDE], total = splat(0);
    for (int y = 0; y < size + 2; y++) {
        UNROLL
        for (int x = 0; x < size + 2; x++) {
            const float *pixel = pixel_of(plan, tile, y, x);
            vec sum = splat(0);
            for (int64_t c = 0; pixel && c < channels; c += LANES) {
                vec value = load_up_to(pixel + c, channels - c);
                sum += value * value;
            }
            energy[y][x] = sum;
            total += sum;
        }
    }
    float least = sum_of_lanes(total)[0] / MAX_ENERGY_RATIO;
    if (!isfinite(least))
        return 1;

    /* Every window holds one of the four pixels in the middle, which nearly always settles it. */
    int middle = size / 2, is_even = 1;
    for (int i = 0; i < 4; i++)
        is_even &= sum_of_lanes(energy[middle + i / 2][middle + i % 2])[0] >= least;
    if (is_even)
        return 0;
    for (int64_t y = 0; y < min(size, plan->call.out_height - tile.y * size); y++) {
        for (int64_t x = 0; x < min(size, plan->call.out_width - tile.x * size); x++) {
            vec window = splat(0);
            for (int tap = 0; tap < WINDOW * WINDOW; tap++)
                window += energy[y + tap / WINDOW][x + tap % WINDOW];
            if (sum_of_lanes(window)[0] < least)
                return 1;
        }
    }
    return 0;
}

int is_uneven(const struct plan *plan, struct place tile) {
    return plan->tile == 2 ? is_uneven_tile(2, plan, tile) : is_uneven_tile(4, plan, tile);
}

/* One vector of channels of one row of a tile. `weights` has that vector's first tap. */
static void add_windows(const struct plan *plan, struct place tile, int64_t y, const float *weights,
                        int64_t width, vec sums[MAX_TILE]) {
    static const float zero = 0;
    for (int tap = 0; tap < WINDOW * WINDOW; tap++) {
        const float *pixels[MAX_TILE];
        int64_t steps[MAX_TILE];
        UNROLL
        for (int x = 0; x < MAX_TILE; x++) {
            const float *pixel = pixel_of(plan, tile, y + tap / WINDOW, x + tap % WINDOW);
            pixels[x] = pixel ? pixel : &zero;
            steps[x] = pixel != NULL;
        }
        for (int64_t c = 0; c < plan->call.layer->in_channels; c++) {
            vec weight = load(weights + (c * WINDOW * WINDOW + tap) * width);
            UNROLL
            for (int x = 0; x < MAX_TILE; x++)
                sums[x] += pixels[x][c * steps[x]] * weight;
        }
    }
}

/* The output channels from `begin` up to `end`, clamped. */
void compute_directly(const struct plan *plan, struct place tile, int64_t begin, int64_t end) {
    const struct call *call = &plan->call;
    const struct layer *layer = call->layer;
    const float *plain = layer->weight;
    if (!plan->lean)
        plain += plan->points * layer->in_channels * round_up(layer->out_channels, LANES);
    int64_t top = tile.y * plan->tile, left = tile.x * plan->tile;
    for (int64_t c = begin; c < end; c += LANES) {
        int64_t panel = c / PANEL * PANEL;
        const float *weights = plain + panel * layer->in_channels * WINDOW * WINDOW + c - panel;
        for (int64_t y = 0; y < min(plan->tile, call->out_height - top); y++) {
            vec sums[MAX_TILE] = {{0}};
            add_windows(plan, tile, y, weights, panel_width(plan, panel), sums);
            for (int64_t x = 0; x < min(plan->tile, call->out_width - left); x++) {
                int64_t pixel =
                    (tile.image * call->out_height + top + y) * call->out_width + left + x;
                int64_t at = pixel * layer->out_channels + c;
                vec value = sums[x] + load_up_to(layer->bias + c, end - c);
                if (call->residual)
                    value += load_up_to(call->residual + at, end - c);
                value = clamp(value, layer->activation.low, layer->activation.high);
                store_up_to(call->output + at, value, end - c);
            }
        }
    }
}
