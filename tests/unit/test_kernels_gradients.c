// Each backward kernel against central differences of its forward op's formula. With the loss sum(out * dy),
// nudging one input element gives that element's gradient.
#include <math.h>

#include "kernels/cpu/kernels.h"
#include "tests/support/check.h"
#include "tests/support/twins/formulas.h"
#include "tests/support/twins/tensors.h"

static double loss(Op forward, const Values *values, Matrix dy) {
    for (int i = 0; i < OPS[forward].operand_count; i++)
        if (OPS[forward].operands[i].written)
            memset(values->operands[i].values, 0, elements(values->operands[i]) * sizeof(double));
    formula_apply(forward, values);
    Matrix out = values->operands[op_operand_named(forward, "out")];
    double total = 0;
    for (int64_t i = 0; i < elements(dy); i++)
        total += out.values[i] * dy.values[i];
    return total;
}

static void check_gradient(Op forward, Arguments args, const char *input_name, Tensor dy, Tensor gradient) {
    const double step = 1e-5, allowed = 5e-6; // what fp32 leaves in a gradient of about 1
    Values values = values_of(forward, &args, INPUTS);
    Matrix input = values.operands[op_operand_named(forward, input_name)];
    Matrix weights = matrix_of(dy), found = matrix_of(gradient);
    for (int64_t i = 0; i < elements(input); i++) {
        double original = input.values[i];
        input.values[i] = original + step;
        double above = loss(forward, &values, weights);
        input.values[i] = original - step;
        double expected = (above - loss(forward, &values, weights)) / (2 * step);
        input.values[i] = original;
        CHECK_THAT(fabs(found.values[i] - expected) <= allowed * (1 + fabs(expected)),
                   "%s, element %ld of %s: %.9g, not %.9g", OPS[forward].name, i, input_name, found.values[i],
                   expected);
    }
    free(weights.values);
    free(found.values);
    values_free(forward, &values);
}

TEST(activations) {
    for (int function = 0; function < ACTIVATION_COUNT; function++) {
        Tensor x = tensor_random(3, 11), dy = tensor_like(x), dx = tensor_like(x);
        cpu_activation_backward(&(activation_backward_args){x, dy, dx, .function = function});
        check_gradient(OP_activation, (Arguments){.activation = {x, dy, function}}, "x", dy, dx);
    }
}

TEST(gated_activations) {
    for (int function = 0; function < ACTIVATION_COUNT; function++) {
        Tensor gate = tensor_random(3, 11), up = tensor_like(gate), dy = tensor_like(gate);
        Tensor dgate = tensor_like(gate), dup = tensor_like(gate);
        cpu_gated_backward(&(gated_backward_args){gate, up, dy, dgate, dup, .function = function});
        Arguments forward = {.gated = {gate, up, dy, .function = function}};
        check_gradient(OP_gated, forward, "gate", dy, dgate);
        check_gradient(OP_gated, forward, "up", dy, dup);
    }
}

TEST(norms_of_rows_and_of_heads) {
    Tensor x = tensor_random(3, 24), dy = tensor_like(x), dx = tensor_like(x);
    for (int kind = 0; kind < 3; kind++) {
        Tensor weight = tensor_random(1, kind == 2 ? 8 : 24);
        rmsnorm_backward_args args = {x, weight, dy, .dx = dx, .eps = 0.01, kind == 1, kind == 2};
        cpu_rmsnorm_backward(&args);
        args.out = dy;
        check_gradient(OP_rmsnorm, (Arguments){.rmsnorm = rmsnorm_forward_of(&args)}, "x", dy, dx);
    }
}

TEST(inverse_rope) {
    Tensor x = tensor_random(3, 32), table = tensor_random(3, 12), dy = tensor_like(x), dx = tensor_like(x);
    cpu_rope(&(rope_args){dy, table, dx, 16, true});
    check_gradient(OP_rope, (Arguments){.rope = {x, table, dy, 16, false}}, "x", dy, dx);
}

TEST(logprob_slope) {
    Tensor logits = tensor_random(3, 13), slope = tensor_like(logits), out = tensor_random(3, 1);
    Tensor tokens = tensor_of_integers((int32_t[]){12, 0, 13}, 3, 1), ones = tensor_like(out);
    cpu_fill(&(fill_args){ones, 1});
    for (int cap = 0; cap <= 2; cap += 2) {
        Arguments args = {.logprob = {logits, tokens, out, slope, .cap = cap}};
        cpu_logprob(&args.logprob);
        check_gradient(OP_logprob, args, "logits", ones, slope);
    }
}

TEST(divergence_slope) {
    Tensor logits = tensor_random(3, 13), slope = tensor_like(logits), out = tensor_random(3, 1);
    Tensor reference = tensor_random(3, 11), ones = tensor_like(out);
    cpu_fill(&(fill_args){ones, 1});
    for (int quarters = 0; quarters <= 4; quarters++) {
        Arguments args = {.divergence = {logits, reference, out, slope, quarters / 4.0, quarters % 3, 2, 0}};
        cpu_divergence(&args.divergence);
        check_gradient(OP_divergence, args, "logits", ones, slope);
    }
}

TEST(dropout_matmuls) {
    const Numbers sites = {2, (double[]){3, 4}};
    Tensor x = tensor_random(4, 19), w = tensor_random(6, 19), dy = tensor_random(4, 6);
    Tensor keys = tensor_of_integers((int32_t[]){1, 0, 1, 1, 2, 0, -5, 9}, 4, 2), dx = tensor_like(x),
           dw = tensor_like(w);
    cpu_fill(&(fill_args){dw, 0});
    cpu_dropout_matmul_dx(&(dropout_matmul_dx_args){dy, keys, w, dx, 0.3, &sites});
    cpu_dropout_matmul_dw(&(dropout_matmul_dw_args){x, keys, dy, dw, .rate = 0.3, &sites});
    Arguments forward = {.dropout_matmul = {x, keys, w, dy, .rate = 0.3, &sites, 1}};
    check_gradient(OP_dropout_matmul, forward, "x", dy, dx);
    check_gradient(OP_dropout_matmul, forward, "w", dy, dw);
}

TEST(attention_with_a_shared_prompt_a_cache_a_window_a_cap_and_dropout) {
    Segment rows[] = {{0, 3, 0, 3, -1}, {3, 2, 3, 2, 0}, {5, 4, 5, 4, 0}, {9, 2, 9, 5, -1}};
    Tensor segments = tensor_of_integers(rows, 4, SEGMENT_COLUMNS), lse = tensor_random(11, 4);
    Tensor q = tensor_random(11, 32), out = tensor_like(q), dout = tensor_like(q), dq = tensor_like(q);
    Tensor k = tensor_random(14, 16), v = tensor_like(k), dk = tensor_like(k), dv = tensor_like(k);
    Tensor keys = tensor_random(11, 2);
    keys.dtype = DTYPE_I32;
    for (int options = 0; options < 8; options++) {
        attention_backward_args backward = {q,
                                            k,
                                            v,
                                            segments,
                                            out,
                                            lse,
                                            dout,
                                            dq,
                                            dk,
                                            dv,
                                            keys,
                                            .head_size = 8,
                                            0.4,
                                            .window = options & 1 ? 3 : 0,
                                            .cap = options & 2 ? 1.5 : 0,
                                            .rate = options & 4 ? 0.3 : 0};
        Arguments forward = {.attention = attention_forward_of(&backward)};
        cpu_attention(&forward.attention);
        cpu_attention_backward(&backward);
        check_gradient(OP_attention, forward, "q", dout, dq);
        check_gradient(OP_attention, forward, "k", dout, dk);
        check_gradient(OP_attention, forward, "v", dout, dv);
    }
}
