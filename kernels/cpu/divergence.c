// The divergence between two rows of logits, and its gradient. A thread takes a pair of rows through their
// softmaxes, the two sums (in double), and the slope.
#include "kernels/divergence.h"

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/logits.h"

// One row's distribution, of which a span is at hand.
typedef struct {
    Tensor logits;
    double cap;
    Softmax softmax;
    const float *capped;
    float buffer[SPAN], probabilities[SPAN], logarithms[SPAN];
} Side;

static void begin_row(Side *side, Tensor logits, int64_t columns, double cap, int64_t row) {
    side->logits = logits;
    side->logits.columns = columns;
    side->cap = cap;
    side->softmax = softmax_of(&side->logits, cap, 1, row);
}

static void read_side(Side *side, Span span) {
    float largest = side->softmax.largest, log_total = (float)log(side->softmax.total);
    side->capped = read_capped(&side->logits, side->cap, 1, span, side->buffer);
    span_exp(side->capped, span.count, largest, (float)(1 / side->softmax.total), side->probabilities);
    for (int64_t i = 0; i < span.count; i++)
        side->logarithms[i] = side->capped[i] - largest - log_total;
}

static Span read_both(Side *p, Side *q, int64_t row, int64_t column) {
    Span span = span_at(&q->logits, row, column);
    read_side(p, span);
    read_side(q, span);
    return span;
}

static Chances chances_at(const Side *p, const Side *q, int64_t i) {
    return (Chances){p->probabilities[i], q->probabilities[i], p->logarithms[i], q->logarithms[i]};
}

static void write_slope(const divergence_args *args, Side *p, Side *q, int64_t row, float q_to_m) {
    Mixture mixture = mixture_of(args->beta);
    float unit = (float)(1 << args->slope_exponent), cap = (float)args->cap;
    for (int64_t column = 0; column < args->slope.columns; column += SPAN) {
        float slope[SPAN] = {0};
        int64_t shared = column < q->logits.columns ? read_both(p, q, row, column).count : 0;
        for (int64_t i = 0; i < shared; i++)
            slope[i] = unit * divergence_slope(mixture, chances_at(p, q, i), q_to_m) *
                       (cap > 0 ? cap_slope(cap, q->capped[i]) : 1);
        span_write(&args->slope, span_at(&args->slope, row, column), slope);
    }
}

void cpu_divergence(const divergence_args *args) {
    int64_t columns = smaller(args->logits.columns, args->reference.columns);
    Mixture mixture = mixture_of(args->beta);
#pragma omp parallel for schedule(static) if (worth_threads(&args->logits))
    for (int64_t row = 0; row < args->logits.rows; row++) {
        Side p, q;
        double p_to_m = 0, q_to_m = 0;
        begin_row(&p, args->reference, columns, args->reference_cap, row);
        begin_row(&q, args->logits, columns, args->cap, row);
        for (int64_t column = 0; column < columns; column += SPAN)
            for (int64_t i = 0, count = read_both(&p, &q, row, column).count; i < count; i++) {
                Chances token = chances_at(&p, &q, i);
                float log_m = log_mixed(mixture, token);
                p_to_m += token.p * (token.log_p - log_m);
                q_to_m += token.q * (token.log_q - log_m);
            }
        *f32_row(&args->out, row) = (float)(mixture.p_weight * p_to_m + mixture.q_weight * q_to_m);
        write_slope(args, &p, &q, row, (float)q_to_m);
    }
}
