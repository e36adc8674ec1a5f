// RMS norm and LayerNorm, a row to a thread. With c = x less its mean if centered, r = 1 / sqrt(mean(c^2) +
// eps) and g = dy * weight, also less its mean if centered: dx = r * (g - c * r^2 * mean(g * c)). Means are
// summed in double.
#include <math.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"

// The columns of one row that are normalized together.
typedef struct {
    const rmsnorm_args *norm;
    int64_t row, first, width;
    float mean;
    double inverse_rms;
} Run;

#define FOR_EACH_SPAN(span, run)                                                                             \
    for (Span span = {(run)->row, (run)->first, smaller(SPAN, (run)->width)}; span.count > 0;                \
         span.column += SPAN, span.count = smaller(SPAN, (run)->first + (run)->width - span.column))

static inline const float *read_centered(const Run *run, Span span, float *buffer) {
    const float *x = span_read(&run->norm->x, span, buffer);
    if (!run->norm->centered)
        return x;
    for (int64_t i = 0; i < span.count; i++)
        buffer[i] = x[i] - run->mean;
    return buffer;
}

static Run measure(const rmsnorm_args *norm, int64_t row, int64_t first) {
    Run run = {norm, row, first, norm->weight.columns, 0, 0};
    float buffer[SPAN];
    double total = 0, squares = 0;
    if (norm->centered)
        FOR_EACH_SPAN(span, &run)
    total += span_sum(span_read(&norm->x, span, buffer), span.count);
    run.mean = (float)(total / (double)run.width);
    FOR_EACH_SPAN(span, &run) {
        const float *values = read_centered(&run, span, buffer);
        squares += span_dot(values, values, span.count);
    }
    run.inverse_rms = 1 / sqrt(squares / (double)run.width + norm->eps);
    return run;
}

static inline void apply_weight(const Run *run, Span span, const float *values, float *weighted) {
    float buffer[SPAN], base = (float)run->norm->plus_one;
    const float *factors =
        span_read(&run->norm->weight, (Span){0, span.column - run->first, span.count}, buffer);
    for (int64_t i = 0; i < span.count; i++)
        weighted[i] = (base + factors[i]) * values[i];
}

static inline void add_if_present(const Tensor *addend, Span span, float *values) {
    if (!addend->columns)
        return;
    float buffer[SPAN];
    const float *added = span_read(addend, span, buffer);
    for (int64_t i = 0; i < span.count; i++)
        values[i] += added[i];
}

VECTORIZED static void normalize(const Run *run) {
    const rmsnorm_args *norm = run->norm;
    bool rounds =
        !norm->centered && !norm->plus_one && !(norm->x.dtype == DTYPE_F32 && norm->out.dtype == DTYPE_BF16);
    float buffer[SPAN];
    FOR_EACH_SPAN(span, run) {
        float *values = span_target(&norm->out, span, buffer);
        span_scale(read_centered(run, span, buffer), span.count, (float)run->inverse_rms, values);
        if (rounds)
            span_round(norm->out.dtype, values, span.count);
        apply_weight(run, span, values, values);
        add_if_present(&norm->shift, span, values);
        span_write(&norm->out, span, values);
    }
}

void cpu_rmsnorm(const rmsnorm_args *args) {
#pragma omp parallel for schedule(static) if (worth_threads(&args->x))
    for (int64_t row = 0; row < args->x.rows; row++)
        for (int64_t first = 0; first < args->x.columns; first += args->weight.columns) {
            Run run = measure(args, row, first);
            normalize(&run);
        }
}

VECTORIZED static void differentiate(const rmsnorm_backward_args *args, const Run *run) {
    float buffer[SPAN], g[SPAN];
    double total = 0, dot = 0, r = run->inverse_rms;
    FOR_EACH_SPAN(span, run) {
        apply_weight(run, span, span_read(&args->dy, span, buffer), g);
        total += args->centered ? span_sum(g, span.count) : 0;
        dot += span_dot(g, read_centered(run, span, buffer), span.count);
    }
    float mean = (float)(total / (double)run->width), along_x = (float)(r * r * (dot / (double)run->width));
    FOR_EACH_SPAN(span, run) {
        apply_weight(run, span, span_read(&args->dy, span, buffer), g);
        const float *x = read_centered(run, span, buffer);
        for (int64_t i = 0; i < span.count; i++)
            g[i] = (float)r * (g[i] - mean - x[i] * along_x);
        add_if_present(&args->addend, span, g);
        span_write(&args->dx, span, g);
    }
}

void cpu_rmsnorm_backward(const rmsnorm_backward_args *args) {
    const rmsnorm_args norm = rmsnorm_forward_of(args);
#pragma omp parallel for schedule(static) if (worth_threads(&args->x))
    for (int64_t row = 0; row < args->x.rows; row++)
        for (int64_t first = 0; first < args->x.columns; first += args->weight.columns) {
            Run run = measure(&norm, row, first);
            differentiate(args, &run);
            if (args->out.columns) // last, because it may take dy's place
                normalize(&run);
        }
}
