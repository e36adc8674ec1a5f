// Matmuls by a warpgroup (wgmma, sm_90a): four warps with a fragment each, so 64 rows in all.
// A matmul runs in the background, and its registers are out of bounds until `await` has named them.
#ifndef QLC_KERNELS_CUDA_SM90_GROUP_MATMULS_CUH
#define QLC_KERNELS_CUDA_SM90_GROUP_MATMULS_CUH

#include "kernels/cuda/fragments.cuh"
#include "kernels/cuda/shared_tile.cuh"

namespace sm90 {

// Tells the compiler that a value is the same across the warp, as wgmma's descriptors must be.
__device__ inline int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

// A matrix descriptor counts in 16 bytes. Its high word has the distance between groups of 8 rows and the
// 128-byte swizzle; its low word has the address and the distance between panels.
template <int ROWS, int WIDTH>
__device__ uint64_t describe(SharedTile<ROWS, WIDTH> tile, int row, int column) {
    constexpr uint64_t HIGH = 8 * PANEL_ROW_BYTES / 16 | 1 << 30;
    uint32_t low = tile.address / 16 + (tile.PANEL_BYTES / 16 << 16);
    return HIGH << 32 | (low + (row * PANEL_ROW_BYTES + tile.offset(0, column)) / 16);
}

// Keeps the compiler from moving its own uses of the fragment across this point.
template <int COLUMNS> __device__ void pin(Fragment<COLUMNS> &fragment) {
    fragment.for_each([](float &value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}

template <typename Element, int COLUMNS> __device__ void pin(Weights<Element, COLUMNS> &weights) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i++)
        asm volatile("" : "+r"(weights.squares[i / 4].words[i % 4])::"memory");
}

// Waits until at most RUNNING matmuls are left, the latest ones.
template <int RUNNING, typename... Results> __device__ void await(Results &...results) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
    (pin(results), ...);
}

// clang-format off
#define BLOCK(i) "+f"(sums.values[i][0]), "+f"(sums.values[i][1]), "+f"(sums.values[i][2]), "+f"(sums.values[i][3])
#define FOUR_BLOCKS(i) BLOCK(i), BLOCK(i + 1), BLOCK(i + 2), BLOCK(i + 3)
#define SUMS_32 FOUR_BLOCKS(0)
#define SUMS_64 SUMS_32, FOUR_BLOCKS(4)
#define SUMS_128 SUMS_64, FOUR_BLOCKS(8), FOUR_BLOCKS(12)
#define SUMS_160 SUMS_128, FOUR_BLOCKS(16)
#define SUMS_192 SUMS_160, FOUR_BLOCKS(20)
#define SUMS_224 SUMS_192, FOUR_BLOCKS(24)
#define SUMS_256 SUMS_224, FOUR_BLOCKS(28)
#define NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_64 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_128 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_160 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_192 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_224 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_256 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA_OF(type, columns, operands, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
                 " {" NAMES_##columns "}, " operands ";" : SUMS_##columns : __VA_ARGS__)
#define WGMMA(...) \
    do { \
        if constexpr (IS_BF16<Element>) WGMMA_OF("bf16", __VA_ARGS__); \
        else WGMMA_OF("f16", __VA_ARGS__); \
    } while (0)
// clang-format on

// The operands that follow the matrices: whether to add to the sums, two signs, and the transposes.
template <typename Element, bool ADD, bool TRANSPOSE_LEFT = false, bool TRANSPOSE_RIGHT = false, int COLUMNS>
__device__ void multiply_transposed(Fragment<COLUMNS> &sums, uint64_t left, uint64_t right) {
    static_assert(COLUMNS % 32 == 0 && COLUMNS != 96 && COLUMNS != 224 && COLUMNS <= 256);
#define WITH_COLUMNS(columns, operands)                                                                      \
    if constexpr (COLUMNS == columns)                                                                        \
    WGMMA(columns, operands, "l"(left), "l"(right), "n"((int)ADD), "n"((int)TRANSPOSE_LEFT),                 \
          "n"((int)TRANSPOSE_RIGHT))
    WITH_COLUMNS(32, "%16, %17, %18, 1, 1, %19, %20");
    WITH_COLUMNS(64, "%32, %33, %34, 1, 1, %35, %36");
    WITH_COLUMNS(128, "%64, %65, %66, 1, 1, %67, %68");
    WITH_COLUMNS(160, "%80, %81, %82, 1, 1, %83, %84");
    WITH_COLUMNS(192, "%96, %97, %98, 1, 1, %99, %100");
    WITH_COLUMNS(256, "%128, %129, %130, 1, 1, %131, %132");
#undef WITH_COLUMNS
}

template <typename Element, int COLUMNS>
__device__ void multiply_add(Fragment<COLUMNS> &sums, const uint32_t (&left)[4], uint64_t right) {
    if constexpr (COLUMNS == 64)
        WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(left[0]), "r"(left[1]), "r"(left[2]),
              "r"(left[3]), "l"(right));
    else if constexpr (COLUMNS == 256)
        WGMMA(256, "{%128, %129, %130, %131}, %132, 1, 1, 1, 1", "r"(left[0]), "r"(left[1]), "r"(left[2]),
              "r"(left[3]), "l"(right));
    else
        WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1", "r"(left[0]), "r"(left[1]), "r"(left[2]),
              "r"(left[3]), "l"(right));
}

// Starts scores = own other^T, for the 64 rows of `own` from first_row on. ADD makes it +=.
template <typename Element, bool ADD = false, int TILE_ROWS, int STEP_ROWS, int WIDTH>
__device__ void start_dot_rows(Fragment<STEP_ROWS> &scores, SharedTile<TILE_ROWS, WIDTH> own, int first_row,
                               SharedTile<STEP_ROWS, WIDTH> other) {
    own.address += first_row * PANEL_ROW_BYTES;
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    multiply_transposed<Element, ADD>(scores, describe(own, 0, 0), describe(other, 0, 0));
#pragma unroll
    for (int column = 16; column < WIDTH; column += 16)
        multiply_transposed<Element, true>(scores, describe(own, 0, column), describe(other, 0, column));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Starts sums = left^T right.
template <typename Element, int ROWS, int WIDTH>
__device__ void start_dot_columns(Fragment<WIDTH> &sums, SharedTile<ROWS, PANEL_COLUMNS> left,
                                  SharedTile<ROWS, WIDTH> right) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    multiply_transposed<Element, false, true, true>(sums, describe(left, 0, 0), describe(right, 0, 0));
#pragma unroll
    for (int row = 16; row < ROWS; row += 16)
        multiply_transposed<Element, true, true, true>(sums, describe(left, row, 0), describe(right, row, 0));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Starts sums += weights other.
template <typename Element, int STEP_ROWS, int WIDTH>
__device__ void start_adding_rows(Fragment<WIDTH> &sums, Weights<Element, STEP_ROWS> &weights,
                                  SharedTile<STEP_ROWS, WIDTH> other) {
    pin(sums);
    pin(weights);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int row = 0; row < STEP_ROWS; row += 16)
        multiply_add<Element>(sums, weights.squares[row / 16].words, describe(other, row, 0));
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

} // namespace sm90

#endif
