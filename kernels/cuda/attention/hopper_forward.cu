// Attention's forward on Hopper, with fp32 sums. A warpgroup computes one step's softmax while the tensor
// cores sum the values of the step before, and then work for the other warpgroup.
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/attention/pipeline.cuh"

namespace attention {
namespace {

using namespace hopper;

template <typename Element, int WIDTH>
__device__ void run_job(const Problem &problem, Reader<WIDTH, 1> &reader) {
    const auto &memory = reader.memory;
    Fragment<WIDTH> out = {};
    Weights<Element, KEY_STEP_ROWS> weights;
    Softmax softmax;
    // Gives the slot of the step's values. Waiting for them here also stops ptxas from moving the wait for
    // the running matmul ahead of the softmax.
    auto absorb = [&](Fragment<KEY_STEP_ROWS> &scores, Mask mask, int keys) {
        reader.release(keys);
        softmax.absorb(scores, problem.scale_log2, mask, reader.warp_row);
        pin(scores);
        return reader.next_slot();
    };

    Fragment<KEY_STEP_ROWS> first_scores;
    int keys = reader.next_slot();
    start_dot_rows<Element>(first_scores, reader.own(0), reader.group_row, memory.whole(keys));
    Mask mask = memory.masks[keys];
    await<0>(first_scores);
    int values = absorb(first_scores, mask, keys);
    weights.pack(first_scores);
    for (int i = 1; i < reader.job.steps; i++) {
        Fragment<KEY_STEP_ROWS> scores;
        keys = reader.next_slot();
        start_dot_rows<Element>(scores, reader.own(0), reader.group_row, memory.whole(keys));
        softmax.rescale(out);
        start_adding_rows(out, weights, memory.whole(values));
        mask = memory.masks[keys];
        await<1>(scores);
        int next_values = absorb(scores, mask, keys);
        await<0>(out, weights);
        reader.release(values);
        values = next_values;
        weights.pack(scores);
    }
    reader.release_own();
    softmax.rescale(out);
    start_adding_rows(out, weights, memory.whole(values));
    await<0>(out, weights);
    reader.release(values);
    softmax.finish<Element>(problem, reader.job, {reader.warp_row, 0}, out);
}

template <typename Element, int WIDTH>
__global__ void __launch_bounds__(THREADS, 1)
    forward(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps) {
    if constexpr (COMPILED) {
        auto &memory = initialize_pipeline<Pipeline<WIDTH, 1>>();
        if (uniform(threadIdx.x / GROUP_THREADS) == 0) {
            Loader<Pipeline<WIDTH, 1>> loader(problem, maps, memory);
            if (loader.enlist())
                loader.template load_jobs<QUERIES>();
        } else {
            Reader<WIDTH, 1> reader(memory);
            while (reader.next_job())
                run_job<Element>(problem, reader);
        }
    }
}

} // namespace

const char *hopper_forward(Problem &problem, const Launch &launch) {
    TensorMaps maps = {};
    TRY(make_tensor_maps(problem, maps));
    prepare_forward(problem, TILE_ROWS, KEY_STEP_ROWS, launch);
    return with_tile_format<HOPPER_HEAD_SIZE>(problem, [&](auto element, auto width) {
        return launch_with_shared(launch, forward<decltype(element), width.value>, launch.processors, THREADS,
                                  sizeof(Pipeline<width.value, 1>), problem, maps);
    });
}

} // namespace attention
