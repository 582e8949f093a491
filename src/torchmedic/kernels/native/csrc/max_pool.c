/* Max pooling. It has no weight, bias, residual or activation. A task is one row of the output. */
#include <math.h>

#include "call.h"
#include "shapes.h"
#include "threads.h"
#include "vector.h"

/* A comparison waits for memory, so it takes this many times as long as a multiply-add. */
#define RELATIVE_COST 4

static enum status run_pool_tasks(const void *context, int64_t begin, int64_t end, float *scratch) {
    (void)scratch;
    const struct call call = *(const struct call *)context;
    const struct window down = call.layer->y, across = call.layer->x;
    int64_t channels = call.layer->in_channels;
    for (int64_t row = begin; row < end; row++) {
        const float *image =
            call.input + row / call.out_height * call.height * call.width * channels;
        int64_t top = window_start(&down, row % call.out_height);
        int64_t first_y = max(top, 0), end_y = min(top + down.size, call.height);
        for (int64_t column = 0; column < call.out_width; column++) {
            int64_t left = window_start(&across, column);
            int64_t first_x = max(left, 0), end_x = min(left + across.size, call.width);
            float *target = call.output + (row * call.out_width + column) * channels;
            for (int64_t c = 0; c < channels; c += LANES) {
                vec largest = splat(-INFINITY);
                for (int64_t y = first_y; y < end_y; y++) {
                    for (int64_t x = first_x; x < end_x; x++) {
                        const float *pixel = image + (y * call.width + x) * channels;
                        largest = maximum(largest, load_up_to(pixel + c, channels - c));
                    }
                }
                store_up_to(target + c, largest, channels - c);
            }
        }
    }
    return OK;
}

enum status run_max_pool(const struct call *call) {
    const struct layer *layer = call->layer;
    int64_t rows = call->batch * call->out_height;
    int64_t work = rows * call->out_width * layer->in_channels * layer->y.size * layer->x.size;
    return run_tasks(run_pool_tasks, call, rows, threads_for(work * RELATIVE_COST), 0);
}
