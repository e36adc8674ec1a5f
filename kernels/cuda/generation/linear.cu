// decode_linear: on tensor cores where they can take the operands, and else a warp to each result.
#include "kernels/cuda/generation/linear.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace {

const char *plain_part(const decode_linear_args &op, int index, int64_t first_column, AnyView y,
                       const Launch &launch) {
    dequantize_nf4_args source = linear_part(&op, index);
    Quantized weights(source, op.fp4 ? LEVELS_FP4 : LEVELS_NF4);
    AnyView narrow(linear_scratch(&op).narrow), b(op.b), bias(op.bias), addend(op.addend), out(op.out);
    return for_each_in_warps(
        launch, source.out.rows, y.rows, [=] __device__(int64_t output, int64_t row, int lane) {
            int64_t column = first_column + output;
            float sum = 0;
            for (int64_t inner = lane; inner < y.columns; inner += WARP)
                sum += y.get(row, inner) * weights.rounded(weights.value(output * y.columns + inner));
            for (int64_t inner = lane; inner < b.columns; inner += WARP)
                sum += narrow.get(row, index * b.columns + inner) * b.get(column, inner);
            sum = warp_reduce(sum, Sum());
            if (lane == 0)
                out.set(row, column,
                        sum + (bias.columns ? bias.get(0, column) : 0) +
                            (addend.columns ? addend.get(row, column) : 0));
        });
}

const char *plain(const decode_linear_args &op, const Launch &launch) {
    if (op.norm.columns)
        TRY(cuda_rmsnorm(linear_norm_of(&op), launch));
    if (op.up.columns)
        TRY(cuda_gated(linear_gate_of(&op), launch));
    Tensor y = op.norm.columns || op.up.columns ? linear_scratch(&op).input : op.x;
    if (op.a.columns)
        TRY(cuda_matmul(linear_narrow_of(&op, y), launch));
    for (int64_t index = 0, column = 0; index < linear_parts(&op);
         column += linear_part(&op, index++).out.rows)
        TRY(plain_part(op, index, column, AnyView(y), launch));
    return nullptr;
}

bool suits_tensor_cores(const decode_linear_args &op, const Launch &launch) {
    bool suits = has_tensor_cores_for(op.x.dtype, launch);
    for (const Tensor &floats : {op.x, op.norm, op.up, op.a, op.b, op.bias, op.addend, op.out})
        suits &= rows_aligned(floats);
    for (int index = 0; index < linear_parts(&op); index++) {
        dequantize_nf4_args part = linear_part(&op, index);
        suits &=
            rows_aligned(part.codes) && part.out.rows % PACK == 0 && part.scales.columns <= INT32_MAX / 2;
    }
    return suits;
}

} // namespace

const char *cuda_decode_linear(const decode_linear_args &op, const Launch &launch) {
    if (op.x.rows == 0)
        return nullptr;
    if (!suits_tensor_cores(op, launch))
        return plain(op, launch);
    TRY(generation::prepare(op, launch));
    return generation::multiply(op, launch);
}
