// Sums over whole rows, whose columns are divided among the blocks of a cluster. Each warp sends its terms to
// every block's shared memory, and each adds them up in the same order.
#ifndef QLC_KERNELS_CUDA_NARROW_EXCHANGE_CUH
#define QLC_KERNELS_CUDA_NARROW_EXCHANGE_CUH

#include "kernels/cuda/tensor_cores.cuh"

constexpr int MAX_CLUSTER_BLOCKS = 8, EXCHANGED_SUMS = 4;

// How many clusters run at once, or 0 if the card has none of that size. A cluster lies within a group of up
// to 18 processors. Cards of one kind differ in how many of those work, and results must not, so this counts
// on 16.
inline int resident_clusters(const Launch &launch, int blocks, int blocks_per_processor) {
    bool can = launch.capability >= HOPPER && blocks > 1 && blocks <= MAX_CLUSTER_BLOCKS;
    return can ? launch.processors / 18 * (16 * blocks_per_processor / blocks) : 0;
}

// All threads of the cluster take turns to send() and receive(). Two slots are enough: nobody receives a
// turn before all have sent it, and so have read the turn before.
template <class Shape> struct RowExchange {
    static constexpr int ROW_WARPS = Shape::WIDTH / PACK / WARP, MESSAGE_BYTES = 4 * EXCHANGED_SUMS;
    static constexpr int ROW_BYTES = MAX_CLUSTER_BLOCKS * ROW_WARPS * MESSAGE_BYTES;
    static constexpr int SLOT_BYTES = Shape::WARPS / ROW_WARPS * ROW_BYTES, BYTES = 2 * SLOT_BYTES + 128;

    uint32_t address, turn = 0;

    DEVICE void open() const {
        if (threadIdx.x < 2)
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                             barrier(threadIdx.x))
                         : "memory");
        __syncthreads();
        arrive();
    }

    // The cluster meets between open() and the first send(), and again before a block ends, since its
    // messages may be on their way.
    static DEVICE void arrive() {
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }

    static DEVICE void meet() {
        asm volatile("barrier.cluster.wait;" ::: "memory");
    }

    DEVICE void send(float (&sums)[EXCHANGED_SUMS]) const {
        int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
        auto halved = [&](float lower, float upper, int bit) { // each half of the lanes keeps one of the sums
            return (lane & bit ? upper : lower) + __shfl_xor_sync(ALL_LANES, lane & bit ? lower : upper, bit);
        };
        float sum =
            warp_reduce(halved(halved(sums[0], sums[2], 16), halved(sums[1], sums[3], 16), 8), Sum(), 8);
        UNROLLED for (int i = 0; i < EXCHANGED_SUMS; i++) sums[i] = __shfl_sync(ALL_LANES, sum, 8 * i);
        if (threadIdx.x == 0)
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier(turn)),
                         "r"(gridDim.x * Shape::WARPS * MESSAGE_BYTES)
                         : "memory");
        uint32_t place = messages() + (blockIdx.x * ROW_WARPS + warp % ROW_WARPS) * MESSAGE_BYTES;
        if (lane < (int)gridDim.x)
            asm volatile("{\n"
                         ".reg .b32 place, barrier;\n"
                         "mapa.shared::cluster.u32 place, %0, %2;\n"
                         "mapa.shared::cluster.u32 barrier, %1, %2;\n"
                         "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [place], {%3, %4, %5, "
                         "%6}, [barrier];\n"
                         "}" ::"r"(place),
                         "r"(barrier(turn)), "r"(lane), "f"(sums[0]), "f"(sums[1]), "f"(sums[2]), "f"(sums[3])
                         : "memory");
    }

    DEVICE void receive(float (&sums)[EXCHANGED_SUMS]) {
        for (uint32_t arrived = 0; !arrived;)
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, "
                         "1, 0, p; }"
                         : "=r"(arrived)
                         : "r"(barrier(turn)), "r"(turn / 2 % 2)
                         : "memory");
        float sum = 0;
        UNROLLED for (int first = 0; first < ROW_BYTES / 4; first += WARP) {
            unsigned i = first + threadIdx.x % WARP;
            sum += i < gridDim.x * ROW_WARPS * EXCHANGED_SUMS ? shared_at<float>(messages() + 4 * i) : 0;
        }
        UNROLLED for (int distance = EXCHANGED_SUMS; distance < WARP; distance *= 2) sum +=
            __shfl_xor_sync(ALL_LANES, sum, distance);
        UNROLLED for (int i = 0; i < EXCHANGED_SUMS; i++) sums[i] = __shfl_sync(ALL_LANES, sum, i);
        turn++;
    }

    DEVICE uint32_t barrier(uint32_t of_turn) const {
        return address + 2 * SLOT_BYTES + of_turn % 2 * 8;
    }

    // Of this turn, about this warp's rows.
    DEVICE uint32_t messages() const {
        return address + turn % 2 * SLOT_BYTES + threadIdx.x / WARP / ROW_WARPS * ROW_BYTES;
    }
};

#endif
