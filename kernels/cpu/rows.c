// Ops that pick, scale or add up whole rows. Each output element looks up its own inputs, so threads never
// share one, and sums are kept in double.
#include <string.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"

// The first row of an ascending column that holds `value` or more.
static int64_t first_at_least(const Tensor *column, int64_t value) {
    int64_t low = 0, high = column->rows;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (*i32_row(column, middle) < value)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static SPAN_RULE(gather_span) {
    const gather_rows_args *args = context;
    int64_t index = *i32_row(&args->indices, span.row);
    if (index >= 0 && index < args->table.rows)
        span_load(&args->table, (Span){index, span.column, span.count}, out[0]);
    else
        memset(out[0], 0, span.count * sizeof(float));
}

void cpu_gather_rows(const gather_rows_args *args) {
    gather_rows_args floats = *args;
    if (args->out.dtype == DTYPE_I32) // whose bits a copy of f32 keeps
        floats.table.dtype = floats.out.dtype = DTYPE_F32;
    span_map((SpanOperands){.out = {&floats.out}}, gather_span, &floats);
}

static SPAN_RULE(scatter_span) {
    const scatter_rows_args *args = context;
    double totals[SPAN];
    float buffer[SPAN];
    memset(totals, 0, span.count * sizeof *totals);
    int64_t end = first_at_least(&args->indices, span.row + 1);
    for (int64_t row = first_at_least(&args->indices, span.row); row < end; row++) {
        const float *x = span_read(&args->x, (Span){row, span.column, span.count}, buffer);
        for (int64_t i = 0; i < span.count; i++)
            totals[i] += x[i];
    }
    for (int64_t i = 0; i < span.count; i++)
        out[0][i] = (float)totals[i];
}

void cpu_scatter_rows(const scatter_rows_args *args) {
    span_map((SpanOperands){.out = {&args->out}}, scatter_span, args);
}

void cpu_put_rows(const put_rows_args *args) {
    for (int64_t row = 0; row < args->x.rows; row++) {
        int64_t index = *i32_row(&args->indices, row);
        if (index >= 0 && index < args->table.rows)
            memcpy(element_at(&args->table, index, 0), element_at(&args->x, row, 0),
                   args->x.columns * dtype_bytes(args->x.dtype));
    }
}

void cpu_add_rows(const add_rows_args *args) {
#pragma omp parallel for if (worth_threads(&args->x))
    for (int64_t column = 0; column < args->x.columns; column += SPAN)
        for (int64_t row = 0; row < args->x.rows; row++) {
            int64_t index = *i32_row(&args->indices, row);
            if (index < 0 || index >= args->table.rows)
                continue;
            float buffer[SPAN], *total = f32_row(&args->table, index) + column;
            Span span = span_at(&args->x, row, column);
            const float *x = span_read(&args->x, span, buffer);
            for (int64_t i = 0; i < span.count; i++)
                total[i] += x[i];
        }
}

static SPAN_RULE(scale_rows_span) {
    span_scale(in[0], span.count, *f32_row(context, span.row), out[0]);
}

void cpu_scale_rows(const scale_rows_args *args) {
    span_map((SpanOperands){{&args->x}, {&args->out}}, scale_rows_span, &args->factors);
}

void cpu_group_sum(const group_sum_args *args) {
    for (int64_t example = 0; example < args->out.rows; example++) {
        double total = 0;
        for (int64_t row = 0; row < args->x.rows; row++)
            if (*i32_row(&args->examples, row) == example && *i32_row(&args->groups, row) == args->group)
                total += *f32_row(&args->x, row);
        *f32_row(&args->out, example) = (float)total;
    }
}

void cpu_group_spread(const group_spread_args *args) {
    for (int64_t row = 0; row < args->out.rows; row++) {
        int64_t example = *i32_row(&args->examples, row);
        bool chosen = *i32_row(&args->groups, row) == args->group && example >= 0 && example < args->x.rows;
        *f32_row(&args->out, row) = chosen ? *f32_row(&args->x, example) : 0;
    }
}

void cpu_sum(const sum_args *args) {
    double total = 0;
    for (int64_t row = 0; row < args->x.rows; row++)
        total += span_sum(f32_row(&args->x, row), args->x.columns);
    *f32_row(&args->out, 0) = (float)total;
}
