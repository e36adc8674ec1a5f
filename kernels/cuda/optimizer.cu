// The gradient's squared norm, and the AdamW update.
#include "kernels/cuda/grid.cuh"

// Blocks leave their sums in `partials`. With no room for those, there is one block and it adds to `total`.
static __global__ void __launch_bounds__(MAX_BLOCK_THREADS)
    sum_squares_kernel(View<float> x, double *partials, float *total) {
    double sum = block_total(x, [](float value) { return value * value; });
    if (threadIdx.x == 0 && partials)
        partials[blockIdx.x] = sum;
    else if (threadIdx.x == 0)
        *total = (float)(*total + sum);
}

const char *cuda_sum_squares(const sum_squares_args &op, const Launch &launch) {
    View<float> x = view<float>(op.x);
    float *total = (float *)op.total.data;
    int64_t blocks = std::min({divide_up(x.rows * x.columns, MAX_BLOCK_THREADS * PACK),
                               op.scratch.columns / (int64_t)sizeof(double), (int64_t)2 * launch.processors});
    if (blocks <= 1) {
        sum_squares_kernel<<<1, MAX_BLOCK_THREADS, 0, launch.stream>>>(x, nullptr, total);
        return nullptr;
    }
    double *partials = (double *)op.scratch.data;
    sum_squares_kernel<<<blocks, MAX_BLOCK_THREADS, 0, launch.stream>>>(x, partials, total);
    return for_each_in_warps(launch, 1, 1, [=] __device__(int64_t, int64_t, int lane) {
        double sum = 0;
        for (int64_t block = lane; block < blocks; block += WARP)
            sum += partials[block];
        sum = warp_reduce(sum, Sum());
        if (lane == 0)
            *total = (float)(*total + sum);
    });
}

const char *cuda_adamw(const adamw_args &op, const Launch &launch) {
    View<float> parameter = view<float>(op.parameter), gradient = view<float>(op.gradient);
    View<float> mean = view<float>(op.mean), variance = view<float>(op.variance);
    const float *norm_squared = (const float *)op.norm_squared.data,
                *schedule = (const float *)op.schedule.data;
    float mean_rate = (float)(1 - op.beta1), beta2 = (float)op.beta2, variance_rate = (float)(1 - op.beta2);
    float eps = (float)op.eps, weight_decay = (float)op.weight_decay, clip = (float)op.clip;
    return for_each_pack(launch, op.parameter, [=] __device__(int64_t row, int64_t column) {
        Pack<float> parameters = parameter.load(row, column), gradients = gradient.load(row, column);
        Pack<float> old_means = mean.load(row, column), old_variances = variance.load(row, column);
        float norm = sqrtf(*norm_squared), rate = schedule[0];
        float step = rate / schedule[1], correction = sqrtf(schedule[2]), decay = 1 - rate * weight_decay;
        gradient.store(row, column, {});
        if (!isfinite(norm))
            return;
        float factor = clip > 0 ? fminf(1, clip / (norm + 1e-6f)) : 1;
        Floats clipped = floats_of([&](int i) { return gradients[i] * factor; });
        Floats means =
            floats_of([&](int i) { return old_means[i] + mean_rate * (clipped[i] - old_means[i]); });
        Floats variances = floats_of(
            [&](int i) { return beta2 * old_variances[i] + variance_rate * clipped[i] * clipped[i]; });
        auto updated = [&](int i) {
            return parameters[i] * decay - step * (means[i] / (sqrtf(variances[i]) / correction + eps));
        };
        mean.store(row, column, means);
        variance.store(row, column, variances);
        parameter.store(row, column, floats_of(updated));
    });
}
