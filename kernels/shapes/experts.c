// Checks of the ops of mixtures of experts.
#include "kernels/experts.h"
#include "kernels/shapes/rules.h"

const char *check_choose_experts(const choose_experts_args *args) {
    Tensor logits = args->logits, choices = args->choices;
    REQUIRE(is_float(logits) && logits.columns <= MAX_EXPERTS,
            "logits must be float, for at most 1,024 experts");
    REQUIRE(is(choices, DTYPE_I32, logits.rows, choices.columns) && choices.columns <= logits.columns &&
                alike(args->places, choices),
            "choices and places must be i32 [tokens, k], with k at most the experts");
    REQUIRE(!present(args->first) || is(args->first, DTYPE_F32, 1, 1), "first must be f32 [1, 1]");
    int64_t experts = present(args->first) ? args->offsets.columns - 1 : logits.columns;
    REQUIRE(is(args->offsets, DTYPE_I32, 1, experts + 1) && experts >= 1 && experts <= logits.columns,
            "offsets must be i32 [1, experts + 1]");
    REQUIRE(is(args->sources, DTYPE_I32, choices.rows * choices.columns, 2) &&
                args->sources.rows <= INT32_MAX / 2,
            "sources must be i32 [tokens * k, 2], with fewer than 2^30 rows");
    REQUIRE(!present(args->busiest) || is(args->busiest, DTYPE_F32, 1, 1), "busiest must be f32 [1, 1]");
    return NULL;
}

const char *check_route(const route_args *args) {
    Tensor logits = args->logits;
    REQUIRE(is_float(logits) && logits.columns <= MAX_EXPERTS,
            "logits must be float, for at most 1,024 experts");
    REQUIRE(is(args->weights, DTYPE_F32, logits.rows, logits.columns),
            "weights must be f32 [tokens, experts]");
    REQUIRE(!present(args->choices) || is(args->choices, DTYPE_I32, logits.rows, args->choices.columns),
            "choices must be i32 [tokens, k]");
    REQUIRE(!present(args->factors) || is(args->factors, DTYPE_F32, 1, logits.columns),
            "factors must be f32 [1, experts]");
    REQUIRE(is_flag(args->normalize), "normalize must be 0 or 1");
    return NULL;
}

const char *check_route_backward(const route_backward_args *args) {
    REQUIRE(alike(args->dlogits, args->logits), "dlogits must have the logits' shape and type");
    return check_route(
        &(route_args){args->logits, args->choices, args->factors, args->dweights, args->normalize});
}

const char *check_expert_gate(const expert_gate_args *args) {
    Tensor out = args->out;
    REQUIRE(is_float(out) && is(args->x, out.dtype, out.rows, 2 * out.columns),
            "x must have out's float type, and twice its columns");
    REQUIRE(args->weights.dtype == DTYPE_F32 && is(args->sources, DTYPE_I32, out.rows, 2),
            "weights must be f32, and sources i32 [x's rows, 2]");
    REQUIRE(args->function == ACTIVATION_SILU || args->function == ACTIVATION_GELU_TANH,
            "function must be SiLU or GELU");
    REQUIRE(is_size(args->limit) && is_size(args->sharpness),
            "limit and sharpness must be finite, and 0 or more");
    return NULL;
}

const char *check_expert_gate_backward(const expert_gate_backward_args *args) {
    REQUIRE(alike(args->dx, args->x) && alike(args->dweights, args->weights) &&
                absent_or_alike(args->out, args->dy),
            "dx, dweights and out must have the shapes and types of x, weights and dy");
    expert_gate_args forward = expert_gate_forward_of(args);
    return check_expert_gate(&forward);
}

const char *check_combine(const combine_args *args) {
    Tensor out = args->out;
    REQUIRE(is_float(out) && is(args->x, out.dtype, args->x.rows, out.columns) &&
                absent_or_alike(args->addend, out),
            "x, addend and out must have one float type and width");
    REQUIRE(is(args->places, DTYPE_I32, out.rows, args->places.columns),
            "places must be i32 [out's rows, k]");
    return NULL;
}

// Of `rows` routed rows, which are those of x or come from them.
static const char *routed(Tensor x, Tensor indices, Tensor offsets, int64_t rows) {
    REQUIRE(is_float(x) && rows <= INT32_MAX / 2 && x.rows <= INT32_MAX && x.columns <= INT32_MAX / 2,
            "the factors must be float, with fewer than 2^30 rows and columns");
    REQUIRE(present(indices) ? is(indices, DTYPE_I32, rows, 1) : x.rows == rows,
            "there must be an i32 index for each routed row or, without indices, a row of the wide factor");
    REQUIRE(is(offsets, DTYPE_I32, 1, offsets.columns) && offsets.columns >= 2 &&
                offsets.columns <= MAX_EXPERTS + 1,
            "offsets must be i32 [1, experts + 1], for at most 1,024 experts");
    return NULL;
}

static const char *check_stack(const grouped_matmul_args *args) {
    dequantize_nf4_args source = stack_source_of(args);
    REQUIRE(source.out.rows <= INT32_MAX && source.out.rows <= MAX_ELEMENTS / source.out.columns,
            "the stack is too large");
    if (args->format == STACK_NF4 || args->format == STACK_FP4)
        return check_dequantize_nf4(&source);
    REQUIRE(!present(args->group_scales) && !present(args->offset), "only NF4 and FP4 have group_scales");
    if (args->format == STACK_MXFP4)
        return check_dequantize_mxfp4(&(dequantize_mxfp4_args){source.codes, source.scales, source.out});
    REQUIRE(args->format == STACK_FLOATS && !present(args->scales) && alike(args->stack, source.out),
            "a stack without scales must have a's type, and a block of rows for each expert");
    return NULL;
}

const char *check_grouped_matmul(const grouped_matmul_args *args) {
    Tensor out = args->out, narrow = args->narrow;
    int64_t experts = args->offsets.columns - 1;
    const char *broken = routed(args->a, args->indices, args->offsets, out.rows);
    if (broken)
        return broken;
    REQUIRE(is_flag(args->transpose), "transpose must be 0 or 1");
    REQUIRE(out.dtype == args->a.dtype && out.columns <= INT32_MAX / 2 && absent_or_alike(args->addend, out),
            "out must have a's type, and addend out's shape and type");
    REQUIRE(!present(args->biases) || is(args->biases, out.dtype, experts, out.columns),
            "biases must have a row of out for each expert");
    REQUIRE(present(narrow) == present(args->factor), "narrow and factor must come together");
    REQUIRE(!present(narrow) || (is(narrow, out.dtype, out.rows, narrow.columns) &&
                                 alike(args->factor, stack_shape(args, narrow.columns))),
            "narrow must have out's type and rows, and factor a block of rows for each expert");
    return check_stack(args);
}

const char *check_grouped_outer(const grouped_outer_args *args) {
    const char *broken = routed(args->wide, args->indices, args->offsets, args->narrow.rows);
    if (broken)
        return broken;
    int64_t rank = outer_rank(args), ranks = rank * (args->offsets.columns - 1), columns = args->wide.columns;
    REQUIRE(is_flag(args->interleaved), "interleaved must be 0 or 1");
    REQUIRE(args->narrow.dtype == args->wide.dtype && rank >= 1 && rank <= args->narrow.columns,
            "narrow must have wide's type, and a column for each rank");
    REQUIRE(args->interleaved ? is(args->total, DTYPE_F32, columns, ranks)
                              : is(args->total, DTYPE_F32, ranks, columns),
            "total must be f32 [experts * rank, wide's columns] or, if interleaved, the reverse");
    return NULL;
}

const char *check_transpose(const transpose_args *args) {
    REQUIRE(is_float(args->x) && is_float(args->out), "x and out must be float");
    REQUIRE(args->x.rows == args->out.columns && args->x.columns == args->out.rows,
            "out must be x's transpose");
    return NULL;
}
