// Large matmuls on Hopper's own instructions. Each launches nothing, and leaves `done` false, where it does
// not suit the card or the operands.
#ifndef QLC_KERNELS_CUDA_DENSE_DENSE_CUH
#define QLC_KERNELS_CUDA_DENSE_DENSE_CUH

#include "kernels/cuda/launch.cuh"

namespace dense {

const char *try_matmul(const matmul_args &op, const Launch &launch, bool &done);

// The matmul has transpose_b and no addend, and its out is `gate` and then `up`. The gate's `a` may be
// absent.
const char *try_gated(const matmul_args &op, const gated_narrow_args &gate, const Launch &launch, bool &done);

} // namespace dense

#endif
