// The functions of the `curve` op and their derivatives, shared by the CPU and GPU kernels. Each is written
// so that no exponential overflows and nothing cancels.
#ifndef QLC_KERNELS_CURVES_H
#define QLC_KERNELS_CURVES_H

#include <math.h>

#include "kernels/ops.h"
#include "kernels/random.h"

// 1 - p for a log-probability. fp32 cannot tell a p closer to 1 than this from 1, whose odds are infinite.
PORTABLE float complement_of(float log_probability) {
    const float highest = -1e-7f;
    return -expm1f(log_probability > highest ? highest : log_probability);
}

PORTABLE float curve_value(int64_t function, float x) {
    switch (function) {
    case CURVE_LOG_SIGMOID:
        return fminf(x, 0) - log1pf(expf(-fabsf(x)));
    case CURVE_LOG_ODDS:
        return x - logf(complement_of(x));
    case CURVE_TANH:
        return tanhf(x);
    case CURVE_EXP:
        return expf(x);
    case CURVE_HALF_SQUARE:
        return x * x / 2;
    default:
        return x < 0 ? 0 : x;
    }
}

PORTABLE float curve_slope(int64_t function, float x) {
    switch (function) {
    case CURVE_LOG_SIGMOID:
        return expf(-fmaxf(x, 0)) / (1 + expf(-fabsf(x)));
    case CURVE_LOG_ODDS:
        return 1 / complement_of(x);
    case CURVE_TANH:
        return 1 / coshf(x) / coshf(x);
    case CURVE_EXP:
        return expf(x);
    case CURVE_HALF_SQUARE:
        return x;
    default:
        return x > 0 ? 1 : 0;
    }
}

#endif
