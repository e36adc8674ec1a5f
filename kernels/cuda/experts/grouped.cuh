// What the grouped matmuls share. Each has a kernel for tensor cores, and a plain one for fp32 and for rows
// that are not whole, aligned packs.
#ifndef QLC_KERNELS_CUDA_EXPERTS_GROUPED_CUH
#define QLC_KERNELS_CUDA_EXPERTS_GROUPED_CUH

#include "kernels/cuda/warp_matmuls.cuh"
#include "kernels/experts.h"

// Where the routed rows lie in a matrix: at their indices, if there are any.
struct RoutedRows {
    View<int32_t> indices;
    int available;

    RoutedRows(const Tensor &indices, const Tensor &matrix)
        : indices(view<int32_t>(indices)), available((int)matrix.rows) {}

    // Negative for a row of zeros.
    DEVICE int operator()(int row) const {
        int index = indices.columns > 0 ? indices.at(row) : row;
        return index < available ? index : -1;
    }
};

inline bool is_in_packs(const Tensor &tensor) {
    return rows_aligned(tensor) && tensor.columns % PACK == 0;
}

// The last expert whose entry of the ascending `starts` is at most `place`.
DEVICE int expert_of(const int32_t *starts, int experts, int place) {
    int low = 0, high = experts - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if (starts[middle + 1] <= place)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

// THREADS threads copy a panel in passes. In each, a thread has one chunk, of row panel_row(pass).
constexpr int ROW_CHUNKS = PANEL_COLUMNS / CHUNK_COLUMNS;

template <int THREADS> DEVICE int panel_row(int pass) {
    return pass * (THREADS / ROW_CHUNKS) + threadIdx.x % THREADS / ROW_CHUNKS;
}

// row_of(pass) is the matrix's row for this thread, or negative for zeros. So are columns past its last.
// Rows from `wanted` on may keep what they held.
template <int ROWS, int THREADS, class T, class RowOf>
DEVICE void start_panel(uint32_t address, const View<T> &matrix, int first_column, RowOf row_of,
                        int wanted = ROWS) {
    int column = threadIdx.x % ROW_CHUNKS * CHUNK_COLUMNS;
    bool inside = first_column + column < matrix.columns;
    const T *source = matrix.data + (inside ? first_column + column : 0);
    _Pragma("unroll 4") for (int pass = 0; pass * (THREADS / ROW_CHUNKS) < wanted; pass++) {
        int row = row_of(pass);
        start_copy(address + SharedTile<ROWS, PANEL_COLUMNS>::offset(panel_row<THREADS>(pass), column),
                   source + (uint64_t)(uint32_t)max(row, 0) * (uint32_t)matrix.stride, inside && row >= 0);
    }
}

// The portable kernels' steps each fill a slot of shared memory, some steps before they are multiplied.
__host__ __device__ constexpr int slots_for(int capability) {
    return capability < AMPERE ? 2 : 3;
}

namespace experts {

bool hopper_matmul_takes(const grouped_matmul_args &op, const Launch &launch);
const char *hopper_matmul(const grouped_matmul_args &op, const Launch &launch);
bool tiled_matmul_takes(const grouped_matmul_args &op, const Launch &launch);
const char *tiled_matmul(const grouped_matmul_args &op, const Launch &launch);

} // namespace experts

#endif
