// How the Hopper kernels get their data. There is one block on each processor. In it a loader warp draws
// jobs, walks them and has the copy engine fill two rings, one with the jobs' own tiles and one with their
// steps. Two warpgroups read the rings, each for 64 of a tile's rows.
//
// A box may run on into the next segment. Those rows are masked or never stored, but must be finite.
#ifndef QLC_KERNELS_CUDA_ATTENTION_PIPELINE_CUH
#define QLC_KERNELS_CUDA_ATTENTION_PIPELINE_CUH

#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/attention/tensor_maps.cuh"
#include "kernels/cuda/sm90/group_matmuls.cuh"
#include "kernels/cuda/sm90/ring.cuh"
#include "kernels/cuda/sm90/target.cuh"

namespace attention::hopper {

using namespace sm90;

constexpr int GROUP_THREADS = 4 * WARP, GROUP_ROWS = 4 * FRAGMENT_ROWS, READING_GROUPS = 2;
constexpr int THREADS = (1 + READING_GROUPS) * GROUP_THREADS, TILE_ROWS = READING_GROUPS * GROUP_ROWS;
constexpr int LAUNCH_REGISTERS = 168; // a thread's, of 65,536 in all, until the loader gives some away

// A step over keys fills one slot with keys and one with values. A step over queries is half as long, since
// dk and dv leave fewer registers for scores, and puts q and dout in one slot.
constexpr int KEY_STEP_ROWS = TILE_ROWS, QUERY_STEP_ROWS = TILE_ROWS / 2;

// A job owns one tile in forward and two in backward, so forward has room to load a job ahead.
template <int PADDED_HEAD, int OWN_TILES, int STEP_SLOTS = 5> struct Pipeline {
    static constexpr int WIDTH = PADDED_HEAD;
    using Whole = SharedTile<TILE_ROWS, WIDTH>;
    using Half = SharedTile<QUERY_STEP_ROWS, WIDTH>;
    static constexpr int JOB_SLOTS = 2 / OWN_TILES, SLOTS = STEP_SLOTS;
    static constexpr int LOADER_REGISTERS = 24;
    static constexpr bool BACKWARD = OWN_TILES == 2, DIVIDED = false;

    char own_bytes[JOB_SLOTS][OWN_TILES][Whole::BYTES], step_bytes[STEP_SLOTS][Whole::BYTES];
    ColumnStatistics<QUERY_STEP_ROWS> statistics[STEP_SLOTS];
    Mask masks[STEP_SLOTS];
    Job jobs[JOB_SLOTS]; // negative steps: there are no more
    Ring<JOB_SLOTS> job_ring;
    Ring<STEP_SLOTS> step_ring;

    __device__ Whole own(int slot, int index) const {
        return {shared_address(own_bytes[slot][index])};
    }
    __device__ Whole whole(int slot) const {
        return {shared_address(step_bytes[slot])};
    }
    __device__ Half half(int slot, int index) const {
        return {whole(slot).address + index * Half::BYTES};
    }
};

// `other_job_readers` counts the threads outside the reading warpgroups that follow the jobs.
template <typename Memory> __device__ Memory &initialize_pipeline(int other_job_readers = 0) {
    extern __shared__ __align__(1024) char hopper_memory[]; // the swizzle repeats every 1,024 bytes
    Memory &memory = *reinterpret_cast<Memory *>(hopper_memory);
    if (threadIdx.x == 0) {
        memory.job_ring.initialize(READING_GROUPS * GROUP_THREADS + other_job_readers);
        memory.step_ring.initialize(READING_GROUPS * GROUP_THREADS);
    }
    __syncthreads();
    return memory;
}

// BOX is the number of rows that the map was made for.
template <int BOX = BOX_ROWS, int ROWS, int WIDTH>
__device__ void start_copy(SharedTile<ROWS, WIDTH> tile, const CUtensorMap &map, int start, int head,
                           Barrier &filled, int first_column = 0) {
    if (!elected())
        return;
#pragma unroll
    for (int row = 0; row < ROWS; row += BOX)
#pragma unroll
        for (int column = 0; column < WIDTH; column += PANEL_COLUMNS)
            asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                         "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(tile.address + tile.offset(row, column)),
                         "l"(&map), "r"(first_column + column), "r"(head), "r"(start + row),
                         "r"(filled.address())
                         : "memory");
}

template <int WIDTH, int ROWS = TILE_ROWS, int BOX = BOX_ROWS>
__device__ void prefetch_to_cache(const CUtensorMap &map, const Job &job) {
    if (!elected())
        return;
#pragma unroll
    for (int row = 0; row < ROWS; row += BOX)
#pragma unroll
        for (int column = 0; column < WIDTH; column += PANEL_COLUMNS)
            asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
                         "r"(column), "r"(job.head), "r"(job.tile.start + row));
}

// The loader warp's end of the rings.
template <typename Memory> class LoadingEnd {
  public:
    __device__ LoadingEnd(const Problem &problem, const TensorMaps &maps, Memory &memory)
        : problem(problem), maps(maps), memory(memory) {}

    // Gives the first warpgroup's spare registers to the readers, and says whether this warp is the loader.
    __device__ static bool enlist() {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Memory::LOADER_REGISTERS));
        return uniform(threadIdx.x / WARP) == 0;
    }

  protected:
    __device__ static int draw(TileList *list) {
        return uniform(threadIdx.x == 0 ? atomicAdd(&list->jobs_taken, 1) : 0);
    }

    __device__ int post(const Job &job, int bytes) {
        int slot = job_cursor.wait_until_released(memory.job_ring);
        if (elected())
            memory.jobs[slot] = job;
        memory.job_ring.filled[slot].announce(bytes);
        return slot;
    }

    __device__ int claim_slot(const Step &step) {
        int slot = step_cursor.wait_until_released(memory.step_ring);
        if (elected())
            memory.masks[slot] = step.mask;
        return slot;
    }

    const Problem &problem;
    const TensorMaps &maps;
    Memory &memory;
    Cursor<Memory::JOB_SLOTS> job_cursor;
    Cursor<Memory::SLOTS> step_cursor;
};

template <typename Memory> class Loader : LoadingEnd<Memory> {
    static constexpr int WIDTH = Memory::WIDTH;
    using End = LoadingEnd<Memory>;
    using End::claim_slot, End::draw, End::maps, End::memory, End::post, End::problem;

  public:
    using End::End, End::enlist;

    template <Side SIDE> __device__ void load_jobs() {
        for (Job job; find_job<SIDE>(problem, draw(problem.sides[SIDE].list), job);) {
            Walk<SIDE> walk(problem, job, SIDE == QUERIES ? KEY_STEP_ROWS : QUERY_STEP_ROWS);
            int head = Memory::DIVIDED ? job.head / problem.sums.parts : job.head;
            if (Memory::BACKWARD) {
                prefetch_to_cache<WIDTH>(maps.scored[SIDE], {job.tile, head});
                prefetch_to_cache<WIDTH>(maps.weighed[SIDE], {job.tile, head});
            }
            // The job before this one frees a step's slots sooner than its own tiles.
            if (job.steps > 0)
                load_step<SIDE>(walk.next());
            load_own<SIDE>(job, head);
            for (int i = 1; i < job.steps; i++)
                load_step<SIDE>(walk.next());
        }
        post({{}, 0, -1}, 0);
    }

  private:
    template <Side SIDE> __device__ void load_own(const Job &job, int head) {
        int slot = post(job, sizeof memory.own_bytes[0]);
        Barrier &filled = memory.job_ring.filled[slot];
        start_copy(memory.own(slot, 0), maps.scored[SIDE], job.tile.start, head, filled);
        if constexpr (Memory::BACKWARD)
            start_copy(memory.own(slot, 1), maps.weighed[SIDE], job.tile.start, head, filled);
    }

    __device__ void load_whole(const CUtensorMap &map, const Step &step) {
        int slot = claim_slot(step);
        Barrier &filled = memory.step_ring.filled[slot];
        filled.announce(Memory::Whole::BYTES);
        start_copy(memory.whole(slot), map, step.start, step.head, filled);
    }

    __device__ void load_halves(const Step &step) {
        int slot = claim_slot(step);
        Barrier &filled = memory.step_ring.filled[slot];
        for (int first = 0; first < QUERY_STEP_ROWS; first += WARP)
            memory.statistics[slot].start_loading(problem, step, first + threadIdx.x);
        filled.include_copies();
        filled.announce(Memory::Whole::BYTES);
        start_copy(memory.half(slot, 0), maps.scored[QUERIES], step.start, step.head, filled);
        start_copy(memory.half(slot, 1), maps.weighed[QUERIES], step.start, step.head, filled);
    }

    // Keys and values enter the ring in the order in which the readers release them.
    template <Side SIDE> __device__ void load_step(const Step &step) {
        if constexpr (SIDE == KEYS) {
            load_halves(step);
        } else {
            load_whole(Memory::BACKWARD ? maps.weighed[KEYS] : maps.scored[KEYS], step);
            load_whole(Memory::BACKWARD ? maps.scored[KEYS] : maps.weighed[KEYS], step);
        }
    }
};

// A reading warp's end of the rings.
template <typename Memory> class ReadingEnd {
  public:
    Memory &memory;
    const int group_row, warp_row; // the first of each in a tile
    Job job;

    __device__ explicit ReadingEnd(Memory &memory)
        : memory(memory), group_row(uniform((threadIdx.x - GROUP_THREADS) / GROUP_THREADS) * GROUP_ROWS),
          warp_row(uniform((threadIdx.x - GROUP_THREADS) / WARP) * FRAGMENT_ROWS) {
        constexpr int SPARE = LAUNCH_REGISTERS - Memory::LOADER_REGISTERS;
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(LAUNCH_REGISTERS + SPARE / READING_GROUPS));
    }

    // Gives false once the loader has run out of a side's jobs.
    __device__ bool next_job() {
        job_slot = job_cursor.wait_until_filled(memory.job_ring);
        job = memory.jobs[job_slot];
        job.steps = uniform(job.steps);
        if (job.steps < 0)
            release_own();
        return job.steps >= 0;
    }
    __device__ typename Memory::Whole own(int index) const {
        return memory.own(job_slot, index);
    }
    __device__ void release_own() {
        memory.job_ring.released[job_slot].arrive();
    }
    __device__ int next_slot() {
        return step_cursor.wait_until_filled(memory.step_ring);
    }
    __device__ void release(int slot) {
        memory.step_ring.released[slot].arrive();
    }

  private:
    int job_slot;
    Cursor<Memory::JOB_SLOTS> job_cursor;
    Cursor<Memory::SLOTS> step_cursor;
};

template <int WIDTH, int OWN_TILES> using Reader = ReadingEnd<Pipeline<WIDTH, OWN_TILES>>;

} // namespace attention::hopper

#endif
