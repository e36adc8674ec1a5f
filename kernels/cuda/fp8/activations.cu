// The left-hand factor of an FP8 matmul.
#include "kernels/cuda/fp8/codes.cuh"
#include "kernels/narrow.h"

namespace {

struct Codes {
    View<uint8_t> plain, split;

    template <class Args> explicit Codes(const Args &op) {
        int64_t split_bytes = FP8_SPLIT_COLUMNS * op.split, plain_bytes = op.codes.columns - split_bytes;
        plain = view<uint8_t>(some_columns(op.codes, op.leading ? split_bytes : 0, plain_bytes));
        split = view<uint8_t>(some_columns(op.codes, op.leading ? 0 : plain_bytes, split_bytes));
    }
};

struct Rows {
    View<bf16> x;
    Codes codes;
    View<float> scales;
    int64_t plain; // the columns that are not split
    int held;      // how many of those are read as aligned packs
};

constexpr int MAX_ROW_THREADS = 512, MAX_HELD_PACKS = 8;

// A block takes a row, which stays in registers between finding its scale and encoding it.
template <int HELD_PACKS> __global__ void __launch_bounds__(MAX_ROW_THREADS, 2) quantize_kernel(Rows rows) {
    const bf16 *x = &rows.x.at(blockIdx.x);
    uint8_t *codes = &rows.codes.plain.at(blockIdx.x);
    auto column_of = [](int pack) { return (int)(threadIdx.x + pack * blockDim.x) * PACK; };
    await_earlier();
    Pack<bf16> packs[HELD_PACKS];
    UNROLLED for (int pack = 0; pack < HELD_PACKS; pack++) {
        packs[pack] = column_of(pack) < rows.held ? *(const Pack<bf16> *)(x + column_of(pack)) : Pack<bf16>{};
    }
    float largest = 0;
    for (int64_t column = rows.held + threadIdx.x; column < rows.x.columns; column += blockDim.x)
        largest = fmaxf(largest, fabsf((float)x[column]));
    Largest held;
    UNROLLED for (int pack = 0; pack < HELD_PACKS; pack++) held.include(packs[pack]);
    largest = fmaxf(largest, held.value());
    float scale = fp8_scale(block_reduce(largest, Maximum(), 0.0f)), normalizer = fp8_normalizer(scale);
    if (threadIdx.x == 0)
        rows.scales.at(blockIdx.x) = scale;
    UNROLLED for (int pack = 0; pack < HELD_PACKS; pack++) {
        if (column_of(pack) < rows.held)
            *(uint2 *)(codes + column_of(pack)) = fp8_pack(packs[pack], normalizer);
    }
    for (int64_t column = rows.held + threadIdx.x; column < rows.x.columns; column += blockDim.x) {
        float value = (float)x[column] * normalizer;
        if (column < rows.plain)
            codes[column] = fp8_encode(value);
        else
            fp8_split(value, FP8_LEFT,
                      &rows.codes.split.at(blockIdx.x, (column - rows.plain) * FP8_SPLIT_COLUMNS));
    }
}

// A block takes a row. What already has the row's scale is not even read.
__global__ void __launch_bounds__(BLOCK_THREADS)
    merge_kernel(View<bf16> x, View<float> block_scales, View<uint8_t> split, View<uint8_t> plain,
                 View<float> scales) {
    constexpr int HELD = 4, VECTOR = sizeof(uint4);
    int row = blockIdx.x, columns = (int)plain.columns;
    await_earlier();
    float scale = 0;
    for (int i = threadIdx.x; i < block_scales.columns; i += BLOCK_THREADS)
        scale = fmaxf(scale, block_scales.at(row, i));
    for (int i = threadIdx.x; i < x.columns; i += BLOCK_THREADS)
        scale = fmaxf(scale, fp8_scale(fabsf((float)x.at(row, i))));
    scale = block_reduce(scale, Maximum(), 0.0f);
    float normalizer = fp8_normalizer(scale);
    if (threadIdx.x == 0)
        scales.at(row) = scale;
    for (int i = threadIdx.x; i < x.columns; i += BLOCK_THREADS)
        fp8_split((float)x.at(row, i) * normalizer, FP8_LEFT, &split.at(row, i * FP8_SPLIT_COLUMNS));
    uint8_t *codes = &plain.at(row);
    auto factor_at = [&](int column) {
        return column < columns ? block_scales.at(row, column / FP8_BLOCK) * normalizer : 1;
    };
    for (int column = threadIdx.x; !plain.aligned && column < columns; column += BLOCK_THREADS)
        codes[column] = (uint8_t)fp8_scaled_word(codes[column], factor_at(column));
    for (int first = threadIdx.x * VECTOR; plain.aligned && first < columns;
         first += HELD * BLOCK_THREADS * VECTOR) {
        float factors[HELD];
        uint4 held[HELD];
        auto vector = [&](int i) { return (uint4 *)(codes + first) + i * BLOCK_THREADS; };
        UNROLLED for (int i = 0; i < HELD; i++) factors[i] = factor_at(first + i * BLOCK_THREADS * VECTOR);
        UNROLLED for (int i = 0; i < HELD; i++) held[i] = factors[i] != 1 ? *vector(i) : uint4{};
        UNROLLED for (int i = 0; i < HELD; i++) {
            auto scaled = [&](uint32_t word) { return fp8_scaled_word(word, factors[i]); };
            if (factors[i] != 1)
                *vector(i) = {scaled(held[i].x), scaled(held[i].y), scaled(held[i].z), scaled(held[i].w)};
        }
    }
}

} // namespace

const char *cuda_merge_fp8(const merge_fp8_args &op, const Launch &launch) {
    Codes codes(quantize_fp8_args{op.x, op.codes, op.scales, op.x.columns, true});
    if (op.x.rows == 0)
        return nullptr;
    return launch_early(launch, merge_kernel, {dim3(op.x.rows), BLOCK_THREADS}, view<bf16>(op.x),
                        view<float>(op.block_scales), codes.split, codes.plain, view<float>(op.scales));
}

const char *cuda_quantize_fp8(const quantize_fp8_args &op, const Launch &launch) {
    if (op.x.rows == 0)
        return nullptr;
    Rows rows = {view<bf16>(op.x), Codes(op), view<float>(op.scales), op.x.columns - op.split, 0};
    int packs = (int)std::min<int64_t>(rows.plain / PACK, MAX_ROW_THREADS * MAX_HELD_PACKS);
    rows.held = rows.x.aligned && rows.codes.plain.aligned ? packs * PACK : 0;
    int held_packs = packs > MAX_ROW_THREADS * MAX_HELD_PACKS / 2 ? MAX_HELD_PACKS : MAX_HELD_PACKS / 2;
    int threads = (int)divide_up(std::max(packs, 1), held_packs * WARP) * WARP;
    auto kernel =
        held_packs == MAX_HELD_PACKS ? quantize_kernel<MAX_HELD_PACKS> : quantize_kernel<MAX_HELD_PACKS / 2>;
    return launch_early(launch, kernel, {dim3(op.x.rows), dim3(threads)}, rows);
}

// A warp takes a row. The split columns seldom raise its scale, and only then is the rest encoded again.
const char *cuda_complete_fp8(const complete_fp8_args &op, const Launch &launch) {
    View<bf16> x = view<bf16>(op.x);
    Codes codes(op);
    View<float> scales = view<float>(op.scales);
    int64_t plain = op.x.columns - op.split;
    return for_each_in_warps(launch, x.rows, 1, [=] __device__(int64_t row, int64_t, int lane) {
        float old_scale = scales.at(row), largest = 0;
        for (int64_t column = plain + lane; column < x.columns; column += WARP)
            largest = fmaxf(largest, fabsf((float)x.at(row, column)));
        float scale = fmaxf(old_scale, fp8_scale(warp_reduce(largest, Maximum())));
        float normalizer = fp8_normalizer(scale);
        for (int64_t column = plain + lane; column < x.columns; column += WARP)
            fp8_split((float)x.at(row, column) * normalizer, FP8_LEFT,
                      &codes.split.at(row, (column - plain) * FP8_SPLIT_COLUMNS));
        if (scale == old_scale)
            return;
        __syncwarp();
        if (lane == 0)
            scales.at(row) = scale;
        for (int64_t column = lane * PACK; column < plain; column += WARP * PACK)
            store_fp8(codes.plain, row, column, plain, x.load(row, column), normalizer);
    });
}
