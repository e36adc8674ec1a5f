// Copies to shared memory of what is read once, from end to end.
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

} // namespace generation

#endif
