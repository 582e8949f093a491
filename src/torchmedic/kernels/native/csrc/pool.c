/* The pools that max_pool.c does not compute: averages, and windows that hang over the far edge.
 * A task is one row of the output. */
#include <math.h>

#include "executor.h"
#include "threads.h"
#include "vector.h"

/* An element waits for memory, so it takes as long as this many multiply-adds. */
#define RELATIVE_COST 4

struct plan {
    struct value input, output;
    struct window y, x;
    int is_average, counts_padding;
};

/* The pixels under a window along one axis, and how many of them an average is taken over. */
struct extent {
    int64_t begin, end, counted;
};

static struct extent extent_at(const struct plan *plan, int d, int64_t index) {
    const struct window *window = d == 2 ? &plan->y : &plan->x;
    int64_t length = plan->input.sizes[d], start = window_start(window, index);
    int64_t stop = min(start + window->size, length + window->padding);
    int64_t begin = max(start, 0), end = min(stop, length);
    return (struct extent){begin, end, plan->counts_padding ? stop - start : end - begin};
}

static enum status run_pool_tasks(const void *context, int64_t begin, int64_t end, float *scratch) {
    (void)scratch;
    const struct plan *plan = context;
    const int64_t *sizes = plan->output.sizes, *strides = plan->input.strides;
    int64_t channels = sizes[1];
    for (int64_t row = begin; row < end; row++) {
        const float *image = floats(&plan->input) + row / sizes[2] * strides[0];
        struct extent down = extent_at(plan, 2, row % sizes[2]);
        for (int64_t column = 0; column < sizes[3]; column++) {
            struct extent across = extent_at(plan, 3, column);
            float divisor = plan->is_average ? (float)(down.counted * across.counted) : 1;
            float *target = floats(&plan->output) + (row * sizes[3] + column) * channels;
            for (int64_t c = 0; c < channels; c += LANES) {
                vec total = splat(plan->is_average ? 0 : -INFINITY);
                for (int64_t y = down.begin; y < down.end; y++) {
                    for (int64_t x = across.begin; x < across.end; x++) {
                        const float *pixel = image + y * strides[2] + x * strides[3];
                        vec value = load_up_to(pixel + c, channels - c);
                        total = plan->is_average ? total + value : maximum(total, value);
                    }
                }
                store_up_to(target + c, total / divisor, channels - c);
            }
        }
    }
    return OK;
}

/* (images, whether to average, whether padding counts in that, whether sizes are rounded up, and
 * the window's size, stride and padding: first down, then across) */
OPERATOR(pool) {
    static const int channels_last[] = {0, 2, 3, 1};
    struct plan plan = {.is_average = (int)integer(in[1]), .counts_padding = (int)integer(in[2])};
    REQUIRE(in[0]->rank == 4 && is_float(in[0]->type) && element_count(in[0]) > 0);
    TRY(to_dense(frame, &plan.input, in[0], FLOAT32, channels_last, TEMPORARY));
    *out = plan.input;
    for (int d = 2; d < 4; d++) {
        operands settings = in + 4 + 3 * (d - 2);
        struct window window = {integer(settings[0]), integer(settings[1]), integer(settings[2]),
                                1};
        int64_t length = out->sizes[d], extra = integer(in[3]) ? window.stride - 1 : 0;
        REQUIRE(length + extra + 2 * window.padding >= window.size);
        out->sizes[d] = output_length(&window, length + extra);
        /* As in torch, the last window must start within the image. */
        if (window_start(&window, out->sizes[d] - 1) >= length)
            out->sizes[d]--;
        *(d == 2 ? &plan.y : &plan.x) = window;
    }
    TRY(allocate(frame, out, channels_last, RESULT));
    plan.output = *out;
    int64_t threads = threads_for(element_count(in[0]) * RELATIVE_COST);
    return run_tasks(run_pool_tasks, &plan, out->sizes[0] * out->sizes[2], threads, 0);
}
