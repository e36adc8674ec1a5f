// sample, a row to a thread. Each pass adjusts the logits again, so that none needs room for them.
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"
#include "kernels/generation/sampling.h"

typedef struct {
    const sample_args *op;
    int64_t number;
    uint32_t *seen;
    float largest, factor;
} Row;

typedef struct {
    int32_t token;
    float score;
} Choice;

#define FOR_EACH_SPAN(span, row)                                                                             \
    for (Span span = span_at(&(row)->op->logits, (row)->number, 0); span.count > 0;                          \
         span = span_at(&(row)->op->logits, (row)->number, span.column + SPAN))

static void mark_seen(Row *row) {
    const sample_args *op = row->op;
    Runs runs = visible_runs(&op->runs, row->number, op->history.rows, 0);
    row->seen = (uint32_t *)op->scratch.data + row->number * seen_words(op);
    memset(row->seen, 0, seen_words(op) * sizeof *row->seen);
    for (int64_t i = 0; i < runs_length(runs); i++) {
        int32_t token = *i32_row(&op->history, runs_row(runs, i));
        if (token >= 0 && token < op->logits.columns)
            row->seen[token / 32] |= 1u << token % 32;
    }
}

// Gives whether the logits are finite.
VECTORIZED static bool read_adjusted(const Row *row, Span span, float *values) {
    int broken = 0;
    span_load(&row->op->logits, span, values);
    for (int64_t i = 0; i < span.count; i++)
        broken |= !(fabsf(values[i]) <= FLT_MAX);
    for (int64_t i = 0, token = span.column; (row->seen || row->op->cap > 0) && i < span.count; i++, token++)
        values[i] =
            adjusted_logit(values[i], (float)row->op->cap,
                           row->seen && row->seen[token / 32] >> token % 32 & 1, (float)row->op->penalty);
    return !broken;
}

// Sets `largest` and gives its first token, or -1.
static int32_t likeliest(Row *row) {
    float values[SPAN];
    int32_t token = -1;
    FOR_EACH_SPAN(span, row) {
        if (!read_adjusted(row, span, values))
            return -1;
        for (int64_t i = 0; i < span.count; i++)
            if (values[i] > row->largest)
                row->largest = values[i], token = (int32_t)(span.column + i);
    }
    return isfinite(row->largest) ? token : -1;
}

static float score_of(const Row *row, float value) {
    return (value - row->largest) * row->factor;
}

static double weigh(const Row *row, const float *values, int64_t count, float *weights) {
    for (int64_t i = 0; i < count; i++)
        weights[i] = score_of(row, values[i]);
    return span_exp(weights, count, 0, 1, weights);
}

// Of the tokens whose order is at least `lowest`, the highest order from which on there are `wanted` tokens
// or, if `by_weight`, that share of their weight.
static uint32_t threshold_of(const Row *row, uint32_t lowest, bool by_weight, double wanted) {
    uint32_t found = 0;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double sums[DIGITS] = {0}, total = 0;
        FOR_EACH_SPAN(span, row) {
            float values[SPAN], weights[SPAN];
            read_adjusted(row, span, values);
            weigh(row, values, span.count, weights);
            for (int64_t i = 0; i < span.count; i++) {
                uint32_t order = order_of(values[i]), digit = (order ^ found) >> shift;
                if (order >= lowest && digit < DIGITS)
                    sums[digit] += by_weight ? weights[i] : 1;
            }
        }
        for (int digit = 0; digit < DIGITS; digit++)
            total += sums[digit];
        wanted *= by_weight && shift == 32 - DIGIT_BITS ? total : 1;
        uint32_t digit = DIGITS - 1;
        for (; digit > 0 && (sums[digit] < wanted || sums[digit] == 0); digit--)
            wanted -= sums[digit];
        found |= digit << shift;
    }
    return found > lowest ? found : lowest;
}

static Choice draw(const Row *row) {
    const sample_args *op = row->op;
    uint32_t lowest = 0;
    if (op->top_k > 0 && op->top_k < op->logits.columns)
        lowest = threshold_of(row, lowest, false, (double)op->top_k);
    if (op->top_p < 1)
        lowest = threshold_of(row, lowest, true, op->top_p);
    Choice choice = {0};
    float values[SPAN], best = -INFINITY;
    RandomBlock block = {0};
    FOR_EACH_SPAN(span, row) {
        read_adjusted(row, span, values);
        for (int64_t i = 0; i < span.count; i++) {
            if (i % DRAW_TOKENS == 0)
                block = draw_block(i32_row(&op->keys, row->number), span.column + i);
            uint32_t word = block.words[i % DRAW_TOKENS];
            float score = score_of(row, values[i]);
            if (score + gumbel_bound(word) < best || order_of(values[i]) < lowest)
                continue;
            float noisy = score + gumbel_noise(word);
            if (noisy > best)
                best = noisy, choice = (Choice){(int32_t)(span.column + i), score};
        }
    }
    return choice;
}

static float log_divisor(const Row *row) {
    double total = 0;
    FOR_EACH_SPAN(span, row) {
        float values[SPAN];
        read_adjusted(row, span, values);
        total += weigh(row, values, span.count, values);
    }
    return (float)log(total);
}

void cpu_sample(const sample_args *args) {
#pragma omp parallel for schedule(dynamic) if (worth_threads(&args->logits))
    for (int64_t number = 0; number < args->logits.rows; number++) {
        Row row = {args, number, NULL, -INFINITY, inverse_temperature(args)};
        if (args->history.columns)
            mark_seen(&row);
        Choice choice = {likeliest(&row), 0};
        if (choice.token >= 0 && args->temperature > 0)
            choice = draw(&row);
        *(int32_t *)element_at(&args->tokens, number, 0) = choice.token;
        *f32_row(&args->logprobs, number) = choice.token < 0 ? 0 : choice.score - log_divisor(&row);
    }
}
