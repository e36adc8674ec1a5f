// matmul_nf4. Where Hopper's kernel cannot take it, slices of b are staged in the scratch for plain matmuls.
#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/matmul_nf4/hopper.cuh"
#include "kernels/cuda/nf4.cuh"
#include "kernels/narrow.h"
#include "kernels/parts.h"

// `out` takes the weights from (top, left) on.
static const char *stage(const Quantized &weights, int64_t row_weights, int64_t top, int64_t left,
                         const Tensor &out, const Launch &launch) {
    AnyView target(out);
    return for_each_pack(launch, out, [=] __device__(int64_t row, int64_t column) {
        int64_t first = (top + row) * row_weights + left + column;
        target.store(row, column, floats_of([&](int i) { return weights.value(first + i); }));
    });
}

// Stages the part of b that makes the result's columns from `first` on.
static const char *stage_slice(const matmul_nf4_args &op, int64_t first, const Tensor &b,
                               const Launch &launch) {
    int64_t wide = nf4_wide_columns(&op), top = 0;
    for (int index = 0; index < weight_parts(&op.a); index++) {
        dequantize_nf4_args part = nf4_part(&op, index);
        Quantized weights(part, op.fp4 ? LEVELS_FP4 : LEVELS_NF4);
        int64_t from = std::max(top, first), to = std::min(top + part.out.rows, first + b.rows);
        if (!op.transpose)
            TRY(stage(weights, part.out.columns, 0, first, some_rows(b, top, part.out.rows), launch));
        else if (from < to)
            TRY(stage(weights, wide, from - top, 0,
                      some_columns(some_rows(b, from - first, to - from), 0, wide), launch));
        top += part.out.rows;
    }
    if (op.factor.columns == 0)
        return nullptr;
    return op.transpose
               ? cuda_copy({some_rows(op.factor, first, b.rows), some_columns(b, wide, b.columns)}, launch)
               : cuda_copy({some_columns(op.factor, first, b.columns), some_rows(b, wide, b.rows)}, launch);
}

const char *cuda_matmul_nf4(const matmul_nf4_args &op, const Launch &launch) {
    if (op.out.rows == 0)
        return nullptr;
    if (!portable_kernels_forced() && nf4_matmul::hopper_takes(op, launch))
        return nf4_matmul::hopper_multiply(op, launch);
    int64_t slice_columns = op.scratch.columns / nf4_least_slice_bytes(&op) * NF4_BLOCK, inner = op.a.columns;
    for (int64_t first = 0; first < op.out.columns; first += slice_columns) {
        Tensor out = some_columns(op.out, first, slice_columns);
        Tensor b = op.transpose
                       ? Tensor{op.scratch.data, out.columns, inner, divide_up(inner, PACK) * PACK, out.dtype}
                       : Tensor{op.scratch.data, inner, out.columns, out.columns, out.dtype};
        TRY(stage_slice(op, first, b, launch));
        TRY(cuda_matmul(
            {op.a, b, some_columns(op.addend, first, slice_columns), out, {}, false, op.transpose, 1},
            launch));
    }
    return nullptr;
}
