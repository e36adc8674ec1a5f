// matmul_nf4 on Hopper's own instructions (sm_90a).
#ifndef QLC_KERNELS_CUDA_MATMUL_NF4_HOPPER_CUH
#define QLC_KERNELS_CUDA_MATMUL_NF4_HOPPER_CUH

#include "kernels/cuda/launch.cuh"

namespace nf4_matmul {

bool hopper_takes(const matmul_nf4_args &op, const Launch &launch);
const char *hopper_multiply(const matmul_nf4_args &op, const Launch &launch);

} // namespace nf4_matmul

#endif
