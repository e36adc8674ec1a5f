// The ops that hold an adapter's narrow matmuls, as the plain ops that they stand for.
#ifndef QLC_KERNELS_NARROW_H
#define QLC_KERNELS_NARROW_H

#include "kernels/fp8.h"
#include "kernels/ops.h"

enum {
    MAX_NARROW_PARTS = 4,
    MAX_SHARED_RANK = 32,  // above which a GPU runs narrow_backward as its plain ops
    MAX_GATED_RANK = 16,   // and likewise the gates with narrow matmuls
    MAX_NORMED_RANKS = 48, // and the norms, over all of their matmuls by rows, or by columns
    MAX_NORMED_COLUMNS = 4096,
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

static inline rope_args bare_rope_of(const rope_narrow_backward_args *op) {
    Tensor heads = some_columns(op->dy, 0, op->rotated);
    rope_args rope = {heads, op->table, heads, op->head_size, 1};
    return rope;
}

static inline narrow_backward_args narrow_after_rope(const rope_narrow_backward_args *op) {
    narrow_backward_args narrow = {op->dy, op->b,       op->narrow, op->dnarrow,
                                   op->db, op->scratch, op->ends,   op->alpha};
    return narrow;
}

static inline gated_args bare_gate_of(const gated_narrow_args *op) {
    gated_args gate = {op->gate, op->up, op->out, no_tensor(), no_tensor(), op->function};
    return gate;
}

static inline gated_backward_args bare_gradient_of(const gated_narrow_backward_args *op) {
    int64_t half = op->dy.columns;
    gated_backward_args gate = {some_columns(op->x, 0, half),
                                some_columns(op->x, half, half),
                                op->dy,
                                some_columns(op->dx, 0, half),
                                some_columns(op->dx, half, half),
                                op->out,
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

static inline rmsnorm_args bare_norm_of(const rmsnorm_narrow_args *op) {
    rmsnorm_args norm = {op->x, op->weight, op->out, no_tensor(), op->eps, 0, op->plus_one};
    return norm;
}

static inline rmsnorm_backward_args bare_norm_gradient_of(const rmsnorm_narrow_backward_args *op) {
    rmsnorm_backward_args norm = {op->x,       op->weight,  op->dy,  op->addend, op->dx,
                                  no_tensor(), no_tensor(), op->eps, 0,          op->plus_one};
    return norm;
}

static inline narrow_backward_args narrow_after_norm(const rmsnorm_narrow_backward_args *op) {
    narrow_backward_args narrow = {op->dx, op->b,       op->narrow, op->dnarrow,
                                   op->db, op->scratch, op->ends,   op->alpha};
    return narrow;
}

// A result that the matmuls need, and that is absent or is to be encoded, lies in scratch for a slab of rows
// at a time.
enum { LEAST_SLAB_ROWS = 128 };

static inline int64_t gate_slab_row_bytes(const gated_narrow_args *op) {
    return op->scales.columns ? op->gate.columns * dtype_bytes(op->gate.dtype) : 0;
}

static inline int64_t gradient_slab_row_bytes(const gated_narrow_backward_args *op) {
    int64_t columns =
        (op->scales.columns ? op->x.columns : 0) + (op->da.columns && !op->out.columns ? op->dy.columns : 0);
    return columns * dtype_bytes(op->dy.dtype);
}

static inline int64_t norm_slab_row_bytes(const rmsnorm_narrow_backward_args *op) {
    return op->da.columns ? op->x.columns * dtype_bytes(op->x.dtype) : 0;
}

// Leaves half of the scratch to the matmuls, if it can.
static inline int64_t slab_rows(int64_t rows, int64_t row_bytes, Tensor scratch) {
    int64_t fitting = row_bytes ? scratch.columns / 2 / row_bytes : rows;
    return fitting > LEAST_SLAB_ROWS ? fitting : (int64_t)LEAST_SLAB_ROWS;
}

static inline Tensor take_like(Tensor *scratch, Tensor model) {
    Tensor taken = {scratch->data, model.rows, model.columns, model.columns, model.dtype};
    int64_t bytes = (model.rows * model.columns * dtype_bytes(model.dtype) + 255) / 256 * 256;
    *scratch = some_columns(*scratch, bytes, scratch->columns);
    return taken;
}

// Both give the op on so many rows from `first` on, with all its results in floats.
static inline gated_narrow_args gate_slab(gated_narrow_args op, int64_t first, int64_t rows) {
    Tensor *by_rows[] = {&op.gate, &op.up, &op.out, &op.narrow};
    for (size_t i = 0; i < sizeof by_rows / sizeof *by_rows; i++)
        *by_rows[i] = some_rows(*by_rows[i], first, rows);
    op.out = op.scales.columns ? take_like(&op.scratch, op.gate) : op.out;
    return op;
}

static inline gated_narrow_backward_args gradient_slab(gated_narrow_backward_args op, int64_t first,
                                                       int64_t rows) {
    Tensor *by_rows[] = {&op.x, &op.dy, &op.dx, &op.out, &op.narrow, &op.dnarrow, &op.dnext};
    for (size_t i = 0; i < sizeof by_rows / sizeof *by_rows; i++)
        *by_rows[i] = some_rows(*by_rows[i], first, rows);
    op.dx = op.scales.columns ? take_like(&op.scratch, op.x) : op.dx;
    op.out = op.da.columns && !op.out.columns ? take_like(&op.scratch, op.dy) : op.out;
    return op;
}

typedef struct {
    rmsnorm_backward_args norm;
    matmul_args matmul; // which adds to da, if there is one
} NormSlab;

static inline NormSlab norm_slab(rmsnorm_narrow_backward_args op, int64_t first, int64_t rows) {
    Tensor *by_rows[] = {&op.x, &op.dy, &op.addend, &op.dx, &op.dnext};
    for (size_t i = 0; i < sizeof by_rows / sizeof *by_rows; i++)
        *by_rows[i] = some_rows(*by_rows[i], first, rows);
    Tensor out = op.da.columns ? take_like(&op.scratch, op.x) : no_tensor();
    NormSlab slab = {bare_norm_gradient_of(&op), accumulating(op.dnext, out, op.da, op.scratch)};
    slab.norm.out = out;
    return slab;
}

// Of a slab that begins at row `first` of codes and scales.
static inline quantize_fp8_args encoding_block(Tensor slab, Tensor codes, Tensor scales, int64_t first,
                                               int64_t block) {
    quantize_fp8_args encoding = {
        some_columns(slab, block * FP8_BLOCK, FP8_BLOCK),
        some_columns(some_rows(codes, first, slab.rows), block * FP8_BLOCK, FP8_BLOCK),
        some_columns(some_rows(scales, first, slab.rows), block, 1), 0, 0};
    return encoding;
}

#endif
