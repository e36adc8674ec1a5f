// Mixtures of experts, and the ops that their families bring along. Gradients are by central differences.
#include <math.h>

#include "kernels/experts.h"
#include "runtime/base/memory.h"
#include "tests/support/twins/formulas.h"

static Matrix zeros(int64_t rows, int64_t columns, Dtype dtype) {
    return (Matrix){allocate(rows * columns + 1, sizeof(double)), rows, columns, dtype};
}

static double logit_at(Matrix logits, int64_t token, int64_t expert) {
    return isnan(AT(logits, token, expert)) ? -INFINITY : AT(logits, token, expert);
}

static bool is_open(const choose_experts_values *v, int64_t token, int64_t expert) {
    return !v->first.columns || AT(v->logits, token, expert) != 0;
}

void formula_choose_experts(const choose_experts_values *v) {
    int64_t row = 0, first = v->first.columns ? (int64_t)*v->first.values : 0,
            end = first + v->offsets.columns - 1;
    for (int64_t i = 0; i < elements(v->choices); i++)
        v->choices.values[i] = v->places.values[i] = AT(v->sources, i, 0) = AT(v->sources, i, 1) = -1;
    for (int64_t expert = first; expert < end; expert++) {
        for (int64_t token = 0; token < v->logits.rows; token++) {
            int64_t ahead = 0;
            double own = logit_at(v->logits, token, expert);
            for (int64_t other = first; other < end; other++)
                ahead +=
                    is_open(v, token, other) && (other < expert ? logit_at(v->logits, token, other) >= own
                                                                : logit_at(v->logits, token, other) > own);
            if (ahead >= v->choices.columns || !is_open(v, token, expert))
                continue;
            AT(v->choices, token, ahead) = (double)expert;
            AT(v->places, token, ahead) = (double)row;
            AT(v->sources, row, 0) = (double)token;
            AT(v->sources, row++, 1) = (double)expert;
        }
        v->offsets.values[expert - first + 1] = (double)row;
        if (v->busiest.columns)
            *v->busiest.values = fmax(*v->busiest.values, (double)row - v->offsets.values[expert - first]);
    }
}

static void route_token(const route_values *v, int64_t token) {
    int64_t count = v->choices.columns ? v->choices.columns : v->logits.columns;
    double all = 0, chosen = 0;
    for (int64_t expert = 0; expert < v->logits.columns; expert++)
        all += exp(AT(v->logits, token, expert));
    for (int64_t j = 0; j < count; j++)
        chosen += exp(AT(v->logits, token, v->choices.columns ? (int64_t)AT(v->choices, token, j) : j));
    for (int64_t j = 0; j < count; j++) {
        int64_t expert = v->choices.columns ? (int64_t)AT(v->choices, token, j) : j;
        AT(v->weights, token, expert) = exp(AT(v->logits, token, expert)) / (v->normalize ? chosen : all) *
                                        (v->factors.columns ? v->factors.values[expert] : 1);
    }
}

void formula_route(const route_values *v) {
    for (int64_t token = 0; token < v->logits.rows; token++)
        route_token(v, token);
}

static const double STEP = 1e-6;

void formula_route_backward(const route_backward_values *v) {
    const route_values forward = {v->logits, v->choices, v->factors,
                                  zeros(v->logits.rows, v->logits.columns, DTYPE_F32), v->normalize};
    for (int64_t i = 0; i < elements(v->logits); i++) {
        int64_t token = i / v->logits.columns;
        double logit = v->logits.values[i];
        for (int sign = -1; sign <= 1; sign += 2) {
            v->logits.values[i] = logit + sign * STEP;
            route_token(&forward, token);
            for (int64_t expert = 0; expert < v->logits.columns; expert++)
                v->dlogits.values[i] +=
                    sign * AT(forward.weights, token, expert) * AT(v->dweights, token, expert) / (2 * STEP);
        }
        v->logits.values[i] = logit;
    }
    free(forward.weights.values);
}

static double gated(const expert_gate_values *v, double gate, double up) {
    if (v->limit > 0)
        return fmin(gate, v->limit) / (1 + exp(-v->sharpness * fmin(gate, v->limit))) *
               (fmax(fmin(up, v->limit), -v->limit) + 1);
    if (v->function == ACTIVATION_SILU)
        return gate / (1 + exp(-gate)) * up;
    return 0.5 * gate * (1 + tanh(sqrt(2 / M_PI) * (gate + 0.044715 * gate * gate * gate))) * up;
}

static int64_t source_of(const expert_gate_values *v, int64_t row) {
    return (int64_t)AT(v->sources, row, 0) * v->weights.columns + (int64_t)AT(v->sources, row, 1);
}

// Where in x the gate and the up of an element of the result lie.
static void find_pair(const expert_gate_values *v, int64_t element, int64_t *gate, int64_t *up) {
    int64_t inner = v->x.columns / 2;
    *gate = v->limit > 0 ? 2 * element : element + element / inner * inner;
    *up = *gate + (v->limit > 0 ? 1 : inner);
}

void formula_expert_gate(const expert_gate_values *v) {
    for (int64_t i = 0, gate, up; i < elements(v->out); i++) {
        find_pair(v, i, &gate, &up);
        v->out.values[i] = v->weights.values[source_of(v, i / v->out.columns)] *
                           gated(v, v->x.values[gate], v->x.values[up]);
    }
}

void formula_expert_gate_backward(const expert_gate_backward_values *v) {
    const expert_gate_values forward = {v->x,        v->weights, v->sources,  v->out,
                                        v->function, v->limit,   v->sharpness};
    formula_expert_gate(&forward);
    for (int64_t i = 0, gate, up; i < elements(v->dy); i++) {
        find_pair(&forward, i, &gate, &up);
        int64_t source = source_of(&forward, i / v->dy.columns);
        double g = v->x.values[gate], u = v->x.values[up];
        double factor = v->weights.values[source] * v->dy.values[i] / (2 * STEP);
        v->dweights.values[source] += v->dy.values[i] * gated(&forward, g, u);
        v->dx.values[gate] = factor * (gated(&forward, g + STEP, u) - gated(&forward, g - STEP, u));
        v->dx.values[up] = factor * (gated(&forward, g, u + STEP) - gated(&forward, g, u - STEP));
    }
}

void formula_combine(const combine_values *v) {
    for (int64_t i = 0; i < elements(v->out); i++) {
        v->out.values[i] = v->addend.columns ? v->addend.values[i] : 0;
        for (int64_t j = 0; j < v->places.columns; j++)
            v->out.values[i] += AT(v->x, (int64_t)AT(v->places, i / v->out.columns, j), i % v->out.columns);
    }
}

void formula_dequantize_mxfp4(const dequantize_mxfp4_values *v) {
    for (int64_t i = 0; i < elements(v->out); i++) {
        int code = (int)v->codes.values[i / 2] >> (i % 2 ? 4 : 0), exponent = code >> 1 & 3;
        double magnitude = exponent ? ldexp(1 + 0.5 * (code & 1), exponent - 1) : 0.5 * (code & 1);
        v->out.values[i] =
            ldexp(code & 8 ? -magnitude : magnitude, (int)v->scales.values[i / MXFP4_BLOCK] - 127);
    }
}

static Matrix dense_stack(const grouped_matmul_values *v) {
    int64_t rows = v->transpose ? v->out.columns : v->a.columns;
    Matrix dense =
        zeros((v->offsets.columns - 1) * rows, v->transpose ? v->a.columns : v->out.columns, v->a.dtype);
    Values source = {.dequantize_nf4 = {v->stack, v->scales, v->group_scales, v->offset, dense, 0}};
    if (v->format == STACK_MXFP4)
        formula_dequantize_mxfp4(&(dequantize_mxfp4_values){v->stack, v->scales, dense});
    else if (v->format != STACK_FLOATS)
        formula_apply(v->format == STACK_NF4 ? OP_dequantize_nf4 : OP_dequantize_fp4, &source);
    for (int64_t i = 0; i < elements(dense); i++)
        dense.values[i] =
            rounded(dense.dtype, v->format == STACK_FLOATS ? v->stack.values[i] : dense.values[i]);
    return dense;
}

static int64_t expert_of(Matrix offsets, int64_t row) {
    int64_t expert = 0;
    while (offsets.values[expert + 1] <= (double)row)
        expert++;
    return expert;
}

static int64_t index_of(Matrix indices, int64_t row) {
    return indices.columns ? (int64_t)indices.values[row] : row;
}

static double product(const grouped_matmul_values *v, Matrix left, int64_t row, Matrix stack, int64_t expert,
                      int64_t column) {
    double sum = 0;
    for (int64_t inner = 0; inner < left.columns; inner++)
        sum += AT(left, row, inner) * (v->transpose ? AT(stack, expert * v->out.columns + column, inner)
                                                    : AT(stack, expert * left.columns + inner, column));
    return sum;
}

void formula_grouped_matmul(const grouped_matmul_values *v) {
    Matrix stack = dense_stack(v);
    for (int64_t row = 0; row < v->out.rows; row++)
        for (int64_t column = 0, expert = expert_of(v->offsets, row); column < v->out.columns; column++)
            AT(v->out, row, column) =
                v->alpha * (product(v, v->a, index_of(v->indices, row), stack, expert, column) +
                            product(v, v->narrow, row, v->factor, expert, column)) +
                (v->biases.columns ? AT(v->biases, expert, column) : 0) +
                (v->addend.columns ? AT(v->addend, row, column) : 0);
    free(stack.values);
}

void formula_grouped_outer(const grouped_outer_values *v) {
    int64_t experts = v->offsets.columns - 1, rank = elements(v->total) / v->wide.columns / experts;
    for (int64_t row = 0; row < v->narrow.rows; row++)
        for (int64_t j = 0, expert = expert_of(v->offsets, row); j < rank; j++)
            for (int64_t column = 0; column < v->wide.columns; column++)
                *(v->interleaved ? &AT(v->total, column, j * experts + expert)
                                 : &AT(v->total, expert * rank + j, column)) +=
                    AT(v->narrow, row, j) * AT(v->wide, index_of(v->indices, row), column);
}

void formula_transpose(const transpose_values *v) {
    for (int64_t i = 0; i < elements(v->x); i++)
        AT(v->out, i % v->x.columns, i / v->x.columns) = v->x.values[i];
}

void formula_add_sinks(const add_sinks_values *v) {
    int64_t size = v->x.columns / v->sinks.columns;
    for (int64_t i = 0; i < elements(v->x); i++) {
        double divisor = exp(v->lse.values[i / size]),
               total = divisor + exp(v->sinks.values[i % v->x.columns / size]);
        v->out.values[i] = v->x.values[i] * divisor / total;
        v->total_lse.values[i / size] = log(total);
    }
}
