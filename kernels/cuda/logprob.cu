// A token's log-probability and its gradient in the logits, in fp32. A block takes a row.
//
// The first pass keeps a running maximum and sum of exponentials in each thread, and leaves as much of the
// row as fits in shared memory, so the second reads little again: 400 us against 470 for 2,048 x 128,256 in
// bf16 on an H100.
#include "kernels/cuda/logits.cuh"

namespace {

constexpr int PACKS_IN_FLIGHT = 4;
constexpr int STATIC_SHARED_BYTES = 1024; // ample for block_reduce

template <class T, class Cap>
__global__ void __launch_bounds__(MAX_BLOCK_THREADS)
    logprob_kernel(View<T> logits, View<int32_t> tokens, View<float> out, View<float> hit, View<T> slope,
                   float slope_unit, Cap cap, int kept_packs) {
    extern __shared__ uint4 shared[];
    Pack<T> *kept = (Pack<T> *)shared;
    int64_t row = blockIdx.x, packs = divide_up(logits.columns, PACK), token = tokens.at(row);
    bool known = token >= 0 && token < logits.columns;
    float chosen = known && threadIdx.x == 0 ? cap((float)logits.at(row, token)) : 0;
    auto capped = [&](const Pack<T> &values) { return floats_of([&](int i) { return cap(values[i]); }); };

    RunningSoftmax<T> softmax;
    for (int64_t first = threadIdx.x; first < packs; first += PACKS_IN_FLIGHT * blockDim.x) {
        Pack<T> loaded[PACKS_IN_FLIGHT];
        UNROLLED for (int i = 0; i < PACKS_IN_FLIGHT; i++) {
            loaded[i] = logits.load(row, (first + i * blockDim.x) * PACK);
        }
        UNROLLED for (int i = 0; i < PACKS_IN_FLIGHT; i++) {
            int64_t pack = first + i * blockDim.x;
            softmax.add(capped(loaded[i]), logits.columns - pack * PACK);
            if (pack < kept_packs)
                kept[pack] = loaded[i];
        }
    }
    softmax.merge_block();
    if (threadIdx.x == 0)
        out.at(row) = chosen - softmax.largest - logf(softmax.total);
    if (threadIdx.x == 0 && hit.columns)
        hit.at(row) = chosen >= softmax.largest;
    if (slope.columns == 0)
        return;

    float factor = -slope_unit / softmax.total;
    for (int64_t pack = threadIdx.x; pack < packs; pack += blockDim.x) {
        Floats values = capped(pack < kept_packs ? kept[pack] : logits.load(row, pack * PACK));
        Floats slopes =
            floats_of([&](int i) { return factor * exponential<T>(values[i] - softmax.largest); });
        if (known && token / PACK == pack)
            slopes = floats_of([&](int i) { return slopes[i] + (i == token % PACK ? slope_unit : 0); });
        slope.store(row, pack * PACK, floats_of([&](int i) { return slopes[i] * cap.slope(values[i]); }));
    }
}

// A kernel of its own, so that a loss that reports none of this pays nothing for it.
template <class T, class Cap>
__global__ void __launch_bounds__(MAX_BLOCK_THREADS)
    describe_kernel(View<T> logits, View<float> mean, View<float> entropy, Cap cap) {
    int64_t row = blockIdx.x;
    auto for_each_logit = [&](auto visit) {
        for (int64_t column = threadIdx.x * PACK; column < logits.columns; column += blockDim.x * PACK) {
            Pack<T> values = logits.load(row, column);
            UNROLLED for (int i = 0; i < PACK; i++) {
                if (column + i < logits.columns)
                    visit(cap(values[i]));
            }
        }
    };
    float largest = -FLT_MAX, sum = 0, total = 0, weighted = 0;
    for_each_logit([&](float logit) { largest = fmaxf(largest, logit), sum += logit; });
    largest = block_reduce(largest, Maximum(), -FLT_MAX);
    for_each_logit([&](float logit) {
        float power = exponential<T>(logit - largest);
        total += power, weighted += power * (logit - largest);
    });
    sum = block_sum(sum), total = block_sum(total), weighted = block_sum(weighted);
    if (threadIdx.x > 0)
        return;
    mean.at(row) = sum / (float)logits.columns;
    entropy.at(row) = logf(total) - weighted / total;
}

template <class T, class Cap> const char *logprob(const logprob_args &op, Cap cap, const Launch &launch) {
    int64_t packs = divide_up(op.logits.columns, PACK);
    int threads = (int)std::min<int64_t>(divide_up(packs, PACKS_IN_FLIGHT * WARP) * WARP, MAX_BLOCK_THREADS);
    if (op.mean.columns) // first, since the slope may take the logits' place
        describe_kernel<<<op.logits.rows, threads, 0, launch.stream>>>(
            view<T>(op.logits), view<float>(op.mean), view<float>(op.entropy), cap);
    int64_t room = (launch.shared_bytes_limit - STATIC_SHARED_BYTES) / sizeof(Pack<T>);
    int kept_packs = op.slope.columns == 0 ? 0 : (int)std::min(packs, room);
    return launch_with_shared(launch, logprob_kernel<T, Cap>, op.logits.rows, threads,
                              kept_packs * sizeof(Pack<T>), view<T>(op.logits), view<int32_t>(op.tokens),
                              view<float>(op.out), view<float>(op.hit), view<T>(op.slope),
                              (float)(1 << op.slope_exponent), cap, kept_packs);
}

template <class Cap> struct Tempered {
    Cap cap;
    float temperature, inverse;

    DEVICE float operator()(float logit) const {
        return __fmul_rn(cap(logit), inverse); // never fused, so the largest less itself is 0
    }

    DEVICE float slope(float tempered) const {
        return cap.slope(tempered * temperature) * inverse;
    }
};

template <class Cap> const char *at_temperature(const logprob_args &op, Cap cap, const Launch &launch) {
    if (op.temperature == 0 || op.temperature == 1)
        return FOR_FLOAT_TYPE(op.logits.dtype, logprob, op, cap, launch);
    Tempered<Cap> tempered = {cap, (float)op.temperature, (float)(1 / op.temperature)};
    return FOR_FLOAT_TYPE(op.logits.dtype, logprob, op, tempered, launch);
}

} // namespace

const char *cuda_logprob(const logprob_args &op, const Launch &launch) {
    if (op.logits.rows == 0)
        return nullptr;
    return op.cap == 0 ? at_temperature(op, Uncapped(), launch)
                       : at_temperature(op, Capped{(float)op.cap, (float)(1 / op.cap)}, launch);
}
