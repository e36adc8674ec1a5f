// What the CPU's and the GPU's kernels for mixtures of experts share: an expert's rows, the shapes of stacks,
// the order of logits, the gate, and MXFP4's values.
#ifndef QLC_KERNELS_EXPERTS_H
#define QLC_KERNELS_EXPERTS_H

#include <math.h>

#include "kernels/ops.h"
#include "kernels/random.h"

enum { MAX_EXPERTS = 1024, MXFP4_BLOCK = 32 };

typedef struct {
    int32_t first, end;
} RowRange;

// Offsets are data, so they are kept within the rows.
PORTABLE RowRange rows_of_expert(const int32_t *offsets, int expert, int32_t rows) {
    int32_t first = offsets[expert], end = offsets[expert + 1];
    RowRange range = {first < 0 ? 0 : first, end > rows ? rows : end};
    return range;
}

// The shape of a right factor that goes with a left one of `inner` columns.
static inline Tensor stack_shape(const grouped_matmul_args *op, int64_t inner) {
    int64_t rows = op->transpose ? op->out.columns : inner, columns = op->transpose ? inner : op->out.columns;
    Tensor shape = {NULL, (op->offsets.columns - 1) * rows, columns, columns, op->out.dtype};
    return shape;
}

// The launch that would dequantize the stack. Its `out` is only a shape.
static inline dequantize_nf4_args stack_source_of(const grouped_matmul_args *op) {
    dequantize_nf4_args source = {
        op->stack, op->scales, op->group_scales, op->offset, stack_shape(op, op->a.columns), 0};
    return source;
}

static inline int64_t outer_rank(const grouped_outer_args *op) {
    return (op->interleaved ? op->total.columns : op->total.rows) / (op->offsets.columns - 1);
}

static inline expert_gate_args expert_gate_forward_of(const expert_gate_backward_args *op) {
    expert_gate_args forward = {op->x,        op->weights, op->sources,  op->dy,
                                op->function, op->limit,   op->sharpness};
    return forward;
}

typedef struct {
    float logit;
    int32_t expert;
} Candidate;

PORTABLE Candidate candidate_of(float logit, int32_t expert) {
    Candidate candidate = {isnan(logit) ? -INFINITY : logit, expert};
    return candidate;
}

PORTABLE bool candidate_precedes(Candidate a, Candidate b) {
    return a.logit > b.logit || (a.logit == b.logit && a.expert < b.expert);
}

// The columns that choose_experts chooses from. `first` is data, so they are kept within the logits.
PORTABLE RowRange columns_to_choose(const float *first, int32_t experts, int32_t columns) {
    int32_t start = first ? (int32_t)fmaxf(0, fminf(*first, (float)(columns - experts))) : 0;
    RowRange range = {start, start + experts};
    return range;
}

// The activation is x * sigmoid(linear * x + cubic * x^3).
typedef struct {
    float linear, cubic, limit, up_shift;
    bool interleaved;
} GateForm;

static inline GateForm gate_form_of(const expert_gate_args *op) {
    const float gelu = 1.5957691216057308f; // 2 * sqrt(2 / pi)
    GateForm clamped = {(float)op->sharpness, 0, (float)op->limit, 1, true};
    GateForm silu = {1, 0, INFINITY, 0, false}, tanh_gelu = {gelu, gelu * 0.044715f, INFINITY, 0, false};
    return op->limit > 0 ? clamped : op->function == ACTIVATION_SILU ? silu : tanh_gelu;
}

typedef struct {
    float value, gate_slope, up_slope;
} GateValue;

PORTABLE GateValue gate_value(GateForm form, float gate, float up) {
    float g = gate > form.limit ? form.limit : gate;
    float u = (up > form.limit ? form.limit : up < -form.limit ? -form.limit : up) + form.up_shift;
    float bend = form.cubic * g * g, inner = g * (form.linear + bend);
    // Taken from the side where exp cannot overflow, and with no 1 - sigmoid to cancel.
    float decay = expf(-fabsf(inner)), upper = 1 / (1 + decay), lower = decay * upper;
    float sigmoid = inner < 0 ? lower : upper, slope = sigmoid + upper * lower * g * (form.linear + 3 * bend);
    GateValue result = {g * sigmoid * u, gate > form.limit ? 0 : slope * u,
                        fabsf(up) > form.limit ? 0 : g * sigmoid};
    return result;
}

// E2M1, whose bit 3 is the sign.
PORTABLE float mxfp4_level(int code) {
    static const float magnitudes[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    return code & 8 ? -magnitudes[code & 7] : magnitudes[code];
}

PORTABLE float mxfp4_scale(int code) {
    return ldexpf(1, code - 127);
}

PORTABLE float mxfp4_value(const uint8_t *codes, const uint8_t *scales, int64_t weight) {
    return mxfp4_level(codes[weight / 2] >> (weight % 2 * 4) & 15) *
           mxfp4_scale(scales[weight / MXFP4_BLOCK]);
}

#endif
