// The log-probability of one token in each row of logits, and its gradient. A thread takes a row through
// three passes: the largest logit, the sum of exponentials (in double), and the slope.
#include <math.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"

// softmax(x) = exp(x - largest) / total
typedef struct {
    float largest;
    double total;
} Softmax;

static Softmax softmax_of(const Tensor *logits, int64_t row) {
    float buffer[SPAN];
    Softmax softmax = {-INFINITY, 0};
    for (int64_t column = 0; column < logits->columns; column += SPAN) {
        Span span = span_at(logits, row, column);
        softmax.largest = span_max(span_read(logits, span, buffer), span.count, softmax.largest);
    }
    for (int64_t column = 0; column < logits->columns; column += SPAN) {
        Span span = span_at(logits, row, column);
        softmax.total += span_exp(span_read(logits, span, buffer), span.count, softmax.largest, 1, buffer);
    }
    return softmax;
}

static void write_slope(const logprob_args *args, int64_t row, Softmax softmax, int64_t token) {
    float buffer[SPAN];
    for (int64_t column = 0; column < args->logits.columns; column += SPAN) {
        Span span = span_at(&args->logits, row, column);
        float *slope = span_target(&args->slope, span, buffer);
        span_exp(span_read(&args->logits, span, buffer), span.count, softmax.largest,
                 (float)(-1 / softmax.total), slope);
        if (token >= column && token < column + span.count)
            slope[token - column] += 1;
        span_write(&args->slope, span, slope);
    }
}

void cpu_logprob(const logprob_args *args) {
#pragma omp parallel for schedule(static) if (worth_threads(&args->logits))
    for (int64_t row = 0; row < args->logits.rows; row++) {
        int64_t token = *i32_row(&args->tokens, row);
        float logit = 0;
        if (token >= 0 && token < args->logits.columns)
            span_load(&args->logits, (Span){row, token, 1}, &logit);
        Softmax softmax = softmax_of(&args->logits, row);
        *f32_row(&args->out, row) = (float)((double)logit - softmax.largest - log(softmax.total));
        if (args->slope.columns)
            write_slope(args, row, softmax, token);
    }
}
