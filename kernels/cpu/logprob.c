// The log-probability of one token in each row of logits, and its gradient. A thread takes a row through
// three passes: the largest logit, the sum of exponentials (in double), and the slope.
#include <math.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/logits.h"

static float factor_of(const logprob_args *args) {
    return args->temperature > 0 ? (float)(1 / args->temperature) : 1;
}

static void write_slope(const logprob_args *args, int64_t row, Softmax softmax, int64_t token) {
    float logit_buffer[SPAN], slope_buffer[SPAN], cap = (float)args->cap;
    float factor = factor_of(args), unit = (float)(1 << args->slope_exponent) * factor;
    for (int64_t column = 0; column < args->logits.columns; column += SPAN) {
        Span span = span_at(&args->logits, row, column);
        const float *logits = read_capped(&args->logits, args->cap, factor_of(args), span, logit_buffer);
        float *slope = span_target(&args->slope, span, slope_buffer);
        span_exp(logits, span.count, softmax.largest, (float)(-unit / softmax.total), slope);
        if (token >= column && token < column + span.count)
            slope[token - column] += unit;
        for (int64_t i = 0; cap > 0 && i < span.count; i++)
            slope[i] *= cap_slope(cap * factor, logits[i]);
        span_write(&args->slope, span, slope);
    }
}

static void describe(const logprob_args *args, int64_t row, Softmax softmax) {
    float buffer[SPAN], powers[SPAN];
    double sum = 0, weighted = 0;
    for (int64_t column = 0; column < args->logits.columns; column += SPAN) {
        Span span = span_at(&args->logits, row, column);
        const float *logits = read_capped(&args->logits, args->cap, factor_of(args), span, buffer);
        sum += span_sum(logits, span.count);
        for (int64_t i = 0; i < span.count; i++)
            buffer[i] = logits[i] - softmax.largest;
        span_exp(buffer, span.count, 0, 1, powers);
        weighted += span_dot(powers, buffer, span.count);
    }
    *f32_row(&args->mean, row) = (float)(sum / (double)args->logits.columns);
    *f32_row(&args->entropy, row) = (float)(log(softmax.total) - weighted / softmax.total);
}

void cpu_logprob(const logprob_args *args) {
#pragma omp parallel for schedule(static) if (worth_threads(&args->logits))
    for (int64_t row = 0; row < args->logits.rows; row++) {
        int64_t token = *i32_row(&args->tokens, row);
        float logit = 0;
        if (token >= 0 && token < args->logits.columns)
            logit = *read_capped(&args->logits, args->cap, factor_of(args), (Span){row, token, 1}, &logit);
        Softmax softmax = softmax_of(&args->logits, args->cap, factor_of(args), row);
        *f32_row(&args->out, row) = (float)((double)logit - softmax.largest - log(softmax.total));
        if (args->mean.columns)
            describe(args, row, softmax);
        if (args->hit.columns)
            *f32_row(&args->hit, row) = logit >= softmax.largest ? 1 : 0;
        if (args->slope.columns)
            write_slope(args, row, softmax, token);
    }
}
