// The ops that work on elements or on rows, and the choice of a formula by its op.
#include "tests/support/twins/formulas.h"

#include "tests/support/twins/formula_helpers.h"
#include "tests/support/twins/twins.h"

// ---- Elementwise

static double activated(int64_t function, double x) {
    if (function == ACTIVATION_SILU)
        return x / (1 + exp(-x));
    if (function == ACTIVATION_SIGMOID)
        return 1 / (1 + exp(-x));
    return 0.5 * x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

static double activation_slope(int64_t function, double x) {
    const double step = 1e-5;
    return (activated(function, x + step) - activated(function, x - step)) / (2 * step);
}

// clang-format off
ELEMENTWISE(fill, out, v->value)
ELEMENTWISE(random, out, (float)v->scale * random_value(v->seed, i, v->normal))
ELEMENTWISE(copy, out, v->x.values[i])
ELEMENTWISE(scale, out, v->factor * v->x.values[i])
ELEMENTWISE(add, out, v->a.values[i] + v->b.values[i])
ELEMENTWISE(mul, out, v->a.values[i] * v->b.values[i])
ELEMENTWISE(div, out, v->a.values[i] / v->b.values[i])
ELEMENTWISE(activation, out, activated(v->function, v->x.values[i]))
ELEMENTWISE(scale_rows, out, v->factors.values[i / v->x.columns] * v->x.values[i])
// clang-format on

FORMULA(pad) {
    EACH_CELL (row, column, v->x)
        AT(v->out, v->row + row, v->column + column) = AT(v->x, row, column);
}

FORMULA(pads) {
    const Matrix *operands = ((const Values *)v)->operands;
    for (int64_t i = 0; i < v->columns->count; i++)
        formula_pad(&(pad_values){operands[2 * i], operands[2 * i + 1], 0, (int64_t)v->columns->values[i]});
}

FORMULA(activation_backward) {
    EACH_ELEMENT (i, v->dx)
        v->dx.values[i] = v->dy.values[i] * activation_slope(v->function, v->x.values[i]);
    formula_activation(&(activation_values){v->x, v->out, v->function});
}

static void quantize_side_by_side(Matrix left, Matrix right, Matrix codes, Matrix scales) {
    Matrix both = {allocate(elements(codes) + 1, sizeof(double)), codes.rows, codes.columns, DTYPE_BF16};
    EACH_CELL (row, column, both)
        AT(both, row, column) =
            rounded(DTYPE_BF16,
                    column < left.columns ? AT(left, row, column) : AT(right, row, column - left.columns));
    formula_quantize_fp8(&(quantize_fp8_values){both, codes, scales, 0, 0});
    free(both.values);
}

FORMULA(gated) {
    EACH_ELEMENT (i, v->out)
        v->out.values[i] = activated(v->function, v->gate.values[i]) * v->up.values[i];
    quantize_side_by_side(v->out, v->out, v->codes, v->scales);
}

FORMULA(gated_backward) {
    EACH_ELEMENT (i, v->dy) {
        v->dgate.values[i] =
            v->dy.values[i] * v->up.values[i] * activation_slope(v->function, v->gate.values[i]);
        v->dup.values[i] = v->dy.values[i] * activated(v->function, v->gate.values[i]);
    }
    formula_gated(&(gated_values){v->gate, v->up, v->out, .function = v->function});
    quantize_side_by_side(v->dgate, v->dup, v->codes, v->scales);
}

// ---- Rows

static bool has_row(Matrix matrix, double row) {
    return row >= 0 && row < (double)matrix.rows;
}

FORMULA(gather_rows) {
    EACH_CELL (row, column, v->out)
        if (has_row(v->table, v->indices.values[row]))
            AT(v->out, row, column) = AT(v->table, (int64_t)v->indices.values[row], column);
}

FORMULA(scatter_rows) {
    EACH_CELL (row, column, v->x)
        if (has_row(v->out, v->indices.values[row]))
            AT(v->out, (int64_t)v->indices.values[row], column) += AT(v->x, row, column);
}

FORMULA(put_rows) {
    EACH_CELL (row, column, v->x)
        if (has_row(v->table, v->indices.values[row]))
            AT(v->table, (int64_t)v->indices.values[row], column) = AT(v->x, row, column);
}

FORMULA(add_rows) {
    formula_scatter_rows(&(scatter_rows_values){v->x, v->indices, v->table});
}

static double or_one(Matrix optional, int64_t index) {
    return optional.columns ? optional.values[index] : 1;
}

FORMULA(scale_columns) {
    EACH_CELL (row, column, v->x)
        AT(v->out, row, column) =
            AT(v->x, row, column) * v->factors.values[column] / or_one(v->divisors, column);
}

FORMULA(sum_columns) {
    EACH_ELEMENT (i, v->x)
        v->total.values[i % v->x.columns] +=
            v->x.values[i] * or_one(v->weights, i) / or_one(v->divisors, i % v->x.columns);
}

FORMULA(deal_columns) {
    EACH_CELL (row, column, v->x)
        AT(v->out, column / v->out.columns * v->x.rows + row, column % v->out.columns) =
            AT(v->x, row, column);
}

FORMULA(collect_columns) {
    EACH_CELL (row, column, v->out)
        AT(v->out, row, column) = AT(v->x, column / v->x.columns * v->out.rows + row, column % v->x.columns);
}

FORMULA(row_norms) {
    EACH_ELEMENT (row, v->out)
        v->out.values[row] = sqrt(dot(&AT(v->x, row, 0), &AT(v->x, row, 0), v->x.columns));
}

FORMULA(group_sum) {
    EACH_ELEMENT (i, v->x)
        if (v->groups.values[i] == (double)v->group && has_row(v->out, v->examples.values[i]))
            v->out.values[(int64_t)v->examples.values[i]] += v->x.values[i];
}

FORMULA(group_spread) {
    EACH_ELEMENT (i, v->out)
        if (v->groups.values[i] == (double)v->group && has_row(v->x, v->examples.values[i]))
            v->out.values[i] = v->x.values[(int64_t)v->examples.values[i]];
}

FORMULA(sum) {
    EACH_ELEMENT (i, v->x)
        v->out.values[0] += v->x.values[i];
}

// ---- Preference losses

FORMULA(curve) {
    EACH_ELEMENT (i, v->x) {
        double x = v->x.values[i], complement = fmax(1 - exp(x), 1e-7);
        const double results[CURVE_COUNT][2] = {
            [CURVE_LOG_SIGMOID] = {-log(1 + exp(-x)), 1 / (1 + exp(x))},
            [CURVE_LOG_ODDS] = {x - log(complement), 1 / complement},
            [CURVE_RELU] = {fmax(x, 0), x > 0},
            [CURVE_TANH] = {tanh(x), pow(cosh(x), -2)},
            [CURVE_EXP] = {exp(x), exp(x)},
            [CURVE_HALF_SQUARE] = {x * x / 2, x},
        };
        v->out.values[i] = results[v->function][v->derivative];
    }
}

// ---- Norms

// Of the run of columns from element `first` on that is normalized together.
typedef struct {
    double mean, rms;
} Moments;

static Moments moments_of(const rmsnorm_values *v, int64_t first) {
    double width = (double)v->weight.columns, mean = 0, squares = 0;
    EACH_ELEMENT (i, v->weight)
        mean += v->centered ? v->x.values[first + i] / width : 0;
    EACH_ELEMENT (i, v->weight)
        squares += pow(v->x.values[first + i] - mean, 2);
    return (Moments){mean, sqrt(squares / width + v->eps)};
}

FORMULA(rmsnorm) {
    bool rounds = v->out.dtype != DTYPE_F32 && !v->centered && !v->plus_one &&
                  !(v->x.dtype == DTYPE_F32 && v->out.dtype == DTYPE_BF16);
    for (int64_t first = 0; first < elements(v->out); first += v->weight.columns) {
        Moments run = moments_of(v, first);
        EACH_ELEMENT (i, v->weight) {
            double n = (v->x.values[first + i] - run.mean) / run.rms;
            v->out.values[first + i] =
                (v->weight.values[i] + (double)v->plus_one) * (rounds ? rounded(v->out.dtype, n) : n) +
                (v->shift.columns ? v->shift.values[first + i] : 0);
        }
    }
}

FORMULA(rmsnorm_backward) {
    const rmsnorm_values forward = {v->x, v->weight, v->out, v->shift, v->eps, v->centered, v->plus_one};
    double width = (double)v->weight.columns;
    for (int64_t first = 0; first < elements(v->x); first += v->weight.columns) {
        Moments run = moments_of(&forward, first);
        double *x = &v->x.values[first], *dx = &v->dx.values[first], rms_gradient = 0, mean_gradient = 0;
        EACH_ELEMENT (i, v->weight) {
            dx[i] = v->dy.values[first + i] * (v->weight.values[i] + (double)v->plus_one) / run.rms;
            rms_gradient -= dx[i] * (x[i] - run.mean) / run.rms;
            mean_gradient -= v->centered ? dx[i] : 0;
        }
        EACH_ELEMENT (i, v->weight)
            dx[i] += (rms_gradient * (x[i] - run.mean) / run.rms + mean_gradient) / width +
                     (v->addend.columns ? v->addend.values[first + i] : 0);
    }
    formula_rmsnorm(&forward);
}

// ---- The head

static double capped_logit(const logprob_values *v, int64_t row, int64_t column) {
    return capped(AT(v->logits, row, column), v->cap) / (v->temperature > 0 ? v->temperature : 1);
}

static void describe_logits(const logprob_values *v, int64_t row, double total) {
    for (int64_t i = 0; i < v->logits.columns; i++) {
        double logit = capped_logit(v, row, i);
        v->mean.values[row] += logit / (double)v->logits.columns;
        v->entropy.values[row] -= exp(logit) / total * (logit - log(total));
    }
}

FORMULA(logprob) {
    for (int64_t row = 0; row < v->logits.rows; row++) {
        int64_t token = (int64_t)v->tokens.values[row];
        double total = 0;
        for (int64_t i = 0; i < v->logits.columns; i++)
            total += exp(capped_logit(v, row, i));
        double chosen = token >= 0 && token < v->logits.columns ? capped_logit(v, row, token) : 0;
        v->out.values[row] = chosen - log(total);
        if (v->mean.columns)
            describe_logits(v, row, total);
        for (int64_t i = 0; v->hit.columns && i < v->logits.columns; i++)
            v->hit.values[row] = (i == 0 || v->hit.values[row]) && capped_logit(v, row, i) <= chosen;
        for (int64_t i = 0; i < v->slope.columns; i++)
            AT(v->slope, row, i) = exp2((double)v->slope_exponent) *
                                   ((i == token) - exp(capped_logit(v, row, i)) / total) /
                                   (v->temperature > 0 ? v->temperature : 1) /
                                   (v->cap > 0 ? pow(cosh(AT(v->logits, row, i) / v->cap), 2) : 1);
    }
}

// The caller frees it.
static double *capped_softmax(const double *logits, int64_t count, double cap) {
    double *chances = allocate(count, sizeof *chances), total = 0;
    for (int64_t i = 0; i < count; i++)
        total += chances[i] = exp(capped(logits[i], cap));
    for (int64_t i = 0; i < count; i++)
        chances[i] /= total;
    return chances;
}

FORMULA(divergence) {
    int64_t count = MIN(v->logits.columns, v->reference.columns);
    double *by_q = allocate(count, sizeof *by_q), beta = v->beta; // the derivative in each probability
    for (int64_t row = 0; row < v->logits.rows; row++) {
        double *p = capped_softmax(&AT(v->reference, row, 0), count, v->reference_cap);
        double *q = capped_softmax(&AT(v->logits, row, 0), count, v->cap);
        for (int64_t i = 0; i < count; i++) {
            double m = beta * p[i] + (1 - beta) * q[i];
            v->out.values[row] += beta == 0 ? p[i] * log(p[i] / q[i])
                                  : beta == 1
                                      ? q[i] * log(q[i] / p[i])
                                      : beta * p[i] * log(p[i] / m) + (1 - beta) * q[i] * log(q[i] / m);
            by_q[i] = beta == 0   ? -p[i] / q[i]
                      : beta == 1 ? log(q[i] / p[i]) + 1
                                  : (1 - beta) * log(q[i] / m);
        }
        double mean = dot(q, by_q, count);
        for (int64_t i = 0; v->slope.columns && i < count; i++)
            AT(v->slope, row, i) = exp2((double)v->slope_exponent) * q[i] * (by_q[i] - mean) /
                                   (v->cap > 0 ? pow(cosh(AT(v->logits, row, i) / v->cap), 2) : 1);
        free(p);
        free(q);
    }
    free(by_q);
}

void formula_apply(Op op, const Values *values) {
    switch (op) {
#define OP(name, ...)                                                                                        \
    case OP_##name:                                                                                          \
        formula_##name(&values->name);                                                                       \
        break;
#define RUNTIME_OP(...)
#include "kernels/ops.def"
    default:
        CHECK_THAT(false, "%s has no formula", OPS[op].name);
    }
}

Values formula_reference(Op op, const Arguments *args) {
    Values values = values_of(op, args, INPUTS);
    formula_apply(op, &values);
    for (int i = 0; i < OPS[op].operand_count; i++) {
        Matrix output = values.operands[i];
        if (OPS[op].operands[i].written)
            EACH_ELEMENT (j, output)
                output.values[j] = rounded(output.dtype, output.values[j]);
    }
    return values;
}
