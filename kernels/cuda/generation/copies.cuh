// Copies to shared memory in groups, so that later ones stay in flight while the oldest is used.
#ifndef QLC_KERNELS_CUDA_GENERATION_COPIES_CUH
#define QLC_KERNELS_CUDA_GENERATION_COPIES_CUH

#include "kernels/cuda/warp_matmuls.cuh"

namespace generation {

// As start_copy, of memory whose neighbours are needed soon.
DEVICE void start_streaming(uint32_t address, const void *from, bool present) {
    if constexpr (BEFORE_AMPERE)
        start_copy(address, from, present);
    else
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                     "r"(present ? CHUNK_BYTES : 0)
                     : "memory");
}

DEVICE void commit_copies() {
    if constexpr (!BEFORE_AMPERE)
        asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for this thread's groups, but the latest RUNNING.
template <int RUNNING> DEVICE void await_copies() {
    if constexpr (!BEFORE_AMPERE)
        asm volatile("cp.async.wait_group %0;" ::"n"(RUNNING) : "memory");
}

} // namespace generation

#endif
