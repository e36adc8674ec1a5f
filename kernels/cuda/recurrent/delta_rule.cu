// The two ops of the delta rule: in chunks where tensor cores can take the operands, and else token by token.
#include "kernels/cuda/recurrent/chunks.cuh"
#include "kernels/cuda/recurrent/one_token.cuh"

namespace {

#define LANE ((int)threadIdx.x)
#define LANES MAX_STATE_SIZE
#define BARRIER() __syncthreads()
#define IN_ANY_ORDER
#define STEP __device__

template <class Use> DEVICE auto with_element(const Tensor *t, int64_t row, int column, Use use) {
    return t->dtype == DTYPE_F32    ? use(*chunked::corner_of<float>(*t, row, column))
           : t->dtype == DTYPE_BF16 ? use(*chunked::corner_of<bf16>(*t, row, column))
                                    : use(*chunked::corner_of<f16>(*t, row, column));
}

DEVICE float value_at(const Tensor *t, int64_t row, int column) {
    return with_element(t, row, column, [](auto element) { return (float)element; });
}

DEVICE void set_value(const Tensor *t, int64_t row, int column, float value) {
    with_element(t, row, column, [&](auto &element) { element = value; });
}

#include "kernels/recurrent/delta_steps.h"

__global__ void __launch_bounds__(LANES) stepwise_kernel(const __grid_constant__ Delta delta) {
    __shared__ Vectors vectors;
    int key_heads = delta.heads / delta.group;
    run_tree(&delta, &vectors, blockIdx.x / key_heads, blockIdx.x % key_heads);
}

const char *run(const Delta &delta, const Launch &launch) {
    if (delta.qkv.rows == 0 || delta.segments.rows == 0)
        return nullptr;
    if (delta.cache.columns && delta.qkv.rows == delta.segments.rows && rows_aligned(delta.cache))
        return delta_one_token(delta, launch);
    if (!has_tensor_cores_for(delta.qkv.dtype, launch) || !rows_aligned(delta.qkv) ||
        !rows_aligned(delta.values) || !rows_aligned(delta.dqkv)) {
        stepwise_kernel<<<delta.segments.rows *(delta.heads / delta.group), LANES, 0, launch.stream>>>(delta);
        return nullptr;
    }
    TRY(chunked::prepare(delta, launch));
    TRY(chunked::scan(delta, launch));
    return delta.backward ? chunked::gather(delta, launch) : nullptr;
}

} // namespace

const char *cuda_delta_rule(const delta_rule_args &op, const Launch &launch) {
    return run(delta_of(&op), launch);
}

const char *cuda_delta_rule_backward(const delta_rule_backward_args &op, const Launch &launch) {
    return run(delta_backward_of(&op), launch);
}
