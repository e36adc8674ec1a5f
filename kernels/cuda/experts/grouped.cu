// The plain grouped matmul, whose sums are fp32, and what brings weights into a stack's form.
#include "kernels/cuda/experts/grouped.cuh"

#include "kernels/cuda/nf4.cuh"

namespace {

// A thread takes one result.
template <class T> const char *plain_matmul(const grouped_matmul_args &op, const Launch &launch) {
    View<T> a = view<T>(op.a), stack = view<T>(op.stack), narrow = view<T>(op.narrow),
            factor = view<T>(op.factor);
    View<T> biases = view<T>(op.biases), addend = view<T>(op.addend), out = view<T>(op.out);
    Quantized codes(stack_source_of(&op), op.format == STACK_FP4 ? LEVELS_FP4 : LEVELS_NF4);
    RoutedRows routed(op.indices, op.a);
    const int32_t *offsets = (const int32_t *)op.offsets.data;
    int experts = (int)op.offsets.columns - 1, format = (int)op.format;
    bool transpose = op.transpose;
    float alpha = (float)op.alpha;
    return for_each(launch, out.rows, out.columns, 1, [=] __device__(int64_t row, int64_t column) {
        int64_t expert = expert_of(offsets, experts, (int)row), source = routed((int)row);
        int64_t own = expert * out.columns + column;
        auto weight = [&](int64_t down, int64_t across) -> T {
            int64_t number = down * (transpose ? a.columns : out.columns) + across;
            if (format == STACK_FLOATS)
                return stack.at(down, across);
            return (T)(format == STACK_MXFP4 ? mxfp4_value(codes.codes, (const uint8_t *)codes.scales, number)
                                             : codes.value(number));
        };
        float sum = 0;
        for (int64_t i = 0; i < a.columns && source >= 0; i++)
            sum += (float)a.at(source, i) *
                   (float)(transpose ? weight(own, i) : weight(expert * a.columns + i, column));
        for (int64_t i = 0; i < narrow.columns; i++)
            sum += (float)narrow.at(row, i) *
                   (float)(transpose ? factor.at(own, i) : factor.at(expert * narrow.columns + i, column));
        out.at(row, column) = (T)(alpha * sum + (biases.columns > 0 ? (float)biases.at(expert, column) : 0) +
                                  (addend.columns > 0 ? (float)addend.at(row, column) : 0));
    });
}

// A block takes a square through shared memory, so that it both reads and writes along rows.
__global__ void __launch_bounds__(BLOCK_THREADS) transpose_kernel(AnyView x, AnyView out) {
    __shared__ float square[WARP][WARP + 1];
    int64_t across = divide_up(x.columns, WARP), top = blockIdx.x / across * WARP,
            left = blockIdx.x % across * WARP;
    int lane = threadIdx.x % WARP;
    for (int i = threadIdx.x / WARP; i < WARP; i += BLOCK_THREADS / WARP)
        if (top + i < x.rows && left + lane < x.columns)
            square[i][lane] = x.get(top + i, left + lane);
    __syncthreads();
    for (int i = threadIdx.x / WARP; i < WARP; i += BLOCK_THREADS / WARP)
        if (left + i < x.columns && top + lane < x.rows)
            out.set(left + i, top + lane, square[lane][i]);
}

} // namespace

const char *cuda_grouped_matmul(const grouped_matmul_args &op, const Launch &launch) {
    if (op.out.rows > 0 && experts::hopper_matmul_takes(op, launch))
        return experts::hopper_matmul(op, launch);
    if (op.out.rows > 0 && experts::tiled_matmul_takes(op, launch))
        return experts::tiled_matmul(op, launch);
    return FOR_FLOAT_TYPE(op.a.dtype, plain_matmul, op, launch);
}

const char *cuda_transpose(const transpose_args &op, const Launch &launch) {
    unsigned blocks = divide_up(op.x.rows, WARP) * divide_up(op.x.columns, WARP);
    transpose_kernel<<<blocks, BLOCK_THREADS, 0, launch.stream>>>(AnyView(op.x), AnyView(op.out));
    return nullptr;
}

const char *cuda_dequantize_mxfp4(const dequantize_mxfp4_args &op, const Launch &launch) {
    const uint8_t *codes = (const uint8_t *)op.codes.data, *scales = (const uint8_t *)op.scales.data;
    AnyView out(op.out);
    return for_each_pack(launch, out, [=] __device__(int64_t row, int64_t column) {
        int64_t first = row * out.columns + column;
        out.store(row, column, floats_of([&](int i) { return mxfp4_value(codes, scales, first + i); }));
    });
}
