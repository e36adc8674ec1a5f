// Attention on Hopper for heads above 128, with fp32 sums. A warpgroup's registers hold the sums of 64 rows
// and 256 columns, so each kind of job divides its work between the two warpgroups in its own way.
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/attention/wide_pipeline.cuh"

namespace attention {
namespace {

using namespace hopper;

using Sums = Fragment<PIECE_COLUMNS>;
template <Result RESULT, int WIDTH> using Worker = WideReader<WidePipeline<RESULT, WIDTH>>;

// sums += scores piece, after which the piece's slot is released.
template <typename Element, typename Memory, int STEP_ROWS>
__device__ void add_rows(WideReader<Memory> &reader, Sums &sums, const Fragment<STEP_ROWS> &scores,
                         int slot) {
    Weights<Element, STEP_ROWS> weights;
    weights.pack(scores);
    start_adding_rows(sums, weights, reader.memory.piece(slot));
    await<0>(sums, weights);
    reader.release(slot);
}

template <typename Element, typename Memory>
__device__ void store(const Problem &problem, const WideReader<Memory> &reader, const Tensor &tensor,
                      const Sums &sums, float factor) {
    store_fragment<Element>(tensor, reader.job, problem.head_size, reader.place(), sums, {factor, factor});
}

// For out and dv, which need the scores alone. With two pieces, each warpgroup multiplies its own columns,
// and the two add up their shares of each score.
template <typename Element, Result RESULT, int WIDTH>
__device__ void sum_by_probabilities(const Problem &problem, Worker<RESULT, WIDTH> &reader) {
    const auto &memory = reader.memory;
    const Place place = reader.place();
    Sums sums = {};
    Softmax softmax;
    for (int left = reader.job.steps - 1; left >= 0; left--) {
        typename Worker<RESULT, WIDTH>::Scores scores;
        int slot = reader.next_part();
        start_dot_rows<Element>(scores, reader.own_piece(0, reader.part()), reader.first_row(),
                                memory.piece(slot));
        Mask mask = memory.masks[slot];
        await<0>(scores);
        reader.release(slot);
        if (left == 0)
            reader.release_own();
        if constexpr (WIDTH > PIECE_COLUMNS)
            reader.trade(scores, Sum());
        if constexpr (RESULT == OUT) {
            softmax.absorb(scores, problem.scale_log2, mask, place.row);
            softmax.rescale(sums);
        }
        slot = reader.next_part();
        if constexpr (RESULT == DV)
            to_probabilities(scores, memory.statistics[slot], problem.scale_log2, mask, place.row);
        add_rows<Element>(reader, sums, scores, slot);
    }
    if constexpr (RESULT == OUT)
        softmax.finish<Element>(problem, reader.job, place, sums);
    else
        store<Element>(problem, reader, problem.sides[KEYS].weighed_gradient, sums, 1);
}

// For dq with one piece. Each warpgroup has rows of its own.
template <typename Element>
__device__ void sum_dq(const Problem &problem, Worker<DQ, PIECE_COLUMNS> &reader) {
    const auto &memory = reader.memory;
    Sums dq = {};
    RowStatistics statistics;
    statistics.load(problem, reader.job, reader.warp_row);
    for (int left = reader.job.steps - 1; left >= 0; left--) {
        Worker<DQ, PIECE_COLUMNS>::Scores scores, slopes;
        int values = reader.next_slot();
        start_dot_rows<Element>(slopes, reader.own(1), reader.group_row, memory.piece(values));
        int keys = reader.next_slot();
        start_dot_rows<Element>(scores, reader.own(0), reader.group_row, memory.piece(keys));
        Mask mask = memory.masks[keys];
        await<1>(slopes);
        reader.release(values); // early, since the next keys wait for this slot
        await<0>(scores);
        if (left == 0)
            reader.release_own();
        to_probabilities(scores, statistics, problem.scale_log2, mask, reader.warp_row);
        to_score_slopes(slopes, scores, statistics);
        add_rows<Element>(reader, dq, slopes, keys);
    }
    store<Element>(problem, reader, problem.sides[QUERIES].scored_gradient, dq, problem.scale);
}

// For dk and dv with one piece. The first warpgroup makes the probabilities, passes them on and sums dv. The
// second makes their gradient and sums dk.
template <typename Element>
__device__ void sum_dk_and_dv(const Problem &problem, Worker<DK_AND_DV, PIECE_COLUMNS> &reader) {
    const auto &memory = reader.memory;
    const bool first = reader.group() == 0;
    Sums sums = {};
    for (int left = reader.job.steps - 1; left >= 0; left--) {
        Worker<DK_AND_DV, PIECE_COLUMNS>::Scores scores;
        int dout = reader.next_slot(), q = reader.next_slot();
        int dotted = first ? q : dout, summed = first ? dout : q;
        start_dot_rows<Element>(scores, reader.own(reader.group()), 0, memory.piece(dotted));
        Mask mask = memory.masks[summed];
        await<0>(scores);
        reader.release(dotted);
        if (left == 0)
            reader.release_own();
        if (first) {
            to_probabilities(scores, memory.statistics[summed], problem.scale_log2, mask, reader.place().row);
            reader.give(scores);
        }
        reader.meet();
        if (!first)
            to_score_slopes(scores, reader.take(), memory.statistics[summed]);
        add_rows<Element>(reader, sums, scores, summed);
    }
    const Operands &keys = problem.sides[KEYS];
    store<Element>(problem, reader, first ? keys.weighed_gradient : keys.scored_gradient, sums,
                   first ? 1 : problem.scale);
}

// For dq or dk with two pieces. The first warpgroup makes the probabilities and the second their gradient,
// both over the whole head. They trade, and each sums its own columns.
template <typename Element, Result RESULT, int WIDTH>
__device__ void sum_by_slopes(const Problem &problem, Worker<RESULT, WIDTH> &reader) {
    constexpr Side SIDE = WidePipeline<RESULT, WIDTH>::SIDE;
    const auto &memory = reader.memory;
    const int group = reader.group(), row = reader.place().row;
    Sums sums = {};
    RowStatistics row_statistics;
    if (SIDE == QUERIES)
        row_statistics.load(problem, reader.job, row);
    for (int left = reader.job.steps - 1; left >= 0; left--) {
        typename Worker<RESULT, WIDTH>::Scores scores;
        if (group == 0) { // passes over the weighed operand
            reader.release(reader.next_slot());
            reader.release(reader.next_slot());
        }
        int low = reader.next_slot();
        start_dot_rows<Element>(scores, reader.own_piece(group, 0), 0, memory.piece(low));
        int high = reader.next_slot();
        start_dot_rows<Element, true>(scores, reader.own_piece(group, 1), 0, memory.piece(high));
        await<0>(scores);
        if (left == 0)
            reader.release_own();
        if (group == 1) { // moves on to the scored operand
            reader.release(low);
            reader.release(high);
            low = reader.next_slot();
            high = reader.next_slot();
        }
        int slot = reader.keep_part(low, high);
        const auto &statistics = statistics_for<SIDE>(row_statistics, memory.statistics[slot]);
        if (group == 0)
            to_probabilities(scores, statistics, problem.scale_log2, memory.masks[slot], row);
        else
            scores.for_each([&](float &slope, int half, int at) { slope -= statistics.delta(half, at); });
        reader.trade(scores, [](float mine, float theirs) { return mine * theirs; });
        add_rows<Element>(reader, sums, scores, slot);
    }
    store<Element>(problem, reader, problem.sides[SIDE].scored_gradient, sums, problem.scale);
}

template <typename Element, Result RESULT, int WIDTH>
__device__ void run_job(const Problem &problem, Worker<RESULT, WIDTH> &reader) {
    if (reader.job.steps == 0) // otherwise the last step does it
        reader.release_own();
    if constexpr (RESULT == OUT || RESULT == DV)
        sum_by_probabilities<Element>(problem, reader);
    else if constexpr (WIDTH > PIECE_COLUMNS)
        sum_by_slopes<Element>(problem, reader);
    else if constexpr (RESULT == DQ)
        sum_dq<Element>(problem, reader);
    else
        sum_dk_and_dv<Element>(problem, reader);
    __syncwarp(); // or ptxas assumes divergence, and keeps the descriptors out of uniform registers
}

template <typename Element, Result RESULT, int WIDTH>
__global__ void __launch_bounds__(THREADS, 1)
    run_jobs(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps) {
    if constexpr (COMPILED) {
        using Memory = WidePipeline<RESULT, WIDTH>;
        Memory &memory = initialize_pipeline<Memory>();
        if (uniform(threadIdx.x / GROUP_THREADS) == 0) {
            WideLoader<Memory> loader(problem, maps, memory);
            if (loader.enlist())
                loader.load_jobs();
        } else {
            WideReader<Memory> reader(memory);
            while (reader.next_job())
                run_job<Element>(problem, reader);
        }
    }
}

template <typename Element, Result RESULT, int WIDTH>
const char *launch_jobs(const Problem &problem, const TensorMaps &maps, const Launch &launch) {
    constexpr int BYTES = sizeof(WidePipeline<RESULT, WIDTH>);
    static_assert(BYTES <= SHARED_BYTES);
    return launch_with_shared(launch, run_jobs<Element, RESULT, WIDTH>, launch.processors, THREADS, BYTES,
                              problem, maps);
}

template <typename Element, int WIDTH> const char *forward(Problem &problem, const Launch &launch) {
    TensorMaps maps = {};
    TRY(make_tensor_maps(problem, maps, wide_step_rows(WIDTH)));
    prepare_forward(problem, wide_tile_rows(QUERIES, WIDTH), wide_step_rows(WIDTH), launch);
    return launch_jobs<Element, OUT, WIDTH>(problem, maps, launch);
}

template <typename Element, int WIDTH> const char *backward(Problem &problem, const Launch &launch) {
    constexpr int STEP_ROWS = wide_step_rows(WIDTH);
    TensorMaps maps = {};
    TRY(make_tensor_maps(problem, maps, STEP_ROWS));
    prepare_backward(problem, {wide_tile_rows(QUERIES, WIDTH), STEP_ROWS},
                     {wide_tile_rows(KEYS, WIDTH), STEP_ROWS}, launch);
    if constexpr (WIDTH == PIECE_COLUMNS) {
        TRY(launch_jobs<Element, DK_AND_DV, WIDTH>(problem, maps, launch));
    } else {
        TRY(launch_jobs<Element, DK, WIDTH>(problem, maps, launch));
        int *jobs_taken = &problem.sides[KEYS].list->jobs_taken; // dv draws the same jobs again
        CUDA_TRY(cudaMemsetAsync(jobs_taken, 0, sizeof *jobs_taken, launch.stream));
        TRY(launch_jobs<Element, DV, WIDTH>(problem, maps, launch));
    }
    return launch_jobs<Element, DQ, WIDTH>(problem, maps, launch);
}

} // namespace

const char *hopper_wide_forward(Problem &problem, const Launch &launch) {
    return with_tile_format<MAX_HEAD_SIZE, PIECE_COLUMNS>(problem, [&](auto element, auto width) {
        return forward<decltype(element), width.value>(problem, launch);
    });
}

const char *hopper_wide_backward(Problem &problem, const Launch &launch) {
    return with_tile_format<MAX_HEAD_SIZE, PIECE_COLUMNS>(problem, [&](auto element, auto width) {
        return backward<decltype(element), width.value>(problem, launch);
    });
}

} // namespace attention
