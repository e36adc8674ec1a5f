// The state that matmul keeps for a device: cuBLASLt's handle and the algorithms it has chosen.
#ifndef QLC_KERNELS_CUDA_MATMUL_CUH
#define QLC_KERNELS_CUDA_MATMUL_CUH

#include "kernels/cuda/launch.cuh"

// `library` needs matmul_close even if this fails.
const char *matmul_open(MatmulLibrary **library);
void matmul_close(MatmulLibrary *library);

#endif
