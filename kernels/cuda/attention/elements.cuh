// Single values: elements of a tensor whose type is known only at run time, and sums across a warp.
#ifndef QLC_KERNELS_CUDA_ATTENTION_ELEMENTS_CUH
#define QLC_KERNELS_CUDA_ATTENTION_ELEMENTS_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/attention/problem.cuh"

namespace attention {

// Where a running maximum starts. It is finite so that a row with nothing visible yet gives no NaN.
constexpr float LOWEST_SCORE = -1e30f;

__device__ inline float read_element(const Tensor &tensor, int row, int column) {
    if (tensor.dtype == DTYPE_F32)
        return *element_at<float>(tensor, row, column);
    return tensor.dtype == DTYPE_BF16 ? (float)*element_at<nv_bfloat16>(tensor, row, column)
                                      : (float)*element_at<half>(tensor, row, column);
}

__device__ inline void write_element(const Tensor &tensor, int row, int column, float value) {
    if (tensor.dtype == DTYPE_F32)
        *element_at<float>(tensor, row, column) = value;
    else if (tensor.dtype == DTYPE_BF16)
        *element_at<nv_bfloat16>(tensor, row, column) = value;
    else
        *element_at<half>(tensor, row, column) = value;
}

// Both work on each aligned run of LANES lanes, and give all of them the result.
template <int LANES> __device__ float sum_over_lanes(float value) {
    for (int distance = 1; distance < LANES; distance *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int LANES> __device__ float max_over_lanes(float value) {
    for (int distance = 1; distance < LANES; distance *= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

} // namespace attention

#endif
