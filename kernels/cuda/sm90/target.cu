// The host learns which target was loaded from a kernel whose launch bound depends on it.
#include "kernels/cuda/sm90/target.cuh"

namespace sm90 {
namespace {

constexpr int THREADS_IF_COMPILED = 64;

__global__ void __launch_bounds__(COMPILED ? THREADS_IF_COMPILED : 1) witness() {}

bool has_code() {
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, witness) == cudaSuccess &&
           attributes.maxThreadsPerBlock == THREADS_IF_COMPILED;
}

} // namespace

bool available(const Launch &launch) {
    if (launch.capability != HOPPER)
        return false;
    static const bool built = has_code();
    return built;
}

} // namespace sm90
