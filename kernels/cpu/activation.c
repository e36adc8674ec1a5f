// Activations and their gated forms. SiLU is x * sigmoid(u) with u = x, and tanh GELU with twice tanh's
// argument. So one loop serves both, and the bare sigmoid, with u = x * (linear + cubic * x^2).
#include "kernels/cpu/fp8.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/scalar.h"
#include "kernels/cpu/span.h"

typedef struct {
    float linear, cubic;
    float bare; // 1 or 0: GCC vectorizes no loop that selects by a bool
} Curve;

static const Curve CURVES[ACTIVATION_COUNT] = {
    [ACTIVATION_SILU] = {1, 0, 0},
    [ACTIVATION_GELU_TANH] = {M_2_SQRTPI * M_SQRT2, M_2_SQRTPI *M_SQRT2 * 0.044715, 0},
    [ACTIVATION_SIGMOID] = {1, 0, 1},
};

typedef struct {
    float value, slope;
} Activated;

static inline Activated activate(Curve curve, float x) {
    float bend = curve.cubic * x * x, u = x * (curve.linear + bend);
    // Taken from the side where exp cannot overflow, and with no 1 - sigmoid to cancel.
    float decay = exp_flushed(-fabsf(u)), upper = 1 / (1 + decay), lower = decay * upper;
    float sigmoid = u < 0 ? lower : upper;
    float lead = curve.bare > 0 ? 1 : x;
    return (Activated){lead * sigmoid,
                       (curve.bare > 0 ? 0 : sigmoid) + upper * lower * lead * (curve.linear + 3 * bend)};
}

VECTORIZED static SPAN_RULE(activation_span) {
    Curve curve = *(const Curve *)context;
    for (int64_t i = 0; i < span.count; i++)
        out[0][i] = activate(curve, in[0][i]).value;
}

void cpu_activation(const activation_args *args) {
    span_map((SpanOperands){{&args->x}, {&args->out}}, activation_span, &CURVES[args->function]);
}

VECTORIZED static SPAN_RULE(activation_backward_span) {
    Curve curve = *(const Curve *)context;
    const float *xs = in[0], *dys = in[1];
    float *dxs = out[0], *values = out[1];
#pragma omp simd
    for (int64_t i = 0; i < span.count; i++) {
        Activated x = activate(curve, xs[i]);
        dxs[i] = dys[i] * x.slope;
        values[i] = x.value;
    }
}

void cpu_activation_backward(const activation_backward_args *args) {
    span_map((SpanOperands){{&args->x, &args->dy}, {&args->dx, &args->out}}, activation_backward_span,
             &CURVES[args->function]);
}

VECTORIZED static SPAN_RULE(gated_span) {
    Curve curve = *(const Curve *)context;
    for (int64_t i = 0; i < span.count; i++)
        out[0][i] = activate(curve, in[0][i]).value * in[1][i];
}

void cpu_gated(const gated_args *args) {
    span_map((SpanOperands){{&args->gate, &args->up}, {&args->out}}, gated_span, &CURVES[args->function]);
    quantize_pair_fp8(&args->out, &(Tensor){0}, &args->codes, &args->scales);
}

VECTORIZED static SPAN_RULE(gated_backward_span) {
    Curve curve = *(const Curve *)context;
    const float *gates = in[0], *ups = in[1], *dys = in[2];
    float *dgates = out[0], *dups = out[1], *products = out[2];
#pragma omp simd
    for (int64_t i = 0; i < span.count; i++) {
        float up = ups[i], dy = dys[i];
        Activated gate = activate(curve, gates[i]);
        dgates[i] = dy * up * gate.slope;
        dups[i] = dy * gate.value;
        products[i] = gate.value * up;
    }
}

void cpu_gated_backward(const gated_backward_args *args) {
    span_map((SpanOperands){{&args->gate, &args->up, &args->dy}, {&args->dgate, &args->dup, &args->out}},
             gated_backward_span, &CURVES[args->function]);
    quantize_pair_fp8(&args->dgate, &args->dup, &args->codes, &args->scales);
}
