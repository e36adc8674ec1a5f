// The grouped matmul on any tensor cores, with fp32 sums. A block makes 128 rows of one expert's results.
// While one step multiplies, the block fills a later one's slot: first its rows, then its weights.
//
// The grid suits any routing: expert e has the row tiles from offsets[e] / 128 + e on, and blocks that find
// no rows leave at once.
#include "kernels/cuda/experts/stack.cuh"

namespace experts {
namespace {

constexpr int NARROW = 32; // a job's columns, in place of TILE, for an adapter's first half

using Rows = SharedTile<TILE, DEPTH>;

__host__ __device__ constexpr int slot_bytes(int width) {
    return Rows::BYTES + (width < DEPTH ? DEPTH : width) * PANEL_ROW_BYTES;
}

template <int WIDTH, class T> DEVICE Job find_job(const Problem<T> &problem) {
    int across = (int)divide_up(problem.out.columns, WIDTH), tile = blockIdx.x / across, expert = -1;
    auto first_tile = [&](int expert) { return max(problem.offsets[expert], 0) / TILE + expert; };
    for (int first = 0; first < problem.experts; first += BLOCK_THREADS) {
        int own = first + threadIdx.x;
        expert += __syncthreads_count(own < problem.experts && first_tile(own) <= tile);
    }
    expert = max(expert, 0);
    RowRange range = rows_of_expert(problem.offsets, expert, (int)problem.out.rows);
    int first_row = range.first + max(tile - first_tile(expert), 0) * TILE;
    return {expert, first_row, min(range.end - first_row, TILE), (int)(blockIdx.x % across) * WIDTH};
}

// A warp has 32 rows and 64 columns of a whole tile, or 16 rows of a narrow one.
template <class T, bool TRANSPOSE, int WIDTH> struct Sums {
    static constexpr int COUNT = WIDTH == TILE ? 2 : 1, COLUMNS = WIDTH / COUNT;
    Fragment<COLUMNS> fragments[COUNT] = {};
    const int first_row = threadIdx.x / WARP / COUNT * COUNT * FRAGMENT_ROWS,
              first_column = threadIdx.x / WARP % COUNT * COLUMNS;

    DEVICE void add(uint32_t slot) {
        const Rows left = {slot};
        const SharedTile<COLUMNS, DEPTH> right = {slot + Rows::BYTES + first_column * PANEL_ROW_BYTES};
        if constexpr (TRANSPOSE) {
            dot_rows<T, COUNT>(fragments, left, first_row, right);
        } else {
            UNROLLED for (int inner = 0; inner < DEPTH; inner += 16) {
                Square<SquareUse::LEFT> lefts[COUNT];
                UNROLLED for (int f = 0; f < COUNT; f++) {
                    lefts[f] = square_at<SquareUse::LEFT>(left, first_row + f * FRAGMENT_ROWS, inner);
                }
                UNROLLED for (int column = 0; column < COLUMNS; column += 16) {
                    auto square = square_at<SquareUse::RIGHT>(right, inner, column);
                    UNROLLED for (int f = 0; f < COUNT; f++) {
                        multiply_squares<T>(fragments[f].values[column / 8],
                                            fragments[f].values[column / 8 + 1], lefts[f], square);
                    }
                }
            }
        }
    }
};

// `corner` is the fragment's own share of a job.
template <class T, int COLUMNS>
DEVICE void store(const Problem<T> &problem, Job corner, Fragment<COLUMNS> &sums) {
    int columns = (int)problem.out.columns - corner.first_column;
    sums.for_each([&](float &sum, int, int) { sum *= problem.alpha; });
    auto add = [&](const View<T> &matrix, int first_row, int row_step) {
        sums.for_each([&](float &sum, int half, int column) {
            if (fragment_row(half) < corner.rows && column + lane_column() < columns)
                sum += (float)matrix.at(first_row + row_step * fragment_row(half),
                                        corner.first_column + lane_column() + column);
        });
    };
    if (problem.biases.columns > 0)
        add(problem.biases, corner.expert, 0);
    if (problem.addend.columns > 0)
        add(problem.addend, corner.first_row, 1);
    __syncwarp(); // the addend may be where other lanes store
    store_fragment(&problem.out.at(corner.first_row, corner.first_column), problem.out.stride, corner.rows,
                   columns, sums, {1, 1});
}

template <class T, bool TRANSPOSE, int WIDTH>
__global__ void __launch_bounds__(BLOCK_THREADS, BEFORE_AMPERE   ? 1
                                                 : WIDTH == TILE ? 2
                                                                 : 3)
    tiled_kernel(const __grid_constant__ Problem<T> problem) {
    require_tensor_cores<T>();
    constexpr int SLOTS = slots_for(COMPILED_CAPABILITY);
    extern __shared__ __align__(1024) char grouped_memory[];
    const Job job = find_job<WIDTH>(problem);
    if (job.rows <= 0)
        return;
    auto slot_of = [&](unsigned step) {
        return shared_address(grouped_memory) + step % SLOTS * slot_bytes(WIDTH);
    };
    auto decode = [&](int code, float group_scale) {
        return scale_decode(code, group_scale, __ldg(problem.codes.offset));
    };
    const Scales scales = WIDTH == TILE ? problem.scales : NO_CODES;
    const RowCopier<T, TILE, BLOCK_THREADS> copier(problem, job);
    const Dequantizer<T, TRANSPOSE, BLOCK_THREADS> dequantizer(problem, job, scales);
    auto piece = dequantizer.fetch(0);
    Sums<T, TRANSPOSE, WIDTH> sums;
    for (int filled = 0, step = 1 - SLOTS; step < problem.steps; filled++, step++) {
        if (step >= 0) {
            await_copies<SLOTS - 2>();
            __syncthreads(); // this step's slot is full, and the last one's is free
        }
        uint32_t slot = slot_of(filled);
        if (filled < problem.steps)
            copier.template start<TRANSPOSE, WIDTH>(filled, slot, slot + Rows::BYTES, scales);
        commit_copies();
        if (scales != NO_CODES && filled < problem.wide_steps) {
            dequantizer.write(piece, slot + Rows::BYTES, decode);
            piece = dequantizer.fetch(filled + 1);
        }
        if (step >= 0 && sums.first_row < job.rows)
            sums.add(slot_of(step));
    }
    UNROLLED for (int f = 0; f < sums.COUNT; f++) {
        int down = sums.first_row + f * FRAGMENT_ROWS;
        store(problem,
              {job.expert, job.first_row + down, job.rows - down, job.first_column + sums.first_column},
              sums.fragments[f]);
    }
}

template <class T, int WIDTH> const char *launch_tiles(const grouped_matmul_args &op, const Launch &launch) {
    unsigned blocks = (op.out.rows / TILE + op.offsets.columns - 1) * divide_up(op.out.columns, WIDTH);
    return launch_with_shared(
        launch, op.transpose ? tiled_kernel<T, true, WIDTH> : tiled_kernel<T, false, WIDTH>, blocks,
        BLOCK_THREADS, slots_for(launch.capability) * slot_bytes(WIDTH), Problem<T>(op));
}

template <class T> const char *launch_by_width(const grouped_matmul_args &op, const Launch &launch) {
    bool narrow = op.format == STACK_FLOATS && op.out.columns <= NARROW;
    return narrow ? launch_tiles<T, NARROW>(op, launch) : launch_tiles<T, TILE>(op, launch);
}

} // namespace

bool tiled_matmul_takes(const grouped_matmul_args &op, const Launch &launch) {
    return takes_packs(op, launch) && Dequantizer<f16, true, BLOCK_THREADS>::suits(op);
}

const char *tiled_matmul(const grouped_matmul_args &op, const Launch &launch) {
    return op.a.dtype == DTYPE_BF16 ? launch_by_width<bf16>(op, launch) : launch_by_width<f16>(op, launch);
}

} // namespace experts
