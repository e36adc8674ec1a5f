// The parts and the scratch of decode_linear, which its kernels, its check and op_scratch must agree on.
#ifndef QLC_KERNELS_GENERATION_LINEAR_H
#define QLC_KERNELS_GENERATION_LINEAR_H

#include "kernels/parts.h"

enum { RANK_MULTIPLE = 8 };

static inline dequantize_nf4_args linear_part(const decode_linear_args *op, int part) {
    dequantize_nf4_args source = weight_part((const Tensor *)op, part, op->x.columns);
    source.round_factors = 1;
    return source;
}

static inline int linear_parts(const decode_linear_args *op) {
    return weight_parts((const Tensor *)op);
}

enum {
    NARROW_SLICE_COLUMNS = 256, // at least
    MAX_NARROW_SLICES = 64,
    MAX_LINEAR_SPLITS = 16,
    MAX_LINEAR_PARTIAL_BYTES = 20 << 20, // a tile of sums for each processor of the largest card
};

// Scratch holds y; then the norm's factor for each row; then narrow, or an f32 term of it for each slice of
// y's columns; then, if it has room, an f32 term of out for each split of them.
typedef struct {
    Tensor input, narrow;
    float *factors;
    int64_t slices, least_bytes, useful_bytes;
} LinearScratch;

static inline LinearScratch linear_scratch(const decode_linear_args *op) {
    int64_t rows = op->x.rows, columns = op->x.columns, ranks = op->a.columns ? op->a.rows : 0;
    int64_t slices = (columns + NARROW_SLICE_COLUMNS - 1) / NARROW_SLICE_COLUMNS;
    int64_t partial_bytes = MAX_LINEAR_SPLITS * rows * op->out.columns * 4;
    if (slices > MAX_NARROW_SLICES)
        slices = MAX_NARROW_SLICES;
    if (partial_bytes > MAX_LINEAR_PARTIAL_BYTES)
        partial_bytes = MAX_LINEAR_PARTIAL_BYTES;
    int64_t factors_offset = rows * columns * dtype_bytes(op->x.dtype),
            narrow_offset = factors_offset + (rows + 7) / 8 * 32;
    int64_t least_bytes = narrow_offset + slices * rows * ranks * 4;
    char *start = (char *)op->scratch.data;
    LinearScratch scratch = {{start, rows, columns, columns, op->x.dtype},
                             {start ? start + narrow_offset : NULL, rows, ranks, ranks, op->x.dtype},
                             start ? (float *)(start + factors_offset) : NULL,
                             slices,
                             least_bytes,
                             least_bytes + partial_bytes};
    return scratch;
}

// The launches that would leave y, and then narrow, in the scratch.
static inline rmsnorm_args linear_norm_of(const decode_linear_args *op) {
    rmsnorm_args norm = {op->x, op->norm,    linear_scratch(op).input, {NULL, 0, 0, 0, DTYPE_F32}, op->eps,
                         0,     op->plus_one};
    return norm;
}

static inline gated_args linear_gate_of(const decode_linear_args *op) {
    Tensor absent = {NULL, 0, 0, 0, DTYPE_F32};
    gated_args gate = {op->x, op->up, linear_scratch(op).input, absent, absent, op->function};
    return gate;
}

static inline matmul_args linear_narrow_of(const decode_linear_args *op, Tensor y) {
    Tensor absent = {NULL, 0, 0, 0, DTYPE_F32};
    matmul_args matmul = {y, op->a, absent, linear_scratch(op).narrow, absent, 0, 1, op->alpha};
    return matmul;
}

#endif
