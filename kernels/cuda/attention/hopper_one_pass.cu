// Attention's backward on Hopper in one pass, over tiles of keys. Each step also makes the tile's share of dq
// for its queries, and the tiles add their shares to fp32 sums in memory, in the order of their keys.
//
// The two warpgroups take turns at a step's share, one step late, so that neither waits for the other's part
// of the scores' gradient.
//
// Without a window an earlier tile has no fewer steps, so it is drawn first. A job thus waits only for jobs
// that were drawn before it, and any number of resident blocks will do.
#include "kernels/cuda/attention/group_matmuls.cuh"
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/attention/shares.cuh"

namespace attention {
namespace {

using namespace hopper;

template <typename Element, int WIDTH> class Worker : ReadingEnd<OnePass<WIDTH>> {
    using End = ReadingEnd<OnePass<WIDTH>>;
    using End::group_row, End::job, End::memory, End::own, End::warp_row;
    using StepWeights = Weights<Element, QUERY_STEP_ROWS>;

  public:
    using End::next_job;

    __device__ Worker(const Problem &problem, OnePass<WIDTH> &memory) : End(memory), problem(problem) {}

    __device__ void run_job() {
        Fragment<WIDTH> dk = {}, dv = {};
        for (int i = 0; i < job.steps; i++, steps++) {
            run_step(dk, dv);
            if (i > 0 && makes_last_share())
                make_last_share();
        }
        if (job.steps > 0 && makes_last_share())
            make_last_share();
        End::release_own();
        if (problem.sums.parts == 1 || join_parts(dk, dv))
            store_gradients<KEYS, Element>(problem, {job.tile, job.head / problem.sums.parts}, {warp_row, 0},
                                           dk, dv);
        __syncwarp(); // or ptxas assumes divergence, and keeps the descriptors out of uniform registers
    }

  private:
    __device__ void run_step(Fragment<WIDTH> &dk, Fragment<WIDTH> &dv) {
        Fragment<QUERY_STEP_ROWS> scores, slopes;
        StepWeights dv_weights, dk_weights;
        int slot = End::next_slot();
        Mask mask = memory.masks[slot];
        if (group_row >= job.tile.rows || mask.hides_all(group_row, GROUP_ROWS)) {
            End::release(slot);
            write_slopes({});
            publish_slopes();
            return;
        }
        auto q = memory.half(slot, 0), dout = memory.half(slot, 1);
        start_dot_rows<Element>(scores, own(0), group_row, q);
        start_dot_rows<Element>(slopes, own(1), group_row, dout);
        await<1>(scores);
        to_probabilities(scores, memory.statistics[slot], problem.scale_log2, mask, warp_row);
        dv_weights.pack(scores);
        start_adding_rows(dv, dv_weights, dout);
        await<1>(slopes);
        to_score_slopes(slopes, scores, memory.statistics[slot]);
        dk_weights.pack(slopes);
        write_slopes(dk_weights);
        start_adding_rows(dk, dk_weights, q);
        publish_slopes();
        await<0>(dk, dv, dk_weights, dv_weights);
        End::release(slot);
    }

    // Adds the sums of the parts before this one. Says whether it is the last, or else leaves them for the
    // next.
    __device__ bool join_parts(Fragment<WIDTH> &dk, Fragment<WIDTH> &dv) const {
        int parts = problem.sums.parts, part = job.head % parts;
        int tile =
            ((job.tile.start / TILE_ROWS + job.tile.segment) * problem.sides[KEYS].heads + job.head) / parts;
        int sum = (tile * TILE_ROWS + warp_row) / FRAGMENT_ROWS;
        constexpr int FOURS = WIDTH / 8 * WARP;
        float4 *place =
            reinterpret_cast<float4 *>(problem.sums.data[KEYS]) + sum * 2 * FOURS + threadIdx.x % WARP;
        if (part > 0) {
            wait_until(problem.sums.turns[KEYS] + sum, part);
            add_from(place, WARP, dk);
            add_from(place + FOURS, WARP, dv);
        }
        if (part == parts - 1)
            return true;
        write_to(place, WARP, dk);
        write_to(place + FOURS, WARP, dv);
        __syncwarp();
        if (elected())
            announce(problem.sums.turns[KEYS] + sum, part + 1);
        return false;
    }

    // Keys past the tile's end belong to another segment, and get zeros.
    __device__ void write_slopes(const StepWeights &weights) {
        memory.handovers[maker_of(steps)].slopes_read.wait(parity_of(steps) ^ 1);
        Slopes tile = memory.slopes(maker_of(steps));
        int lane = threadIdx.x % WARP, row = warp_row + lane % FRAGMENT_ROWS;
        auto address = [&](int s) {
            return tile.address + tile.offset(row, 16 * s + lane / FRAGMENT_ROWS * 8);
        };
#pragma unroll
        for (int s = 0; s < QUERY_STEP_ROWS / 16; s++) {
            const uint32_t *words = weights.squares[s].words;
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address(s)),
                         "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                         : "memory");
        }
        if (job.tile.rows < TILE_ROWS) {
            __syncwarp();
#pragma unroll
            for (int s = 0; s < QUERY_STEP_ROWS / 16; s++)
                if (row >= job.tile.rows)
                    shared_at<uint4>(address(s)) = {};
        }
    }

    __device__ void publish_slopes() {
        publish_to_engines();
        memory.handovers[maker_of(steps)].slopes_written.arrive_as_warp();
    }

    __device__ bool makes_last_share() const {
        return maker_of(steps - 1) == group_row / GROUP_ROWS;
    }

    // The share of the step before the present one.
    __device__ void make_last_share() {
        int maker = group_row / GROUP_ROWS, parity = parity_of(steps - 1);
        Handover &handover = memory.handovers[maker];
        Fragment<WIDTH> dq;
        handover.slopes_written.wait(parity);
        start_dot_columns<Element>(dq, memory.slopes(maker), own(0));
        handover.share_granted.wait(parity);
        Completed completed = handover.completed;
        await<0>(dq);
        handover.slopes_read.arrive_as_warp();
        float4 *share = &memory.share[maker % SHARES][0][threadIdx.x % GROUP_THREADS];
        if (uniform(completed.rows) == 0) {
            write_to(share, GROUP_THREADS, dq);
            publish_to_engines();
            handover.share_written.arrive_as_warp();
            return;
        }
        if (completed.fetched)
            add_from(share, GROUP_THREADS, dq);
        handover.share_written.arrive_as_warp();
        Job queries = {{0, completed.start, completed.rows}, completed.head};
        store_gradients<QUERIES, Element>(problem, queries, {warp_row - group_row, 0}, dq, dq);
        __syncwarp();
    }

    const Problem &problem;
    unsigned steps = 0;
};

template <typename Element, int WIDTH>
__global__ void __launch_bounds__(THREADS, 1)
    one_pass(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps) {
    if constexpr (COMPILED) {
        auto &memory = initialize_pipeline<OnePass<WIDTH>>(READING_GROUPS * WARP);
        memory.initialize_handovers();
        if (uniform(threadIdx.x / GROUP_THREADS) == 0) {
            Loader<OnePass<WIDTH>> loader(problem, maps, memory);
            if (loader.enlist())
                loader.template load_jobs<KEYS>();
            else if (int maker = uniform(threadIdx.x / WARP) - 1; maker < READING_GROUPS) {
                Adder<WIDTH>(problem, memory, maker).follow_jobs();
                if (elected())                      // WATCHDOG
                    atomicAdd(&memory.finished, 1); // WATCHDOG
            } else {                                // WATCHDOG
                for (long long start = clock64(); *(volatile int *)&memory.finished < 2;
                     __nanosleep(500))                  // WATCHDOG
                    if (clock64() - start > 6000000000) // WATCHDOG
                        __trap();                       // WATCHDOG
            }
        } else {
            Worker<Element, WIDTH> worker(problem, memory);
            while (worker.next_job())
                worker.run_job();
        }
    }
}

} // namespace

bool arrange_one_pass(Problem &problem, const AttentionScratch &layout, char *scratch, const Launch &launch) {
    auto count = [&](Side side, int tile_rows) {
        const Operands &own = problem.sides[side];
        return attention_tile_slots(own.scored.rows, problem.segments.rows, tile_rows) * own.heads;
    };
    const char *passes = getenv("QLC_ATTN_PASSES");
    if (count(QUERIES, QUERY_STEP_ROWS) > layout.query_sum_count || (passes && *passes == '2'))
        return false;
    // With few jobs the longest decides the time.
    int64_t jobs = problem.sides[KEYS].scored.rows / TILE_ROWS * problem.sides[KEYS].heads,
            enough = 3 * launch.processors / 2;
    int parts = jobs < enough ? 2 : 1;
    if (const char *value = getenv("QLC_ATTN_PARTS"))
        parts = atoi(value);
    if (problem.group % parts || READING_GROUPS * count(KEYS, TILE_ROWS) > layout.key_sum_count)
        parts = 1;
    // A job's ends cost more in one pass, so it must have many steps.
    bool are_long = problem.sides[QUERIES].scored.rows * problem.group >= 8192 * problem.segments.rows;
    if ((!are_long || jobs * parts < enough) && !passes)
        return false;
    int *turns = reinterpret_cast<int *>(scratch + layout.turns);
    problem.sums = {{scratch + layout.query_sums, scratch + layout.key_sums},
                    {turns, turns + layout.query_sum_count},
                    (int)((layout.end - layout.turns) / sizeof *turns),
                    parts};
    return true;
}

const char *hopper_one_pass(Problem &problem, const Launch &launch) {
    TensorMaps maps = {};
    TRY(make_tensor_maps(problem, maps));
    problem.sides[KEYS].heads *= problem.sums.parts;
    problem.group /= problem.sums.parts;
    prepare_backward(problem, {TILE_ROWS, KEY_STEP_ROWS}, {TILE_ROWS, QUERY_STEP_ROWS}, launch);
    // The tiles of a run start together, and so find each other's queries and sums in L2.
    Operands &keys = problem.sides[KEYS];
    keys.section_heads = keys.heads;
    keys.run_tiles = keys.scored.rows / problem.segments.rows > 4096 ? 4 : 1;
    if (const char *value = getenv("QLC_ATTN_RUN"))
        keys.run_tiles = atoi(value);
    if (const char *value = getenv("QLC_ATTN_SECTION"))
        keys.section_heads = atoi(value);
    return with_tile_format<HOPPER_HEAD_SIZE>(problem, [&](auto element, auto width) {
        return launch_with_shared(launch, one_pass<decltype(element), width.value>, launch.processors,
                                  THREADS, sizeof(OnePass<width.value>), problem, maps);
    });
}

} // namespace attention
