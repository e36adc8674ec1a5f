// Rows of logits under a soft cap, which is none if 0, and then times a factor.
#ifndef QLC_KERNELS_CPU_LOGITS_H
#define QLC_KERNELS_CPU_LOGITS_H

#include "kernels/cpu/span.h"

// softmax(x) = exp(x - largest) / total
typedef struct {
    float largest;
    double total;
} Softmax;

static inline const float *read_capped(const Tensor *logits, double cap, float factor, Span span,
                                       float *buffer) {
    const float *values = span_read(logits, span, buffer);
    for (int64_t i = 0; cap > 0 && i < span.count; i++)
        buffer[i] = (float)cap * tanhf(values[i] / (float)cap);
    values = cap > 0 ? buffer : values;
    for (int64_t i = 0; factor != 1 && i < span.count; i++)
        buffer[i] = values[i] * factor;
    return factor != 1 ? buffer : values;
}

static inline float cap_slope(float cap, float capped) {
    return (cap - capped) * (cap + capped) / (cap * cap);
}

static inline Softmax softmax_of(const Tensor *logits, double cap, float factor, int64_t row) {
    float buffer[SPAN];
    Softmax softmax = {-INFINITY, 0};
    for (int64_t column = 0; column < logits->columns; column += SPAN) {
        Span span = span_at(logits, row, column);
        softmax.largest =
            span_max(read_capped(logits, cap, factor, span, buffer), span.count, softmax.largest);
    }
    for (int64_t column = 0; column < logits->columns; column += SPAN) {
        Span span = span_at(logits, row, column);
        softmax.total +=
            span_exp(read_capped(logits, cap, factor, span, buffer), span.count, softmax.largest, 1, buffer);
    }
    return softmax;
}

#endif
