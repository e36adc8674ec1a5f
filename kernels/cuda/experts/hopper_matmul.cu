// The grouped matmul on Hopper's own instructions (sm_90a). It makes the result's transpose, since wgmma
// takes many columns but only 64 rows: a weight is then dequantized once for up to 256 routed rows.
//
// A block stays on its processor and takes every gridDim.x-th job. Two warpgroups load, taking the steps in
// turn, and run ahead into the next job while the other two multiply and store.
#include "kernels/cuda/experts/stack.cuh"
#include "kernels/cuda/sm90/group_matmuls.cuh"
#include "kernels/cuda/sm90/ring.cuh"
#include "kernels/cuda/sm90/target.cuh"

namespace experts {
namespace {

constexpr int GROUP = 4 * WARP, LOADERS = 2, MULTIPLIERS = 2, THREADS = (LOADERS + MULTIPLIERS) * GROUP;
constexpr int MAX_ROWS = 256, ROW_UNIT = 32, SLOTS = 4;

using Rows = SharedTile<MAX_ROWS, DEPTH>;
using Square = SharedTile<DEPTH, DEPTH>; // a multiplier's weights
using Staged = SharedTile<ROW_UNIT, PANEL_COLUMNS>;

struct Memory {
    struct {
        char rows[Rows::BYTES], weights[MULTIPLIERS][Square::BYTES];
    } slots[SLOTS];
    char staged[MULTIPLIERS][2][Staged::BYTES];
    Job jobs[SLOTS]; // of a slot that holds a job's first step
    sm90::Barrier filled[SLOTS], released[SLOTS];
    int32_t offsets[MAX_EXPERTS + 1], tiles_before[MAX_EXPERTS + 1];
    float scale_levels[256];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

using sm90::uniform;

constexpr int LOADER_REGISTERS = 96, MULTIPLIER_REGISTERS = 160;

DEVICE void arrive_as_warp(sm90::Barrier &barrier) {
    __syncwarp();
    if (threadIdx.x % WARP == 0)
        barrier.arrive();
}

DEVICE int tiles_of(RowRange range) {
    return (max(range.end - range.first, 0) + MAX_ROWS - 1) / MAX_ROWS;
}

template <class T> DEVICE void prepare(const Problem<T> &problem, Memory &memory) {
    for (int expert = threadIdx.x; expert <= problem.experts; expert += THREADS)
        memory.offsets[expert] = problem.offsets[expert];
    if (threadIdx.x < 256)
        memory.scale_levels[threadIdx.x] = scale_level(threadIdx.x);
    if (threadIdx.x < SLOTS) {
        memory.filled[threadIdx.x].initialize(GROUP / WARP);
        memory.released[threadIdx.x].initialize(MULTIPLIERS * GROUP / WARP);
    }
    __syncthreads();
    for (int first = 0, before = 0; first <= problem.experts && threadIdx.x < WARP; first += WARP) {
        int expert = first + threadIdx.x;
        int own = expert < problem.experts
                      ? tiles_of(rows_of_expert(memory.offsets, expert, (int)problem.out.rows))
                      : 0;
        int through = own;
        UNROLLED for (int distance = 1; distance < WARP; distance *= 2) {
            int earlier = __shfl_up_sync(ALL_LANES, through, distance);
            through += threadIdx.x >= distance ? earlier : 0;
        }
        if (expert <= problem.experts)
            memory.tiles_before[expert] = before + through - own;
        before += __shfl_sync(ALL_LANES, through, WARP - 1);
    }
    __syncthreads();
}

// An expert's rows are divided evenly, so that no tile is nearly empty.
template <class T>
DEVICE Job find_job(const Problem<T> &problem, const Memory &memory, int number, int across) {
    int tile = number / across, expert = expert_of(memory.tiles_before, problem.experts, tile);
    RowRange range = rows_of_expert(memory.offsets, expert, (int)problem.out.rows);
    int unit = tiles_of(range) * ROW_UNIT, size = (range.end - range.first + unit - 1) / unit * ROW_UNIT;
    int first_row = range.first + (tile - memory.tiles_before[expert]) * size;
    return {expert, first_row, min(range.end - first_row, size), number % across * TILE};
}

// `position` counts the block's steps. The one at p has slot p % SLOTS, and loader p % LOADERS.
template <class T, bool TRANSPOSE, Scales SCALES = NO_CODES>
DEVICE void load(const Problem<T> &problem, Memory &memory, int jobs, int across, int loader) {
    if constexpr (SCALES != EXPONENTS) {
        if (problem.scales != SCALES)
            return load<T, TRANSPOSE, Scales(SCALES + 1)>(problem, memory, jobs, across, loader);
    }
    float offset = SCALES == CODED_SCALES ? __ldg(problem.codes.offset) : 0;
    auto decode = [&](int code, float group_scale) {
        return scale_from_level(memory.scale_levels[code], group_scale, offset);
    };
    unsigned position = loader;
    for (int number = blockIdx.x, step = loader; number < jobs; number += gridDim.x, step -= problem.steps) {
        const Job job = find_job(problem, memory, number, across);
        const Dequantizer<T, TRANSPOSE, GROUP> dequantizer(problem, job, SCALES);
        auto next = dequantizer.fetch(step);
        const RowCopier<T, MAX_ROWS, GROUP> copier(problem, job);
        _Pragma("unroll 1") for (; step < problem.steps; step += LOADERS, position += LOADERS) {
            int slot = position % SLOTS;
            uint32_t weights = shared_address(memory.slots[slot].weights);
            const auto piece = next;
            next = dequantizer.fetch(step + LOADERS);
            memory.released[slot].wait((position / SLOTS & 1) ^ 1);
            copier.template start<TRANSPOSE, TILE>(step, shared_address(memory.slots[slot].rows), weights,
                                                   SCALES);
            if (SCALES != NO_CODES && step < problem.wide_steps)
                dequantizer.write(piece, weights, decode);
            if (step == 0 && threadIdx.x % GROUP == 0)
                memory.jobs[slot] = job;
            asm volatile("cp.async.wait_all;" ::: "memory");
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            arrive_as_warp(memory.filled[slot]);
        }
    }
}

template <class T, bool TRANSPOSE> class Multiplier {
  public:
    DEVICE Multiplier(const Problem<T> &problem, Memory &memory, int index)
        : problem(problem), memory(memory), index(index) {}

    template <int ROWS = ROW_UNIT> DEVICE void run(const Job &job) {
        if constexpr (ROWS < MAX_ROWS) {
            if (job.rows > ROWS)
                return run<ROWS + (ROWS == 64 ? 64 : ROW_UNIT)>(job);
        }
        float biases[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            int column = first_column(job) + threadIdx.x % GROUP / WARP * FRAGMENT_ROWS + fragment_row(half);
            biases[half] = column < problem.biases.columns ? (float)problem.biases.at(job.expert, column) : 0;
        }
        Fragment<ROWS> sums;
        start_step<false>(sums, DEPTH);
        bool ends_short = (problem.narrow.columns + DEPTH - 1) % DEPTH < 16; // as with the usual ranks
        _Pragma("unroll 1") for (int step = 1; step < problem.steps - ends_short; step++)
            add_step(sums, DEPTH);
        if (ends_short)
            add_step(sums, 16);
        sm90::await<0>(sums);
        arrive_as_warp(memory.released[(position - 1) % SLOTS]);
        store(job, sums, biases);
    }

    DEVICE Job next_job() const {
        wait_until_filled();
        Job job = memory.jobs[position % SLOTS];
        job.rows = uniform(job.rows);
        return job;
    }

  private:
    DEVICE int first_column(const Job &job) const {
        return job.first_column + index * PANEL_COLUMNS;
    }

    DEVICE void wait_until_filled() const {
        memory.filled[position % SLOTS].wait(position / SLOTS & 1);
    }

    template <bool ADD, int ROWS> DEVICE void start_step(Fragment<ROWS> &sums, int depth) {
        auto &slot = memory.slots[position++ % SLOTS];
        const Square weights = {shared_address(slot.weights[index])};
        const Rows rows = {shared_address(slot.rows)};
        auto multiply = [&](auto add, int inner) {
            using sm90::describe;
            uint64_t left = TRANSPOSE ? describe(weights, 0, inner) : describe(weights, inner, 0);
            // One instruction must fit the 128 registers that a thread starts with.
            constexpr int FIRST = ROWS == 256 ? 128 : ROWS == 224 ? 160 : ROWS;
            sm90::multiply_transposed<T, add.value, !TRANSPOSE>((Fragment<FIRST> &)sums, left,
                                                                describe(rows, 0, inner));
            if constexpr (FIRST < ROWS)
                sm90::multiply_transposed<T, add.value, !TRANSPOSE>(
                    (Fragment<ROWS - FIRST> &)sums.values[FIRST / 8], left, describe(rows, FIRST, inner));
        };
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        multiply(std::bool_constant<ADD>(), 0);
        UNROLLED for (int inner = 16; inner < depth; inner += 16) multiply(std::true_type(), inner);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    template <int ROWS> DEVICE void add_step(Fragment<ROWS> &sums, int depth) {
        wait_until_filled();
        start_step<true>(sums, depth);
        sm90::await<1>();
        arrive_as_warp(memory.released[(position - 2) % SLOTS]);
    }

    DEVICE void meet() const {
        asm volatile("bar.sync %0, %1;" ::"r"(1 + index), "n"(GROUP) : "memory");
    }

    // The sums are turned back in shared memory, ROW_UNIT rows at a time and in two places by turns.
    template <int ROWS>
    DEVICE void store(const Job &job, const Fragment<ROWS> &sums, const float (&biases)[2]) {
        int lane = threadIdx.x % WARP, warp = threadIdx.x % GROUP / WARP;
        int row = panel_row<GROUP>(0), column = threadIdx.x % ROW_CHUNKS * CHUNK_COLUMNS;
        uint32_t staged = shared_address(memory.staged[index]);
        uint32_t written = staged + Staged::offset(lane / 16 * 8 + lane % 8, 16 * warp + (lane & 8));
        uint32_t read = staged + Staged::offset(row, column);
        int rows_left = first_column(job) + column < problem.out.columns ? job.rows - row : 0;
        T *target = &problem.out.at(job.first_row + row, first_column(job) + column);
        meet();
        UNROLLED for (int first = 0; first < ROWS; first += ROW_UNIT) {
            UNROLLED for (int top = first; top < first + ROW_UNIT; top += 16) {
                auto pack = Pack<T>::rounded(floats_of([&](int i) {
                    return problem.alpha * sums.values[top / 8 + i / 4][i % 4] + biases[i / 2 % 2];
                }));
                asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                                 written + top % (2 * ROW_UNIT) * PANEL_ROW_BYTES),
                             "r"(pack.words[0]), "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3])
                             : "memory");
            }
            meet();
            UNROLLED for (int top = first; top < first + ROW_UNIT;
                          top += 16, target += 16 * problem.out.stride) {
                uint4 values = shared_at<uint4>(read + top % (2 * ROW_UNIT) * PANEL_ROW_BYTES);
                if (top < rows_left)
                    *(uint4 *)target = values;
            }
        }
    }

    const Problem<T> &problem;
    Memory &memory;
    const int index;
    unsigned position = 0;
};

#endif

template <class T, bool TRANSPOSE>
__global__ void __launch_bounds__(THREADS, 1) hopper_kernel(const __grid_constant__ Problem<T> problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char grouped_memory[]; // the swizzle repeats every 1,024 bytes
    Memory &memory = *(Memory *)grouped_memory;
    prepare(problem, memory);
    int across = (int)divide_up(problem.out.columns, TILE);
    int jobs = uniform(memory.tiles_before[problem.experts]) * across, group = uniform(threadIdx.x / GROUP);
    if (group >= MULTIPLIERS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
        load<T, TRANSPOSE>(problem, memory, jobs, across, group - MULTIPLIERS);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MULTIPLIER_REGISTERS));
        Multiplier<T, TRANSPOSE> multiplier(problem, memory, group);
        for (int number = blockIdx.x; number < jobs; number += gridDim.x)
            multiplier.run(multiplier.next_job());
    }
#endif
}

template <class T> const char *launch_jobs(const grouped_matmul_args &op, const Launch &launch) {
    return launch_with_shared(launch, op.transpose ? hopper_kernel<T, true> : hopper_kernel<T, false>,
                              launch.processors, THREADS, sizeof(Memory), Problem<T>(op));
}

} // namespace

// What has an addend, or few columns, is bound by memory, and suits the portable kernel as well.
bool hopper_matmul_takes(const grouped_matmul_args &op, const Launch &launch) {
    return sm90::available(launch) && takes_packs(op, launch) && op.addend.columns == 0 &&
           op.out.columns > PANEL_COLUMNS && op.a.columns > 0 && Dequantizer<f16, true, GROUP>::suits(op);
}

const char *hopper_matmul(const grouped_matmul_args &op, const Launch &launch) {
    return op.a.dtype == DTYPE_BF16 ? launch_jobs<bf16>(op, launch) : launch_jobs<f16>(op, launch);
}

} // namespace experts
