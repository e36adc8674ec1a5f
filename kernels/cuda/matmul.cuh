// The state that matmul keeps for a device: cuBLASLt's handle and the algorithms it has chosen.
#ifndef QLC_KERNELS_CUDA_MATMUL_CUH
#define QLC_KERNELS_CUDA_MATMUL_CUH

#include "kernels/cuda/launch.cuh"

// `library` needs matmul_close even if this fails.
const char *matmul_open(MatmulLibrary **library);
void matmul_close(MatmulLibrary *library);

// For those with a long side and a narrow one. `done` stays false if it launches nothing.
const char *try_narrow_matmul(const matmul_args &op, const Launch &launch, bool &done);

#endif
