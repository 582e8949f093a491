/* A transposed conv whose stride is its window's size, so that no two windows overlap.
 *
 * Each place in the window is then a 1x1 conv of its own. The weight is
 * [y][x][panel][input channel][panel width]. A task is one row of the output. It has no residual.
 */
#include "call.h"
#include "product.h"
#include "shapes.h"
#include "threads.h"

static enum status run_transposed_tasks(const void *context, int64_t begin, int64_t end,
                                        float *scratch) {
    (void)scratch;
    const struct call *call = context;
    const struct layer *layer = call->layer;
    int64_t inputs = layer->in_channels, outputs = layer->out_channels;
    int64_t place_floats = round_up(outputs, LANES) * inputs;
    for (int64_t row = begin; row < end; row++) {
        const float *panel = layer->weight + row % layer->y.size * layer->x.size * place_floats;
        for (int64_t x = 0; x < layer->x.size; x++) {
            for (int64_t channel = 0; channel < outputs; channel += PANEL) {
                int64_t columns = min(PANEL, outputs - channel);
                int64_t panel_floats = round_up(columns, LANES) * inputs;
                struct prefetcher ahead;
                clear_spans(&ahead);
                add_span(&ahead, panel, panel_floats, panel_floats);
                spread_spans(&ahead, product_steps(call->width, inputs));
                multiply(&(struct product){
                    .rows = call->width,
                    .depth = inputs,
                    .columns = columns,
                    .input = call->input + row / layer->y.size * call->width * inputs,
                    .input_stride = inputs,
                    .panel = panel,
                    .output = call->output + (row * call->out_width + x) * outputs + channel,
                    .output_stride = layer->x.size * outputs,
                    .bias = layer->bias + channel,
                    .ahead = &ahead,
                });
                panel += panel_floats;
            }
        }
    }
    return OK;
}

enum status run_transposed(const struct call *call) {
    const struct layer *layer = call->layer;
    int64_t rows = call->batch * call->out_height;
    int64_t work = rows * call->out_width * layer->in_channels * layer->out_channels;
    return run_tasks(run_transposed_tasks, call, rows, threads_for(work), 0);
}
