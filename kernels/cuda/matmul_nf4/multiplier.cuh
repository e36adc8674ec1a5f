// A warpgroup that sums 64 columns of a tile. It makes their transpose, since wgmma takes many columns but
// only 64 rows. A job's results wait in registers, and leave during the first steps of the next.
#ifndef QLC_KERNELS_CUDA_MATMUL_NF4_MULTIPLIER_CUH
#define QLC_KERNELS_CUDA_MATMUL_NF4_MULTIPLIER_CUH

#include "kernels/cuda/matmul_nf4/problem.cuh"
#include "kernels/cuda/sm90/group_matmuls.cuh"

namespace nf4_matmul {

template <class T, bool TRANSPOSE> class Multiplier {
  public:
    DEVICE Multiplier(const Problem &problem, Memory &memory, int index)
        : problem(problem), memory(memory), index(index) {}

    DEVICE void run(Job job) {
        Fragment<ROWS> sums;
        start_step<false>(sums, DEPTH);
        store(0);
        UNROLLED for (int step = 1; step < LEAST_WIDE_STEPS; step++) {
            add_step(sums, DEPTH);
            store(step);
        }
        int whole_steps = problem.wide_steps + problem.narrow_columns / DEPTH;
        ROLLED for (int step = LEAST_WIDE_STEPS; step < whole_steps; step++) add_step(sums, DEPTH);
        if (problem.narrow_columns % DEPTH)
            add_short_step(sums, problem.narrow_columns % DEPTH);
        ROLLED for (int square = 0; square < problem.addend_steps; square++)
            add_short_step(sums, square == index ? DEPTH : 0);
        sm90::await<0>(sums);
        release(position - 1);
        keep(sums, {job.row, job.column + index * DEPTH});
    }

    DEVICE void finish() {
        UNROLLED for (int piece = 0; piece < ROWS / STORE_ROWS; piece++) store(piece);
        sm90::await_stored_boxes();
    }

  private:
    DEVICE int next_slot() {
        int slot = position % SLOTS;
        memory.filled[slot].wait(position++ / SLOTS & 1);
        sm90::publish_to_engines(); // for the loaders, which have no time for it
        return slot;
    }

    // Every block of the cluster writes to the slot.
    DEVICE void release(unsigned step) const {
        if (threadIdx.x % WARP < CLUSTER)
            memory.released[step % SLOTS].arrive_in(threadIdx.x % WARP);
    }

    template <bool ADD> DEVICE void multiply(Fragment<ROWS> &sums, int slot, int inner) const {
        using sm90::describe;
        Square weights = {shared_address(memory.slots[slot].weights[index])};
        Rows rows = {shared_address(memory.slots[slot].rows)};
        weights.address += inner * (TRANSPOSE ? sizeof(T) : PANEL_ROW_BYTES);
        rows.address += inner * sizeof(T);
        sm90::multiply_transposed<T, ADD, !TRANSPOSE>(sums, describe(weights, 0, 0), describe(rows, 0, 0));
    }

    template <bool ADD> DEVICE void start_step(Fragment<ROWS> &sums, int depth) {
        int slot = next_slot();
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        multiply<ADD>(sums, slot, 0);
        UNROLLED for (int inner = 16; inner < depth; inner += 16) multiply<true>(sums, slot, inner);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    DEVICE void add_step(Fragment<ROWS> &sums, int depth) {
        start_step<true>(sums, depth);
        sm90::await<1>();
        release(position - 2);
    }

    DEVICE void add_short_step(Fragment<ROWS> &sums, int depth) {
        int slot = next_slot();
        ROLLED for (int inner = 0; inner < depth; inner += 16) {
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
            multiply<true>(sums, slot, inner);
            asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        }
        sm90::await<0>(sums);
        release(position - 2);
    }

    DEVICE void keep(Fragment<ROWS> &sums, Job corner) {
        if (problem.bias) {
            float biases[2];
            UNROLLED for (int half = 0; half < 2; half++) {
                int column = corner.column + threadIdx.x % GROUP / WARP * FRAGMENT_ROWS + fragment_row(half);
                biases[half] = (float)((const T *)problem.bias)[min(column, problem.columns - 1)];
            }
            sums.for_each([&](float &sum, int half, int) { sum += biases[half]; });
        }
        results.pack(sums);
        sm90::pin(results);
        kept = corner;
    }

    // The results are turned back in shared memory, in two places by turns.
    DEVICE void store(int piece) {
        if (kept.column >= problem.columns)
            return;
        int lane = threadIdx.x % WARP, warp = threadIdx.x % GROUP / WARP;
        uint32_t staged = shared_address(memory.staged[index][piece % 2]);
        UNROLLED for (int top = 0; top < STORE_ROWS; top += 16) {
            const uint32_t(&words)[4] = results.squares[(piece * STORE_ROWS + top) / 16].words;
            asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                             staged + top * PANEL_ROW_BYTES +
                             Staged::offset(lane / 16 * 8 + lane % 8, 16 * warp + (lane & 8))),
                         "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                         : "memory");
        }
        sm90::publish_to_engines();
        sm90::await_stored_boxes();
        asm volatile("bar.sync %0, %1;" ::"r"(1 + index), "n"(GROUP) : "memory");
        if (threadIdx.x % GROUP == 0)
            sm90::store_box(staged, problem.out, kept.row + piece * STORE_ROWS, kept.column * (int)sizeof(T));
    }

    const Problem &problem;
    Memory &memory;
    const int index;
    unsigned position = 0;
    Weights<T, ROWS> results = {};
    Job kept = {0, INT32_MAX};
};

} // namespace nf4_matmul

#endif
