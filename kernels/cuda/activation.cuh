// SiLU and GELU are f(x) = x * sigmoid(g(x)) with g(x) = linear * x + cubic * x^3, since
// (1 + tanh(u)) / 2 = sigmoid(2u). So one kernel serves both, and the bare sigmoid, without a branch.
#ifndef QLC_KERNELS_CUDA_ACTIVATION_CUH
#define QLC_KERNELS_CUDA_ACTIVATION_CUH

#include "kernels/cuda/values.cuh"

template <class T> struct Curve {
    float linear = 1, cubic = 0;
    bool bare;

    explicit Curve(int64_t function) : bare(function == ACTIVATION_SIGMOID) {
        if (function == ACTIVATION_GELU_TANH) {
            linear = 1.5957691216057308f; // 2 * sqrt(2 / pi)
            cubic = linear * 0.044715f;
        }
    }

    // The approximate instructions err by parts in a million, far below a 16-bit type's rounding. Flushing
    // subnormals halves their cost, and only affects results under 1e-38.
    DEVICE float sigmoid(float x) const {
        if (std::is_same_v<T, float>)
            return 1 / __fadd_rn(1, expf(-x * fmaf(cubic * x, x, linear)));
        constexpr float TO_POWER = -1.4426950408889634f; // -log2(e)
        float result = x * fmaf(TO_POWER * cubic, x * x, TO_POWER * linear);
        asm("ex2.approx.ftz.f32 %0, %0; add.rn.f32 %0, %0, 0f3F800000; rcp.approx.ftz.f32 %0, %0;"
            : "+f"(result));
        return result;
    }

    DEVICE float value(float x) const {
        return __fmul_rn(bare ? 1 : x, sigmoid(x));
    }

    DEVICE float slope(float x) const {
        float s = sigmoid(x), v = value(x);
        return fmaf(fmaf(-v, s, v), fmaf(3 * cubic, x * x, linear), bare ? 0 : s);
    }
};

#endif
