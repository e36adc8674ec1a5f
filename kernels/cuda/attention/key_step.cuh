// One step of a Hopper job that owns keys, in backward of one pass or two.
#ifndef QLC_KERNELS_CUDA_ATTENTION_KEY_STEP_CUH
#define QLC_KERNELS_CUDA_ATTENTION_KEY_STEP_CUH

#include "kernels/cuda/attention/pipeline.cuh"

namespace attention::hopper {

// One statistic of a lane's columns. It is read before a matmul starts, since reads wait behind a matmul's.
class LaneStatistic {
  public:
    __device__ explicit LaneStatistic(const float (&values)[QUERY_STEP_ROWS]) {
        uint32_t address = shared_address(values + lane_column());
#pragma unroll
        for (int i = 0; i < QUERY_STEP_ROWS / 8; i++)
            asm volatile("ld.volatile.shared.v2.f32 {%0, %1}, [%2];"
                         : "=f"(pairs[i][0]), "=f"(pairs[i][1])
                         : "r"(address + 32 * i)
                         : "memory");
    }
    __device__ float log_sum(int, int column) const {
        return pairs[column / 8][column % 2];
    }
    __device__ float delta(int half, int column) const {
        return log_sum(half, column);
    }

  private:
    float pairs[QUERY_STEP_ROWS / 8][2];
};

// Calls keep(the scores' gradient) before the last matmul starts, and meanwhile() while it runs.
template <typename Element, typename Memory, int WIDTH, typename Keep, typename Meanwhile>
__device__ void run_key_step(const Problem &problem, ReadingEnd<Memory> &reader, Fragment<WIDTH> &dk,
                             Fragment<WIDTH> &dv, Keep keep, Meanwhile meanwhile) {
    const Memory &memory = reader.memory;
    Fragment<QUERY_STEP_ROWS> scores, slopes;
    Weights<Element, QUERY_STEP_ROWS> dv_weights, dk_weights;
    int slot = reader.next_slot();
    Mask mask = memory.masks[slot];
    LaneStatistic log_sums(memory.statistics[slot].log_sums);
    if (reader.group_row >= reader.job.tile.rows || mask.hides_all(reader.group_row, GROUP_ROWS)) {
        reader.release(slot);
        keep(decltype(dk_weights){});
        meanwhile();
        return;
    }
    auto q = memory.half(slot, 0), dout = memory.half(slot, 1);
    start_dot_rows<Element>(scores, reader.own(0), reader.group_row, q);
    start_dot_rows<Element>(slopes, reader.own(1), reader.group_row, dout);
    await<1>(scores);
    to_probabilities(scores, log_sums, problem.scale_log2, mask, reader.warp_row);
    LaneStatistic deltas(memory.statistics[slot].deltas);
    dv_weights.pack(scores);
    start_adding_rows(dv, dv_weights, dout);
    await<1>(slopes);
    to_score_slopes(slopes, scores, deltas);
    dk_weights.pack(slopes);
    keep(dk_weights);
    start_adding_rows(dk, dk_weights, q);
    meanwhile();
    await<0>(dk, dv, dk_weights, dv_weights);
    reader.release(slot);
}

} // namespace attention::hopper

#endif
