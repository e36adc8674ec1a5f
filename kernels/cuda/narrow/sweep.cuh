// One reading of a wide matrix X, at the speed of the bus, which feeds narrow matmuls of two kinds:
//
//   by rows:     result [rows, rank] = alpha * X factor        by columns:  total [rank, columns] += narrow^T
//   X
//
// A block keeps to some columns, and a warp to a strip of those, for which it holds the factors and the
// totals in registers. Tiles of rows pass through a ring in shared memory, and a Source may compute X from
// them on the way. Each block leaves its fp32 sums in scratch, and `add_up` adds them in order. Ranks go in
// slices of 16.
#ifndef QLC_KERNELS_CUDA_NARROW_SWEEP_CUH
#define QLC_KERNELS_CUDA_NARROW_SWEEP_CUH

#include "kernels/cuda/narrow/exchange.cuh"
#include "kernels/cuda/narrow/sums.cuh"
#include "kernels/cuda/warp_matmuls.cuh"
#include "kernels/narrow.h"

constexpr int MAX_STAGES = 4;

// A block's warps, the rows and columns of its tiles, and how many blocks share a processor.
template <int WARPS_, int ROWS_, int WIDTH_, int RESIDENT_ = 1> struct SweepShape {
    static constexpr int WARPS = WARPS_, ROWS = ROWS_, WIDTH = WIDTH_, RESIDENT = RESIDENT_;
    static constexpr int THREADS = WARPS * WARP, STRIP = WIDTH / WARPS;
};

// A Source has a Shape and INPUTS matrices, `inputs`. Each kind does all that the one before it does.
enum class SourceKind {
    STORED,
    // compute(packs, row, column, inside) replaces the inputs' packs with those of its RESULTS.
    COMPUTED,
    // It needs sums over whole rows, so the blocks across form a cluster. begin(column) comes first.
    // measure(packs, sums) gives a pack's terms of its MEASURES sums, and compute() takes the totals last.
    MEASURED,
};

// Where an input has what goes with the pack at `column`, unless the Source overloads this.
template <class Source> DEVICE int input_byte(const Source &, int, int column) {
    return 2 * column;
}

// A matrix. A gate leaves few instructions to spare, and these addresses take three.
struct ByteRows {
    char *data;
    uint32_t row_bytes;

    template <class T = char> DEVICE T *at(uint32_t row, uint32_t byte) const {
        return (T *)(data + ((uint64_t)row * row_bytes + byte));
    }
};

inline ByteRows byte_rows(const Tensor &t) {
    return {t.columns ? (char *)t.data : nullptr, (uint32_t)(t.stride * dtype_bytes(t.dtype))};
}

// Of a factor or a narrow matrix. Absent ranks read as zeros.
struct Slice : ByteRows {
    int ranks;
};

// Part p of the columns goes with the columns of `narrows` from p * rank on.
template <int ROW_SLICES, int COLUMN_SLICES> struct Sweep {
    int first_row, end_row, stages, rank;
    int ends[MAX_NARROW_PARTS];
    Slice factors[ROW_SLICES + !ROW_SLICES], narrows[COLUMN_SLICES + !COLUMN_SLICES];
    float2 *row_sums;    // [blocks across, slice, 16 rows]: a square each
    float4 *column_sums; // [blocks down, slice, 16 columns], likewise
};

template <class Shape, class Source, int ROW_SLICES, int COLUMN_SLICES> struct SweepMemory {
    using Tile = SharedTile<Shape::ROWS, Shape::WIDTH>;
    static constexpr int NARROW_BYTES = Shape::ROWS * SLICE_RANKS * 2,
                         SQUARES = Shape::ROWS / 16 * ROW_SLICES;
    static constexpr int STAGE_BYTES = Source::INPUTS * Tile::BYTES + COLUMN_SLICES * NARROW_BYTES;
    static constexpr int SUMS_BYTES = Shape::WARPS * SQUARES * SQUARE_BYTES;
    static constexpr bool CLUSTERED = Source::KIND == SourceKind::MEASURED;
    static constexpr int RING_START = SUMS_BYTES + (CLUSTERED ? RowExchange<Shape>::BYTES : 0);

    static DEVICE uint32_t narrow_offset(int slice, int row, int rank) {
        return Source::INPUTS * Tile::BYTES + slice * NARROW_BYTES +
               (2 * row + (rank / PACK ^ row / 4 % 2)) * 16;
    }
};

// A strip of a factor [ranks, columns], of which `columns` exist from `left` on.
template <int COUNT>
DEVICE void load_factor(Square<SquareUse::RIGHT> (&squares)[COUNT], Slice factor, int left, int columns) {
    UNROLLED for (int i = 0; i < COUNT; i++) {
        int half = i % 2, rank = fragment_row(half), column = i / 2 * 32 + quad_member() * PACK;
        Pack<f16> pack = {};
        if (rank < factor.ranks && column < columns)
            pack = *factor.at<Pack<f16>>(rank, 2 * (left + column));
        transpose_in_quad(pack.words);
        UNROLLED for (int w = 0; w < 4; w++) squares[i - half + w / 2].words[2 * half + w % 2] =
            pack.words[w];
    }
}

// The same of a factor [columns, ranks].
template <int COUNT>
DEVICE void load_tall_factor(Square<SquareUse::RIGHT> (&squares)[COUNT], Slice factor, int left,
                             int columns) {
    UNROLLED for (int i = 0; i < 4 * COUNT; i++) {
        int column = i / 4 * 16 + fragment_row(i % 2), rank = i % 4 / 2 * 8 + lane_column();
        bool present = rank < factor.ranks && column < columns;
        squares[i / 4].words[i % 4] = present ? *factor.at<uint32_t>(left + column, 2 * rank) : 0;
    }
    UNROLLED for (int i = 0; i < 4 * COUNT; i++) {
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(squares[i / 4].words[i % 4]));
    }
}

DEVICE void wait_for_oldest(int stages) {
    static_assert(MAX_STAGES == 4);
    asm volatile("cp.async.wait_group 3;" ::: "memory");
    if (stages <= 3)
        asm volatile("cp.async.wait_group 2;" ::: "memory");
    if (stages <= 2)
        asm volatile("cp.async.wait_group 1;" ::: "memory");
    if (stages == 1)
        asm volatile("cp.async.wait_group 0;" ::: "memory");
}

DEVICE float4 vector_of(const float (&sums)[4]) {
    return {sums[0], sums[1], sums[2], sums[3]};
}

// Slice s multiplies result s, or the last one. Factors are tall where there are matmuls of both kinds.
template <class Shape, class Source, int ROW_SLICES, int COLUMN_SLICES>
DEVICE void sweep_block(Source source, const Sweep<ROW_SLICES, COLUMN_SLICES> &sweep) {
    using T = typename Source::Element;
    using Memory = SweepMemory<Shape, Source, ROW_SLICES, COLUMN_SLICES>;
    using Tile = typename Memory::Tile;
    constexpr int ROWS = Shape::ROWS, WIDTH = Shape::WIDTH, ACROSS = Shape::STRIP / 16;
    constexpr int ROW_THREADS = WIDTH / PACK, PASS_ROWS = Shape::THREADS / ROW_THREADS;
    extern __shared__ float4 shared[];
    uint32_t ring = shared_address(shared) + Memory::RING_START;
    RowExchange<Shape> exchange = {shared_address(shared) + Memory::SUMS_BYTES};
    if constexpr (Memory::CLUSTERED)
        exchange.open();

    int part = 0, left = blockIdx.x * WIDTH, end = sweep.ends[0];
    UNROLLED for (int next = 1; next < MAX_NARROW_PARTS; next++) {
        int start = next > 1 ? sweep.ends[next - 2] : 0;
        if (left >= end)
            left += end - start - (end - start + WIDTH - 1) / WIDTH * WIDTH, end = sweep.ends[part = next];
    }
    int own_row = threadIdx.x / ROW_THREADS, own_column = threadIdx.x % ROW_THREADS * PACK;
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, strip = warp * Shape::STRIP;
    bool has_column = left + own_column < end;

    // The last rows come first: whatever wrote them may have left them in the cache.
    int steps = (sweep.end_row - sweep.first_row + ROWS - 1) / ROWS, first_step = steps - 1 - blockIdx.y;
    auto fetch = [&](int step, uint32_t stage) {
        int top = sweep.first_row + step * ROWS;
        if (step >= 0) {
            UNROLLED for (int down = 0; down < ROWS; down += PASS_ROWS) {
                int row = own_row + down;
                UNROLLED for (int i = 0; i < Source::INPUTS; i++) {
                    start_copy(stage + i * Tile::BYTES + Tile::offset(row, own_column),
                               source.inputs[i].at(top + row, input_byte(source, i, left + own_column)),
                               has_column && top + row < sweep.end_row);
                }
            }
            int slice = threadIdx.x / (2 * ROWS), row = threadIdx.x / 2 % ROWS, rank = threadIdx.x % 2 * PACK;
            if (slice < COLUMN_SLICES) {
                const Slice &narrow = sweep.narrows[slice];
                start_copy(stage + Memory::narrow_offset(slice, row, rank),
                           narrow.at(top + row, 2 * (part * sweep.rank + rank)),
                           rank < narrow.ranks && top + row < sweep.end_row);
            }
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    await_earlier();
    if constexpr (Memory::CLUSTERED) {
        if (has_column)
            source.begin(left + own_column);
    }
#pragma unroll 1
    for (int i = 0; i < sweep.stages; i++)
        fetch(first_step - i * (int)gridDim.y, ring + i * Memory::STAGE_BYTES);

    Square<SquareUse::RIGHT> factors[ROW_SLICES + !ROW_SLICES][ACROSS];
    UNROLLED for (int s = 0; s != ROW_SLICES; s++) {
        if constexpr (COLUMN_SLICES > 0)
            load_tall_factor(factors[s], sweep.factors[s], left + strip, end - left - strip);
        else
            load_factor(factors[s], sweep.factors[s], left + strip, end - left - strip);
    }

    auto read_packs = [&](Pack<T> *packs, uint32_t stage, int down) {
        UNROLLED for (int i = 0; i < Source::INPUTS; i++) packs[i] =
            shared_at<Pack<T>>(stage + i * Tile::BYTES + Tile::offset(own_row + down, own_column));
    };
    // A tile is measured a step ahead, so that its sums travel during the matmuls of the tile before.
    auto measure = [&](const auto &source, uint32_t stage) {
        constexpr int MEASURES = std::decay_t<decltype(source)>::MEASURES;
        static_assert(ROWS / PASS_ROWS * MEASURES == EXCHANGED_SUMS);
        float measures[EXCHANGED_SUMS];
        UNROLLED for (int pass = 0; pass < ROWS / PASS_ROWS; pass++) {
            Pack<T> packs[Source::INPUTS];
            read_packs(packs, stage, pass * PASS_ROWS);
            source.measure(packs, measures + pass * MEASURES);
        }
        exchange.send(measures);
    };
    if constexpr (Memory::CLUSTERED) {
        exchange.meet();
        wait_for_oldest(sweep.stages);
        measure(source, ring);
    }

    float totals[COLUMN_SLICES + !COLUMN_SLICES][ACROSS][2][4] = {};
#pragma unroll 1
    for (int step = first_step, slot = 0; step >= 0; step -= gridDim.y) {
        uint32_t stage = ring + slot * Memory::STAGE_BYTES;
        slot = slot + 1 == sweep.stages ? 0 : slot + 1;
        [[maybe_unused]] float measures[EXCHANGED_SUMS];
        if constexpr (Memory::CLUSTERED)
            exchange.receive(measures);
        else
            wait_for_oldest(sweep.stages);
        if constexpr (Source::KIND != SourceKind::STORED) {
            UNROLLED for (int down = 0; down < ROWS; down += PASS_ROWS) {
                int row = sweep.first_row + step * ROWS + own_row + down;
                bool inside = has_column && row < sweep.end_row;
                Pack<T> packs[Source::INPUTS];
                read_packs(packs, stage, down);
                if constexpr (Memory::CLUSTERED)
                    source.compute(packs, row, left + own_column, inside,
                                   measures + down / PASS_ROWS * Source::MEASURES);
                else
                    source.compute(packs, row, left + own_column, inside);
                UNROLLED for (int i = 0; i < Source::RESULTS; i++)
                    shared_at<Pack<T>>(stage + i * Tile::BYTES + Tile::offset(own_row + down, own_column)) =
                        packs[i];
            }
        }
        if constexpr (Memory::CLUSTERED) {
            if (step >= (int)gridDim.y) {
                wait_for_oldest(sweep.stages - 1);
                measure(source, ring + slot * Memory::STAGE_BYTES);
            }
        }
        __syncthreads();
        UNROLLED for (int top = 0; top < ROWS; top += 16) {
            float sums[ROW_SLICES + !ROW_SLICES][2][4] = {};
            Square<SquareUse::LEFT> narrows[COLUMN_SLICES + !COLUMN_SLICES];
            UNROLLED for (int s = 0; s != COLUMN_SLICES; s++) {
                narrows[s] = read_left_transposed(
                    [&](int row, int rank) { return stage + Memory::narrow_offset(s, top + row, rank); });
            }
            UNROLLED for (int i = 0; i < ACROSS; i++) {
                UNROLLED for (int result = 0; result < Source::RESULTS; result++) {
                    bool is_last = result == Source::RESULTS - 1;
                    Tile tile = {stage + result * Tile::BYTES};
                    if (result < ROW_SLICES) {
                        auto wide = square_at<SquareUse::LEFT>(tile, top, strip + 16 * i);
                        UNROLLED for (int s = result; s < (is_last ? ROW_SLICES : result + 1); s++)
                            multiply_squares<T>(sums[s][0], sums[s][1], wide, factors[s][i]);
                    }
                    if (result < COLUMN_SLICES) {
                        auto wide = square_at<SquareUse::RIGHT>(tile, top, strip + 16 * i);
                        UNROLLED for (int s = result; s < (is_last ? COLUMN_SLICES : result + 1); s++)
                            multiply_squares<T>(totals[s][i][0], totals[s][i][1], narrows[s], wide);
                    }
                }
            }
            UNROLLED for (int i = 0; i < 2 * ROW_SLICES; i++) {
                int square = warp * Memory::SQUARES + i / 2 * (ROWS / 16) + top / 16;
                shared[square * SQUARE_VECTORS + i % 2 * WARP + lane] = vector_of(sums[i / 2][i % 2]);
            }
        }
        __syncthreads();
        fetch(step - sweep.stages * (int)gridDim.y, stage);
        constexpr int SLICE_PAIRS = ROWS * SLICE_RANKS / 2, PAIRS = ROW_SLICES * SLICE_PAIRS;
        UNROLLED for (int first = 0; first < PAIRS; first += Shape::THREADS) {
            unsigned i = first + Shape::THREADS - 1 - threadIdx.x; // the first warps have `narrows` to fetch
            if ((int)i >= PAIRS)
                continue;
            float2 sum = {};
            UNROLLED for (int w = 0; w < Shape::WARPS; w++) {
                float2 term = ((const float2 *)shared)[w * PAIRS + i];
                sum.x += term.x, sum.y += term.y;
            }
            unsigned slice = blockIdx.x * ROW_SLICES + i / SLICE_PAIRS;
            sweep.row_sums[(slice * steps + step) * SLICE_PAIRS + i % SLICE_PAIRS] = sum;
        }
    }
    admit_next();
    if constexpr (Memory::CLUSTERED)
        exchange.arrive();
    UNROLLED for (int s = 0; s != COLUMN_SLICES; s++) {
        if (!sweep.narrows[s].ranks)
            continue;
        int square = (((blockIdx.y * COLUMN_SLICES + s) * gridDim.x + blockIdx.x) * WIDTH + strip) / 16;
        UNROLLED for (int i = 0; i < 2 * ACROSS; i++) {
            sweep.column_sums[square * SQUARE_VECTORS + i * WARP + lane] = vector_of(totals[s][i / 2][i % 2]);
        }
    }
    if constexpr (Memory::CLUSTERED)
        exchange.meet();
}

template <class Shape, class Source, int ROW_SLICES, int COLUMN_SLICES>
__global__ void __launch_bounds__(Shape::THREADS, Shape::RESIDENT)
    sweep_kernel(const __grid_constant__ Source source,
                 const __grid_constant__ Sweep<ROW_SLICES, COLUMN_SLICES> sweep) {
    if (COMPILED_CAPABILITY < (Source::KIND == SourceKind::MEASURED ? HOPPER : AMPERE))
        __trap();
    else
        sweep_block<Shape>(source, sweep);
}

// What a sweep computes, by slice. Part p has the columns of `results` and `narrows` from p * rank on, and
// its own columns of `factors` and `totals`, or its own rows of those that are tall.
struct NarrowMatmuls {
    Tensor wide;
    const Numbers *ends = nullptr;
    int64_t rank = 0;
    struct {
        Tensor factor, result; // two slices with one result are added
    } by_rows[MAX_SLICES] = {};
    struct {
        Tensor narrow, total;
        bool tall;
    } by_columns[MAX_SLICES] = {};
    double alpha = 1;
};

inline bool in_packs(const Tensor &t) {
    return rows_aligned(t) && t.columns % PACK == 0 && (!t.columns || t.stride < 1 << 30);
}

inline bool can_sweep(const NarrowMatmuls &matmuls, const Launch &launch) {
    const Tensor &wide = matmuls.wide;
    bool can = launch.capability >= AMPERE && in_packs(wide) && wide.dtype != DTYPE_F32 && wide.rows > 0 &&
               std::max(wide.rows, wide.columns) < 1 << 24;
    for (int s = 0; s < MAX_SLICES; s++)
        can &= in_packs(matmuls.by_rows[s].factor) && in_packs(matmuls.by_columns[s].narrow);
    for (int64_t part = 0; matmuls.ends && part < matmuls.ends->count; part++)
        can &= (int64_t)matmuls.ends->values[part] % PACK == 0;
    return can;
}

// Nothing is launched, and `done` stays false, if it does not suit the operands, the card or the scratch.
// Rows whose sums would not fit the scratch together take several launches.
template <int ROW_SLICES, int COLUMN_SLICES, class Source, class Shape = typename Source::Shape>
const char *try_sweep(const Source &source, const NarrowMatmuls &matmuls, const Tensor &scratch,
                      const Launch &launch, bool &done) {
    using Memory = SweepMemory<Shape, Source, ROW_SLICES, COLUMN_SLICES>;
    constexpr int ROWS = Shape::ROWS, WIDTH = Shape::WIDTH;
    Sweep<ROW_SLICES, COLUMN_SLICES> sweep = {};
    constexpr int RESERVED_BYTES = 1 << 10; // by the card, for each block
    int shared_bytes = (launch.shared_bytes_limit + RESERVED_BYTES) / Shape::RESIDENT - RESERVED_BYTES;
    sweep.stages = std::min((shared_bytes - Memory::RING_START) / Memory::STAGE_BYTES, MAX_STAGES);
    if (sweep.stages < 1 + Memory::CLUSTERED || !can_sweep(matmuls, launch))
        return nullptr;

    int parts = matmuls.ends ? (int)matmuls.ends->count : 1, blocks_before[MAX_NARROW_PARTS + 1] = {};
    for (int part = 0; part < parts; part++) {
        sweep.ends[part] = matmuls.ends ? (int)matmuls.ends->values[part] : (int)matmuls.wide.columns;
        blocks_before[part + 1] =
            blocks_before[part] + (int)divide_up(sweep.ends[part] - (part ? sweep.ends[part - 1] : 0), WIDTH);
    }
    int64_t across = blocks_before[parts], all_steps = divide_up(matmuls.wide.rows, ROWS);
    int64_t scratch_bytes = std::min<int64_t>(scratch.columns, 1 << 30);
    int64_t split_bytes = across * COLUMN_SLICES * WIDTH / 16 * SQUARE_BYTES;
    int64_t step_bytes = across * Memory::SQUARES * SQUARE_BYTES;
    int64_t splits = Memory::CLUSTERED ? resident_clusters(launch, (int)across, Shape::RESIDENT)
                                       : std::max<int64_t>(launch.processors * Shape::RESIDENT / across, 1);
    splits = std::min(splits, all_steps);
    while (splits > 0 && splits * split_bytes > scratch_bytes / 2)
        splits--;
    int64_t most_steps = (scratch_bytes - splits * split_bytes) / std::max<int64_t>(step_bytes, 1);
    if (splits < 1 || most_steps < 1)
        return nullptr;
    done = true;

    auto slice_of = [&](const Tensor &t, int64_t ranks) {
        return t.columns ? Slice{byte_rows(t), (int)ranks} : Slice{byte_rows(matmuls.wide), 0};
    };
    for (int s = 0; s != ROW_SLICES; s++)
        sweep.factors[s] = slice_of(matmuls.by_rows[s].factor, matmuls.by_rows[s].result.columns);
    for (int s = 0; s != COLUMN_SLICES; s++)
        sweep.narrows[s] = slice_of(matmuls.by_columns[s].narrow, matmuls.by_columns[s].narrow.columns);
    sweep.rank = (int)matmuls.rank;
    sweep.column_sums = (float4 *)scratch.data;
    sweep.row_sums = (float2 *)((char *)scratch.data + splits * split_bytes);
    auto kernel = sweep_kernel<Shape, Source, ROW_SLICES, COLUMN_SLICES>;
    shared_bytes = Memory::RING_START + sweep.stages * Memory::STAGE_BYTES;
    CUDA_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    int64_t slab_rows = divide_up(all_steps, divide_up(all_steps, most_steps)) * ROWS;
    for (; sweep.first_row < matmuls.wide.rows; sweep.first_row = sweep.end_row) {
        sweep.end_row = (int)std::min(sweep.first_row + slab_rows, matmuls.wide.rows);
        int rows = sweep.end_row - sweep.first_row, steps = (int)divide_up(rows, ROWS);
        int down = (int)divide_up(steps, divide_up(steps, splits));
        TRY(launch_early(launch, kernel,
                         {dim3(across, down), Shape::THREADS, shared_bytes, Memory::CLUSTERED}, source,
                         sweep));
        Sums sums((float)matmuls.alpha);
        for (int part = 0; part < parts; part++) {
            int first = blocks_before[part], blocks = blocks_before[part + 1] - first,
                left = part ? sweep.ends[part - 1] : 0;
            for (int s = 0, squares = steps * ROWS / 16; s < ROW_SLICES; s++) {
                Tensor result = some_rows(matmuls.by_rows[s].result, sweep.first_row, rows);
                bool joint =
                    ROW_SLICES == 2 && matmuls.by_rows[0].result.data == matmuls.by_rows[1].result.data;
                result.data = (uint16_t *)result.data + part * matmuls.rank;
                if (result.columns && !(joint && s))
                    sums.add(result, true,
                             (const float4 *)sweep.row_sums +
                                 (first * ROW_SLICES + s) * squares * SQUARE_VECTORS,
                             joint ? 2 * blocks : blocks, joint ? squares : ROW_SLICES * squares);
            }
            for (int s = 0, squares = (int)across * WIDTH / 16; s != COLUMN_SLICES; s++) {
                const auto &[narrow, total, tall] = matmuls.by_columns[s];
                if (narrow.columns)
                    sums.add((tall ? some_rows : some_columns)(total, left, sweep.ends[part] - left), tall,
                             sweep.column_sums + (s * squares + first * WIDTH / 16) * SQUARE_VECTORS, down,
                             COLUMN_SLICES * squares);
            }
        }
        TRY(add_up(sums, launch));
    }
    return nullptr;
}

#endif
