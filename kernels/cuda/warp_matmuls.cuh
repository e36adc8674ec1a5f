// Loads into shared tiles, and matmuls with them on any tensor cores. Before sm_80 loads are synchronous.
#ifndef QLC_KERNELS_CUDA_WARP_MATMULS_CUH
#define QLC_KERNELS_CUDA_WARP_MATMULS_CUH

#include "kernels/cuda/fragments.cuh"
#include "kernels/cuda/shared_tile.cuh"

// Of 16 bytes, or of zeros.
DEVICE void start_copy(uint32_t address, const void *from, bool present) {
    if constexpr (BEFORE_AMPERE)
        copy_to_shared<uint4>(address, from, present);
    else
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                     "r"(present ? CHUNK_BYTES : 0)
                     : "memory");
}

// Copies are committed in groups, so that later ones stay in flight while the oldest is used.
DEVICE void commit_copies() {
    if constexpr (!BEFORE_AMPERE)
        asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for this thread's groups, but the latest RUNNING.
template <int RUNNING> DEVICE void await_copies() {
    if constexpr (!BEFORE_AMPERE)
        asm volatile("cp.async.wait_group %0;" ::"n"(RUNNING) : "memory");
}

// The whole block starts to copy `count` rows of a head. The rest of the tile becomes zeros.
template <int THREADS, int ROWS, int WIDTH>
__device__ void start_loading(SharedTile<ROWS, WIDTH> tile, const Tensor &tensor, int start, int count,
                              int head, int head_size) {
    constexpr int ROW_THREADS = PANEL_COLUMNS / CHUNK_COLUMNS, PASS_ROWS = THREADS / ROW_THREADS;
    int row = threadIdx.x / ROW_THREADS, column = threadIdx.x % ROW_THREADS * CHUNK_COLUMNS;
    if (PASS_ROWS > ROWS && row >= ROWS)
        return;
    const uint16_t *source =
        (const uint16_t *)tensor.data + (start + row) * tensor.stride + head * head_size + column;
    uint32_t target = tile.address + tile.offset(row, column);
#pragma unroll
    for (int down = 0; down < ROWS; down += PASS_ROWS, source += PASS_ROWS * tensor.stride)
#pragma unroll
        for (int across = 0; across < WIDTH; across += PANEL_COLUMNS) {
            bool present = row + down < count && column + across < head_size;
            start_copy(target + tile.offset(down, across), source + across, present);
        }
}

// Past this, all loads have landed and every warp is done with what it read before.
__device__ inline void finish_loading() {
    if constexpr (!BEFORE_AMPERE)
        asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

template <int ROWS, int WIDTH>
__device__ auto square_addresses(SharedTile<ROWS, WIDTH> tile, int top, int left) {
    // Split this way, a lane's addresses are a few registers plus constants.
    int inside = left % PANEL_COLUMNS;
    return [=](int row, int column) {
        return tile.address + (tile.offset(row, column) ^ tile.offset(0, inside)) + top * PANEL_ROW_BYTES +
               tile.offset(0, left - inside);
    };
}

template <SquareUse USE, int ROWS, int WIDTH>
__device__ Square<USE> square_at(SharedTile<ROWS, WIDTH> tile, int top, int left) {
    return read_square<USE>(square_addresses(tile, top, left));
}

// scores += own other^T, for the COUNT fragments of `own` from first_row on.
template <typename Element, int COUNT, int TILE_ROWS, int STEP_ROWS, int WIDTH>
__device__ void dot_rows(Fragment<STEP_ROWS> *scores, SharedTile<TILE_ROWS, WIDTH> own, int first_row,
                         SharedTile<STEP_ROWS, WIDTH> other) {
#pragma unroll
    for (int column = 0; column < WIDTH; column += 16) {
        Square<SquareUse::LEFT> left[COUNT];
#pragma unroll
        for (int f = 0; f < COUNT; f++)
            left[f] = square_at<SquareUse::LEFT>(own, first_row + f * FRAGMENT_ROWS, column);
#pragma unroll
        for (int row = 0; row < STEP_ROWS; row += 16) {
            auto right = square_at<SquareUse::RIGHT_TRANSPOSED>(other, row, column);
#pragma unroll
            for (int f = 0; f < COUNT; f++)
                multiply_squares<Element>(scores[f].values[row / 8], scores[f].values[row / 8 + 1], left[f],
                                          right);
        }
    }
}

// sums += weights other, for COUNT fragments and the COLUMNS of `other` from first_column (a panel's) on.
template <typename Element, int COUNT, int COLUMNS, int STEP_ROWS, int WIDTH>
__device__ void add_weighted_rows(Fragment<COLUMNS> *sums, const Fragment<STEP_ROWS> *weights,
                                  SharedTile<STEP_ROWS, WIDTH> other, int first_column) {
    Weights<Element, STEP_ROWS> rounded[COUNT];
#pragma unroll
    for (int f = 0; f < COUNT; f++)
        rounded[f].pack(weights[f]);
    other.address += other.offset(0, first_column);
#pragma unroll
    for (int row = 0; row < STEP_ROWS; row += 16) {
        Square<SquareUse::LEFT> left[COUNT];
#pragma unroll
        for (int f = 0; f < COUNT; f++)
            left[f] = left_square(rounded[f].squares[row / 16].words);
#pragma unroll
        for (int column = 0; column < COLUMNS; column += 16) {
            auto right = square_at<SquareUse::RIGHT>(other, row, column);
#pragma unroll
            for (int f = 0; f < COUNT; f++)
                multiply_squares<Element>(sums[f].values[column / 8], sums[f].values[column / 8 + 1], left[f],
                                          right);
        }
    }
}

#endif
