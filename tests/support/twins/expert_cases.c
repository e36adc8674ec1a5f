// The cases of mixtures of experts, and of the ops that their families bring along.
#include <math.h>

#include "kernels/cpu/span.h"
#include "kernels/experts.h"
#include "kernels/nf4.h"
#include "tests/support/twins/cases.h"

typedef enum { EVEN, MOSTLY_EMPTY, ALL_TO_ONE } Spread;

typedef struct {
    int64_t tokens, chosen, experts, width, inner, rank;
    Spread spread;
    bool gpu_only;
} Scene;

static const Scene SCENES[] = {
    {0, 2, 4, 32, 32, 8, EVEN, false},
    {1, 1, 1, 8, 8, 1, EVEN, false},
    {9, 3, 7, 21, 13, 3, MOSTLY_EMPTY, false},
    {35, 2, 3, 32, 96, 8, ALL_TO_ONE, false},
    {5, 4, 33, 32, 32, 16, EVEN, false},
    {2, 1, 2, 288, 32, 72, EVEN, false},
    {150, 4, 5, 448, 160, 16, EVEN, true},
    {128, 2, 6, 256, 128, 8, ALL_TO_ONE, true},
    {333, 2, 9, 96, 288, 72, MOSTLY_EMPTY, true},
    {3, 8, 300, 64, 64, 16, EVEN, true},
    {70, 2, 3, 200, 72, 4, EVEN, true},
    {1100, 8, 128, 32, 32, 8, EVEN, true},
    {1100, 8, 40, 128, 576, 16, EVEN, true}, // several jobs for each of a Hopper's processors
    {145, 2, 2, 320, 192, 24, EVEN, true},
    {180, 1, 1, 128, 256, 8, EVEN, true},
    {50, 2, 2, 192, 128, 16, EVEN, true},
    {250, 2, 2, 64, 128, 72, EVEN, true},
    {553, 2, 4, 192, 320, 16, MOSTLY_EMPTY, true},
    {700, 2, 11, 448, 16, 16, EVEN, true},
    {2, 2, 2, 32, 1056, 8, EVEN, false},
};

static const Tensor ABSENT = {0};

static int32_t *integer_at(const Tensor *t, int64_t row, int64_t column) {
    return element_at(t, row, column);
}

static const Tensor *operand_named(const Case *source, const Arguments *placed, const char *name) {
    int index = op_operand_named(source->op, name);
    return index >= 0 && placed->operands[index].columns ? &placed->operands[index] : &ABSENT;
}

static void confine(const Tensor *t, int64_t end) {
    for (int64_t i = 0; i < t->rows * t->columns; i++) {
        int32_t *value = integer_at(t, i / t->columns, i % t->columns);
        *value = (int32_t)((uint32_t)*value % end);
    }
}

static void write_offsets(const Scene *scene, const Tensor *offsets) {
    int64_t rows = scene->tokens * scene->chosen, experts = scene->experts;
    for (int64_t expert = 0; expert < offsets->columns; expert++) {
        int64_t share = scene->spread == ALL_TO_ONE     ? (expert > experts / 2) * experts
                        : scene->spread == MOSTLY_EMPTY ? expert / 4 * 4
                                                        : expert;
        *integer_at(offsets, 0, expert) =
            (int32_t)(expert == experts ? rows : rows * share / MAX(experts, 1));
    }
}

// Ties and NaN are planted, and a spread that is not even favours the same experts in every row.
static void prepare_logits(const Case *source, const Arguments *placed) {
    const Scene *scene = source->detail;
    if (placed->choose_experts.first.columns)
        *(float *)placed->choose_experts.first.data = floorf((float)scene->experts / 3);
    for (int64_t token = 0; token < scene->tokens; token++)
        for (int64_t expert = 0; expert < scene->experts; expert++) {
            Span span = {token, expert, 1};
            float logit;
            span_load(&placed->choose_experts.logits, span, &logit);
            logit = scene->spread == ALL_TO_ONE ? 0 : token % 2 ? roundf(logit) : logit;
            logit += scene->spread == MOSTLY_EMPTY && expert % 2 ? 9 : 0;
            logit = token == 3 && expert != 1 ? NAN : logit;
            span_write(&placed->choose_experts.logits, span, &logit);
        }
}

// Gives every integer operand values that a router could have led to.
static void prepare(const Case *source, const Arguments *placed) {
    const Scene *scene = source->detail;
    const Tensor *choices = operand_named(source, placed, "choices"),
                 *sources = operand_named(source, placed, "sources");
    const Tensor *scales = operand_named(source, placed, "scales");
    for (int64_t row = 0; row < scene->tokens * scene->chosen; row++) {
        int32_t token = (int32_t)(row % scene->tokens), j = (int32_t)(row / scene->tokens);
        int32_t expert = (5 * token + j) % (int32_t)scene->experts;
        if (choices->columns)
            *integer_at(choices, token, j) = expert;
        if (sources->columns)
            *integer_at(sources, row, 0) = token, *integer_at(sources, row, 1) = expert;
    }
    confine(operand_named(source, placed, "indices"), scene->tokens);
    confine(operand_named(source, placed, "places"), scene->tokens * scene->chosen);
    write_offsets(scene, operand_named(source, placed, "offsets"));
    bool exponents = scales->dtype == DTYPE_U8 && !operand_named(source, placed, "offset")->columns;
    for (int64_t i = 0; exponents && i < scales->columns; i++)
        ((uint8_t *)scales->data)[i] = 123 + ((uint8_t *)scales->data)[i] % 5;
}

static Tensor list(Dtype type, int64_t count, int64_t unit) {
    return shaped(type, 1, divide_up(count, unit));
}

// An option's bits: transposed, indices, an adapter, then the format and the rest by turns.
static grouped_matmul_args matmul_of(const Scene *scene, Dtype type, int option, int turn) {
    int64_t rows = scene->tokens * scene->chosen;
    grouped_matmul_args op = {.a = shaped(type, option & 2 ? scene->tokens : rows, scene->width),
                              .indices = option & 2 ? shaped(DTYPE_I32, rows, 1) : ABSENT,
                              .offsets = shaped(DTYPE_I32, 1, scene->experts + 1),
                              .out = shaped(type, rows, scene->inner),
                              .format = turn % STACK_FORMATS,
                              .transpose = option & 1,
                              .alpha = turn % 3 ? 1 : 0.375};
    op.stack = stack_shape(&op, scene->width);
    int64_t count = op.stack.rows * op.stack.columns;
    op.format = op.format == STACK_MXFP4 && op.stack.columns % MXFP4_BLOCK ? STACK_NF4 : op.format;
    if (op.format != STACK_FLOATS) {
        op.stack = list(DTYPE_U8, count, 2);
        op.scales =
            op.format == STACK_MXFP4 ? list(DTYPE_U8, count, MXFP4_BLOCK) : list(DTYPE_F32, count, NF4_BLOCK);
    }
    if (op.scales.columns && op.format != STACK_MXFP4 && turn % 5 < 3) {
        op.scales.dtype = DTYPE_U8;
        op.group_scales = list(DTYPE_F32, op.scales.columns, NF4_GROUP);
        op.offset = shaped(DTYPE_F32, 1, 1);
    }
    if (option & 4) {
        op.narrow = shaped(type, rows, scene->rank);
        op.factor = stack_shape(&op, scene->rank);
    }
    op.biases = turn % 3 == 1 ? shaped(type, scene->experts, scene->inner) : ABSENT;
    op.addend = turn % 7 < 2 ? op.out : ABSENT;
    return op;
}

static grouped_outer_args outer_of(const Scene *scene, Dtype type, int option) {
    int64_t rows = scene->tokens * scene->chosen, ranks = scene->experts * scene->rank;
    return (grouped_outer_args){shaped(type, option & 2 ? scene->tokens : rows, scene->width),
                                option & 2 ? shaped(DTYPE_I32, rows, 1) : ABSENT,
                                shaped(DTYPE_I32, 1, scene->experts + 1),
                                shaped(type, rows, option ? round_up(scene->rank, 8) : scene->rank),
                                option & 1 ? shaped(DTYPE_F32, scene->width, ranks)
                                           : shaped(DTYPE_F32, ranks, scene->width),
                                option & 1};
}

static Arguments arguments_of(Op op, const Scene *scene, Dtype type, int option, int turn) {
    int64_t tokens = scene->tokens, rows = tokens * scene->chosen, width = scene->width;
    Tensor logits = shaped(type, tokens, scene->experts), weights = shaped(DTYPE_F32, tokens, scene->experts);
    Tensor choices = shaped(DTYPE_I32, tokens, scene->chosen), sources = shaped(DTYPE_I32, rows, 2);
    Tensor by_expert = shaped(DTYPE_F32, 1, scene->experts), factors = option & 2 ? by_expert : ABSENT;
    Tensor pairs = shaped(type, rows, 2 * scene->inner), gated = shaped(type, rows, scene->inner);
    Tensor out = shaped(type, tokens, width),
           heads = shaped(type, tokens, scene->experts * 8 * scene->chosen);
    Tensor blocks = shaped(type, scene->inner, round_up(width, MXFP4_BLOCK));
    double limit = option == 2 ? 1.3 : 0; // no 16-bit value, since the slope jumps there
    switch (op) {
    case OP_choose_experts:
        return (Arguments){
            .choose_experts = {
                logits, choices,
                shaped(DTYPE_I32, 1, (option ? scene->experts : divide_up(scene->experts, 3)) + 1), sources,
                choices, turn % 2 ? shaped(DTYPE_F32, 1, 1) : ABSENT,
                option ? ABSENT : shaped(DTYPE_F32, 1, 1)}};
    case OP_route:
        return (Arguments){.route = {logits, option == 4 ? ABSENT : choices, factors, weights, option & 1}};
    case OP_route_backward:
        return (Arguments){
            .route_backward = {logits, option == 4 ? ABSENT : choices, factors, weights, logits, option & 1}};
    case OP_expert_gate:
        return (Arguments){.expert_gate = {pairs, weights, sources, gated, option & 1, limit, 1.702}};
    case OP_expert_gate_backward:
        return (Arguments){.expert_gate_backward = {pairs, weights, sources, gated, pairs, weights,
                                                    turn % 2 ? gated : ABSENT, option & 1, limit, 1.702}};
    case OP_combine:
        return (Arguments){.combine = {shaped(type, rows, width), choices, option ? out : ABSENT, out}};
    case OP_grouped_matmul:
        return (Arguments){.grouped_matmul = matmul_of(scene, type, option, turn)};
    case OP_grouped_outer:
        return (Arguments){.grouped_outer = outer_of(scene, type, option)};
    case OP_transpose:
        return (Arguments){.transpose = {shaped(option ? DTYPE_F32 : type, scene->inner, width),
                                         shaped(type, width, scene->inner)}};
    case OP_add_sinks:
        return (Arguments){.add_sinks = {heads, weights, by_expert, heads, weights}};
    default:
        return (Arguments){.dequantize_mxfp4 = {list(DTYPE_U8, blocks.rows * blocks.columns, 2),
                                                list(DTYPE_U8, blocks.rows * blocks.columns, MXFP4_BLOCK),
                                                blocks}};
    }
}

static const int OPTIONS[OP_COUNT] = {
    [OP_choose_experts] = 2,
    [OP_route] = 5,
    [OP_route_backward] = 5,
    [OP_expert_gate] = 3,
    [OP_expert_gate_backward] = 3,
    [OP_combine] = 2,
    [OP_grouped_matmul] = 8,
    [OP_grouped_outer] = 4,
    [OP_transpose] = 2,
    [OP_add_sinks] = 1,
    [OP_dequantize_mxfp4] = 1,
};

void cases_add_experts(Cases *cases, Op op) {
    for (int i = 0; i < (int)COUNT_OF(SCENES); i++)
        for (Dtype type = 0; dtype_is_float(type); type++)
            for (int option = 0; option < OPTIONS[op]; option++) {
                int turn = i + (int)type + option / 2 + 4 * (option % 2);
                Case built = {.args = arguments_of(op, &SCENES[i], type, option, turn),
                              .placement =
                                  (Placement[]){PACKED, PADDED, PACKED, PADDED, RAGGED}[(turn + option) % 5],
                              .in_place = (turn + option) % 3 == 0,
                              .gpu_only = SCENES[i].gpu_only,
                              .prepare = op == OP_choose_experts ? prepare_logits : prepare,
                              .detail = &SCENES[i]};
                cases_add(cases, built);
            }
}
