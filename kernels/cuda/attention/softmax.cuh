// What the tensor-core kernels do to a fragment of scores between two matmuls, forward and backward.
// Scores arrive unscaled, so that scaling and subtracting take one instruction; the scale must be positive.
#ifndef QLC_KERNELS_CUDA_ATTENTION_SOFTMAX_CUH
#define QLC_KERNELS_CUDA_ATTENTION_SOFTMAX_CUH

#include "kernels/cuda/attention/fragments.cuh"

namespace attention {

__device__ inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// One bit for each of the lane's columns in a row, set for those before `end`.
__device__ inline uint32_t columns_before(int end) {
    int reach = max(end - lane_column(), 0);
    return __funnelshift_lc(~0u, 0, reach / 8 * 2 + min(reach % 8, 2));
}

template <int COLUMNS>
__device__ void apply_mask(Fragment<COLUMNS> &fragment, const Mask &mask, int first_row, float hidden) {
    static_assert(COLUMNS / QUAD <= 32);
    if (mask.shows_all(first_row, FRAGMENT_ROWS, COLUMNS))
        return;
    uint32_t visible[2];
    for (int half = 0; half < 2; half++) {
        Span columns = mask.visible_columns(first_row + fragment_row(half));
        visible[half] = columns_before(columns.end) & ~columns_before(columns.start);
    }
    fragment.for_each([&](float &value, int half, int column) {
        value = visible[half] & 1u << (column / 8 * 2 + column % 2) ? value : hidden;
    });
}

// The running softmax of a lane's two rows. Weights are relative to the highest score so far.
class Softmax {
  public:
    // Turns scores into weights. `rescale` must follow before they are added to the output.
    template <int COLUMNS>
    __device__ void absorb(Fragment<COLUMNS> &scores, float scale_log2, const Mask &mask, int first_row) {
        apply_mask(scores, mask, first_row, -INFINITY);
        float highest[2] = {peaks[0], peaks[1]}, offsets[2];
        scores.for_each([&](float score, int half, int) { highest[half] = fmaxf(highest[half], score); });
        for (int half = 0; half < 2; half++) {
            float peak = quad_reduce(highest[half], Maximum());
            decays[half] = fast_exp2((peaks[half] - peak) * scale_log2);
            peaks[half] = peak;
            totals[half] *= decays[half];
            offsets[half] = peak * scale_log2;
        }
        scores.for_each([&](float &score, int half, int) {
            score = fast_exp2(fmaf(score, scale_log2, -offsets[half]));
            totals[half] += score;
        });
    }

    template <int WIDTH> __device__ void rescale(Fragment<WIDTH> &out) const {
        // In a long example most steps bring none of a warp's rows a higher score.
        if (__any_sync(ALL_LANES, decays[0] != 1 || decays[1] != 1))
            out.for_each([&](float &value, int half, int) { value *= decays[half]; });
    }

    // Writes the fragment's rows of out and lse.
    template <typename Element, int WIDTH>
    __device__ void finish(const Problem &problem, const Job &job, Place place,
                           const Fragment<WIDTH> &out) const {
        float factors[2];
        for (int half = 0; half < 2; half++) {
            float total = quad_reduce(totals[half], Sum());
            factors[half] = __fdividef(1, total);
            int row = place.row + fragment_row(half);
            if (place.column + lane_column() == 0 && row < job.tile.rows)
                *element_at<float>(problem.lse, job.tile.start + row, job.head) =
                    peaks[half] * problem.scale + __logf(total);
        }
        store_fragment<Element>(problem.out, job, problem.head_size, place, out, factors);
    }

  private:
    float peaks[2] = {LOWEST_SCORE, LOWEST_SCORE}, totals[2] = {}, decays[2] = {};
};

// The statistics of a job that owns queries: one of each kind for each of the lane's rows.
struct RowStatistics {
    float log_sums[2] = {}, deltas[2] = {};

    __device__ void load(const Problem &problem, const Job &job, int first_row) {
        for (int half = 0; half < 2; half++)
            if (int row = first_row + fragment_row(half); row < job.tile.rows) {
                log_sums[half] = problem.log_sums[problem.statistic_index(job.head, job.tile.start + row)];
                deltas[half] = problem.deltas[problem.statistic_index(job.head, job.tile.start + row)];
            }
    }
    __device__ float log_sum(int half, int) const {
        return log_sums[half];
    }
    __device__ float delta(int half, int) const {
        return deltas[half];
    }
};

// The statistics of one step's queries, in shared memory, for a job that owns keys.
template <int COLUMNS> struct alignas(float2) ColumnStatistics {
    float log_sums[COLUMNS], deltas[COLUMNS];

    // Starts copies for one column. Past the step's end they give zeros.
    __device__ void start_loading(const Problem &problem, const Step &step, int column) {
        bool present = column < step.mask.columns;
        int64_t index = problem.statistic_index(step.head, step.start + (present ? column : 0));
        start_copy(log_sums + column, problem.log_sums + index, present);
        start_copy(deltas + column, problem.deltas + index, present);
    }
    __device__ float log_sum(int, int column) const {
        return pick(log_sums, column);
    }
    __device__ float delta(int, int column) const {
        return pick(deltas, column);
    }

  private:
    __device__ static void start_copy(float *to, const float *from, bool present) {
        if constexpr (BEFORE_AMPERE)
            copy_to_shared<float>(shared_address(to), from, present);
        else
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
                         "r"(present ? 4 : 0)
                         : "memory");
    }
    __device__ static float pick(const float *values, int column) {
        float2 pair = reinterpret_cast<const float2 *>(values)[column / 2 + quad_member()];
        return column % 2 ? pair.y : pair.x;
    }
};

template <Side SIDE, int COLUMNS>
__device__ const auto &statistics_for(const RowStatistics &rows, const ColumnStatistics<COLUMNS> &columns) {
    if constexpr (SIDE == QUERIES)
        return rows;
    else
        return columns;
}

// The mask comes last because its branch stops ptxas from moving a later wait ahead of the exponentials.
template <int COLUMNS, typename Statistics>
__device__ void to_probabilities(Fragment<COLUMNS> &scores, const Statistics &statistics, float scale_log2,
                                 const Mask &mask, int first_row) {
    scores.for_each([&](float &score, int half, int column) {
        score = fast_exp2(fmaf(score, scale_log2, -statistics.log_sum(half, column)));
    });
    apply_mask(scores, mask, first_row, 0);
}

// Turns the gradient of the probabilities into that of the scaled scores.
template <int COLUMNS, typename Statistics>
__device__ void to_score_slopes(Fragment<COLUMNS> &slopes, const Fragment<COLUMNS> &probabilities,
                                const Statistics &statistics) {
    slopes.for_each([&](float &slope, int half, int column) {
        slope = probabilities.at(half, column) * (slope - statistics.delta(half, column));
    });
}

} // namespace attention

#endif
