// The delta rule for segments that are each one token, with a cache whose rows are aligned.
#ifndef QLC_KERNELS_CUDA_RECURRENT_ONE_TOKEN_CUH
#define QLC_KERNELS_CUDA_RECURRENT_ONE_TOKEN_CUH

#include "kernels/cuda/launch.cuh"
#include "kernels/recurrent/delta_rule.h"

const char *delta_one_token(const Delta &delta, const Launch &launch);

#endif
