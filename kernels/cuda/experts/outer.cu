// The adapters' gradients: for each expert, the sum of its rows' outer products, in fp32.
#include "kernels/cuda/experts/grouped.cuh"

namespace {

template <class T> struct Outer {
    View<T> wide, narrow;
    View<float> total;
    RoutedRows routed;
    const int32_t *offsets;
    int experts, rank;
    bool interleaved;

    explicit Outer(const grouped_outer_args &op)
        : wide(view<T>(op.wide)), narrow(view<T>(op.narrow)), total(view<float>(op.total)),
          routed(op.indices, op.wide), offsets((const int32_t *)op.offsets.data),
          experts((int)op.offsets.columns - 1), rank((int)outer_rank(&op)), interleaved(op.interleaved) {}

    DEVICE float &total_at(int expert, int64_t j, int64_t column) const {
        return interleaved ? total.at(column, j * experts + expert)
                           : total.at((int64_t)expert * rank + j, column);
    }
};

template <class T> const char *plain_outer(const grouped_outer_args &args, const Launch &launch) {
    Outer<T> op(args);
    int64_t ranks = (int64_t)op.experts * op.rank;
    return for_each(launch, ranks, op.wide.columns, 1, [=] __device__(int64_t number, int64_t column) {
        int expert = (int)(number / op.rank), j = (int)(number % op.rank);
        RowRange range = rows_of_expert(op.offsets, expert, (int)op.narrow.rows);
        float sum = 0;
        for (int row = range.first; row < range.end; row++)
            if (int source = op.routed(row); source >= 0)
                sum += (float)op.narrow.at(row, j) * (float)op.wide.at(source, column);
        op.total_at(expert, j, column) += sum;
    });
}

// A warp sums all of one expert's rows, ROWS at a time, for a panel's columns and some ranks. A block's
// experts are neighbours, so that it can add whole sectors to interleaved totals.
constexpr int WARPS = BLOCK_THREADS / WARP, ROWS = 16, COLUMNS = PANEL_COLUMNS, RANKS = 32;
constexpr int NARROW_ROW_BYTES = 2 * RANKS + CHUNK_BYTES; // padded against bank conflicts, as are the sums
constexpr int SUMS_PITCH = COLUMNS + 1, EXPERT_PITCH = FRAGMENT_ROWS * SUMS_PITCH + 4;

using Panel = SharedTile<ROWS, COLUMNS>;
constexpr int SLOT_BYTES = Panel::BYTES + ROWS * NARROW_ROW_BYTES;
static_assert(EXPERT_PITCH * sizeof(float) <= slots_for(0) * SLOT_BYTES, "the sums take the slots' place");

template <class T> class Reader {
  public:
    DEVICE Reader(const Outer<T> &op, RowRange range) : op(op), row(range.first), end(range.end) {
        source = source_of(row);
    }

    // Starts to copy the next rows, if there are any.
    DEVICE void start(uint32_t slot) {
        int lane = threadIdx.x % WARP, sources = source;
        source = source_of(row + ROWS);
        if (row < end) {
            start_panel<ROWS, WARP>(slot, op.wide, blockIdx.y * COLUMNS, [&](int pass) {
                return __shfl_sync(ALL_LANES, sources, panel_row<WARP>(pass));
            });
            int own = lane / 2;
            UNROLLED for (int square = 0; square < RANKS; square += 16) {
                int column = square + lane % 2 * CHUNK_COLUMNS, j = blockIdx.z * RANKS + column;
                bool present = row + own < end && j < op.narrow.columns;
                if (blockIdx.z * RANKS + square < op.rank)
                    start_copy(slot + Panel::BYTES + own * NARROW_ROW_BYTES + 2 * column,
                               present ? &op.narrow.at(row + own, j) : op.narrow.data, present);
            }
        }
        row += ROWS;
        commit_copies();
    }

  private:
    DEVICE int source_of(int first) const {
        int own = first + threadIdx.x % ROWS;
        return own < end ? op.routed(own) : -1;
    }

    const Outer<T> &op;
    int row, end, source;
};

// Adds the block's sums for 16 ranks. A thread reads several totals before it writes any, to hide the wait.
template <class T> DEVICE void add_to_totals(const Outer<T> &op, const float *sums, int first_rank) {
    constexpr int TOGETHER = 8;
    int warp = op.interleaved ? threadIdx.x % WARPS : threadIdx.x / WARP, expert = blockIdx.x * WARPS + warp;
    int first = op.interleaved ? threadIdx.x / WARPS : threadIdx.x % WARP;
    int64_t pitch = op.interleaved ? op.experts : op.total.stride;
    _Pragma("unroll 1") for (int turn = 0; turn < COLUMNS / WARP * FRAGMENT_ROWS / TOGETHER; turn++) {
        int column = first + turn % (COLUMNS / WARP) * WARP, j = turn / (COLUMNS / WARP) * TOGETHER;
        int place = blockIdx.y * COLUMNS + column;
        int count = expert < op.experts && place < op.wide.columns ? op.rank - first_rank - j : 0;
        float *target = &op.total_at(expert, first_rank + j, place), totals[TOGETHER];
        UNROLLED for (int i = 0; i < TOGETHER; i++) totals[i] = i < count ? target[i * pitch] : 0;
        UNROLLED for (int i = 0; i < TOGETHER; i++) {
            if (i < count)
                target[i * pitch] = totals[i] + sums[warp * EXPERT_PITCH + (j + i) * SUMS_PITCH + column];
        }
    }
}

template <class T>
__global__ void __launch_bounds__(BLOCK_THREADS, 2) outer_kernel(const __grid_constant__ Outer<T> op) {
    require_tensor_cores<T>();
    constexpr int SLOTS = slots_for(COMPILED_CAPABILITY), SQUARES = RANKS / 16;
    extern __shared__ __align__(128) float outer_memory[];
    int warp = threadIdx.x / WARP, expert = blockIdx.x * WARPS + warp, first_rank = blockIdx.z * RANKS;
    auto slot_of = [&](unsigned step) {
        return shared_address(outer_memory) + (warp * SLOTS + step % SLOTS) * SLOT_BYTES;
    };
    RowRange range =
        expert < op.experts ? rows_of_expert(op.offsets, expert, (int)op.narrow.rows) : RowRange{};
    Reader<T> reader(op, range);
    Fragment<COLUMNS> sums[SQUARES] = {};
    for (int step = 0; step < SLOTS - 1; step++)
        reader.start(slot_of(step));
    for (int step = 0; range.first + step * ROWS < range.end; step++) {
        await_copies<SLOTS - 2>();
        __syncwarp(); // this step's slot is full, and the last one's is free
        reader.start(slot_of(step + SLOTS - 1));
        const Panel wide = {slot_of(step)};
        UNROLLED for (int s = 0; s < SQUARES; s++) {
            if (first_rank + 16 * s >= op.rank)
                break;
            auto left = read_left_transposed([&](int row, int column) {
                return wide.address + Panel::BYTES + row * NARROW_ROW_BYTES + 2 * (16 * s + column);
            });
            UNROLLED for (int column = 0; column < COLUMNS; column += 16) {
                multiply_squares<T>(sums[s].values[column / 8], sums[s].values[column / 8 + 1], left,
                                    square_at<SquareUse::RIGHT>(wide, 0, column));
            }
        }
    }
    UNROLLED for (int s = 0; s < SQUARES; s++) {
        if (first_rank + 16 * s >= op.rank)
            break;
        __syncthreads();
        sums[s].for_each([&](float sum, int half, int column) {
            outer_memory[warp * EXPERT_PITCH + fragment_row(half) * SUMS_PITCH + column + lane_column()] =
                sum;
        });
        __syncthreads();
        add_to_totals(op, outer_memory, first_rank + 16 * s);
    }
}

template <class T> const char *tiled_outer(const grouped_outer_args &args, const Launch &launch) {
    Outer<T> op(args);
    dim3 grid(divide_up(op.experts, WARPS), divide_up(op.wide.columns, COLUMNS), divide_up(op.rank, RANKS));
    return launch_with_shared(launch, outer_kernel<T>, grid, BLOCK_THREADS,
                              WARPS * slots_for(launch.capability) * SLOT_BYTES, op);
}

} // namespace

const char *cuda_grouped_outer(const grouped_outer_args &op, const Launch &launch) {
    if (!has_tensor_cores_for(op.wide.dtype, launch) || !is_in_packs(op.wide) || !is_in_packs(op.narrow))
        return FOR_FLOAT_TYPE(op.wide.dtype, plain_outer, op, launch);
    return op.wide.dtype == DTYPE_BF16 ? tiled_outer<bf16>(op, launch) : tiled_outer<f16>(op, launch);
}
