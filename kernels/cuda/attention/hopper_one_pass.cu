// Attention's backward on Hopper in one pass, over tiles of keys. Each step also makes the tile's share of dq
// for its queries, and the tiles add their shares to fp32 sums in memory, in the order of their keys.
//
// The two warpgroups take turns at a step's share, one step late, so that neither waits for the other's part
// of the scores' gradient.
//
// Without a window an earlier tile has no fewer steps, so it is drawn first. A job thus waits only for jobs
// that were drawn before it, and any number of resident blocks will do.
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/attention/key_step.cuh"
#include "kernels/cuda/attention/shares.cuh"

namespace attention {
namespace {

using namespace hopper;

// Of a segment, for one head of keys. A job's ends cost more in one pass, so it must have many steps.
constexpr int LEAST_MEAN_QUERIES = 8192;
// The tiles of a run start together, and so find each other's queries and sums in L2.
constexpr int RUN_TILES = 4, LEAST_KEYS_FOR_RUNS = 4096;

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
            run_key_step<Element, OnePass<WIDTH>>(
                problem, *this, dk, dv, [&](const StepWeights &slopes) { write_slopes(slopes); },
                [&] {
                    publish_to_engines();
                    memory.slopes_written[steps % READING_GROUPS].arrive_as_warp();
                });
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
        memory.slopes_read[steps % READING_GROUPS].wait(parity_of<READING_GROUPS>(steps) ^ 1);
        Slopes tile = memory.slopes(steps % READING_GROUPS);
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

    // Of the step before the present one.
    __device__ bool makes_last_share() const {
        return (steps - 1) % READING_GROUPS == group_row / GROUP_ROWS;
    }

    __device__ void make_last_share() {
        int maker = group_row / GROUP_ROWS;
        Fragment<WIDTH> dq;
        memory.slopes_written[maker].wait(parity_of<READING_GROUPS>(steps - 1));
        start_dot_columns<Element>(dq, memory.slopes(maker), own(0));
        Handover &handover = memory.handovers[(steps - 1) % ADDERS];
        handover.granted.wait(parity_of<ADDERS>(steps - 1));
        Completed completed = handover.completed;
        await<0>(dq);
        memory.slopes_read[maker].arrive_as_warp();
        float4 *share = &memory.share[0][threadIdx.x % GROUP_THREADS];
        if (uniform(completed.rows) == 0) {
            write_to(share, GROUP_THREADS, dq);
            publish_to_engines();
            handover.used.arrive_as_warp();
            return;
        }
        if (completed.fetched)
            add_from(share, GROUP_THREADS, dq);
        handover.used.arrive_as_warp();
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
        auto &memory = initialize_pipeline<OnePass<WIDTH>>(ADDERS * WARP);
        memory.initialize_barriers();
        if (uniform(threadIdx.x / GROUP_THREADS) == 0) {
            Loader<OnePass<WIDTH>> loader(problem, maps, memory);
            if (loader.enlist())
                loader.template load_jobs<KEYS>();
            else
                Adder<WIDTH>(problem, memory, uniform(threadIdx.x / WARP) - 1).follow_jobs();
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
    if (count(QUERIES, QUERY_STEP_ROWS) > layout.query_sum_count)
        return false;
    // With few jobs the longest decides the time.
    const Operands &keys = problem.sides[KEYS];
    int64_t jobs = keys.scored.rows / TILE_ROWS * keys.heads, enough = 3 * launch.processors / 2;
    bool divides = jobs < enough && problem.group % 2 == 0 &&
                   READING_GROUPS * count(KEYS, TILE_ROWS) <= layout.key_sum_count;
    int parts = divides ? 2 : 1;
    int64_t segments = problem.segments.rows;
    if (jobs * parts < enough ||
        problem.sides[QUERIES].scored.rows * problem.group < LEAST_MEAN_QUERIES * segments ||
        keys.scored.columns * segments > ATTENTION_MOST_KEY_COLUMNS)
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
    Operands &keys = problem.sides[KEYS];
    keys.section_heads = keys.heads;
    keys.run_tiles = keys.scored.rows / problem.segments.rows > LEAST_KEYS_FOR_RUNS ? RUN_TILES : 1;
    return with_tile_format<HOPPER_HEAD_SIZE>(problem, [&](auto element, auto width) {
        return launch_with_shared(launch, one_pass<decltype(element), width.value>, launch.processors,
                                  THREADS, sizeof(OnePass<width.value>), problem, maps);
    });
}

} // namespace attention
