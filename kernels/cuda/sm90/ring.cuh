// A ring of shared-memory slots that one warp fills and other warps read, ordered by mbarriers (sm_90).
#ifndef QLC_KERNELS_CUDA_SM90_RING_CUH
#define QLC_KERNELS_CUDA_SM90_RING_CUH

#include "kernels/cuda/tensor_cores.cuh"

namespace sm90 {

// True in one lane of the warp, always the same. All lanes must call it.
__device__ inline bool elected() {
    uint32_t chosen;
    asm volatile("{\n"
                 ".reg .pred chosen;\n"
                 "elect.sync _|chosen, 0xFFFFFFFF;\n"
                 "selp.u32 %0, 1, 0, chosen;\n"
                 "}"
                 : "=r"(chosen));
    return chosen;
}

// Lets the copy engine and wgmma see what this thread has written to shared memory.
__device__ inline void publish_to_engines() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

class Barrier {
  public:
    __device__ void initialize(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    }

    // One arrival for the whole warp. The phase then also waits for `bytes` from the copy engine.
    __device__ void announce(int bytes) {
        __syncwarp();
        if (elected())
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                         : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
    }

    __device__ void arrive_as_warp() {
        __syncwarp();
        if (elected())
            arrive();
    }

    // At the same barrier of one of the cluster's blocks.
    __device__ void arrive_in(int block) {
        asm volatile("{\n"
                     ".reg .b32 theirs;\n"
                     "mapa.shared::cluster.u32 theirs, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [theirs];\n"
                     "}" ::"r"(address()),
                     "r"(block)
                     : "memory");
    }

    // Makes the phase wait for this thread's cp.async copies too. It must come before `announce`.
    __device__ void include_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
    }

    // A new barrier counts as having just ended a phase of parity 1.
    __device__ void wait(int parity) {
        asm volatile("{\n"
                     ".reg .pred ended;\n"
                     "retry: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
                     "@!ended bra retry;\n"
                     "}" ::"r"(address()),
                     "r"(parity)
                     : "memory");
    }

    __device__ uint32_t address() const {
        return shared_address(&state);
    }

  private:
    uint64_t state;
};

template <int SLOTS> struct Ring {
    Barrier filled[SLOTS], released[SLOTS];

    __device__ void initialize(int reading_threads) {
        for (int slot = 0; slot < SLOTS; slot++) {
            filled[slot].initialize(1);
            released[slot].initialize(reading_threads);
        }
        publish_to_engines();
    }
};

// One warp's place in a ring. Both waits give the next slot.
template <int SLOTS> class Cursor {
  public:
    __device__ int wait_until_released(Ring<SLOTS> &ring) {
        ring.released[slot].wait(lap ^ 1);
        return advance();
    }
    __device__ int wait_until_filled(Ring<SLOTS> &ring) {
        ring.filled[slot].wait(lap);
        return advance();
    }

  private:
    __device__ int advance() {
        int current = slot;
        bool wraps = slot == SLOTS - 1;
        slot = wraps ? 0 : slot + 1;
        lap ^= wraps;
        return current;
    }

    int slot = 0, lap = 0;
};

} // namespace sm90

#endif
