// Each op's meaning in ops.def, worked out plainly in double.
#ifndef QLC_TESTS_TWINS_FORMULAS_H
#define QLC_TESTS_TWINS_FORMULAS_H

#include "tests/support/twins/values.h"

// Fills the outputs, which start as zeros, without rounding them.
void formula_apply(Op op, const Values *values);

Segment segment_of(Matrix segments, int64_t index);

// In recurrent_formulas.c.
void formula_convolution(const convolution_values *v);
void formula_convolution_backward(const convolution_backward_values *v);
void formula_delta_rule(const delta_rule_values *v);
void formula_delta_rule_backward(const delta_rule_backward_values *v);

// In generation_formulas.c.
void formula_decode_linear(const decode_linear_values *v);
void formula_decode_attention(const decode_attention_values *v);
void formula_sample(const sample_values *v);

// In expert_formulas.c.
void formula_choose_experts(const choose_experts_values *v);
void formula_route(const route_values *v);
void formula_route_backward(const route_backward_values *v);
void formula_expert_gate(const expert_gate_values *v);
void formula_expert_gate_backward(const expert_gate_backward_values *v);
void formula_combine(const combine_values *v);
void formula_grouped_matmul(const grouped_matmul_values *v);
void formula_grouped_outer(const grouped_outer_values *v);
void formula_transpose(const transpose_values *v);
void formula_dequantize_mxfp4(const dequantize_mxfp4_values *v);
void formula_add_sinks(const add_sinks_values *v);

#endif
