// Attention's backward on Hopper in two passes, with fp32 sums. A block takes jobs that own keys until there
// are none, and then jobs that own queries, which are shorter and so even out the end.
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/attention/key_step.cuh"

namespace attention {
namespace {

using namespace hopper;

template <typename Element, int WIDTH>
__device__ void run_key_job(const Problem &problem, Reader<WIDTH, 2> &reader) {
    Fragment<WIDTH> dk = {}, dv = {};
    for (int i = 0; i < reader.job.steps; i++)
        run_key_step<Element>(
            problem, reader, dk, dv, [](const auto &) {}, [] {});
    reader.release_own();
    store_gradients<KEYS, Element>(problem, reader.job, {reader.warp_row, 0}, dk, dv);
    __syncwarp(); // or ptxas assumes divergence, and keeps the descriptors out of uniform registers
}

template <typename Element, int WIDTH>
__device__ void run_query_job(const Problem &problem, Reader<WIDTH, 2> &reader) {
    const auto &memory = reader.memory;
    Fragment<WIDTH> dq = {};
    RowStatistics statistics;
    statistics.load(problem, reader.job, reader.warp_row);
    for (int left = reader.job.steps - 1; left >= 0; left--) {
        Fragment<KEY_STEP_ROWS> scores, slopes;
        Weights<Element, KEY_STEP_ROWS> weights;
        int values = reader.next_slot(), keys = reader.next_slot();
        start_dot_rows<Element>(scores, reader.own(0), reader.group_row, memory.whole(keys));
        start_dot_rows<Element>(slopes, reader.own(1), reader.group_row, memory.whole(values));
        Mask mask = memory.masks[keys];
        await<1>(scores);
        to_probabilities(scores, statistics, problem.scale_log2, mask, reader.warp_row);
        await<0>(slopes);
        reader.release(values);
        if (left == 0)
            reader.release_own();
        to_score_slopes(slopes, scores, statistics);
        weights.pack(slopes);
        start_adding_rows(dq, weights, memory.whole(keys));
        await<0>(dq, weights);
        reader.release(keys);
    }
    store_gradients<QUERIES, Element>(problem, reader.job, {reader.warp_row, 0}, dq, dq);
}

template <typename Element, int WIDTH>
__global__ void __launch_bounds__(THREADS, 1)
    backward(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps) {
    if constexpr (COMPILED) {
        auto &memory = initialize_pipeline<Pipeline<WIDTH, 2>>();
        if (uniform(threadIdx.x / GROUP_THREADS) == 0) {
            Loader<Pipeline<WIDTH, 2>> loader(problem, maps, memory);
            if (loader.enlist()) {
                loader.template load_jobs<KEYS>();
                loader.template load_jobs<QUERIES>();
            }
        } else {
            Reader<WIDTH, 2> reader(memory);
            while (reader.next_job())
                run_key_job<Element>(problem, reader);
            while (reader.next_job())
                run_query_job<Element>(problem, reader);
        }
    }
}

} // namespace

const char *hopper_backward(Problem &problem, const Launch &launch) {
    TensorMaps maps = {};
    TRY(make_tensor_maps(problem, maps));
    prepare_backward(problem, {TILE_ROWS, KEY_STEP_ROWS}, {TILE_ROWS, QUERY_STEP_ROWS}, launch);
    return with_tile_format<HOPPER_HEAD_SIZE>(problem, [&](auto element, auto width) {
        return launch_with_shared(launch, backward<decltype(element), width.value>, launch.processors,
                                  THREADS, sizeof(Pipeline<width.value, 2>), problem, maps);
    });
}

} // namespace attention
