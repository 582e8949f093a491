/* A float32 linear layer whose weights are stored in 16 bits, and widened as they are loaded.
 *
 * With the few rows of decoding, the time goes to reading weights, so this takes half as long.
 * The weight is [output channel][input channel], as torch has it. Each output is a dot product,
 * summed in the lanes of a vector that are added up at the end.
 */
#include "activation.h"
#include "call.h"
#include "product.h"
#include "threads.h"

/* The output channels whose sums are held in registers at once, and those of one task. */
#define COLUMNS PANEL_VECTORS
static const int64_t TASK_COLUMNS = 64;
/* A block of input rows stays in the second-level cache while all the weights go by. */
static const int64_t BLOCK_FLOATS = 64 * 1024;
static const int64_t MIN_BLOCK_ROWS = 48;

struct plan {
    struct call call;
    int64_t rows, blocks, tasks_per_block;
};

/* Some rows of the input, by up to COLUMNS output channels. */
struct tile {
    const struct call *call;
    int64_t row, channel;
    /* Whether these weights are read for the first time, so that the next ones are wanted. */
    int fetches_ahead;
};

INLINE vec load_weights(int is_bfloat16, const uint16_t *source, int64_t count) {
    uint16_t padded[LANES];
    if (count < LANES) {
        memset(padded, 0, sizeof padded);
        source = memcpy(padded, source, (size_t)count * sizeof *source);
    }
    return is_bfloat16 ? load_bfloat16(source) : load_float16(source);
}

/* Takes in `count` input channels from `done` on. */
INLINE void add_products(int is_bfloat16, int rows, vec sums[][COLUMNS], const float *input,
                         int64_t depth, const uint16_t *const *weights, int64_t done,
                         int64_t count) {
    vec wide[COLUMNS];
    UNROLL
    for (int column = 0; column < COLUMNS; column++)
        wide[column] = load_weights(is_bfloat16, weights[column] + done, count);
    UNROLL
    for (int row = 0; row < rows; row++) {
        vec values = load_up_to(input + row * depth + done, count);
        UNROLL
        for (int column = 0; column < COLUMNS; column++)
            sums[row][column] += values * wide[column];
    }
}

/* Adds lanes that lie `turn` apart: those of `a` where a lane's number lacks that bit, else `b`'s.
 */
INLINE vec add_pairs(vec a, vec b, int turn) {
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vec_bits lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    vec_bits takes_b = (vec_bits)((lanes & (uint32_t)turn) != 0);
    vec own = (vec)(((vec_bits)a & ~takes_b) | ((vec_bits)b & takes_b));
    vec other = (vec)(((vec_bits)b & ~takes_b) | ((vec_bits)a & takes_b));
    return own + exchange_lanes(other, turn);
}

/* Lane i of the result is the sum of all lanes of `sums[i]`. */
INLINE vec add_lanes(const vec *sums) {
    vec total = add_pairs(sums[0], sums[1], 1);
#if COLUMNS == 4
    total = add_pairs(total, add_pairs(sums[2], sums[3], 1), 2);
#endif
    UNROLL
    for (int turn = COLUMNS; turn < LANES; turn *= 2)
        total += exchange_lanes(total, turn);
    return total;
}

INLINE void multiply_tile(int is_bfloat16, int rows, struct tile tile) {
    const struct layer *layer = tile.call->layer;
    int64_t depth = layer->in_channels;
    int64_t columns = min(COLUMNS, layer->out_channels - tile.channel);
    const float *input = tile.call->input + tile.row * depth;

    /* Beyond the last output channel, that one is computed again and not stored. */
    const uint16_t *weights[COLUMNS];
    vec sums[REGISTER_ROWS][COLUMNS];
    UNROLL
    for (int column = 0; column < COLUMNS; column++) {
        int64_t channel = tile.channel + min(column, columns - 1);
        weights[column] = (const uint16_t *)layer->weight + channel * depth;
        UNROLL
        for (int row = 0; row < rows; row++)
            sums[row][column] = splat(0);
    }

    const int step_bytes = COLUMNS * LANES * sizeof(uint16_t);
    uintptr_t fetched = (uintptr_t)weights[0] / step_bytes * step_bytes;
    int64_t done = 0;
    for (; done + LANES <= depth; done += LANES, fetched += step_bytes) {
        if (tile.fetches_ahead)
            stream_weights((const float *)fetched, step_bytes / (int)sizeof(float));
        add_products(is_bfloat16, rows, sums, input, depth, weights, done, LANES);
    }
    if (done < depth)
        add_products(is_bfloat16, rows, sums, input, depth, weights, done, depth - done);

    vec bias = load_up_to(layer->bias + tile.channel, columns);
    UNROLL
    for (int row = 0; row < rows; row++) {
        int64_t offset = (tile.row + row) * layer->out_channels + tile.channel;
        vec result = add_lanes(sums[row]) + bias;
        if (tile.call->residual)
            result += load_up_to(tile.call->residual + offset, columns);
        result = clamp(result, layer->activation.low, layer->activation.high);
        store_up_to(tile.call->output + offset, result, columns);
    }
}

/* Takes the rows from `tile.row` up to `end` through the tile's output channels. */
INLINE void multiply_rows(int is_bfloat16, struct tile tile, int64_t end) {
    for (; tile.row < end; tile.fetches_ahead = 0) {
        /* The last two passes share their rows evenly, since a pass over one or two is slow. */
        int64_t left = end - tile.row;
        int64_t rows = left <= REGISTER_ROWS ? left : min(REGISTER_ROWS, divide_up(left, 2));
        switch (rows) {
        case 1:
            multiply_tile(is_bfloat16, 1, tile);
            break;
        case 2:
            multiply_tile(is_bfloat16, 2, tile);
            break;
        case 3:
            multiply_tile(is_bfloat16, 3, tile);
            break;
        case 4:
            multiply_tile(is_bfloat16, 4, tile);
            break;
        case 5:
            multiply_tile(is_bfloat16, 5, tile);
            break;
        default:
            multiply_tile(is_bfloat16, REGISTER_ROWS, tile);
        }
        tile.row += rows;
    }
}

static enum status run_half_tasks(const void *context, int64_t begin, int64_t end, float *scratch) {
    (void)scratch;
    const struct plan *plan = context;
    const struct layer *layer = plan->call.layer;
    for (int64_t task = begin; task < end; task++) {
        int64_t block = task / plan->tasks_per_block;
        int64_t first_row = plan->rows * block / plan->blocks;
        int64_t end_row = plan->rows * (block + 1) / plan->blocks;
        int64_t first = task % plan->tasks_per_block * TASK_COLUMNS;
        int64_t columns = min(TASK_COLUMNS, layer->out_channels - first);
        for (int64_t channel = first; channel < first + columns; channel += COLUMNS) {
            struct tile tile = {&plan->call, first_row, channel, .fetches_ahead = 1};
            if (layer->kernel == BFLOAT16_WEIGHTS)
                multiply_rows(1, tile, end_row);
            else
                multiply_rows(0, tile, end_row);
        }
        float *output = plan->call.output + first_row * layer->out_channels + first;
        finish_activation(&layer->activation, output, end_row - first_row, columns,
                          layer->out_channels);
    }
    return OK;
}

enum status run_half_linear(const struct call *call) {
    const struct layer *layer = call->layer;
    struct plan plan = {.call = *call, .rows = call->batch * call->height * call->width};
    plan.tasks_per_block = divide_up(layer->out_channels, TASK_COLUMNS);
    /* Reading a weight takes as long as using it for several rows. */
    int64_t weights = layer->in_channels * layer->out_channels;
    int64_t threads = threads_for(max(plan.rows, REGISTER_ROWS) * weights);
    int64_t block_rows = max(MIN_BLOCK_ROWS, BLOCK_FLOATS / layer->in_channels);
    plan.blocks = count_blocks(plan.rows, block_rows, plan.tasks_per_block, threads);
    return run_tasks(run_half_tasks, &plan, plan.blocks * plan.tasks_per_block, threads, 0);
}
