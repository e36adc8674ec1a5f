// The gradient's norm and the AdamW step, in the order of operations of PyTorch's single-tensor AdamW.
#include <math.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"

// A fixed number of partial sums, added in order, gives the same total with any number of threads.
enum { PARTIAL_SUMS = 64 };

static double sum_squares_of_spans(const Tensor *x, int64_t first, int64_t end) {
    double total = 0;
    for (int64_t number = first; number < end; number++) {
        Span span = span_numbered(x, number);
        const float *values = f32_row(x, span.row) + span.column;
        total += span_dot(values, values, span.count);
    }
    return total;
}

void cpu_sum_squares(const sum_squares_args *args) {
    int64_t spans = span_count(&args->x);
    double partial[PARTIAL_SUMS], total = *f32_row(&args->total, 0);
#pragma omp parallel for schedule(static) if (worth_threads(&args->x))
    for (int i = 0; i < PARTIAL_SUMS; i++)
        partial[i] = sum_squares_of_spans(&args->x, spans * i / PARTIAL_SUMS, spans * (i + 1) / PARTIAL_SUMS);
    for (int i = 0; i < PARTIAL_SUMS; i++)
        total += partial[i];
    *f32_row(&args->total, 0) = (float)total;
}

typedef struct {
    float clipping, decay, mean_rate, beta2, variance_rate, root_correction, eps, step_size;
} Step;

// Its operands are f32, so each `out` is the tensor itself and can be read.
VECTORIZED static SPAN_RULE(adamw_span) {
    Step step = *(const Step *)context;
    float *parameter = out[0], *gradient = out[1], *mean = out[2], *variance = out[3];
#pragma omp simd
    for (int64_t i = 0; i < span.count; i++) {
        float clipped = gradient[i] * step.clipping;
        mean[i] += step.mean_rate * (clipped - mean[i]);
        variance[i] = step.beta2 * variance[i] + step.variance_rate * clipped * clipped;
        float divisor = sqrtf(variance[i]) / step.root_correction + step.eps;
        parameter[i] = parameter[i] * step.decay - step.step_size * mean[i] / divisor;
        gradient[i] = 0;
    }
}

void cpu_adamw(const adamw_args *args) {
    float norm = sqrtf(*f32_row(&args->norm_squared, 0));
    if (!isfinite(norm)) {
        cpu_fill(&(fill_args){args->gradient, 0});
        return;
    }
    const float *schedule = f32_row(&args->schedule, 0);
    Step step = {
        .clipping = args->clip > 0 ? fminf(1, (float)args->clip / (norm + 1e-6f)) : 1,
        .decay = (float)(1 - schedule[0] * args->weight_decay),
        .mean_rate = (float)(1 - args->beta1),
        .beta2 = (float)args->beta2,
        .variance_rate = (float)(1 - args->beta2),
        .root_correction = sqrtf(schedule[2]),
        .eps = (float)args->eps,
        .step_size = schedule[0] / schedule[1],
    };
    span_map((SpanOperands){.out = {&args->parameter, &args->gradient, &args->mean, &args->variance}},
             adamw_span, &step);
}
