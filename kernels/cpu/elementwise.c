// Fills, copies and arithmetic on single elements. Each op is a rule for one span.
#include <string.h>

#include <string.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"
#include "kernels/pads.h"
#include "kernels/random.h"

static SPAN_RULE(fill_span) {
    float value = (float)((const fill_args *)context)->value;
    for (int64_t i = 0; i < span.count; i++)
        out[0][i] = value;
}

void cpu_fill(const fill_args *args) {
    if (dtype_is_float(args->out.dtype))
        span_map((SpanOperands){.out = {&args->out}}, fill_span, args);
    else
        for (int64_t row = 0; row < args->out.rows; row++)
            memset(element_at(&args->out, row, 0), (int)args->value,
                   args->out.columns * dtype_bytes(args->out.dtype));
}

VECTORIZED static SPAN_RULE(random_span) {
    const random_args *args = context;
    uint64_t first = span.row * args->out.columns + span.column;
    for (int64_t i = 0; i < span.count; i++)
        out[0][i] = (float)args->scale * random_value(args->seed, first + i, args->normal);
}

void cpu_random(const random_args *args) {
    span_map((SpanOperands){.out = {&args->out}}, random_span, args);
}

static SPAN_RULE(copy_span) {
    span_load(context, span, out[0]);
}

void cpu_copy(const copy_args *args) {
    span_map((SpanOperands){.out = {&args->out}}, copy_span, &args->x);
}

static SPAN_RULE(pad_span) {
    const pad_args *args = context;
    memset(out[0], 0, span.count * sizeof(float));
    int64_t row = span.row - args->row, first = larger(span.column, args->column);
    int64_t end = smaller(span.column + span.count, args->column + args->x.columns);
    if (row >= 0 && row < args->x.rows && first < end)
        span_load(&args->x, (Span){row, first - args->column, end - first}, out[0] + first - span.column);
}

void cpu_pad(const pad_args *args) {
    span_map((SpanOperands){.out = {&args->out}}, pad_span, args);
}

void cpu_pads(const pads_args *args) {
    for (int64_t i = 0; i < args->columns->count; i++) {
        pad_args pad = pad_of(args, i);
        cpu_pad(&pad);
    }
}

static SPAN_RULE(scale_span) {
    span_scale(in[0], span.count, (float)((const scale_args *)context)->factor, out[0]);
}

void cpu_scale(const scale_args *args) {
    span_map((SpanOperands){{&args->x}, {&args->out}}, scale_span, args);
}

#define BINARY_KERNEL(name, operator)                                                                        \
    VECTORIZED static SPAN_RULE(name##_span) {                                                               \
        for (int64_t i = 0; i < span.count; i++)                                                             \
            out[0][i] = in[0][i] operator in[1][i];                                                          \
    }                                                                                                        \
    void cpu_##name(const name##_args *args) {                                                               \
        span_map((SpanOperands){{&args->a, &args->b}, {&args->out}}, name##_span, NULL);                     \
    }

BINARY_KERNEL(add, +)
BINARY_KERNEL(mul, *)
BINARY_KERNEL(div, /)
