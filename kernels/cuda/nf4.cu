// Quantizing to NF4 or FP4 and back, by the scalar rules of kernels/nf4.h. A thread takes packs of eight
// weights, which are four bytes of codes.
#include "kernels/cuda/nf4.cuh"

#include "kernels/cuda/grid.cuh"

namespace {

// x is one row. Eight neighbouring lanes share a block of weights.
template <Levels LEVELS>
__global__ void __launch_bounds__(BLOCK_THREADS)
    quantize_kernel(AnyView x, View<uint8_t> codes, float *scales) {
    int64_t first = ((int64_t)blockIdx.x * BLOCK_THREADS + threadIdx.x) * PACK;
    Floats values = x.load(0, first);
    float largest = 0;
    UNROLLED for (int i = 0; i < PACK; i++) largest = fmaxf(largest, fabsf(values[i]));
    largest = warp_reduce(largest, Maximum(), NF4_BLOCK / PACK);
    if (first >= x.columns)
        return;
    if (first % NF4_BLOCK == 0)
        scales[first / NF4_BLOCK] = largest;
    float normalizer = nf4_normalizer(largest);
    uint32_t word = 0; // the values past the end are zeros
    UNROLLED for (int i = 0; i < PACK; i++) {
        int code =
            LEVELS == LEVELS_FP4 ? fp4_encode(values[i], normalizer) : nf4_encode(values[i], normalizer);
        word |= (uint32_t)code << code_shift(i);
    }
    if (codes.aligned && first + PACK <= x.columns) {
        *(uint32_t *)&codes.at(0, first / 2) = word;
        return;
    }
    for (int64_t byte = first / 2; byte < min(first / 2 + PACK / 2, codes.columns); byte++, word >>= 8)
        codes.at(0, byte) = (uint8_t)word;
}

__global__ void __launch_bounds__(MAX_BLOCK_THREADS) mean_kernel(View<float> x, float *mean) {
    double total = block_total(x);
    if (threadIdx.x == 0)
        *mean = x.columns > 0 ? (float)(total / (double)x.columns) : 0;
}

// A block takes one group, and a thread one scale.
__global__ void __launch_bounds__(NF4_GROUP)
    quantize_scales_kernel(View<float> x, const float *offset, uint8_t *scales, float *group_scales) {
    int64_t index = (int64_t)blockIdx.x * NF4_GROUP + threadIdx.x;
    float centered = index < x.columns ? x.data[index] - *offset : 0;
    float largest = block_reduce(fabsf(centered), Maximum(), 0.0f);
    if (threadIdx.x == 0)
        group_scales[blockIdx.x] = largest;
    if (index < x.columns)
        scales[index] = (uint8_t)scale_encode(centered, nf4_normalizer(largest));
}

constexpr int PACKS_PER_THREAD = 4;

// For rows of whole packs, and fewer than 2^31 packs. The loads are so small that a thread needs several in
// flight. The 16 levels lie in 16 banks of shared memory, so looking them up never conflicts.
template <class T, bool DOUBLE>
__global__ void __launch_bounds__(BLOCK_THREADS) dequantize_kernel(Quantized weights, View<T> out) {
    __shared__ float levels[NF4_LEVELS];
    uint32_t row_packs = out.columns / PACK, packs = out.rows * row_packs;
    uint32_t first = blockIdx.x * (BLOCK_THREADS * PACKS_PER_THREAD) + threadIdx.x;
    uint32_t words[PACKS_PER_THREAD];
    float scales[PACKS_PER_THREAD];
    UNROLLED for (int turn = 0; turn < PACKS_PER_THREAD; turn++) {
        uint32_t pack = min(first + turn * BLOCK_THREADS, packs - 1);
        words[turn] = __ldg((const uint32_t *)weights.codes + pack);
        scales[turn] = weights.scale<DOUBLE>((uint64_t)pack * PACK);
    }
    if (threadIdx.x < NF4_LEVELS)
        levels[threadIdx.x] = weights.rounded(four_bit_level(weights.levels, threadIdx.x));
    __syncthreads();
    UNROLLED for (int turn = 0; turn < PACKS_PER_THREAD; turn++) {
        uint32_t pack = first + turn * BLOCK_THREADS;
        float scale = weights.rounded(scales[turn]);
        auto weight = [&](int i) { return levels[(words[turn] >> code_shift(i)) % NF4_LEVELS] * scale; };
        if (pack < packs)
            out.store(pack / row_packs, (int64_t)(pack % row_packs) * PACK, floats_of(weight));
    }
}

template <class T> const char *dequantize_packs(Quantized weights, const Tensor &out, const Launch &launch) {
    unsigned blocks = divide_up(out.rows * out.columns / PACK, BLOCK_THREADS * PACKS_PER_THREAD);
    auto kernel = weights.group_scales ? dequantize_kernel<T, true> : dequantize_kernel<T, false>;
    kernel<<<blocks, BLOCK_THREADS, 0, launch.stream>>>(weights, view<T>(out));
    return nullptr;
}

template <Levels LEVELS> const char *quantize(const quantize_nf4_args &op, const Launch &launch) {
    int64_t count = op.x.rows * op.x.columns;
    if (count == 0)
        return nullptr;
    AnyView flat({op.x.data, 1, count, count, op.x.dtype});
    quantize_kernel<LEVELS><<<divide_up(count, BLOCK_THREADS * PACK), BLOCK_THREADS, 0, launch.stream>>>(
        flat, view<uint8_t>(op.codes), (float *)op.scales.data);
    return nullptr;
}

const char *dequantize(const dequantize_nf4_args &op, Levels levels, const Launch &launch) {
    Quantized weights(op, levels);
    int64_t count = op.out.rows * op.out.columns;
    if (count > 0 && count / PACK <= INT32_MAX && op.out.columns % PACK == 0 &&
        (uintptr_t)weights.codes % 4 == 0)
        return FOR_FLOAT_TYPE(op.out.dtype, dequantize_packs, weights, op.out, launch);
    AnyView out(op.out);
    return for_each(launch, out.rows, out.columns, 1, [=] __device__(int64_t row, int64_t column) {
        out.set(row, column, weights.value(row * out.columns + column));
    });
}

} // namespace

const char *cuda_quantize_nf4(const quantize_nf4_args &op, const Launch &launch) {
    return quantize<LEVELS_NF4>(op, launch);
}

const char *cuda_quantize_fp4(const quantize_fp4_args &op, const Launch &launch) {
    return quantize<LEVELS_FP4>({op.x, op.codes, op.scales}, launch);
}

const char *cuda_quantize_scales(const quantize_scales_args &op, const Launch &launch) {
    int64_t count = op.x.rows * op.x.columns;
    View<float> x = view<float>({op.x.data, 1, count, count, DTYPE_F32});
    float *offset = (float *)op.offset.data;
    mean_kernel<<<1, MAX_BLOCK_THREADS, 0, launch.stream>>>(x, offset);
    if (count == 0)
        return nullptr;
    quantize_scales_kernel<<<divide_up(x.columns, NF4_GROUP), NF4_GROUP, 0, launch.stream>>>(
        x, offset, (uint8_t *)op.scales.data, (float *)op.group_scales.data);
    return nullptr;
}

const char *cuda_dequantize_nf4(const dequantize_nf4_args &op, const Launch &launch) {
    return dequantize(op, LEVELS_NF4, launch);
}

const char *cuda_dequantize_fp4(const dequantize_fp4_args &op, const Launch &launch) {
    return dequantize({op.codes, op.scales, op.group_scales, op.offset, op.out, op.round_factors}, LEVELS_FP4,
                      launch);
}
