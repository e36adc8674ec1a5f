// The ops that hold an adapter's narrow matmuls, as the plain ops that they stand for.
#ifndef QLC_KERNELS_NARROW_H
#define QLC_KERNELS_NARROW_H

#include "kernels/ops.h"

enum {
    MAX_NARROW_PARTS = 4,
    MAX_SHARED_RANK = 32, // above which a GPU runs narrow_backward as its plain ops
    MAX_GATED_RANK = 16,  // and likewise the gates with narrow matmuls
};

static inline Tensor some_rows(Tensor t, int64_t first, int64_t count) {
    if (t.columns) {
        t.data = t.data ? (char *)t.data + first * t.stride * dtype_bytes(t.dtype) : NULL;
        t.rows = count < t.rows - first ? count : t.rows - first;
    }
    return t;
}

static inline Tensor some_columns(Tensor t, int64_t first, int64_t count) {
    t.data = t.data ? (char *)t.data + first * dtype_bytes(t.dtype) : NULL;
    t.columns = count < t.columns - first ? count : t.columns > first ? t.columns - first : 0;
    return t;
}

static inline Tensor no_tensor(void) {
    Tensor absent = {NULL, 0, 0, 0, DTYPE_F32};
    return absent;
}

static inline matmul_args projecting(Tensor x, Tensor a, Tensor narrow, Tensor scratch, double alpha) {
    matmul_args matmul = {x, a, no_tensor(), narrow, scratch, 0, 1, alpha};
    return matmul;
}

// total += left^T right
static inline matmul_args accumulating(Tensor left, Tensor right, Tensor total, Tensor scratch) {
    matmul_args matmul = {left, right, total, total, scratch, 1, 0, 1};
    return matmul;
}

// Matmul 2p gives part p's dnarrow, and the next one adds to its db.
static inline matmul_args narrow_backward_matmul(const narrow_backward_args *op, int64_t index) {
    int64_t part = index / 2, rank = op->b.columns, first = part ? (int64_t)op->ends->values[part - 1] : 0;
    int64_t width = (int64_t)op->ends->values[part] - first;
    Tensor dy = some_columns(op->dy, first, width), dnarrow = some_columns(op->dnarrow, part * rank, rank);
    matmul_args matmul = {dy,       some_rows(op->b, first, width), no_tensor(), dnarrow, op->scratch, 0, 0,
                          op->alpha};
    return index % 2 == 0 ? matmul
                          : accumulating(dy, some_columns(op->narrow, part * rank, rank),
                                         some_rows(op->db, first, width), op->scratch);
}

static inline gated_args bare_gate_of(const gated_narrow_args *op) {
    gated_args gate = {op->gate, op->up, op->out, no_tensor(), no_tensor(), op->function};
    return gate;
}

// Where `out` is absent but da needs it, it is made in scratch, at least this many rows at a time.
enum { LEAST_SLAB_ROWS = 128 };

static inline bool restores_in_scratch(const gated_narrow_backward_args *op) {
    return op->da.columns && !op->out.columns;
}

static inline int64_t slab_row_bytes(const gated_narrow_backward_args *op) {
    return op->dy.columns * dtype_bytes(op->dy.dtype);
}

// The gate's gradient for so many rows from `first` on.
static inline gated_backward_args gate_gradient_of(const gated_narrow_backward_args *op, int64_t first,
                                                   int64_t rows) {
    Tensor x = some_rows(op->x, first, rows), dx = some_rows(op->dx, first, rows);
    int64_t half = op->dy.columns;
    Tensor slab = {op->scratch.data, x.rows, half, half, x.dtype};
    gated_backward_args gate = {some_columns(x, 0, half),
                                some_columns(x, half, half),
                                some_rows(op->dy, first, rows),
                                some_columns(dx, 0, half),
                                some_columns(dx, half, half),
                                restores_in_scratch(op) ? slab : some_rows(op->out, first, rows),
                                no_tensor(),
                                no_tensor(),
                                op->function};
    return gate;
}

static inline narrow_backward_args narrow_gradient_of(const gated_narrow_backward_args *op) {
    narrow_backward_args narrow = {op->dx, op->b,       op->narrow, op->dnarrow,
                                   op->db, op->scratch, op->ends,   op->alpha};
    return narrow;
}

#endif
