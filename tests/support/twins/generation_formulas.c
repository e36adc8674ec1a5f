// The ops of generation.
#include <math.h>

#include "kernels/generation/linear.h"
#include "kernels/generation/sampling.h"
#include "runtime/base/memory.h"
#include "tests/support/twins/formula_helpers.h"

static Matrix linear_input(const decode_linear_values *v) {
    Matrix x = v->x;
    Values norm = {.rmsnorm = {x, v->norm, .eps = v->eps, .plus_one = v->plus_one}};
    Values gate = {.gated = {x, v->up, .function = v->function}}, copy = {.copy.x = x};
    return v->norm.columns ? rounded_result(OP_rmsnorm, norm, x.dtype, x.rows, x.columns)
           : v->up.columns ? rounded_result(OP_gated, gate, x.dtype, x.rows, x.columns)
                           : rounded_result(OP_copy, copy, x.dtype, x.rows, x.columns);
}

void formula_decode_linear(const decode_linear_values *v) {
    Matrix y = linear_input(v);
    int64_t rank = v->b.columns;
    for (int64_t part = 0, column = 0; column < v->out.columns; part++) {
        Matrix weights = dequantized_part(&v->x, part, y.columns, v->fp4, true);
        for (int64_t output = 0; output < weights.rows; output++, column++)
            for (int64_t row = 0; row < y.rows; row++) {
                double sum = dot(&AT(y, row, 0), &AT(weights, output, 0), y.columns);
                for (int64_t j = 0; j < rank; j++)
                    sum += AT(v->b, column, j) *
                           rounded(y.dtype,
                                   v->alpha * dot(&AT(y, row, 0), &AT(v->a, part * rank + j, 0), y.columns));
                AT(v->out, row, column) = sum + (v->bias.columns ? v->bias.values[column] : 0) +
                                          (v->addend.columns ? AT(v->addend, row, column) : 0);
            }
        free(weights.values);
    }
    free(y.values);
}

typedef LIST(int64_t) Rows;

static Rows rows_of(Matrix runs, int64_t sequence, int64_t cache_rows) {
    Rows rows = {0};
    const double *run = &AT(runs, sequence, 0);
    bool idle = run[3] == 0 || run[2] + run[3] > (double)cache_rows;
    for (int i = 0; !idle && i < RUN_COLUMNS; i += 2)
        for (int64_t row = (int64_t)run[i]; row < (int64_t)(run[i] + run[i + 1]); row++)
            LIST_PUSH(rows, row);
    return rows;
}

static Matrix rotated(const decode_attention_values *v, Matrix x) {
    return v->table.columns
               ? rounded_result(OP_rope, (Values){.rope = {x, v->table, .head_size = v->head_size}}, x.dtype,
                                x.rows, x.columns)
               : rounded_result(OP_copy, (Values){.copy.x = x}, x.dtype, x.rows, x.columns);
}

static void attend(const decode_attention_values *v, Matrix q, int64_t row, int64_t head, Rows rows) {
    int64_t size = v->head_size, column = head / (q.columns / v->k_cache.columns) * size;
    double total = 0, *out = &AT(v->out, row, head * size);
    for (size_t j = v->window ? MAX((int64_t)rows.count - v->window, 0) : 0; j < rows.count; j++) {
        double score = v->scale * dot(&AT(q, row, head * size), &AT(v->k_cache, rows.items[j], column), size);
        double weight = exp(v->cap > 0 ? v->cap * tanh(score / v->cap) : score);
        total += weight;
        for (int64_t i = 0; i < size; i++)
            out[i] += weight * AT(v->v_cache, rows.items[j], column + i);
    }
    for (int64_t i = 0; i < size; i++)
        out[i] /= total;
    if (v->lse.columns)
        AT(v->lse, row, head) = log(total);
}

void formula_decode_attention(const decode_attention_values *v) {
    Matrix q = rotated(v, v->q), k = rotated(v, v->k);
    for (int64_t row = 0; row < q.rows; row++) {
        Rows rows = rows_of(v->runs, row, v->k_cache.rows);
        for (int64_t column = 0; rows.count && column < k.columns; column++) {
            AT(v->k_cache, rows.items[rows.count - 1], column) = AT(k, row, column);
            AT(v->v_cache, rows.items[rows.count - 1], column) = AT(v->v, row, column);
        }
        for (int64_t head = 0; rows.count && head < q.columns / v->head_size; head++)
            attend(v, q, row, head, rows);
        free(rows.items);
    }
    free(q.values);
    free(k.values);
}

// Turns a row of logits into its scores, unless one is not finite.
static bool make_scores(const sample_values *v, int64_t row) {
    Rows rows = v->history.columns ? rows_of(v->runs, row, v->history.rows) : (Rows){0};
    bool finite = true;
    for (int64_t token = 0; token < v->logits.columns; token++) {
        double *logit = &AT(v->logits, row, token);
        bool seen = false;
        FOR_EACH (earlier, rows)
            seen |= v->history.values[*earlier] == (double)token;
        finite &= isfinite(*logit) != 0;
        *logit = v->cap > 0 ? v->cap * tanh(*logit / v->cap) : *logit;
        *logit *= !seen ? 1 : *logit < 0 ? v->penalty : 1 / v->penalty;
        *logit /= v->temperature > 0 ? v->temperature : 1;
    }
    free(rows.items);
    return finite;
}

static int descending(const void *a, const void *b) {
    return (*(const double *)a < *(const double *)b) - (*(const double *)a > *(const double *)b);
}

static double lowest_kept(const sample_values *v, const double *scores) {
    int64_t count = v->logits.columns, kept = v->top_k ? MIN(v->top_k, count) : count, taken = 0;
    double *sorted = memcpy(allocate(count, sizeof *sorted), scores, count * sizeof *sorted), total = 0,
           sum = 0;
    qsort(sorted, count, sizeof *sorted, descending);
    while (kept < count && sorted[kept] == sorted[kept - 1])
        kept++;
    for (int64_t i = 0; i < kept; i++)
        total += exp(sorted[i]);
    do
        sum += exp(sorted[taken++]);
    while (taken < kept && sum < v->top_p * total);
    double lowest = sorted[taken - 1];
    free(sorted);
    return lowest;
}

void formula_sample(const sample_values *v) {
    for (int64_t row = 0; row < v->logits.rows; row++) {
        v->tokens.values[row] = -1;
        if (!make_scores(v, row))
            continue;
        const int32_t key[] = {(int32_t)AT(v->keys, row, 0), (int32_t)AT(v->keys, row, 1)};
        double *scores = &AT(v->logits, row, 0), lowest = lowest_kept(v, scores), best = -INFINITY, total = 0;
        for (int64_t token = 0; token < v->logits.columns; token++) {
            double uniform = 1 - ldexp(draw_block(key, token).words[token % DRAW_TOKENS] | 1, -32);
            double noisy = scores[token] + (v->temperature > 0 ? -log(-log(uniform)) : 0);
            total += exp(scores[token]);
            if (scores[token] >= lowest && noisy > best)
                best = noisy, v->tokens.values[row] = (double)token;
        }
        v->logprobs.values[row] = scores[(int64_t)v->tokens.values[row]] - log(total);
    }
}
