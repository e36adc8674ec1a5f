// The warpgroup that fills the slots. Its two halves take the steps by turns, and a warp dequantizes a whole
// square, of which a line is a column of the result if TRANSPOSE, and else an inner column.
//
// While the tensor cores run, other instructions issue at half their speed. A warp then has barely the time
// for its lookups, which is why all else is done once for two blocks, and with few branches.
#ifndef QLC_KERNELS_CUDA_MATMUL_NF4_LOADER_CUH
#define QLC_KERNELS_CUDA_MATMUL_NF4_LOADER_CUH

#include "kernels/cuda/matmul_nf4/problem.cuh"
#include "kernels/cuda/sm90/group_matmuls.cuh"

namespace nf4_matmul {

using sm90::elected;
using sm90::uniform;

DEVICE void expect(Barrier &barrier, int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier.address()),
                 "r"(bytes)
                 : "memory");
}

constexpr int LINES = DEPTH / WARP; // of a square, for each thread

// Brings the codes and scales of a warp's square one turn ahead of their use. Weights outside the matrix are
// taken from its edge: they make results that nobody stores.
template <bool TRANSPOSE> class Fetcher {
  public:
    struct Block {
        uint4 codes[2];
        float scale;
    };

    DEVICE Fetcher(const Problem &problem, Memory &memory, int warp)
        : problem(problem), memory(memory), warp(warp), step(warp / MULTIPLIERS) {
        seek();
        fetch_scales();
        fetch_codes();
    }

    // Gives the scales of the warp's next square, and waits for its codes and for one more barrier, since a
    // wait is slow even when nothing is late. Loads that followed it would be put off until they are needed.
    DEVICE void await(Block (&blocks)[LINES], const Barrier &other, int parity) {
        if (__builtin_expect(step >= end, false))
            seek();
        UNROLLED for (int line = 0; line < LINES; line++) {
            float decoded = scale_from_level(memory.scale_levels[scale_codes[line]], scales[line], offset);
            blocks[line].scale = problem.float_shift ? decoded : scales[line];
        }
        fetch_scales();
        asm volatile("{\n"
                     ".reg .pred first, second;\n"
                     "retry: mbarrier.try_wait.parity.shared::cta.b64 first, [%0], %1;\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 second, [%2], %3;\n"
                     "and.pred first, first, second;\n"
                     "@!first bra retry;\n"
                     "}" ::"r"(last_barrier().address()),
                     "r"(last_parity()), "r"(other.address()), "r"(parity)
                     : "memory");
    }

    // Gives the thread's codes of that square, and starts on the next.
    DEVICE void take(Block (&blocks)[LINES]) {
        uint32_t codes = shared_address(memory.codes[warp][(fetches - 1) % 2]), lane = threadIdx.x % WARP;
        uint32_t own = lane * BLOCK_CODE_BYTES + (lane & 4) * 4; // under the 32-byte swizzle
        UNROLLED for (int line = 0; line < LINES; line++, codes += WARP * BLOCK_CODE_BYTES) {
            blocks[line].codes[0] = shared_at<uint4>(codes + own);
            blocks[line].codes[1] = shared_at<uint4>(codes + (own ^ CHUNK_BYTES));
        }
        fetch_codes();
    }

    DEVICE void finish() const {
        last_barrier().wait(last_parity());
    }

  private:
    DEVICE Barrier &last_barrier() const {
        return memory.fetched[warp][(fetches - 1) % 2];
    }

    DEVICE int last_parity() const {
        return (fetches - 1) / 2 % 2;
    }

    // Starts on the next steps that lie in one part. After the last job it takes that one again.
    DEVICE void seek() {
        if (step >= problem.wide_steps) {
            step = (step + problem.steps) % TURNS;
            number = min(number + job_stride(), problem.jobs - 1);
        }
        int column = min(problem.job(number).column + warp % MULTIPLIERS * DEPTH, problem.columns - DEPTH);
        row = TRANSPOSE ? column : step * DEPTH;
        across = TRANSPOSE ? step : column / DEPTH;
        index = problem.part_of(row);
        part = problem.parts[index];
        row -= part.first_row;
        block = (row + threadIdx.x % WARP) * problem.row_blocks + across;
        end = TRANSPOSE ? problem.wide_steps : (part.first_row + part.rows) / DEPTH;
    }

    DEVICE void fetch_scales() {
        UNROLLED for (int line = 0; line < LINES; line++) {
            uint32_t own = block + line * WARP * problem.row_blocks;
            scales[line] = __ldg(part.floats + (own >> problem.float_shift));
            scale_codes[line] = __ldg(part.scale_codes + own);
        }
        offset = __ldg(part.offset);
    }

    DEVICE void fetch_codes() {
        Barrier &fetched = memory.fetched[warp][fetches % 2];
        if (elected()) {
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(fetched.address()),
                         "n"(DEPTH * BLOCK_CODE_BYTES)
                         : "memory");
            sm90::start_box(shared_address(memory.codes[warp][fetches % 2]), problem.codes[index], row,
                            across * BLOCK_CODE_BYTES, fetched);
        }
        fetches++;
        step += TURNS;
        across += TRANSPOSE ? TURNS : 0;
        row += TRANSPOSE ? 0 : TURNS * DEPTH;
        block += TRANSPOSE ? TURNS : TURNS * DEPTH * problem.row_blocks;
    }

    const Problem &problem;
    Memory &memory;
    const int warp;
    unsigned fetches = 0;
    // Of the next fetch: its job and step, the step at which its part ends, that part, and its place there.
    int number = first_job(), step, end, index, row, across;
    Part part;
    uint32_t block;
    // On their way.
    uint32_t scale_codes[LINES];
    float scales[LINES], offset;
};

template <class T, bool TRANSPOSE> class Loader {
  public:
    DEVICE Loader(const Problem &problem, Memory &memory)
        : problem(problem), memory(memory), warp(uniform(threadIdx.x / WARP)), square(warp % MULTIPLIERS),
          fetcher(problem, memory, warp), position(warp / MULTIPLIERS), step(position) {
        UNROLLED for (int chunk = 0; chunk < CHUNKS; chunk++) {
            chunks[chunk] = Square::offset(threadIdx.x % WARP, chunk * CHUNK_COLUMNS);
            asm volatile("" : "+r"(chunks[chunk])); // or each step would compute it again
        }
    }

    DEVICE void run(Job job) {
        ROLLED for (; step < problem.wide_steps; next()) load_wide(job);
        ROLLED for (; step < problem.steps - problem.addend_steps; next()) load_narrow(job);
        ROLLED for (; step < problem.steps; next()) load_addend(job);
        step -= problem.steps;
    }

    DEVICE void finish() {
        fetcher.finish();
    }

  private:
    static constexpr int SHARE_ROWS = ROWS / CLUSTER, CHUNKS = DEPTH / CHUNK_COLUMNS;

    DEVICE int slot() const {
        return position % SLOTS;
    }

    DEVICE int released_parity() const {
        return (position / SLOTS & 1) ^ 1;
    }

    DEVICE void next() {
        __syncwarp();
        if (elected())
            memory.filled[slot()].arrive();
        position += TURNS, step += TURNS;
    }

    DEVICE uint32_t weights() const {
        return shared_address(memory.slots[slot()].weights[square]);
    }

    DEVICE uint4 &own_chunk(int line, int chunk) const {
        return shared_at<uint4>(weights() + line * WARP * PANEL_ROW_BYTES + chunks[chunk]);
    }

    // The slot's two warps in each block of the cluster bring a share of the rows for all. The warp expects
    // as many bytes as the cluster's warps for its square bring.
    DEVICE void start_rows(Job job) {
        int first = (blockIdx.x % CLUSTER * MULTIPLIERS + square) * SHARE_ROWS / MULTIPLIERS;
        expect(memory.filled[slot()], Rows::BYTES / MULTIPLIERS);
        sm90::start_box_for_cluster<CLUSTER>(
            shared_address(memory.slots[slot()].rows) + first * PANEL_ROW_BYTES, problem.a, job.row + first,
            step * PANEL_ROW_BYTES, memory.filled[slot()]);
    }

    DEVICE void load_wide(Job job) {
        typename Fetcher<TRANSPOSE>::Block blocks[LINES];
        fetcher.await(blocks, memory.released[slot()], released_parity());
        if (elected())
            start_rows(job);
        fetcher.take(blocks);
        UNROLLED for (int line = 0; line < LINES; line++) {
            const ScaledLevels<T> levels(problem.levels, blocks[line].scale);
            UNROLLED for (int half = 0; half < 2; half++) {
                const uint4 &codes = blocks[line].codes[half];
                const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
                UNROLLED for (int word = 0; word < 4; word++) {
                    own_chunk(line, 4 * half + word) = levels.look_up(words[word], false);
                }
            }
        }
    }

    DEVICE void load_narrow(Job job) {
        int inner = (step - problem.wide_steps) * DEPTH, column = job.column + square * DEPTH;
        memory.released[slot()].wait(released_parity());
        if (elected()) {
            start_rows(job);
            expect(memory.filled[slot()], Square::BYTES);
            sm90::start_box(weights(), problem.factor, TRANSPOSE ? column : inner,
                            (TRANSPOSE ? inner : column) * sizeof(T), memory.filled[slot()]);
        }
    }

    // A multiplier takes its addend as one more step, with an identity matrix for weights.
    DEVICE void load_addend(Job job) {
        memory.released[slot()].wait(released_parity());
        if (step != problem.steps - MULTIPLIERS + square)
            return;
        if (elected()) {
            expect(memory.filled[slot()], Rows::BYTES);
            sm90::start_box(shared_address(memory.slots[slot()].rows), problem.addend, job.row,
                            (job.column + square * DEPTH) * sizeof(T), memory.filled[slot()]);
        }
        UNROLLED for (int line = 0; line < LINES; line++) {
            int own = line * WARP + threadIdx.x % WARP;
            UNROLLED for (int chunk = 0; chunk < CHUNKS; chunk++) own_chunk(line, chunk) = {};
            asm volatile("st.shared.b16 [%0], %1;" ::"r"(weights() + Square::offset(own, own) +
                                                         own % CHUNK_COLUMNS * 2),
                         "h"((uint16_t)word_of(Pack<T>::rounded({1}).words[0]))
                         : "memory");
        }
    }

    const Problem &problem;
    Memory &memory;
    const int warp, square;
    Fetcher<TRANSPOSE> fetcher;
    uint32_t chunks[CHUNKS]; // where those of the thread's first line are in a square
    unsigned position;       // among all the block's steps
    int step;                // in the job
};

} // namespace nf4_matmul

#endif
