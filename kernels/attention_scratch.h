// Where attention's GPU kernels keep their things in scratch. A header, because op_scratch and the CUDA
// module, which links none of the C code, must agree on it.
#ifndef QLC_KERNELS_ATTENTION_SCRATCH_H
#define QLC_KERNELS_ATTENTION_SCRATCH_H

#include "kernels/ops.h"

enum {
    ATTENTION_LEAST_TILE_ROWS = 16,
    ATTENTION_TILE_BYTES = 16, // an entry in a list of tiles, and also the list's header
};

// For backward in one pass.
enum {
    ATTENTION_SUM_ROWS = 64, // of dq, or of both dk and dv
    ATTENTION_SUM_ALIGNMENT = 256,
    ATTENTION_LEAST_MEAN_ROWS = 512,   // shorter segments are faster in two passes
    ATTENTION_MOST_KEY_SUMS = 640,     // with more keys there are jobs enough without dividing any
    ATTENTION_MOST_KEY_COLUMNS = 4096, // of all segments together; beyond it the sums miss L2
};

// Byte offsets. The list of query tiles comes first, and is all that the forward op takes. What lies past
// least_end is for backward in one pass, and is empty where that cannot run.
typedef struct {
    int64_t key_tiles, log_sums, deltas, least_end, query_sums, key_sums, turns, end;
    int64_t query_sum_count, key_sum_count;
} AttentionScratch;

// Enough for any split of the rows into segments, since each segment has at most one partial tile.
static inline int64_t attention_tile_slots(int64_t rows, int64_t segments, int64_t tile_rows) {
    return rows / tile_rows + segments;
}

static inline int64_t attention_list_bytes(int64_t rows, int64_t segments) {
    return (1 + attention_tile_slots(rows, segments, ATTENTION_LEAST_TILE_ROWS)) * ATTENTION_TILE_BYTES;
}

static inline bool attention_allows_one_pass(const attention_backward_args *op) {
    return op->q.dtype != DTYPE_F32 && op->head_size <= 128 && op->window == 0 && op->cap == 0 &&
           op->rate == 0 && op->q.rows >= ATTENTION_LEAST_MEAN_ROWS;
}

// One for each head and tile of q or k, if the segments are long enough for one pass.
static inline int64_t attention_sum_count(const attention_backward_args *op, Tensor side, int64_t tile_rows) {
    int64_t most = op->q.rows / ATTENTION_LEAST_MEAN_ROWS,
            segments = op->segments.rows < most ? op->segments.rows : most;
    if (!attention_allows_one_pass(op))
        return 0;
    return attention_tile_slots(side.rows, segments, tile_rows) * (side.columns / op->head_size);
}

static inline AttentionScratch attention_backward_scratch(const attention_backward_args *op) {
    int64_t statistic_bytes = op->lse.rows * op->lse.columns * dtype_bytes(DTYPE_F32);
    AttentionScratch layout;
    layout.key_tiles = attention_list_bytes(op->q.rows, op->segments.rows);
    layout.log_sums = layout.key_tiles + attention_list_bytes(op->k.rows, op->segments.rows);
    layout.deltas = layout.log_sums + statistic_bytes;
    layout.least_end = layout.deltas + statistic_bytes;
    int64_t sum_bytes = ATTENTION_SUM_ROWS * (op->head_size <= 64 ? 64 : 128) * dtype_bytes(DTYPE_F32);
    int64_t key_sums = 2 * attention_sum_count(op, op->k, 2 * ATTENTION_SUM_ROWS);
    layout.query_sum_count = attention_sum_count(op, op->q, ATTENTION_SUM_ROWS);
    layout.key_sum_count = key_sums < ATTENTION_MOST_KEY_SUMS ? key_sums : (int64_t)ATTENTION_MOST_KEY_SUMS;
    layout.query_sums = layout.least_end + (key_sums ? -layout.least_end & (ATTENTION_SUM_ALIGNMENT - 1) : 0);
    layout.key_sums = layout.query_sums + layout.query_sum_count * sum_bytes;
    layout.turns = layout.key_sums + layout.key_sum_count * 2 * sum_bytes;
    layout.end = layout.turns + (layout.query_sum_count + 4 * layout.key_sum_count) * dtype_bytes(DTYPE_I32);
    return layout;
}

#endif
