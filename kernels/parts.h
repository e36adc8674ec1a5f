// A 4-bit matrix that a matmul reads in place. It is up to three parts, one below the other.
#ifndef QLC_KERNELS_PARTS_H
#define QLC_KERNELS_PARTS_H

#include "kernels/nf4.h"
#include "kernels/ops.h"

// Part p's operands are those from FIRST_PART_OPERAND + p * PART_OPERANDS on, in dequantize_nf4's order.
enum { MAX_PARTS = 3, FIRST_PART_OPERAND = 3, PART_OPERANDS = 4 };

// These keep the indices of matmul_nf4's blocks and jobs within 32 bits.
enum { MAX_NF4_SIDE = 1 << 18, MAX_NF4_ROWS = 1 << 24 };

static inline int weight_parts(const Tensor *operands) {
    const Tensor *codes = operands + FIRST_PART_OPERAND;
    return codes[(int64_t)2 * PART_OPERANDS].columns ? 3 : codes[PART_OPERANDS].columns ? 2 : 1;
}

// The launch that would dequantize a part to the first operand's type. Its `out` is only a shape.
static inline dequantize_nf4_args weight_part(const Tensor *operands, int part, int64_t columns) {
    const Tensor *own = operands + FIRST_PART_OPERAND + (int64_t)part * PART_OPERANDS;
    dequantize_nf4_args source = {own[0],
                                  own[1],
                                  own[2],
                                  own[3],
                                  {NULL, 2 * own[0].columns / columns, columns, columns, operands->dtype},
                                  0};
    return source;
}

// How many of a's columns meet the factor, and how many W.
static inline int64_t nf4_narrow_columns(const matmul_nf4_args *op) {
    return op->transpose || !op->factor.columns ? op->factor.columns : op->factor.rows;
}

static inline int64_t nf4_wide_columns(const matmul_nf4_args *op) {
    return op->a.columns - nf4_narrow_columns(op);
}

static inline dequantize_nf4_args nf4_part(const matmul_nf4_args *op, int part) {
    return weight_part((const Tensor *)op, part, op->transpose ? nf4_wide_columns(op) : op->out.columns);
}

// A GPU without a kernel for it stages b for NF4_BLOCK of the result's columns at a time, or for a multiple.
static inline int64_t nf4_least_slice_bytes(const matmul_nf4_args *op) {
    return (op->a.columns + 7) / 8 * 8 * NF4_BLOCK * dtype_bytes(op->a.dtype);
}

#endif
