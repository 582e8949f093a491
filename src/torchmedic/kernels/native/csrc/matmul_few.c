/* Products of a few rows, as in decoding. Weights are widened as they are loaded. */
#include "activation.h"
#include "half.h"
#include "matmul.h"
#include "product.h"

/* The columns whose dot products are held in registers at once. */
#define COLUMNS PANEL_VECTORS
/* The rows of `right` that are added to the output in one pass over it. */
#define STREAMED_ROWS 8

/* Takes in `count` elements of the depth from `done` on. */
INLINE void add_products(int type, int rows, vec sums[][COLUMNS], const float *left, int64_t stride,
                         const char *const *weights, int64_t done, int64_t count) {
    vec wide[COLUMNS];
    UNROLL
    for (int column = 0; column < COLUMNS; column++)
        wide[column] = load_as_float(type, weights[column] + done * element_bytes(type), count);
    UNROLL
    for (int row = 0; row < rows; row++) {
        vec values = load_up_to(left + row * stride + done, count);
        IN_REGISTER(values);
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

INLINE void write_row(const struct matmul *p, const vec *sums, int64_t row, int64_t first_column,
                      int64_t columns) {
    int64_t offset = row * p->output_stride + first_column;
    vec result = add_lanes(sums);
    if (p->bias)
        result += load_up_to(p->bias + first_column, columns);
    if (p->residual)
        result += load_up_to(p->residual + offset, columns);
    store_up_to(p->output + offset, result, columns);
}

/* A single row waits only for memory, which is fastest where it is read in order. */
INLINE vec dot_product(int type, const float *left, const char *weights, int64_t depth) {
    enum { SUMS = 4 };
    const int bytes = (int)element_bytes(type);
    vec sums[SUMS] = {{0}};
    int64_t done = 0;
    for (; done + SUMS * LANES <= depth; done += SUMS * LANES) {
        stream_weights((uintptr_t)weights + done * bytes, SUMS * LANES * bytes);
        UNROLL
        for (int i = 0; i < SUMS; i++) {
            int64_t at = done + i * LANES;
            sums[i] += load(left + at) * load_as_float(type, weights + at * bytes, LANES);
        }
    }
    for (; done < depth; done += LANES)
        sums[0] += load_up_to(left + done, depth - done) *
                   load_as_float(type, weights + done * bytes, depth - done);
    return sums[0] + sums[1] + (sums[2] + sums[3]);
}

INLINE void multiply_row(int type, const struct matmul *p, int64_t first_column, int64_t columns) {
    vec sums[COLUMNS] = {{0}};
    UNROLL
    for (int column = 0; column < COLUMNS; column++) {
        int64_t offset = (first_column + column) * p->column_stride * element_bytes(type);
        if (column < columns)
            sums[column] = dot_product(type, p->left, p->right + offset, p->depth);
    }
    write_row(p, sums, 0, first_column, columns);
}

/* Some rows from `first_row` on, by up to COLUMNS columns. */
INLINE void multiply_tile(int type, int rows, const struct matmul *p, int64_t first_row,
                          int64_t first_column, int64_t columns) {
    /* Beyond the last column, that one is computed again and not stored. */
    const char *weights[COLUMNS];
    vec sums[REGISTER_ROWS][COLUMNS];
    UNROLL
    for (int column = 0; column < COLUMNS; column++) {
        int64_t offset = (first_column + min(column, columns - 1)) * p->column_stride;
        weights[column] = p->right + offset * element_bytes(type);
        UNROLL
        for (int row = 0; row < rows; row++)
            sums[row][column] = splat(0);
    }

    const float *left = p->left + first_row * p->left_stride;
    /* Each pass over these columns fetches its rows' share of the next ones. */
    const int step_bytes = COLUMNS * LANES * (int)element_bytes(type);
    int64_t done = 0, depth = p->depth, stride = p->left_stride;
    int64_t pace = step_bytes * rows / p->rows, steps = depth / LANES;
    uintptr_t fetched = (uintptr_t)weights[0] + steps * (step_bytes + first_row * pace / rows);
    for (; done + LANES <= depth; done += LANES, fetched += pace) {
        stream_weights(fetched, step_bytes);
        add_products(type, rows, sums, left, stride, weights, done, LANES);
    }
    if (done < depth)
        add_products(type, rows, sums, left, stride, weights, done, depth - done);

    UNROLL
    for (int row = 0; row < rows; row++)
        write_row(p, sums[row], first_row + row, first_column, columns);
}

INLINE void multiply_columns(int type, const struct matmul *p, int64_t column, int64_t columns) {
    for (int64_t row = 0; row < p->rows;) {
        /* The last two passes share their rows evenly, since a pass over one or two is slow. */
        int64_t left = p->rows - row;
        int64_t rows = left <= REGISTER_ROWS ? left : min(REGISTER_ROWS, divide_up(left, 2));
        switch (rows) {
        case 1: /* Only where there are no others. */
            multiply_row(type, p, column, columns);
            break;
        case 2:
            multiply_tile(type, 2, p, row, column, columns);
            break;
        case 3:
            multiply_tile(type, 3, p, row, column, columns);
            break;
        case 4:
            multiply_tile(type, 4, p, row, column, columns);
            break;
        case 5:
            multiply_tile(type, 5, p, row, column, columns);
            break;
        default:
            multiply_tile(type, REGISTER_ROWS, p, row, column, columns);
        }
        row += rows;
    }
}

/* Each column of `right` is consecutive, as in torch's linear layers. */
void multiply_by_dots(const struct matmul *product, int64_t begin, int64_t end) {
    for (int64_t column = begin; column < end; column += COLUMNS) {
        int64_t columns = min(COLUMNS, end - column);
        if (product->right_type == FLOAT32)
            multiply_columns(FLOAT32, product, column, columns);
        else if (product->right_type == BRAIN16)
            multiply_columns(BRAIN16, product, column, columns);
        else
            multiply_columns(FLOAT16, product, column, columns);
    }
    activate(product->activation, product->output + begin, product->rows, end - begin,
             product->output_stride);
}

/* Adds `count` rows of `right`, from `first` on, to each row of the output. */
INLINE void add_rows(int type, int count, const struct matmul *p, int64_t first, int64_t begin,
                     int64_t end) {
    int64_t row_bytes = p->depth_stride * element_bytes(type);
    for (int64_t row = 0; row < p->rows; row++) {
        vec factors[STREAMED_ROWS];
        UNROLL
        for (int i = 0; i < count; i++)
            factors[i] = splat(p->left[row * p->left_stride + first + i]);
        float *output = p->output + row * p->output_stride;
        for (int64_t c = begin; c < end; c += LANES) {
            const char *weights = p->right + first * row_bytes + c * element_bytes(type);
            vec sum = splat(0);
            UNROLL
            for (int i = 0; i < count; i++) {
                prefetch((uintptr_t)weights + (uintptr_t)((i + STREAMED_ROWS) * row_bytes));
                sum += factors[i] * load_as_float(type, weights + i * row_bytes, end - c);
            }
            store_up_to(output + c, load_up_to(output + c, end - c) + sum, end - c);
        }
    }
}

INLINE void add_all_rows(int type, const struct matmul *p, int64_t begin, int64_t end) {
    int64_t first = 0;
    for (; first + STREAMED_ROWS <= p->depth; first += STREAMED_ROWS)
        add_rows(type, STREAMED_ROWS, p, first, begin, end);
    for (; first < p->depth; first++)
        add_rows(type, 1, p, first, begin, end);
}

/* Each row of `right` is consecutive, as in GPT-2's layers and in attention's values. */
void multiply_by_rows(const struct matmul *product, int64_t begin, int64_t end) {
    for (int64_t row = 0; row < product->rows; row++) {
        for (int64_t c = begin; c < end; c += LANES) {
            int64_t offset = row * product->output_stride + c;
            vec start = product->bias ? load_up_to(product->bias + c, end - c) : splat(0);
            if (product->residual)
                start += load_up_to(product->residual + offset, end - c);
            store_up_to(product->output + offset, start, end - c);
        }
    }
    if (product->right_type == FLOAT32)
        add_all_rows(FLOAT32, product, begin, end);
    else if (product->right_type == BRAIN16)
        add_all_rows(BRAIN16, product, begin, end);
    else
        add_all_rows(FLOAT16, product, begin, end);
    activate(product->activation, product->output + begin, product->rows, end - begin,
             product->output_stride);
}
