// decode_attention, a key head of a sequence to a thread. Its softmax takes the keys in steps.
#include <string.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"
#include "kernels/generation/runs.h"

enum { STEP_KEYS = 128 };

static void load_rotated(const decode_attention_args *args, const Tensor *x, Span span, float *head) {
    span_load(x, span, head);
    int64_t count = args->table.columns / 2;
    for (int64_t i = 0; i < count; i++) {
        const float *table = f32_row(&args->table, span.row);
        float first = head[i], second = head[count + i];
        head[i] = first * table[i] - second * table[count + i];
        head[count + i] = second * table[i] + first * table[count + i];
    }
    span_round(x->dtype, head, span.count);
}

static void store_latest(const decode_attention_args *args, Runs runs, Span fresh) {
    float head[MAX_HEAD_SIZE];
    Span cached = {runs_row(runs, runs_length(runs) - 1), fresh.column, fresh.count};
    load_rotated(args, &args->k, fresh, head);
    span_write(&args->k_cache, cached, head);
    span_write(&args->v_cache, cached, span_read(&args->v, fresh, head));
}

VECTORIZED static void attend(const decode_attention_args *args, Runs runs, Span query, int64_t key_column) {
    float q[MAX_HEAD_SIZE], sums[MAX_HEAD_SIZE], buffer[MAX_HEAD_SIZE], scores[STEP_KEYS];
    float largest = -INFINITY, total = 0, cap = (float)args->cap;
    int64_t size = query.count;
    load_rotated(args, &args->q, query, q);
    memset(sums, 0, size * sizeof *sums);
    for (int64_t first = 0; first < runs_length(runs); first += STEP_KEYS) {
        int64_t count = smaller(STEP_KEYS, runs_length(runs) - first);
        for (int64_t j = 0; j < count; j++) {
            const float *k =
                span_read(&args->k_cache, (Span){runs_row(runs, first + j), key_column, size}, buffer);
            float score = 0;
#pragma omp simd reduction(+ : score)
            for (int64_t i = 0; i < size; i++)
                score += q[i] * k[i];
            score *= (float)args->scale;
            scores[j] = cap > 0 ? cap * tanhf(score / cap) : score;
        }
        float raised = span_max(scores, count, largest), fade = expf(largest - raised);
        total = total * fade + (float)span_exp(scores, count, raised, 1, scores);
        largest = raised;
        span_scale(sums, size, fade, sums);
        for (int64_t j = 0; j < count; j++) {
            const float *v =
                span_read(&args->v_cache, (Span){runs_row(runs, first + j), key_column, size}, buffer);
            for (int64_t i = 0; i < size; i++)
                sums[i] += scores[j] * v[i];
        }
    }
    span_scale(sums, size, runs.own_length ? 1 / total : 0, sums);
    span_write(&args->out, query, sums);
    if (args->lse.columns)
        f32_row(&args->lse, query.row)[query.column / size] = runs.own_length ? largest + logf(total) : 0;
}

void cpu_decode_attention(const decode_attention_args *args) {
    int64_t size = args->head_size, group = args->q.columns / args->k_cache.columns;
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (int64_t row = 0; row < args->q.rows; row++)
        for (int64_t column = 0; column < args->k_cache.columns; column += size) {
            Runs runs = visible_runs(&args->runs, row, args->k_cache.rows, args->window);
            if (args->k.columns && runs.own_length)
                store_latest(args, runs, (Span){row, column, size});
            for (int64_t member = 0; member < group; member++)
                attend(args, runs, (Span){row, column * group + member * size, size}, column);
        }
}
