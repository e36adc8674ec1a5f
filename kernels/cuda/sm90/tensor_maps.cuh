// Matrices as the copy engine (TMA) sees them. What lies past a map's sizes reads as zeros.
#ifndef QLC_KERNELS_CUDA_SM90_TENSOR_MAPS_CUH
#define QLC_KERNELS_CUDA_SM90_TENSOR_MAPS_CUH

#include <cuda.h>

#include "kernels/cuda/launch.cuh"

namespace sm90 {

// Any matrix as rows of bytes, in swizzled boxes that are 32, 64 or 128 of them wide.
const char *make_byte_map(const Tensor &tensor, int box_rows, int box_bytes, CUtensorMap &map);

// 16-bit floats as [rows, heads, head size], in boxes of one head and one panel's columns.
const char *make_head_map(const Tensor &tensor, int head_size, int box_rows, CUtensorMap &map);

} // namespace sm90

#endif
