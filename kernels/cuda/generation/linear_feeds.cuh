// Two ways to take a block's codes and tokens through a ring of stages in shared memory. Both load the first
// AHEAD stages' codes in `begin`, and their tokens in `resume`; they use no other slot before the first
// `acquire`.
#ifndef QLC_KERNELS_CUDA_GENERATION_LINEAR_FEEDS_CUH
#define QLC_KERNELS_CUDA_GENERATION_LINEAR_FEEDS_CUH

#include "kernels/cuda/generation/copies.cuh"
#include "kernels/cuda/generation/linear.cuh"
#include "kernels/cuda/sm90/ring.cuh"
#include "kernels/cuda/sm90/tensor_maps.cuh"

namespace generation {

// A stage has BLOCKS blocks of each token and then of each row of weights, and a warp takes 16 of those rows.
template <int TOKENS_, int WARPS_, int BLOCKS_, int STAGES_> struct Stages {
    static constexpr int TOKENS = TOKENS_, WARPS = WARPS_, BLOCKS = BLOCKS_, COUNT = STAGES_;
    static constexpr int THREADS = WARPS * WARP, ROWS = WARPS * FRAGMENT_ROWS, COLUMNS = BLOCKS * NF4_BLOCK;
    static constexpr int ROW_BYTES = COLUMNS / 2, ROW_CHUNKS = ROW_BYTES / CHUNK_BYTES;
    using Input = SharedTile<TOKENS, COLUMNS>;
    static constexpr int STAGE_BYTES = Input::BYTES + ROWS * ROW_BYTES, BYTES = COUNT * STAGE_BYTES;
    static_assert(BLOCKS == 2 || BLOCKS == 4, "the copy engine swizzles rows of 64 or 128 bytes");

    uint32_t address;
    int part, first_token, first_row, first_column, count; // of the block's stages

    DEVICE SharedTile<TOKENS, PANEL_COLUMNS> input(int slot, int block) const {
        return {address + slot * STAGE_BYTES + block * Input::PANEL_BYTES};
    }

    // Swizzled so that eight rows' chunks lie in different banks.
    DEVICE uint32_t codes(int slot, int row, int chunk) const {
        return address + slot * STAGE_BYTES + Input::BYTES + row * ROW_BYTES +
               (chunk ^ row * ROW_CHUNKS / 8 % ROW_CHUNKS) * CHUNK_BYTES;
    }
};

// Every thread copies its share, and the block meets once a stage.
template <class Ring> class ThreadFeed {
  public:
    static constexpr int AHEAD = Ring::COUNT - 1, BYTES = 0;

    struct Sources {
        Tensor input, codes[MAX_PARTS];
    };

    static const char *describe(const decode_linear_args &op, Sources &sources) {
        sources.input = linear_scratch(&op).input;
        for (int index = 0; index < linear_parts(&op); index++)
            sources.codes[index] = codes_of(op, index);
        return nullptr;
    }

    DEVICE ThreadFeed(const Sources &sources, const Ring &ring, uint32_t) : sources(sources), ring(ring) {}

    DEVICE void begin() {
        for (int stage = 0; stage < AHEAD; stage++)
            load_codes(stage);
    }

    DEVICE void resume() {
        for (int stage = 0; stage < AHEAD; stage++)
            load_input(stage);
    }

    DEVICE int acquire(int stage) {
        await_copies<AHEAD - 1>();
        __syncthreads();
        load_codes(stage + AHEAD);
        load_input(stage + AHEAD);
        return stage % Ring::COUNT;
    }

    DEVICE void release(int) {}

  private:
    DEVICE void load_codes(int stage) const {
        const Tensor &codes = sources.codes[ring.part];
        int chunk = threadIdx.x % Ring::ROW_CHUNKS,
            byte = ring.first_column / 2 + stage * Ring::ROW_BYTES + chunk * CHUNK_BYTES;
        UNROLLED for (int down = 0; down < Ring::ROWS && stage < ring.count;
                      down += Ring::THREADS / Ring::ROW_CHUNKS) {
            int row = threadIdx.x / Ring::ROW_CHUNKS + down;
            start_streaming(ring.codes(stage % Ring::COUNT, row, chunk),
                            (const char *)codes.data + (ring.first_row + row) * codes.stride + byte,
                            byte < codes.columns && ring.first_row + row < codes.rows);
        }
    }

    // Ends the stage's group of copies.
    DEVICE void load_input(int stage) const {
        int column = ring.first_column + stage * Ring::COLUMNS;
        Tensor rest = sources.input;
        rest.data = (uint16_t *)rest.data + column;
        if (stage < ring.count)
            start_loading<Ring::THREADS>(typename Ring::Input{ring.input(stage % Ring::COUNT, 0).address},
                                         rest, ring.first_token, (int)rest.rows - ring.first_token, 0,
                                         (int)rest.columns - column);
        commit_copies();
    }

    const Sources &sources;
    const Ring ring;
};

// The first warp has the copy engine (sm_90) fill each slot, and no warp waits for another. A stage is
// released during the next, so the slot that is filled is the one before that.
template <class Ring> class EngineFeed {
    using Barriers = sm90::Ring<Ring::COUNT>;

  public:
    static constexpr int AHEAD = Ring::COUNT - 2, BYTES = sizeof(Barriers);

    struct Sources {
        CUtensorMap input, codes[MAX_PARTS];
    };

    static const char *describe(const decode_linear_args &op, Sources &sources) {
        for (int index = 0; index < linear_parts(&op); index++)
            TRY(sm90::make_byte_map(codes_of(op, index), Ring::ROWS, Ring::ROW_BYTES, sources.codes[index]));
        return sm90::make_byte_map(linear_scratch(&op).input, Ring::TOKENS, PANEL_ROW_BYTES, sources.input);
    }

    DEVICE EngineFeed(const Sources &sources, const Ring &ring, uint32_t address)
        : sources(sources), ring(ring), barriers(shared_at<Barriers>(address)) {}

    // The block must meet between this and `acquire`.
    DEVICE void begin() {
        if (!loads())
            return;
        if (sm90::elected()) {
            asm volatile("prefetch.tensormap [%0];" ::"l"(&sources.input));
            barriers.initialize(Ring::WARPS);
        }
        __syncwarp();
        for (int stage = 0; stage < min(AHEAD, ring.count); stage++)
            load_codes(stage, filling.wait_until_released(barriers));
    }

    DEVICE void resume() {
        for (int stage = 0; loads() && stage < min(AHEAD, ring.count); stage++)
            load_input(stage, stage);
    }

    DEVICE int acquire(int stage) {
        if (loads() && stage + AHEAD < ring.count) {
            int slot = filling.wait_until_released(barriers);
            load_codes(stage + AHEAD, slot);
            load_input(stage + AHEAD, slot);
        }
        return reading.wait_until_filled(barriers);
    }

    DEVICE void release(int slot) {
        __syncwarp();
        if (threadIdx.x % WARP == 0)
            barriers.released[slot].arrive();
    }

  private:
    static DEVICE bool loads() {
        return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0) ==
               0; // so that the compiler knows the warp agrees
    }

    DEVICE void load_box(uint32_t target, const CUtensorMap &map, int row, int byte, int slot) const {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%2, %3}], [%4];" ::"r"(target),
                     "l"(&map), "r"(byte), "r"(row), "r"(barriers.filled[slot].address())
                     : "memory");
    }

    DEVICE void load_codes(int stage, int slot) const {
        barriers.filled[slot].announce(Ring::STAGE_BYTES);
        if (sm90::elected())
            load_box(ring.codes(slot, 0, 0), sources.codes[ring.part], ring.first_row,
                     ring.first_column / 2 + stage * Ring::ROW_BYTES, slot);
    }

    DEVICE void load_input(int stage, int slot) const {
        if (!sm90::elected())
            return;
        UNROLLED for (int block = 0; block < Ring::BLOCKS; block++) {
            load_box(ring.input(slot, block).address, sources.input, ring.first_token,
                     2 * (ring.first_column + stage * Ring::COLUMNS + block * NF4_BLOCK), slot);
        }
    }

    const Sources &sources;
    const Ring ring;
    Barriers &barriers;
    sm90::Cursor<Ring::COUNT> filling, reading;
};

} // namespace generation

#endif
