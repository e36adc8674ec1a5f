// The divergence between two rows of logits, and its gradient, in fp32. A block takes a pair of rows through
// three passes: the softmaxes' divisors, the two sums, and the slope. A thread reads the same packs in each,
// so the slope may take the logits' place.
#include "kernels/divergence.h"

#include "kernels/cuda/logits.cuh"

namespace {

constexpr int MOST_THREADS = 512;

template <class T> struct Side {
    View<T> logits;
    Capped cap;

    DEVICE Floats load(int64_t column) const {
        Floats values = logits.load(blockIdx.x, column).widened();
        return cap.cap > 0 ? floats_of([&](int i) { return cap(values[i]); }) : values;
    }
};

template <class T> Side<T> side_of(Tensor logits, int64_t columns, double cap) {
    logits.columns = columns;
    return {view<T>(logits), {(float)cap, cap > 0 ? (float)(1 / cap) : 0}};
}

template <class T>
__global__ void __launch_bounds__(MOST_THREADS)
    divergence_kernel(Side<T> p, Side<T> q, Mixture mixture, View<float> out, View<T> slope,
                      float slope_unit) {
    int64_t columns = q.logits.columns, first = threadIdx.x * PACK, step = blockDim.x * PACK;
    RunningSoftmax<T> of_p, of_q;
    for (int64_t column = first; column < columns; column += step) {
        Floats ps = p.load(column), qs = q.load(column);
        of_p.add(ps, columns - column);
        of_q.add(qs, columns - column);
    }
    of_p.merge_block();
    of_q.merge_block();
    float log_p_total = logf(of_p.total), log_q_total = logf(of_q.total);
    auto chances_of = [&](float p_logit, float q_logit) {
        float log_p = p_logit - of_p.largest - log_p_total, log_q = q_logit - of_q.largest - log_q_total;
        return Chances{exponential<T>(log_p), exponential<T>(log_q), log_p, log_q};
    };

    float p_to_m = 0, q_to_m = 0;
    for (int64_t column = first; column < columns; column += step) {
        Floats ps = p.load(column), qs = q.load(column);
        int count = q.logits.count_at(column);
        UNROLLED for (int i = 0; i < PACK; i++) {
            Chances token = chances_of(ps[i], qs[i]);
            float log_m = log_mixed(mixture, token);
            p_to_m += i < count ? token.p * (token.log_p - log_m) : 0;
            q_to_m += i < count ? token.q * (token.log_q - log_m) : 0;
        }
    }
    p_to_m = block_sum(p_to_m), q_to_m = block_sum(q_to_m);
    if (threadIdx.x == 0)
        out.at(blockIdx.x) = mixture.p_weight * p_to_m + mixture.q_weight * q_to_m;

    for (int64_t column = first; column < slope.columns; column += step) {
        Floats ps = p.load(column), qs = q.load(column);
        int count = q.logits.count_at(column);
        slope.store(blockIdx.x, column, floats_of([&](int i) {
                        float own = divergence_slope(mixture, chances_of(ps[i], qs[i]), q_to_m);
                        return i < count ? slope_unit * own * (q.cap.cap > 0 ? q.cap.slope(qs[i]) : 1) : 0;
                    }));
    }
}

template <class T> const char *divergence(const divergence_args &op, const Launch &launch) {
    int64_t columns = std::min(op.logits.columns, op.reference.columns);
    int threads = (int)std::min<int64_t>(divide_up(op.logits.columns, PACK * WARP) * WARP, MOST_THREADS);
    divergence_kernel<<<op.logits.rows, threads, 0, launch.stream>>>(
        side_of<T>(op.reference, columns, op.reference_cap), side_of<T>(op.logits, columns, op.cap),
        mixture_of(op.beta), view<float>(op.out), view<T>(op.slope), (float)(1 << op.slope_exponent));
    return nullptr;
}

} // namespace

const char *cuda_divergence(const divergence_args &op, const Launch &launch) {
    return op.logits.rows == 0 ? nullptr : FOR_FLOAT_TYPE(op.logits.dtype, divergence, op, launch);
}
