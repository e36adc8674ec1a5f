// What the kernels that give a block to each row of logits share: soft caps, and the softmax's divisor.
#ifndef QLC_KERNELS_CUDA_LOGITS_CUH
#define QLC_KERNELS_CUDA_LOGITS_CUH

#include <float.h>

#include "kernels/cuda/grid.cuh"

template <class T> DEVICE float exponential(float x) {
    if constexpr (std::is_same_v<T, float>)
        return expf(x);
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * (float)M_LOG2E));
    return power;
}

struct Uncapped {
    DEVICE float operator()(float logit) const {
        return logit;
    }

    DEVICE float slope(float) const {
        return 1;
    }
};

struct Capped {
    float cap, inverse;

    DEVICE float operator()(float logit) const {
        return cap * tanhf(logit * inverse);
    }

    DEVICE float slope(float capped) const {
        return (cap - capped) * (cap + capped) * (inverse * inverse);
    }
};

template <class T> struct RunningSoftmax {
    float largest = -FLT_MAX, total = 0; // total is the sum of exp(logit - largest)

    DEVICE void raise_to(float bound) {
        total *= exponential<T>(largest - bound);
        largest = bound;
    }

    DEVICE void add(const Floats &logits) {
        float bound = largest;
        UNROLLED for (int i = 0; i < PACK; i++) bound = fmaxf(bound, logits[i]);
        raise_to(bound);
        UNROLLED for (int i = 0; i < PACK; i++) total += exponential<T>(logits[i] - largest);
    }

    DEVICE void add(const Floats &logits, int64_t columns_left) {
        if (columns_left >= PACK)
            add(logits);
        else
            add(floats_of([&](int i) { return i < columns_left ? logits[i] : -INFINITY; }));
    }

    DEVICE void merge_block() {
        raise_to(block_reduce(largest, Maximum(), -FLT_MAX));
        total = block_sum(total);
    }
};

#endif
