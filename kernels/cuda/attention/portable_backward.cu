// Attention's backward on the tensor cores of any card from sm_80 on, with fp32 sums.
//
// A block takes one job, and each of its warps 16 of the tile's rows. The next step loads into a second
// buffer meanwhile. Heads wider than 128 do not fit a warp's registers, so two warps then compute the same
// scores and each sums half of the columns.
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/attention/warp_products.cuh"

namespace attention {
namespace {

// Two small blocks on a processor hide each other's waits: on an H100, 12% faster than one of twice the rows.
constexpr int ROW_WARPS = 4, TILE_ROWS = ROW_WARPS * FRAGMENT_ROWS;

template <int WIDTH> struct Shape {
    static constexpr int WARP_COLUMNS = WIDTH < 128 ? WIDTH : 128;
    static constexpr int THREADS = WIDTH / WARP_COLUMNS * ROW_WARPS * WARP;
    static constexpr int STEP_ROWS = 4096 / WIDTH; // both stages together take 32 KB
    using Own = SharedTile<TILE_ROWS, WIDTH>;
    using Other = SharedTile<STEP_ROWS, WIDTH>;

    struct Stage {
        char scored[Other::BYTES], weighed[Other::BYTES];
        ColumnStatistics<STEP_ROWS> statistics;
    };
    struct Memory {
        char scored[Own::BYTES], weighed[Own::BYTES];
        Stage stages[2];
    };
    static_assert(sizeof(Stage) % PANEL_ROW_BYTES == 0 && sizeof(Memory) <= 99 << 10, "for consumer cards");
};

template <Side SIDE, int WIDTH>
__device__ void start_step(const Problem &problem, typename Shape<WIDTH>::Stage &stage, const Step &step) {
    using S = Shape<WIDTH>;
    using Other = typename S::Other;
    const Operands &other = problem.sides[opposite(SIDE)];
    start_loading<S::THREADS>(Other{shared_address(stage.scored)}, other.scored, step.start,
                              step.mask.columns, step.head, problem.head_size);
    start_loading<S::THREADS>(Other{shared_address(stage.weighed)}, other.weighed, step.start,
                              step.mask.columns, step.head, problem.head_size);
    if (SIDE == KEYS && threadIdx.x < S::STEP_ROWS)
        stage.statistics.start_loading(problem, step, threadIdx.x);
}

template <Side SIDE, typename Element, int WIDTH>
__global__ void __launch_bounds__(Shape<WIDTH>::THREADS) backward(const __grid_constant__ Problem problem) {
    using S = Shape<WIDTH>;
    extern __shared__ __align__(128) char portable_memory[];
    auto &memory = *reinterpret_cast<typename S::Memory *>(portable_memory);
    Job job;
    if (!find_job<SIDE>(problem, blockIdx.x, job))
        return;
    int warp = threadIdx.x / WARP;
    Place place = {warp % ROW_WARPS * FRAGMENT_ROWS, warp / ROW_WARPS * S::WARP_COLUMNS};
    typename S::Own own_scored = {shared_address(memory.scored)},
                    own_weighed = {shared_address(memory.weighed)};
    Fragment<S::WARP_COLUMNS> scored_gradient = {}, weighed_gradient = {};
    RowStatistics row_statistics;
    if (SIDE == QUERIES)
        row_statistics.load(problem, job, place.row);

    Walk<SIDE, S::STEP_ROWS> walk(problem, job);
    Step step = {};
    if (job.steps > 0) {
        const Operands &own = problem.sides[SIDE];
        start_loading<S::THREADS>(own_scored, own.scored, job.tile.start, job.tile.rows, job.head,
                                  problem.head_size);
        start_loading<S::THREADS>(own_weighed, own.weighed, job.tile.start, job.tile.rows, job.head,
                                  problem.head_size);
        step = walk.next();
        start_step<SIDE, WIDTH>(problem, memory.stages[0], step);
    }
    for (int i = 0; i < job.steps; i++) {
        Mask mask = step.mask;
        finish_loading();
        if (i + 1 < job.steps) {
            step = walk.next();
            start_step<SIDE, WIDTH>(problem, memory.stages[(i + 1) % 2], step);
        }
        if (place.row >= job.tile.rows || mask.hides_all(place.row, FRAGMENT_ROWS))
            continue;
        const auto &stage = memory.stages[i % 2];
        const auto &statistics = statistics_for<SIDE>(row_statistics, stage.statistics);
        typename S::Other scored = {shared_address(stage.scored)}, weighed = {shared_address(stage.weighed)};
        Fragment<S::STEP_ROWS> scores = {}, slopes = {};
        dot_rows<Element, 1>(&scores, own_scored, place.row, scored);
        dot_rows<Element, 1>(&slopes, own_weighed, place.row, weighed);
        to_probabilities(scores, statistics, problem.scale_log2, mask, place.row);
        if (SIDE == KEYS)
            add_weighted_rows<Element, 1>(&weighed_gradient, &scores, weighed, place.column);
        to_score_slopes(slopes, scores, statistics);
        add_weighted_rows<Element, 1>(&scored_gradient, &slopes, scored, place.column);
    }
    store_gradients<SIDE, Element>(problem, job, place, scored_gradient, weighed_gradient);
}

} // namespace

const char *portable_backward(Problem &problem, const Launch &launch) {
    return with_tile_format<MAX_HEAD_SIZE>(problem, [&](auto element, auto width) {
        using Element = decltype(element);
        using S = Shape<width.value>;
        int bytes = sizeof(typename S::Memory);
        prepare_backward(problem, TILE_ROWS, S::STEP_ROWS, S::STEP_ROWS, launch);
        TRY(launch_with_shared(launch, backward<KEYS, Element, width.value>, problem.sides[KEYS].job_bound(),
                               S::THREADS, bytes, problem));
        return launch_with_shared(launch, backward<QUERIES, Element, width.value>,
                                  problem.sides[QUERIES].job_bound(), S::THREADS, bytes, problem);
    });
}

} // namespace attention
