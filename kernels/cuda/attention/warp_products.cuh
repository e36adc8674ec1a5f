// Loads and matrix products of the portable kernels: cp.async, ldmatrix and mma.sync, from sm_80 on.
#ifndef QLC_KERNELS_CUDA_ATTENTION_WARP_PRODUCTS_CUH
#define QLC_KERNELS_CUDA_ATTENTION_WARP_PRODUCTS_CUH

#include "kernels/cuda/attention/shared_tile.cuh"

namespace attention {

// The whole block starts to copy `count` rows of a head. The rest of the tile becomes zeros.
template <int THREADS, int ROWS, int WIDTH>
__device__ void start_loading(SharedTile<ROWS, WIDTH> tile, const Tensor &tensor, int start, int count,
                              int head, int head_size) {
    constexpr int ROW_THREADS = PANEL_COLUMNS / CHUNK_COLUMNS, PASS_ROWS = THREADS / ROW_THREADS;
    int row = threadIdx.x / ROW_THREADS, column = threadIdx.x % ROW_THREADS * CHUNK_COLUMNS;
    if (PASS_ROWS > ROWS && row >= ROWS)
        return;
    const uint16_t *source = element_at<uint16_t>(tensor, start + row, head * head_size + column);
    uint32_t target = tile.address + tile.offset(row, column);
#pragma unroll
    for (int down = 0; down < ROWS; down += PASS_ROWS, source += PASS_ROWS * tensor.stride)
#pragma unroll
        for (int across = 0; across < WIDTH; across += PANEL_COLUMNS) {
            int bytes = row + down < count && column + across < head_size ? CHUNK_BYTES : 0;
            asm volatile(
                "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target + tile.offset(down, across)),
                "l"(source + across), "r"(bytes)
                : "memory");
        }
}

// Past this, all loads have landed and every warp is done with what it read before.
__device__ inline void finish_loading() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

enum class SquareUse { LEFT, RIGHT_TRANSPOSED, RIGHT };

// Reads the 16 x 16 square at (row, column) as an mma's left operand, or as the right operands of two.
template <SquareUse USE, int ROWS, int WIDTH>
__device__ void read_square(uint32_t (&words)[4], SharedTile<ROWS, WIDTH> tile, int row, int column) {
    int lane = threadIdx.x % WARP;
    uint32_t own = USE == SquareUse::RIGHT_TRANSPOSED ? tile.offset(lane % 8 + lane / 16 * 8, lane & 8)
                                                      : tile.offset(lane % 16, lane / 16 * 8);
    // Split this way, all of a lane's addresses are four registers plus constants.
    int inside = column % PANEL_COLUMNS;
    uint32_t address = tile.address + (own ^ tile.offset(0, inside)) + row * PANEL_ROW_BYTES +
                       tile.offset(0, column - inside);
    if constexpr (USE == SquareUse::RIGHT)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(address));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "r"(address));
}

#define MMA(type)                                                                                            \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                       \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                             \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[2 * i]), "r"(right[2 * i + 1]))

// Adds the product of two squares to 16 columns of a fragment.
template <typename Element, int COLUMNS>
__device__ void multiply_squares(Fragment<COLUMNS> &sums, int column, const uint32_t (&left)[4],
                                 const uint32_t (&right)[4]) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float(&sum)[4] = sums.values[column / 8 + i];
        if constexpr (IS_BF16<Element>)
            MMA("bf16");
        else
            MMA("f16");
    }
}
#undef MMA

// scores += own other^T, for the COUNT fragments of `own` from first_row on.
template <typename Element, int COUNT, int TILE_ROWS, int STEP_ROWS, int WIDTH>
__device__ void dot_rows(Fragment<STEP_ROWS> *scores, SharedTile<TILE_ROWS, WIDTH> own, int first_row,
                         SharedTile<STEP_ROWS, WIDTH> other) {
#pragma unroll
    for (int column = 0; column < WIDTH; column += 16) {
        uint32_t left[COUNT][4], right[4];
#pragma unroll
        for (int f = 0; f < COUNT; f++)
            read_square<SquareUse::LEFT>(left[f], own, first_row + f * FRAGMENT_ROWS, column);
#pragma unroll
        for (int row = 0; row < STEP_ROWS; row += 16) {
            read_square<SquareUse::RIGHT_TRANSPOSED>(right, other, row, column);
#pragma unroll
            for (int f = 0; f < COUNT; f++)
                multiply_squares<Element>(scores[f], row, left[f], right);
        }
    }
}

// sums += weights other, for COUNT fragments and the COLUMNS of `other` from first_column (a panel's) on.
template <typename Element, int COUNT, int COLUMNS, int STEP_ROWS, int WIDTH>
__device__ void add_weighted_rows(Fragment<COLUMNS> *sums, const Fragment<STEP_ROWS> *weights,
                                  SharedTile<STEP_ROWS, WIDTH> other, int first_column) {
    Weights<Element, STEP_ROWS> left[COUNT];
#pragma unroll
    for (int f = 0; f < COUNT; f++)
        left[f].pack(weights[f]);
    other.address += other.offset(0, first_column);
#pragma unroll
    for (int row = 0; row < STEP_ROWS; row += 16)
#pragma unroll
        for (int column = 0; column < COLUMNS; column += 16) {
            uint32_t right[4];
            read_square<SquareUse::RIGHT>(right, other, row, column);
#pragma unroll
            for (int f = 0; f < COUNT; f++)
                multiply_squares<Element>(sums[f], column, left[f].squares[row / 16].words, right);
        }
}

} // namespace attention

#endif
