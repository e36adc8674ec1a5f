// How the ops of generation read `runs`, on the CPU and on the GPU, and the scratch of decode_attention.
#ifndef QLC_KERNELS_GENERATION_RUNS_H
#define QLC_KERNELS_GENERATION_RUNS_H

#include "kernels/ops.h"
#include "kernels/random.h"

// A row of `runs`: the rows of a cache that hold a sequence's prompt, and those that hold the rest of it, up
// to its latest token. A sequence is idle, and has no rows, if own_length is 0 or a run leaves the cache.
typedef struct {
    int32_t prompt_start, prompt_length, own_start, own_length;
} Runs;

enum { RUN_COLUMNS = 4, MAX_KEY_SPLITS = 16, MAX_KEY_PARTIAL_BYTES = 16 << 20 };

PORTABLE bool run_is_inside(int64_t start, int64_t length, int64_t cache_rows) {
    return start >= 0 && length >= 0 && start + length <= cache_rows;
}

// What the latest token sees: all of the runs, or their last `window` rows if that is above 0.
PORTABLE Runs visible_runs(const Tensor *table, int64_t row, int64_t cache_rows, int64_t window) {
    const int32_t *fields = (const int32_t *)table->data + row * table->stride;
    Runs runs = {fields[0], fields[1], fields[2], fields[3]}, idle = {0, 0, 0, 0};
    if (runs.own_length == 0 || !run_is_inside(runs.prompt_start, runs.prompt_length, cache_rows) ||
        !run_is_inside(runs.own_start, runs.own_length, cache_rows))
        return idle;
    int64_t hidden = (int64_t)runs.prompt_length + runs.own_length - window;
    if (window == 0 || hidden <= 0)
        return runs;
    int32_t of_prompt = hidden < runs.prompt_length ? (int32_t)hidden : runs.prompt_length;
    int32_t of_own = (int32_t)(hidden - of_prompt);
    Runs latest = {runs.prompt_start + of_prompt, runs.prompt_length - of_prompt, runs.own_start + of_own,
                   runs.own_length - of_own};
    return latest;
}

PORTABLE int64_t runs_length(Runs runs) {
    return (int64_t)runs.prompt_length + runs.own_length;
}

PORTABLE int64_t runs_row(Runs runs, int64_t index) {
    return index < runs.prompt_length ? runs.prompt_start + index
                                      : runs.own_start + index - runs.prompt_length;
}

// A split of the keys leaves an f32 out and lse.
static inline int64_t key_split_bytes(const decode_attention_args *op) {
    return op->q.rows * (op->q.columns + op->q.columns / op->head_size) * 4;
}

#endif
