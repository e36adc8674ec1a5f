// Ops that scale, sum or move whole columns, and the row norms that DoRA turns into their factors.
#include <math.h>
#include <string.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"

// Narrow, so that a matrix of ordinary width has work for every thread.
enum { SUMMED_COLUMNS = 64 };

static float divisor_at(const Tensor *divisors, int64_t column) {
    return divisors->columns ? f32_row(divisors, 0)[column] : 1;
}

static SPAN_RULE(scale_columns_span) {
    const scale_columns_args *args = context;
    const float *factors = f32_row(&args->factors, 0) + span.column;
    for (int64_t i = 0; i < span.count; i++)
        out[0][i] = in[0][i] * (factors[i] / divisor_at(&args->divisors, span.column + i));
}

void cpu_scale_columns(const scale_columns_args *args) {
    span_map((SpanOperands){{&args->x}, {&args->out}}, scale_columns_span, args);
}

static void sum_some_columns(const sum_columns_args *args, int64_t first, int64_t count) {
    double sums[SUMMED_COLUMNS] = {0};
    for (Span span = {0, first, count}; span.row < args->x.rows; span.row++) {
        float buffers[2][SUMMED_COLUMNS];
        const float *x = span_read(&args->x, span, buffers[0]);
        const float *weights = args->weights.columns ? span_read(&args->weights, span, buffers[1]) : NULL;
        for (int64_t i = 0; i < count; i++)
            sums[i] += weights ? (double)x[i] * weights[i] : x[i];
    }
    for (int64_t i = 0; i < count; i++)
        f32_row(&args->total, 0)[first + i] += (float)(sums[i] / divisor_at(&args->divisors, first + i));
}

void cpu_sum_columns(const sum_columns_args *args) {
#pragma omp parallel for if (worth_threads(&args->x))
    for (int64_t first = 0; first < args->x.columns; first += SUMMED_COLUMNS)
        sum_some_columns(args, first, smaller(SUMMED_COLUMNS, args->x.columns - first));
}

static void move_columns(const Tensor *whole, const Tensor *blocks, bool dealing) {
    int64_t size = dtype_bytes(whole->dtype);
#pragma omp parallel for schedule(static) if (worth_threads(blocks))
    for (int64_t row = 0; row < blocks->rows; row++) {
        int64_t first = smaller(row / whole->rows * blocks->columns, whole->columns);
        int64_t bytes = smaller(blocks->columns, whole->columns - first) * size;
        char *block = element_at(blocks, row, 0), *place = element_at(whole, row % whole->rows, first);
        memcpy(dealing ? block : place, dealing ? place : block, bytes);
        if (dealing)
            memset(block + bytes, 0, blocks->columns * size - bytes);
    }
}

void cpu_deal_columns(const deal_columns_args *args) {
    move_columns(&args->x, &args->out, true);
}

void cpu_collect_columns(const collect_columns_args *args) {
    move_columns(&args->out, &args->x, false);
}

void cpu_row_norms(const row_norms_args *args) {
#pragma omp parallel for if (worth_threads(&args->x))
    for (int64_t row = 0; row < args->x.rows; row++) {
        double squares = 0;
        for (int64_t column = 0; column < args->x.columns; column += SPAN) {
            float buffer[SPAN];
            Span span = span_at(&args->x, row, column);
            const float *x = span_read(&args->x, span, buffer);
            squares += span_dot(x, x, span.count);
        }
        f32_row(&args->out, 0)[row] = (float)sqrt(squares);
    }
}
