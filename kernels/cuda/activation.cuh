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

    // The approximate instructions err by parts in a million, far below a 16-bit type's rounding.
    DEVICE float sigmoid(float x) const {
        float inner = x * fmaf(cubic * x, x, linear);
        if constexpr (std::is_same_v<T, float>)
            return 1 / __fadd_rn(1, expf(-inner));
        else
            return __fdividef(1, __fadd_rn(1, __expf(-inner)));
    }

    DEVICE float value(float x) const {
        return (bare ? 1 : x) * sigmoid(x);
    }

    DEVICE float slope(float x) const {
        float s = sigmoid(x);
        return fmaf((bare ? 1 : x) * s * (1 - s), fmaf(3 * cubic * x, x, linear), bare ? 0 : s);
    }
};

#endif
