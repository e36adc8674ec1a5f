// RMS norm, a row to a thread. With r = 1 / sqrt(mean(x^2) + eps) and g = dy * weight,
// dx = r * (g - x * r^2 * mean(g * x)). Means are summed in double.
#include <math.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"

static double inverse_rms(const Tensor *x, int64_t row, double eps) {
    float buffer[SPAN];
    double squares = 0;
    for (int64_t column = 0; column < x->columns; column += SPAN) {
        Span span = span_at(x, row, column);
        const float *values = span_read(x, span, buffer);
        squares += span_dot(values, values, span.count);
    }
    return 1 / sqrt(squares / (double)x->columns + eps);
}

static inline void apply_weight(const Tensor *weight, Span span, const float *values, float *weighted) {
    float buffer[SPAN];
    const float *factors = span_read(weight, (Span){0, span.column, span.count}, buffer);
    for (int64_t i = 0; i < span.count; i++)
        weighted[i] = factors[i] * values[i];
}

VECTORIZED static void normalize_row(const Tensor *x, const Tensor *weight, int64_t row, float r,
                                     const Tensor *out) {
    float buffer[SPAN];
    for (int64_t column = 0; column < x->columns; column += SPAN) {
        Span span = span_at(x, row, column);
        float *values = span_target(out, span, buffer);
        span_scale(span_read(x, span, buffer), span.count, r, values);
        span_round(x->dtype, values, span.count);
        apply_weight(weight, span, values, values);
        span_write(out, span, values);
    }
}

void cpu_rmsnorm(const rmsnorm_args *args) {
#pragma omp parallel for schedule(static) if (worth_threads(&args->x))
    for (int64_t row = 0; row < args->x.rows; row++)
        normalize_row(&args->x, &args->weight, row, (float)inverse_rms(&args->x, row, args->eps), &args->out);
}

VECTORIZED static double mean_g_times_x(const rmsnorm_backward_args *args, int64_t row) {
    float buffer[SPAN], g[SPAN];
    double total = 0;
    for (int64_t column = 0; column < args->x.columns; column += SPAN) {
        Span span = span_at(&args->x, row, column);
        apply_weight(&args->weight, span, span_read(&args->dy, span, buffer), g);
        total += span_dot(g, span_read(&args->x, span, buffer), span.count);
    }
    return total / (double)args->x.columns;
}

VECTORIZED static void differentiate_row(const rmsnorm_backward_args *args, int64_t row, double r) {
    float buffer[SPAN], dx[SPAN], along_x = (float)(r * r * mean_g_times_x(args, row));
    for (int64_t column = 0; column < args->x.columns; column += SPAN) {
        Span span = span_at(&args->x, row, column);
        apply_weight(&args->weight, span, span_read(&args->dy, span, buffer), dx);
        const float *x = span_read(&args->x, span, buffer);
        for (int64_t i = 0; i < span.count; i++)
            dx[i] = (float)r * (dx[i] - x[i] * along_x);
        if (args->addend.columns) {
            const float *addend = span_read(&args->addend, span, buffer);
            for (int64_t i = 0; i < span.count; i++)
                dx[i] += addend[i];
        }
        span_write(&args->dx, span, dx);
    }
}

void cpu_rmsnorm_backward(const rmsnorm_backward_args *args) {
#pragma omp parallel for schedule(static) if (worth_threads(&args->x))
    for (int64_t row = 0; row < args->x.rows; row++) {
        double r = inverse_rms(&args->x, row, args->eps);
        differentiate_row(args, row, r);
        if (args->out.columns) // last, because it may take dy's place
            normalize_row(&args->x, &args->weight, row, (float)r, &args->out);
    }
}
