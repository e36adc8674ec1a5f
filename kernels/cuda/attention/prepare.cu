// What runs before the attention kernels. One block for each side cuts the segments into tiles and sorts
// them, longest walk first; in backward the other blocks compute each query's statistics meanwhile.
#include "kernels/attention_scratch.h"
#include "kernels/cuda/attention/walk.cuh"

namespace attention {
namespace {

static_assert(sizeof(Tile) == ATTENTION_TILE_BYTES && sizeof(TileList) == ATTENTION_TILE_BYTES);

constexpr int THREADS = 256, BUCKETS = THREADS;
constexpr int HEAD_LANES = 8; // threads that share one head of one query

// Segment s starts at slot (its first row / tile_rows + s), so a slot finds its segment by bisection.
// A slot that is left over gives a tile with no rows.
__device__ Tile tile_in_slot(const Problem &problem, Side side, int slot) {
    const Operands &own = problem.sides[side];
    auto first_slot = [&](int index) {
        return rows_of(segment_at(problem, index), side).start / own.tile_rows + index;
    };
    int segment = 0;
    for (int end = problem.segments.rows; end - segment > 1;) {
        int middle = (segment + end) / 2;
        (first_slot(middle) <= slot ? segment : end) = middle;
    }
    Span rows = rows_of(segment_at(problem, segment), side);
    int start = rows.start + (slot - first_slot(segment)) * own.tile_rows;
    Tile tile = {segment, start, min(rows.end - start, own.tile_rows), 0};
    for (int link = segment; tile.rows > 0 && link >= 0; link = link_after(problem, side, tile, link))
        tile.steps += band_of(problem, side, tile, link, own.step_rows).steps(own.step_rows);
    return tile;
}

// A float's exponent and first four fraction bits give 16 buckets for each doubling.
__device__ int bucket_of(const Tile &tile) {
    int rank = (__float_as_int(tile.steps + 1.0f) - __float_as_int(1.0f)) >> 19;
    return max(BUCKETS - 1 - rank, 0);
}

// A stable counting sort. Inside a bucket a segment's longer walks come first too, so that the blocks of a
// long example stay abreast, and find each other's rows in L2. Backward in one pass depends on that order.
__device__ void list_tiles(const Problem &problem, Side side) {
    __shared__ int sizes[BUCKETS], places[BUCKETS];
    const Operands &own = problem.sides[side];
    sizes[threadIdx.x] = 0;
    __syncthreads();
    for (int slot = threadIdx.x; slot < own.slots; slot += THREADS)
        if (Tile tile = tile_in_slot(problem, side, slot); tile.rows > 0)
            atomicAdd(&sizes[bucket_of(tile)], 1);
    __syncthreads();
    int before = 0;
    for (int bucket = 0; bucket < threadIdx.x; bucket++)
        before += sizes[bucket];
    places[threadIdx.x] = before;
    if (threadIdx.x == BUCKETS - 1)
        *own.list = {before + sizes[threadIdx.x], 0};
    __syncthreads();
    for (int first = 0; first < own.slots; first += THREADS) {
        int turn = first + threadIdx.x, slot = side == QUERIES ? own.slots - 1 - turn : turn;
        Tile tile = turn < own.slots ? tile_in_slot(problem, side, slot) : Tile{};
        unsigned peers = __match_any_sync(ALL_LANES, tile.rows > 0 ? bucket_of(tile) : -1);
        int rank = __popc(peers & ((1u << threadIdx.x % WARP) - 1));
        for (int warp = 0; warp < THREADS / WARP; warp++) {
            if (tile.rows > 0 && warp == threadIdx.x / WARP) {
                int place = rank == 0 ? atomicAdd(&places[bucket_of(tile)], __popc(peers)) : 0;
                own.list->tiles()[__shfl_sync(peers, place, __ffs(peers) - 1) + rank] = tile;
            }
            __syncthreads();
        }
    }
}

// This thread's share of the sum of out * dout over one head.
__device__ float partial_delta(const Problem &problem, int query, int head) {
    float sum = 0;
    for (int column = threadIdx.x % HEAD_LANES * PACK; column < problem.head_size;
         column += HEAD_LANES * PACK) {
        Floats out = problem.out.load(query, head * problem.head_size + column);
        Floats dout = problem.sides[QUERIES].weighed.load(query, head * problem.head_size + column);
        for (int i = 0; i < PACK; i++)
            sum += out[i] * dout[i];
    }
    return sum;
}

__device__ void fill_statistics(const Problem &problem, unsigned block) {
    unsigned index = block * (THREADS / HEAD_LANES) + threadIdx.x / HEAD_LANES;
    int query = index / problem.sides[QUERIES].heads, head = index % problem.sides[QUERIES].heads;
    bool present = query < problem.out.rows;
    float log_sum = present ? *element_at<float>(problem.lse, query, head) * LOG2_E : 0;
    float delta = warp_reduce(present ? partial_delta(problem, query, head) : 0, Sum(), HEAD_LANES);
    if (present && threadIdx.x % HEAD_LANES == 0) {
        problem.log_sums[problem.statistic_index(head, query)] = log_sum;
        problem.deltas[problem.statistic_index(head, query)] = delta;
    }
}

__global__ void __launch_bounds__(THREADS) prepare(const __grid_constant__ Problem problem) {
    for (unsigned i = blockIdx.x * THREADS + threadIdx.x; i < problem.sums.turn_count;
         i += gridDim.x * THREADS)
        problem.sums.turns[QUERIES][i] = 0;
    if (blockIdx.x < SIDE_COUNT)
        list_tiles(problem, (Side)blockIdx.x);
    else
        fill_statistics(problem, blockIdx.x - SIDE_COUNT);
}

// Few heads at a time keep what the running blocks read inside the L2 cache, but the last section must have
// enough jobs for its short ones to even out its long ones.
void choose_tiling(Problem &problem, Side side, int tile_rows, int step_rows, const Launch &launch) {
    Operands &own = problem.sides[side];
    own.tile_rows = tile_rows;
    own.step_rows = step_rows;
    own.slots = attention_tile_slots(own.scored.rows, problem.segments.rows, tile_rows);
    int unit = side == QUERIES ? problem.group : 1, heads = unit;
    while (heads < own.heads &&
           (own.heads % heads != 0 || own.slots < divide_up(2 * launch.processors, heads)))
        heads += unit;
    own.section_heads = heads;
}

} // namespace

void prepare_forward(Problem &problem, int tile_rows, int step_rows, const Launch &launch) {
    choose_tiling(problem, QUERIES, tile_rows, step_rows, launch);
    prepare<<<1, THREADS, 0, launch.stream>>>(problem);
}

void prepare_backward(Problem &problem, Tiling queries, Tiling keys, const Launch &launch) {
    choose_tiling(problem, QUERIES, queries.tile_rows, queries.step_rows, launch);
    choose_tiling(problem, KEYS, keys.tile_rows, keys.step_rows, launch);
    unsigned blocks = SIDE_COUNT + divide_up(problem.lse.rows * problem.lse.columns, THREADS / HEAD_LANES);
    prepare<<<blocks, THREADS, 0, launch.stream>>>(problem);
}

} // namespace attention
