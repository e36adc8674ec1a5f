// Only sm_90a has the instructions of this folder. For other targets, the kernels that use them are empty.
#ifndef QLC_KERNELS_CUDA_SM90_TARGET_CUH
#define QLC_KERNELS_CUDA_SM90_TARGET_CUH

#include "kernels/cuda/launch.cuh"

#if defined __CUDA_ARCH__ && __CUDA_ARCH__ < 900
#define IN_CLUSTERS(blocks)
#else
#define IN_CLUSTERS(blocks) __cluster_dims__(blocks)
#endif

namespace sm90 {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool COMPILED = true;
#else
constexpr bool COMPILED = false;
#endif

// Whether the card is a Hopper and this build has sm_90a code for it.
bool available(const Launch &launch);

} // namespace sm90

#endif
