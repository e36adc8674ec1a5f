// Attention on Hopper's own instructions (sm_90a), for what the portable kernels take with no cap and no
// dropout.
#ifndef QLC_KERNELS_CUDA_ATTENTION_HOPPER_CUH
#define QLC_KERNELS_CUDA_ATTENTION_HOPPER_CUH

#include "kernels/attention_scratch.h"
#include "kernels/cuda/attention/problem.cuh"

namespace attention {

constexpr int HOPPER_HEAD_SIZE = 128;

// Rows must not overlap, which a stride of 0 makes them do.
const char *hopper_forward(Problem &problem, const Launch &launch);
const char *hopper_backward(Problem &problem, const Launch &launch);

// Backward with five matmuls in place of seven. The first says whether that can run and would be faster, and
// only then changes the problem.
bool arrange_one_pass(Problem &problem, const AttentionScratch &layout, char *scratch, const Launch &launch);
const char *hopper_one_pass(Problem &problem, const Launch &launch);

// For heads above HOPPER_HEAD_SIZE.
const char *hopper_wide_forward(Problem &problem, const Launch &launch);
const char *hopper_wide_backward(Problem &problem, const Launch &launch);

} // namespace attention

#endif
