// A large bf16 matmul on Hopper's own instructions (sm_90a), whose Ending says what becomes of the sums.
//
// A pair of blocks (a cluster) stays on its processors and takes tile after tile. Each block has half of a
// tile's rows, and loads half of b for both. One warp loads, and two warpgroups multiply. These round a
// finished tile, hold it in registers, and end it piece by piece between the steps of the next, so that the
// tensor cores never wait for a store. Terms are added in order, wherever a row lies.
#ifndef QLC_KERNELS_CUDA_DENSE_PIPELINE_CUH
#define QLC_KERNELS_CUDA_DENSE_PIPELINE_CUH

#include "kernels/cuda/dense/dense.cuh"
#include "kernels/cuda/generation/overlap.cuh"
#include "kernels/cuda/sm90/boxes.cuh"
#include "kernels/cuda/sm90/group_matmuls.cuh"
#include "kernels/cuda/sm90/target.cuh"
#include "kernels/cuda/sm90/tensor_maps.cuh"
#include "kernels/cuda/warp_matmuls.cuh"

namespace dense {

constexpr int GROUP = 4 * WARP, MULTIPLIERS = 2, THREADS = (MULTIPLIERS + 1) * GROUP;
constexpr int WARPS = MULTIPLIERS * GROUP / WARP, PAIR = 2, SLOTS = 4, DEPTH = PANEL_COLUMNS;
constexpr int BLOCK_ROWS = WARPS * FRAGMENT_ROWS, TILE = PAIR * BLOCK_ROWS, HALF = TILE / PAIR;
constexpr int PANEL_SQUARES = PANEL_COLUMNS / 16, TALLEST_BAND = 8;

using Left = SharedTile<BLOCK_ROWS, DEPTH>;
template <bool TRANSPOSE> using Right = SharedTile<TRANSPOSE ? TILE : DEPTH, TRANSPOSE ? DEPTH : TILE>;
using Piece = SharedTile<FRAGMENT_ROWS, PANEL_COLUMNS>;

struct Memory {
    struct {
        char left[Left::BYTES], right[Right<true>::BYTES];
    } slots[SLOTS];
    char outgoing[WARPS][Piece::BYTES], incoming[WARPS][Piece::BYTES];
    sm90::Ring<SLOTS> ring;
    sm90::Barrier arrived[WARPS];
};

// A job is a strip of tiles side by side. Jobs go down a band of rows and then across it, there and back by
// turns, so that those that run together share most of what they read.
struct Schedule {
    int down, across, strip, band;

    __host__ __device__ int jobs() const {
        return down * across;
    }
};

template <class Ending> struct Problem {
    CUtensorMap a, b[PAIR];
    Schedule schedule;
    int inner;
    Ending ending;
};

// A warp's first row, and the tile's number from the left.
struct Place {
    int row, across;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

using sm90::elected;
using sm90::uniform;

constexpr int LOADER_REGISTERS = 24, MULTIPLIER_REGISTERS = 240;

// Gives the places of the block's first warp.
template <class Visit> DEVICE void for_each_tile(const Schedule &schedule, Visit visit) {
    ROLLED for (int job = blockIdx.x / PAIR; job < schedule.jobs(); job += gridDim.x / PAIR) {
        int band = job / (schedule.band * schedule.across), top = band * schedule.band;
        int height = min(schedule.band, schedule.down - top), within = job - top * schedule.across;
        int across = within / height, row = (top + within % height) * TILE + blockIdx.x % PAIR * BLOCK_ROWS;
        if (band % 2)
            across = schedule.across - 1 - across;
        ROLLED for (int i = 0; i < schedule.strip; i++) visit(Place{row, across * schedule.strip + i});
    }
}

template <bool TRANSPOSE, class Ending> DEVICE void load(const Problem<Ending> &problem, Memory &memory) {
    sm90::Cursor<SLOTS> cursor;
    int half = blockIdx.x % PAIR;
    for_each_tile(problem.schedule, [&](Place place) {
        int column = Ending::first_column(place.across, half);
        ROLLED for (int inner = 0; inner < problem.inner; inner += DEPTH) {
            int slot = cursor.wait_until_released(memory.ring);
            sm90::Barrier &filled = memory.ring.filled[slot];
            filled.announce(sizeof memory.slots[slot]);
            if (!elected())
                continue;
            uint32_t right = shared_address(memory.slots[slot].right) + half * Right<TRANSPOSE>::BYTES / PAIR;
            if (TRANSPOSE)
                sm90::start_box_for_cluster<PAIR>(right, problem.b[half], column, 2 * inner, filled);
            UNROLLED for (int left = 0; !TRANSPOSE && left < HALF; left += PANEL_COLUMNS) {
                sm90::start_box_for_cluster<PAIR>(right + Right<false>::offset(0, left), problem.b[half],
                                                  inner, 2 * (column + left), filled);
            }
            sm90::start_box(shared_address(memory.slots[slot].left), problem.a, place.row, 2 * inner, filled);
        }
    });
    // The other block arrives at this one's barriers until it is done.
    for (int slot = 0; slot < SLOTS; slot++)
        cursor.wait_until_released(memory.ring);
}

// How a warp moves pieces, one at a time each way.
class Port {
  public:
    DEVICE Port(Memory &memory, int warp) : memory(memory), warp(warp) {}

    // square(i) gives the piece's columns from 16 i on.
    template <class SquareOf>
    DEVICE void store(const CUtensorMap &map, int row, int column, SquareOf square) {
        const Piece piece = {shared_address(memory.outgoing[warp])};
        int lane = threadIdx.x % WARP;
        finish_storing();
        UNROLLED for (int i = 0; i < PANEL_SQUARES; i++) {
            const auto pack = square(i);
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                             square_addresses(piece, 0, 16 * i)(lane % 16, lane / 16 * 8)),
                         "r"(pack.words[0]), "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3])
                         : "memory");
        }
        sm90::publish_to_engines();
        __syncwarp();
        if (elected())
            sm90::store_box(piece.address, map, row, 2 * column);
    }

    DEVICE void finish_storing() const {
        sm90::await_stored_boxes();
        __syncwarp();
    }

    DEVICE void request(const CUtensorMap &map, int row, int column) {
        sm90::publish_to_engines(); // or the copy may overtake the warp's reads of the piece before
        memory.arrived[warp].announce(Piece::BYTES);
        if (elected())
            sm90::start_box(shared_address(memory.incoming[warp]), map, row, 2 * column,
                            memory.arrived[warp]);
    }

    DEVICE Piece receive() {
        memory.arrived[warp].wait(parity);
        parity ^= 1;
        return {shared_address(memory.incoming[warp])};
    }

  private:
    Memory &memory;
    const int warp;
    int parity = 0;
};

template <bool TRANSPOSE> class Multiplier {
  public:
    Fragment<TILE> sums;

    DEVICE Multiplier(Memory &memory, int warp) : memory(memory), warp(warp) {}

    DEVICE void begin() {
        slot = cursor.wait_until_filled(memory.ring);
        multiply<false>(0, 16);
        multiply<true>(16, DEPTH - 16);
    }

    DEVICE void step() {
        advance([&] { multiply<true>(0, DEPTH); });
    }

    // The last step is short where an adapter's ranks end the inner dimension.
    DEVICE void finish(int depth) {
        advance([&] {
            multiply<true>(0, 16);
            ROLLED for (int inner = 16; inner < depth; inner += 16) multiply<true>(inner, 16);
        });
        sm90::await<0>(sums);
        release(slot);
    }

  private:
    template <class Start> DEVICE void advance(Start start) {
        int previous = slot;
        slot = cursor.wait_until_filled(memory.ring);
        start();
        sm90::await<1>();
        release(previous);
    }

    template <bool ADD> DEVICE void multiply(int first, int depth) {
        using sm90::describe;
        // An address's highest bits tell the blocks of a cluster apart, and a descriptor has no room for
        // them.
        uint32_t address = shared_address(memory.slots) % (1 << 18) + slot * sizeof memory.slots[0];
        uint64_t left = describe(Left{address}, warp / 4 * 64, 0);
        uint64_t right = describe(Right<TRANSPOSE>{address + Left::BYTES}, 0, 0);
        constexpr int RIGHT_BYTES = TRANSPOSE ? sizeof(bf16) : PANEL_ROW_BYTES; // for each inner index
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLLED for (int i = 0; i < depth; i += 16) {
            sm90::multiply_transposed<bf16, ADD, false, !TRANSPOSE>(
                sums, left + (first + i) * sizeof(bf16) / 16, right + (first + i) * RIGHT_BYTES / 16);
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    // A warpgroup's first warp tells the first block, and its second the second.
    DEVICE void release(int done) const {
        if (warp % 4 < PAIR && elected())
            memory.ring.released[done].arrive_in(warp % 4);
    }

    Memory &memory;
    const int warp;
    sm90::Cursor<SLOTS> cursor;
    int slot;
};

// An Ending has a Held tile. `hold` fills that from the sums, and `end` is called for each of PIECES with the
// places of the tile that is held and of the one in the making. Either row is negative if there is none.
template <bool TRANSPOSE, class Ending>
DEVICE void multiply(const Problem<Ending> &problem, Memory &memory, int warp) {
    Multiplier<TRANSPOSE> multiplier(memory, warp);
    Port port(memory, warp);
    typename Ending::Held held = {};
    Place place = {-1, 0};
    int whole_steps = (problem.inner - 1) / DEPTH;
    for_each_tile(problem.schedule, [&](Place next) {
        next.row += warp * FRAGMENT_ROWS;
        multiplier.begin();
        UNROLLED for (int piece = 0; piece <= Ending::PIECES; piece++) {
            int steps = (whole_steps - 1 + piece) / (Ending::PIECES + 1);
            ROLLED for (int step = 0; step < steps; step++) multiplier.step();
            if (piece < Ending::PIECES)
                problem.ending.end(piece, held, place, next, port);
        }
        multiplier.finish(problem.inner - whole_steps * DEPTH);
        problem.ending.hold(multiplier.sums, held);
        place = next;
    });
    UNROLLED for (int piece = 0; piece < Ending::PIECES; piece++)
        problem.ending.end(piece, held, place, {-1, 0}, port);
    port.finish_storing();
}

#endif

template <bool TRANSPOSE, class Ending>
__global__ void IN_CLUSTERS(PAIR) __launch_bounds__(THREADS, 1)
    kernel(const __grid_constant__ Problem<Ending> problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char dense_memory[]; // the swizzle repeats every 1,024 bytes
    Memory &memory = *(Memory *)dense_memory;
    if (threadIdx.x == 0) {
        for (sm90::Barrier &barrier : memory.arrived)
            barrier.initialize(1);
        memory.ring.initialize(PAIR * MULTIPLIERS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    await_earlier();
    int warp = uniform(threadIdx.x / WARP);
    if (warp >= WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
        if (warp == WARPS)
            load<TRANSPOSE>(problem, memory);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(MULTIPLIER_REGISTERS));
        multiply<TRANSPOSE>(problem, memory, warp);
    }
#endif
}

inline const char *map_pieces(const Tensor &tensor, CUtensorMap &map) {
    return sm90::make_byte_map(tensor, FRAGMENT_ROWS, PANEL_ROW_BYTES, map);
}

inline Schedule schedule_of(int64_t rows, int64_t tiles_across, int strip) {
    int down = (int)divide_up(rows, TILE);
    return {down, (int)divide_up(tiles_across, strip), strip,
            (int)divide_up(down, divide_up(down, TALLEST_BAND))};
}

// The jobs that the busiest pair takes.
inline int rounds_of(const Schedule &schedule, const Launch &launch) {
    return (int)divide_up(schedule.jobs(), launch.processors / PAIR);
}

// Each block of a pair has its own b, and a has over DEPTH columns. Processors that would not shorten the
// matmul are left to other streams.
template <bool TRANSPOSE, class Ending>
const char *launch_pairs(const Tensor &a, const Tensor (&b)[PAIR], const Schedule &schedule,
                         const Ending &ending, const Launch &launch) {
    Problem<Ending> problem = {{}, {}, schedule, (int)a.columns, ending};
    TRY(sm90::make_byte_map(a, BLOCK_ROWS, PANEL_ROW_BYTES, problem.a));
    for (int half = 0; half < PAIR; half++)
        TRY(sm90::make_byte_map(b[half], TRANSPOSE ? HALF : DEPTH, PANEL_ROW_BYTES, problem.b[half]));
    int pairs = (int)divide_up(schedule.jobs(), rounds_of(schedule, launch));
    return launch_overlapping<kernel<TRANSPOSE, Ending>>(launch, PAIR * pairs, THREADS, sizeof(Memory),
                                                         problem);
}

} // namespace dense

#endif
