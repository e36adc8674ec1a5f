// How a block's shares of dq reach their fp32 sums in memory, when backward takes one pass. The adder warps
// take the steps in rotation. Each waits for the tile's turn at the sum, and has the copy engine add the
// share. The first tile of keys stores instead, and the last fetches the sum, so that a reading warpgroup can
// write dq.
#ifndef QLC_KERNELS_CUDA_ATTENTION_SHARES_CUH
#define QLC_KERNELS_CUDA_ATTENTION_SHARES_CUH

#include "kernels/attention_scratch.h"
#include "kernels/cuda/attention/pipeline.cuh"

namespace attention::hopper {

static_assert(QUERY_STEP_ROWS == ATTENTION_SUM_ROWS && QUERY_STEP_ROWS == GROUP_ROWS);

constexpr int GROUP_WARPS = GROUP_THREADS / WARP;
constexpr int ADDERS = GROUP_WARPS - 1; // a share can take more than two steps to arrive

using Slopes = SharedTile<TILE_ROWS, QUERY_STEP_ROWS>; // the scores' gradient, with a row for each key

// The rows of dq that a share completes, if any.
struct alignas(16) Completed {
    int start, rows, head;
    int fetched; // whether other tiles came before, whose sum then lies in the share's place
};

// The one place for a share passes from an adder to a warpgroup and back, and then to the next adder.
// So steps end in order, and no barrier gets two phases ahead of its waiter.
struct Handover {
    Barrier vacated, granted, used;
    Completed completed;
};

template <int WIDTH> struct ShareTiles {
    char slope_bytes[READING_GROUPS][Slopes::BYTES]; // by the warpgroup that makes the step's share
    float4 share[WIDTH / 8][GROUP_THREADS]; // as the fragments lie in registers, and so in memory too
};

template <int WIDTH> struct OnePass : ShareTiles<WIDTH>, Pipeline<WIDTH, 2, 3> {
    static constexpr bool DIVIDED = true;

    Barrier slopes_written[READING_GROUPS], slopes_read[READING_GROUPS];
    Handover handovers[ADDERS];

    __device__ Slopes slopes(int maker) const {
        return {shared_address(this->slope_bytes[maker])};
    }

    __device__ void initialize_barriers() {
        if (threadIdx.x == 0) {
            for (int maker = 0; maker < READING_GROUPS; maker++) {
                slopes_written[maker].initialize(READING_GROUPS * GROUP_WARPS);
                slopes_read[maker].initialize(GROUP_WARPS);
            }
            for (Handover &handover : handovers) {
                handover.vacated.initialize(1);
                handover.granted.initialize(1);
                handover.used.initialize(GROUP_WARPS);
            }
            publish_to_engines();
        }
        __syncthreads();
    }
};

// Of a barrier that has a phase for one step in EVERY. A block numbers its steps across all its jobs.
template <int EVERY> __device__ int parity_of(unsigned step) {
    return step / EVERY % 2;
}

// How many tiles of keys come before this one, for the queries that it meets.
__device__ inline int turn_of(const Problem &problem, const Tile &tile) {
    int turn = (tile.start - segment_at(problem, tile.segment).key_start) / TILE_ROWS;
#pragma unroll 1
    for (int index = tile.segment; (index = segment_at(problem, index).parent) >= 0;)
        turn += (segment_at(problem, index).key_length + TILE_ROWS - 1) / TILE_ROWS;
    return turn;
}

__device__ inline void wait_until(const int *counter, int turn) {
    for (int seen = -1; !__all_sync(ALL_LANES, seen == turn);)
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
}

// The wait for the copy engine is not enough: without the release, other blocks have read stale sums.
__device__ inline void announce(int *counter, int turn) {
    asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(counter), "r"(turn) : "memory");
}

// Between a fragment and its place in memory, where a thread's values lie `stride` apart in fours.
template <int WIDTH> __device__ void write_to(float4 *place, int stride, const Fragment<WIDTH> &fragment) {
#pragma unroll
    for (int i = 0; i < WIDTH / 8; i++) {
        const float *values = fragment.values[i];
        place[i * stride] = {values[0], values[1], values[2], values[3]};
    }
}

template <int WIDTH> __device__ void add_from(const float4 *place, int stride, Fragment<WIDTH> &fragment) {
#pragma unroll
    for (int i = 0; i < WIDTH / 8; i++) {
        float4 sum = place[i * stride];
        float *values = fragment.values[i];
        values[0] += sum.x, values[1] += sum.y, values[2] += sum.z, values[3] += sum.w;
    }
}

template <int WIDTH> class Adder {
    static constexpr int BYTES = sizeof(ShareTiles<WIDTH>::share);

  public:
    __device__ Adder(const Problem &problem, OnePass<WIDTH> &memory, int number)
        : problem(problem), memory(memory), number(number) {}

    __device__ void follow_jobs() {
        for (int parity = 0;; parity ^= 1) {
            memory.job_ring.filled[0].wait(parity);
            Job job = memory.jobs[0];
            memory.job_ring.released[0].arrive();
            if (job.steps < 0)
                return;
            int turn = turn_of(problem, job.tile);
            Walk<KEYS> walk(problem, job, QUERY_STEP_ROWS);
            for (int i = 0; i < job.steps; i++, steps++) {
                Step step = walk.next();
                if (steps % ADDERS == number)
                    add_share(step, turn,
                              step.segment == job.tile.segment && step.mask.hides_all(TILE_ROWS, TILE_ROWS));
            }
        }
    }

  private:
    __device__ void add_share(const Step &step, int turn, bool last) {
        Handover &handover = memory.handovers[number];
        int sum = (step.start / QUERY_STEP_ROWS + step.segment) * problem.sides[QUERIES].heads + step.head;
        bool fetched = last && turn > 0;
        if (fetched)
            wait_for_turn(sum, turn);
        // The first step finds the place vacant.
        handover.vacated.wait(parity_of<ADDERS>(steps) ^ (number == 0));
        if (elected())
            handover.completed = {step.start, last ? step.mask.columns : 0, step.head, fetched};
        handover.granted.announce(fetched ? BYTES : 0);
        if (fetched)
            start_fetching(sum, handover.granted);
        if (!last && turn > 0)
            wait_for_turn(sum, turn);
        handover.used.wait(parity_of<ADDERS>(steps));
        if (!last)
            send(sum, turn > 0);
        memory.handovers[(number + 1) % ADDERS].vacated.arrive_as_warp();
        if (!last)
            end_turn(sum, turn);
    }

    __device__ uint32_t share() const {
        return shared_address(memory.share);
    }

    __device__ char *sum_at(int sum) const {
        return problem.sums.data[QUERIES] + (int64_t)sum * BYTES;
    }

    __device__ void wait_for_turn(int sum, int turn) const {
        wait_until(problem.sums.turns[QUERIES] + sum, turn);
        asm volatile("fence.proxy.async.global;" ::: "memory");
    }

    __device__ void start_fetching(int sum, Barrier &filled) const {
        if (elected())
            asm volatile(
                "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
                    "r"(share()),
                "l"(sum_at(sum)), "n"(BYTES), "r"(filled.address())
                : "memory");
    }

    // Returns once the share has been read.
    __device__ void send(int sum, bool add) const {
        if (!elected())
            return;
        if (add)
            asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                             sum_at(sum)),
                         "r"(share()), "n"(BYTES)
                         : "memory");
        else
            asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(sum_at(sum)),
                         "r"(share()), "n"(BYTES)
                         : "memory");
        asm volatile("cp.async.bulk.commit_group;\n"
                     "cp.async.bulk.wait_group.read 0;" ::
                         : "memory");
    }

    __device__ void end_turn(int sum, int turn) const {
        if (!elected())
            return;
        asm volatile("cp.async.bulk.wait_group 0;\n"
                     "fence.proxy.async.global;" ::
                         : "memory");
        announce(problem.sums.turns[QUERIES] + sum, turn + 1);
    }

    const Problem &problem;
    OnePass<WIDTH> &memory;
    const int number;
    unsigned steps = 0;
};

} // namespace attention::hopper

#endif
