// Choosing experts, weighing them, their gate, and the sum of each token's routed rows.
#include <string.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"
#include "kernels/experts.h"

_Static_assert((int)MAX_EXPERTS <= (int)SPAN, "a span holds a token's logits");

static int32_t *integers_of(const Tensor *t, int64_t row) {
    return element_at(t, row, 0);
}

static void choose_for(const choose_experts_args *args, RowRange own, int64_t token) {
    float buffer[SPAN];
    const float *logits = span_read(&args->logits, span_at(&args->logits, token, 0), buffer);
    Candidate last = {INFINITY, -1};
    for (int64_t j = 0; j < args->choices.columns; j++) {
        Candidate best = {-INFINITY, MAX_EXPERTS};
        for (int32_t expert = own.first; expert < own.end; expert++) {
            Candidate next = candidate_of(logits[expert], expert);
            bool is_open = candidate_precedes(last, next) && (!args->first.columns || next.logit != 0);
            best = is_open && candidate_precedes(next, best) ? next : best;
        }
        last = best;
        integers_of(&args->choices, token)[j] = best.expert < MAX_EXPERTS ? best.expert : -1;
        integers_of(&args->places, token)[j] = -1;
        memset(integers_of(&args->sources, token * args->choices.columns + j), -1, 2 * sizeof(int32_t));
    }
}

void cpu_choose_experts(const choose_experts_args *args) {
    const Tensor *choices = &args->choices;
    int32_t next[MAX_EXPERTS] = {0}, *offsets = args->offsets.data, busiest = 0;
    RowRange own = columns_to_choose(args->first.columns ? args->first.data : NULL,
                                     (int32_t)args->offsets.columns - 1, (int32_t)args->logits.columns);
#pragma omp parallel for schedule(static) if (worth_threads(&args->logits))
    for (int64_t token = 0; token < choices->rows; token++)
        choose_for(args, own, token);
    for (int64_t token = 0; token < choices->rows; token++)
        for (int64_t j = 0; j < choices->columns && i32_row(choices, token)[j] >= 0; j++)
            next[i32_row(choices, token)[j]]++;
    offsets[0] = 0;
    for (int64_t expert = own.first; expert < own.end; expert++, offsets++) {
        busiest = (int32_t)larger(busiest, next[expert]);
        offsets[1] = offsets[0] + next[expert];
        next[expert] = offsets[0];
    }
    for (int32_t token = 0; token < choices->rows; token++)
        for (int64_t j = 0; j < choices->columns && i32_row(choices, token)[j] >= 0; j++) {
            int32_t expert = i32_row(choices, token)[j], row = next[expert]++;
            integers_of(&args->places, token)[j] = row;
            memcpy(integers_of(&args->sources, row), (int32_t[]){token, expert}, 2 * sizeof(int32_t));
        }
    if (args->busiest.columns)
        *f32_row(&args->busiest, 0) = (float)busiest;
}

// A token's softmax, and what each probability is multiplied by.
typedef struct {
    float probabilities[MAX_EXPERTS], factors[MAX_EXPERTS];
} Routing;

static void find_routing(const route_args *args, int64_t token, Routing *routing) {
    int64_t experts = args->logits.columns;
    float *logits = routing->probabilities;
    bool chosen[MAX_EXPERTS];
    memset(chosen, !args->choices.columns, sizeof chosen);
    span_load(&args->logits, span_at(&args->logits, token, 0), logits);
    for (int64_t j = 0; j < args->choices.columns; j++) {
        int32_t expert = i32_row(&args->choices, token)[j];
        if (expert >= 0 && expert < experts)
            chosen[expert] = true;
    }
    for (int64_t expert = 0; expert < experts; expert++) {
        float factor = args->factors.columns ? f32_row(&args->factors, 0)[expert] : 1;
        routing->factors[expert] = chosen[expert] ? factor : 0;
        logits[expert] = chosen[expert] || !args->normalize ? logits[expert] : -INFINITY;
    }
    float largest = span_max(logits, experts, -INFINITY);
    for (int64_t expert = 0; expert < experts; expert++)
        logits[expert] = expf(logits[expert] - largest);
    span_scale(logits, experts, (float)(1 / span_sum(logits, experts)), routing->probabilities);
}

void cpu_route(const route_args *args) {
#pragma omp parallel for schedule(static) if (worth_threads(&args->logits))
    for (int64_t token = 0; token < args->logits.rows; token++) {
        Routing routing;
        find_routing(args, token, &routing);
        for (int64_t expert = 0; expert < args->logits.columns; expert++)
            f32_row(&args->weights, token)[expert] = routing.probabilities[expert] * routing.factors[expert];
    }
}

void cpu_route_backward(const route_backward_args *args) {
    const route_args forward = {args->logits, args->choices, args->factors, args->dweights, args->normalize};
    int64_t experts = args->logits.columns;
#pragma omp parallel for schedule(static) if (worth_threads(&args->logits))
    for (int64_t token = 0; token < args->logits.rows; token++) {
        Routing routing;
        find_routing(&forward, token, &routing);
        float *slopes = routing.factors;
        for (int64_t expert = 0; expert < experts; expert++)
            slopes[expert] *= f32_row(&args->dweights, token)[expert];
        float mean = (float)span_dot(slopes, routing.probabilities, experts);
        for (int64_t expert = 0; expert < experts; expert++)
            slopes[expert] = routing.probabilities[expert] * (slopes[expert] - mean);
        span_write(&args->dlogits, span_at(&args->dlogits, token, 0), slopes);
    }
}

// The element of a [tokens, experts] matrix that goes with a routed row, or NULL.
static float *source_in(const Tensor *matrix, const Tensor *sources, int64_t row) {
    int32_t token = i32_row(sources, row)[0], expert = i32_row(sources, row)[1];
    bool inside = token >= 0 && token < matrix->rows && expert >= 0 && expert < matrix->columns;
    return inside ? f32_row(matrix, token) + expert : NULL;
}

// Without dx it is the forward op. Gives the gradient of the row's weight.
static float gate_row(const expert_gate_backward_args *args, GateForm form, int64_t row) {
    const float *source = source_in(&args->weights, &args->sources, row);
    if (!source)
        return 0;
    float weight = *source;
    int64_t inner = args->x.columns / 2, step = form.interleaved ? 2 : 1;
    double dweight = 0;
    for (int64_t first = 0; first < inner; first += SPAN) {
        float x[2 * SPAN], dy[SPAN] = {0}, out[SPAN];
        Span span = {row, first, smaller(SPAN, inner - first)};
        Span low = {row, step * first, span.count};
        Span high = {row, form.interleaved ? low.column + span.count : inner + first, span.count};
        span_load(&args->x, low, x);
        span_load(&args->x, high, x + span.count);
        if (args->dx.columns)
            span_load(&args->dy, span, dy);
        for (int64_t i = 0; i < span.count; i++) {
            float *gate = x + step * i, *up = gate + (form.interleaved ? 1 : span.count);
            GateValue gated = gate_value(form, *gate, *up);
            out[i] = weight * gated.value;
            dweight += dy[i] * gated.value;
            *gate = weight * dy[i] * gated.gate_slope;
            *up = weight * dy[i] * gated.up_slope;
        }
        span_write(&args->dx, low, x);
        span_write(&args->dx, high, x + span.count);
        span_write(&args->out, span, out);
    }
    return (float)dweight;
}

void cpu_expert_gate(const expert_gate_args *args) {
    const expert_gate_backward_args both = {args->x, args->weights, args->sources, .out = args->out};
    GateForm form = gate_form_of(args);
#pragma omp parallel for schedule(static) if (worth_threads(&args->x))
    for (int64_t row = 0; row < args->x.rows; row++)
        gate_row(&both, form, row);
}

void cpu_expert_gate_backward(const expert_gate_backward_args *args) {
    const expert_gate_args forward = expert_gate_forward_of(args);
    GateForm form = gate_form_of(&forward);
    cpu_fill(&(fill_args){args->dweights, 0});
#pragma omp parallel for schedule(static) if (worth_threads(&args->x))
    for (int64_t row = 0; row < args->x.rows; row++) {
        float dweight = gate_row(args, form, row), *target = source_in(&args->dweights, &args->sources, row);
        if (target)
            *target = dweight;
    }
}

void cpu_combine(const combine_args *args) {
#pragma omp parallel for schedule(static) if (worth_threads(&args->x))
    for (int64_t number = 0; number < span_count(&args->out); number++) {
        Span span = span_numbered(&args->out, number);
        float sums[SPAN] = {0}, buffer[SPAN];
        if (args->addend.columns)
            span_load(&args->addend, span, sums);
        for (int64_t j = 0; j < args->places.columns; j++) {
            int32_t row = i32_row(&args->places, span.row)[j];
            if (row < 0 || row >= args->x.rows)
                continue;
            const float *values = span_read(&args->x, (Span){row, span.column, span.count}, buffer);
            for (int64_t i = 0; i < span.count; i++)
                sums[i] += values[i];
        }
        span_write(&args->out, span, sums);
    }
}
