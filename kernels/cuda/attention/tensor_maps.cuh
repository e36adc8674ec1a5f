// The inputs as the copy engine (TMA) sees them: [rows, heads, head size], read in boxes of one head,
// box_rows rows and one panel's columns. What lies past the head or the last row reads as zeros.
#ifndef QLC_KERNELS_CUDA_ATTENTION_TENSOR_MAPS_CUH
#define QLC_KERNELS_CUDA_ATTENTION_TENSOR_MAPS_CUH

#include <cuda.h>

#include "kernels/cuda/attention/problem.cuh"

namespace attention {

constexpr int BOX_ROWS = 64;

struct TensorMaps {
    CUtensorMap scored[SIDE_COUNT], weighed[SIDE_COUNT];
};

const char *make_tensor_maps(const Problem &problem, TensorMaps &maps, int box_rows = BOX_ROWS);

// Any matrix as rows of bytes, in swizzled boxes that are 32, 64 or 128 of them wide.
const char *make_byte_map(const Tensor &tensor, int box_rows, int box_bytes, CUtensorMap &map);

} // namespace attention

#endif
