// A token is hundreds of short kernels, so each starts before the one ahead of it has ended.
#ifndef QLC_KERNELS_CUDA_GENERATION_OVERLAP_CUH
#define QLC_KERNELS_CUDA_GENERATION_OVERLAP_CUH

#include "kernels/cuda/grid.cuh"

// Packs of f32 that one kernel leaves for the next. Their halves lie apart, so that each of a warp's stores
// fills whole sectors.
struct Partials {
    float4 *halves;
    int packs; // in a term

    DEVICE void store(int term, int pack, const Floats &sums) const {
        halves[2 * term * packs + pack] = {sums[0], sums[1], sums[2], sums[3]};
        halves[(2 * term + 1) * packs + pack] = {sums[4], sums[5], sums[6], sums[7]};
    }

    DEVICE Floats load(int term, int pack) const {
        float4 low = halves[2 * term * packs + pack], high = halves[(2 * term + 1) * packs + pack];
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
};

template <auto KERNEL, class Problem>
const char *launch_overlapping(const Launch &launch, dim3 grid, int threads, int shared_bytes,
                               const Problem &problem) {
    static thread_local int allowed_bytes = -1, allowed_device = -1; // asking costs as much as launching
    int device;
    CUDA_TRY(cudaGetDevice(&device));
    if (shared_bytes > allowed_bytes || device != allowed_device) {
        CUDA_TRY(cudaFuncSetAttribute(KERNEL, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
        // Kernels share a processor only if they divide its cache alike.
        CUDA_TRY(cudaFuncSetAttribute(KERNEL, cudaFuncAttributePreferredSharedMemoryCarveout,
                                      cudaSharedmemCarveoutMaxShared));
        allowed_bytes = shared_bytes, allowed_device = device;
    }
    return launch_early(launch, KERNEL, {grid, dim3(threads), shared_bytes}, problem);
}

#endif
