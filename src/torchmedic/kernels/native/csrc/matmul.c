/* Products of many rows. `multiply` wants one operand in panels, and reads the other as it lies.
 *
 * Where the columns of `right` are consecutive, as in a linear layer, the rows of `left` become the
 * panels, and the result is transposed back. So the weights are never copied. Otherwise `right` is
 * copied into panels, a part at a time.
 */
#include "matmul.h"

#include "activation.h"
#include "convert.h"
#include "half.h"
#include "lanes.h"
#include "product.h"

/* Below so many rows, the methods of matmul_few.c are faster. */
static const int64_t MIN_ROWS_AS_PANELS = 28;
static const int64_t MIN_ROWS_FOR_COPYING = 5;
/* A block of rows, to the depth of one pass, stays in the second-level cache. */
static const int64_t MAX_PASS_DEPTH = 768;
static const int64_t BLOCK_FLOATS = 112 * 1024;
static const int64_t MAX_BLOCK_ROWS = 512;
/* The columns of one task: whole passes of the registers, and whole vectors. */
#define TASK_COLUMNS 48

static int64_t pass_depth(const struct matmul *p) {
    return round_up(divide_up(p->depth, divide_up(p->depth, MAX_PASS_DEPTH)), LANES);
}

static int64_t block_rows(const struct matmul *p) {
    int64_t most = min(MAX_BLOCK_ROWS, BLOCK_FLOATS / pass_depth(p)) / PANEL * PANEL;
    return round_up(divide_up(p->rows, divide_up(p->rows, most)), LANES);
}

/* The last two panels share their rows evenly, since a narrow panel is slow. */
static int64_t panel_rows(int64_t left) {
    return left <= PANEL ? left : min(PANEL, round_up(divide_up(left, 2), LANES));
}

/* The tasks of one block of rows, where each has `width` columns. */
static int64_t tasks_across(const struct matmul *p, int64_t width) {
    return p ? divide_up(p->columns, width) + tasks_across(p->next, width) : 0;
}

/* The product that has this task of a block, and the task's first column in it. */
static const struct matmul *locate(const struct matmul *p, int64_t task, int64_t width,
                                   int64_t *column) {
    for (*column = task * width; *column >= p->columns; p = p->next)
        *column -= round_up(p->columns, width);
    return p;
}

static void pack_rows(const float *left, int64_t stride, int64_t rows, int64_t depth,
                      float *panels) {
    for (int64_t first = 0; first < rows;) {
        int64_t count = panel_rows(rows - first);
        pack_transposed(panels + first * depth, left + first * stride, stride, count, depth);
        first += count;
    }
}

/* Adds a result of [column][row] to the output. */
static void add_transposed(const struct matmul *p, const float *result, int64_t row, int64_t rows,
                           int64_t column, int64_t columns, int is_first_pass) {
    const float *addend = is_first_pass ? p->residual : p->output;
    for (int64_t c = 0; c < columns; c += LANES) {
        int64_t lanes = columns - c;
        vec bias = p->bias && is_first_pass ? load_up_to(p->bias + column + c, lanes) : splat(0);
        for (int64_t r = 0; r < rows; r += LANES) {
            vec square[LANES];
            load_transposed(square, result + c * PANEL + r, PANEL, lanes, LANES);
            UNROLL
            for (int i = 0; i < LANES; i++) {
                int64_t offset = (row + r + i) * p->output_stride + column + c;
                if (r + i >= rows)
                    continue;
                vec sum = square[i] + bias;
                if (addend)
                    sum += load_up_to(addend + offset, lanes);
                store_up_to(p->output + offset, sum, lanes);
            }
        }
    }
}

/* One pass over one block, for the columns of one task. */
static void multiply_transposed(const struct matmul *p, int64_t row, int64_t rows, int64_t column,
                                int64_t done, int64_t depth, const float *panels, float *scratch) {
    int64_t columns = min(TASK_COLUMNS, p->columns - column), bytes = element_bytes(p->right_type);
    const char *weights = p->right + (column * p->column_stride + done) * bytes;
    struct prefetcher ahead;
    clear_spans(&ahead);
    if (depth == p->column_stride) {
        int64_t task_floats = TASK_COLUMNS * depth * bytes / (int64_t)sizeof(float);
        add_span(&ahead, (const float *)weights, task_floats, task_floats);
        spread_spans(&ahead, product_steps(columns, depth) * divide_up(rows, PANEL));
    }
    struct product product = {.rows = columns,
                              .depth = depth,
                              .input = (const float *)weights,
                              .input_stride = p->column_stride,
                              .output = scratch,
                              .output_stride = PANEL,
                              .ahead = &ahead};
    if (p->right_type != FLOAT32) {
        float *wide = scratch + TASK_COLUMNS * PANEL;
        product.input = wide;
        product.input_stride = depth;
        for (int64_t c = 0; c < columns; c++)
            read_floats(wide + c * depth, weights + c * p->column_stride * bytes,
                        (int)p->right_type, 1, depth);
    }
    for (int64_t first = 0; first < rows;) {
        int64_t count = panel_rows(rows - first);
        product.columns = round_up(count, LANES);
        product.panel = panels + first * depth;
        multiply(&product);
        add_transposed(p, scratch, row + first, count, column, columns, done == 0);
        if (done + depth == p->depth)
            activate(p->activation, p->output + (row + first) * p->output_stride + column, count,
                     columns, p->output_stride);
        first += count;
    }
}

/* A task is TASK_COLUMNS columns of one block of rows. */
static void run_with_rows_as_panels(const struct matmul *p, int64_t begin, int64_t end,
                                    float *scratch) {
    int64_t per_block = tasks_across(p, TASK_COLUMNS), most = block_rows(p);
    int64_t pass = pass_depth(p);
    for (int64_t task = begin; task < end;) {
        int64_t row = task / per_block * most, rows = min(most, p->rows - row);
        int64_t first = task % per_block, tasks = min(per_block - first, end - task);
        for (int64_t done = 0; done < p->depth; done += pass) {
            int64_t depth = min(pass, p->depth - done);
            pack_rows(p->left + row * p->left_stride + done, p->left_stride, rows, depth, scratch);
            for (int64_t i = first, column; i < first + tasks; i++) {
                const struct matmul *own = locate(p, i, TASK_COLUMNS, &column);
                multiply_transposed(own, row, rows, column, done, depth, scratch,
                                    scratch + most * pass);
            }
        }
        task += tasks;
    }
}

/* A task is one panel of columns of one block of rows. */
static void run_with_copied_panels(const struct matmul *p, int64_t begin, int64_t end,
                                   float *scratch) {
    int64_t panels = divide_up(p->columns, PANEL), most = block_rows(p), pass = pass_depth(p);
    int64_t bytes = element_bytes(p->right_type);
    struct prefetcher idle;
    clear_spans(&idle);
    for (int64_t task = begin; task < end; task++) {
        int64_t row = task / panels * most, column = task % panels * PANEL;
        int64_t offset = row * p->output_stride + column;
        struct product product = {.rows = min(most, p->rows - row),
                                  .columns = min(PANEL, p->columns - column),
                                  .input_stride = p->left_stride,
                                  .panel = scratch,
                                  .output = p->output + offset,
                                  .output_stride = p->output_stride,
                                  .bias = p->bias ? p->bias + column : NULL,
                                  .addend = p->residual ? p->residual + offset : NULL,
                                  .ahead = &idle};
        int64_t width = round_up(product.columns, LANES);
        for (int64_t done = 0; done < p->depth; done += pass) {
            product.depth = min(pass, p->depth - done);
            for (int64_t d = 0; d < product.depth; d++) {
                const char *source = p->right + ((done + d) * p->depth_stride + column) * bytes;
                /* The next panel's part of this row. */
                for (int64_t byte = 0; byte < PANEL * bytes; byte += CACHE_LINE)
                    prefetch((uintptr_t)source + (uintptr_t)(PANEL * bytes + byte));
                for (int64_t c = 0; c < width; c += LANES)
                    store(
                        scratch + d * width + c,
                        load_as_float((int)p->right_type, source + c * bytes, product.columns - c));
            }
            product.input = p->left + row * p->left_stride + done;
            if (done + product.depth == p->depth)
                product.activation = p->activation;
            multiply(&product);
            product.bias = NULL;
            product.addend = product.output;
        }
    }
}

/* A task is LANES columns. */
static void run_few_rows(const struct matmul *p, int64_t begin, int64_t end, float *scratch) {
    (void)scratch;
    for (int64_t task = begin, column; task < end;) {
        const struct matmul *own = locate(p, task, LANES, &column);
        int64_t columns = min((end - task) * LANES, own->columns - column);
        (p->depth_stride == 1 ? multiply_by_dots : multiply_by_rows)(own, column, column + columns);
        task += divide_up(columns, LANES);
    }
}

struct matmul_method choose_method(const struct matmul *p) {
    int64_t panels = divide_up(p->columns, PANEL);
    if (p->rows < (p->depth_stride == 1 ? MIN_ROWS_AS_PANELS : MIN_ROWS_FOR_COPYING))
        return (struct matmul_method){run_few_rows, tasks_across(p, LANES), 0};
    int64_t blocks = divide_up(p->rows, block_rows(p)), pass = pass_depth(p);
    if (p->depth_stride != 1)
        return (struct matmul_method){run_with_copied_panels, blocks * panels, pass * PANEL};
    int64_t scratch = block_rows(p) * pass + TASK_COLUMNS * (PANEL + pass);
    int64_t tasks = blocks * tasks_across(p, TASK_COLUMNS);
    return (struct matmul_method){run_with_rows_as_panels, tasks, scratch};
}
