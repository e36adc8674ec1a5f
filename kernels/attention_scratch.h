// Where attention's GPU kernels keep their things in scratch. A header, because op_scratch and the CUDA
// module, which links none of the C code, must agree on it.
#ifndef QLC_KERNELS_ATTENTION_SCRATCH_H
#define QLC_KERNELS_ATTENTION_SCRATCH_H

#include "kernels/ops.h"

enum {
    ATTENTION_LEAST_TILE_ROWS = 16,
    ATTENTION_TILE_BYTES = 16, // an entry in a list of tiles, and also the list's header
};

// Byte offsets. The list of query tiles comes first, and is all that the forward op takes.
typedef struct {
    int64_t key_tiles, log_sums, deltas, end;
} AttentionScratch;

// Enough for any split of the rows into segments, since each segment has at most one partial tile.
static inline int64_t attention_tile_slots(int64_t rows, int64_t segments, int64_t tile_rows) {
    return rows / tile_rows + segments;
}

static inline int64_t attention_list_bytes(int64_t rows, int64_t segments) {
    return (1 + attention_tile_slots(rows, segments, ATTENTION_LEAST_TILE_ROWS)) * ATTENTION_TILE_BYTES;
}

static inline AttentionScratch attention_backward_scratch(const attention_backward_args *op) {
    int64_t statistic_bytes = op->lse.rows * op->lse.columns * dtype_bytes(DTYPE_F32);
    AttentionScratch layout;
    layout.key_tiles = attention_list_bytes(op->q.rows, op->segments.rows);
    layout.log_sums = layout.key_tiles + attention_list_bytes(op->k.rows, op->segments.rows);
    layout.deltas = layout.log_sums + statistic_bytes;
    layout.end = layout.deltas + statistic_bytes;
    return layout;
}

#endif
