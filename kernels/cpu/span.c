// Conversions and reductions of spans, and the threaded walk that the elementwise kernels share.
#include "kernels/cpu/span.h"

#include <string.h>

#include "kernels/cpu/scalar.h"

VECTORIZED static void widen(Dtype dtype, const uint16_t *halves, int64_t count, float *to) {
    for (int64_t i = 0; i < count; i++)
        to[i] = dtype == DTYPE_BF16 ? bf16_widen(halves[i]) : f16_widen(halves[i]);
}

VECTORIZED static void narrow(Dtype dtype, const float *values, int64_t count, uint16_t *to) {
    for (int64_t i = 0; i < count; i++)
        to[i] = dtype == DTYPE_BF16 ? bf16_narrow(values[i]) : f16_narrow(values[i]);
}

void span_load(const Tensor *t, Span span, float *to) {
    const void *from = element_at(t, span.row, span.column);
    if (t->dtype == DTYPE_F32)
        memcpy(to, from, span.count * sizeof *to);
    else
        widen(t->dtype, from, span.count, to);
}

const float *span_read(const Tensor *t, Span span, float *buffer) {
    if (t->dtype == DTYPE_F32)
        return f32_row(t, span.row) + span.column;
    span_load(t, span, buffer);
    return buffer;
}

float *span_target(const Tensor *t, Span span, float *buffer) {
    return t->columns && t->dtype == DTYPE_F32 ? f32_row(t, span.row) + span.column : buffer;
}

void span_write(const Tensor *t, Span span, const float *values) {
    if (!t->columns)
        return;
    void *to = element_at(t, span.row, span.column);
    if (t->dtype != DTYPE_F32)
        narrow(t->dtype, values, span.count, to);
    else if (to != values)
        memcpy(to, values, span.count * sizeof *values);
}

void span_round(Dtype dtype, float *values, int64_t count) {
    if (dtype == DTYPE_F32)
        return;
    uint16_t halves[SPAN];
    narrow(dtype, values, count, halves);
    widen(dtype, halves, count, values);
}

VECTORIZED void span_scale(const float *x, int64_t count, float factor, float *out) {
    for (int64_t i = 0; i < count; i++)
        out[i] = factor * x[i];
}

VECTORIZED double span_sum(const float *values, int64_t count) {
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; i++)
        total += values[i];
    return total;
}

VECTORIZED double span_dot(const float *a, const float *b, int64_t count) {
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; i++)
        total += (double)a[i] * b[i];
    return total;
}

VECTORIZED float span_max(const float *values, int64_t count, float at_least) {
    float largest = at_least;
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < count; i++)
        largest = values[i] > largest ? values[i] : largest;
    return largest;
}

VECTORIZED double span_exp(const float *x, int64_t count, float shift, float factor, float *out) {
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; i++) {
        out[i] = factor * exp_flushed(x[i] - shift);
        total += out[i];
    }
    return total;
}

static void apply(const SpanOperands *operands, Span span, SpanRule *rule, const void *context) {
    float in_buffers[MAX_SPAN_OPERANDS][SPAN], out_buffers[MAX_SPAN_OPERANDS][SPAN];
    const float *in[MAX_SPAN_OPERANDS] = {0};
    float *out[MAX_SPAN_OPERANDS] = {0};
    for (int i = 0; i < MAX_SPAN_OPERANDS && operands->in[i]; i++)
        in[i] = span_read(operands->in[i], span, in_buffers[i]);
    int outputs = 0;
    for (; outputs < MAX_SPAN_OPERANDS && operands->out[outputs]; outputs++)
        out[outputs] = span_target(operands->out[outputs], span, out_buffers[outputs]);
    rule(span, in, out, context);
    for (int i = 0; i < outputs; i++)
        span_write(operands->out[i], span, out[i]);
}

void span_map(SpanOperands operands, SpanRule *rule, const void *context) {
    const Tensor *shape = operands.out[0];
    int64_t count = span_count(shape);
#pragma omp parallel for schedule(static) if (worth_threads(shape))
    for (int64_t number = 0; number < count; number++)
        apply(&operands, span_numbered(shape, number), rule, context);
}
