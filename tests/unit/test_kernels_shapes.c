// op_check's refusals. Most start from a sound case and damage one thing, as a corrupt plan would.
#include <math.h>

#include "tests/support/check.h"
#include "tests/support/twins/cases.h"

// The op's last packed case, which has rows.
static Arguments sound(Op op) {
    Cases cases = cases_of(op);
    Arguments args = {0};
    FOR_EACH (source, cases)
        if (source->placement == PACKED)
            args = source->args;
    free(cases.items);
    CHECK(!op_check(op, &args));
    return args;
}

#define CHECK_REFUSED(op, damage, rule)                                                                      \
    do {                                                                                                     \
        Arguments args = sound(OP_##op);                                                                     \
        args.op.damage;                                                                                      \
        const char *broken = op_check(OP_##op, &args);                                                       \
        CHECK_THAT(broken, "%s passes with %s", #op, #damage);                                               \
        CHECK_CONTAINS(broken, rule);                                                                        \
    } while (0)

// Calls `visit` for each operand of each op that has a kernel, but scratch and those left out.
static void each_operand(void (*visit)(Op op, Arguments args, int index)) {
    for (Op op = 0; op < OP_COUNT; op++) {
        Arguments args = OPS[op].has_kernel ? sound(op) : (Arguments){0};
        for (int i = 0; i < OPS[op].operand_count; i++)
            if (args.operands[i].columns)
                visit(op, args, i);
    }
}

static void check_verdict(Op op, Arguments args, int index, Tensor changed, bool passes) {
    args.operands[index] = changed;
    CHECK_THAT((op_check(op, &args) == NULL) == passes, "%s %s %s as %d [%ld, %ld] with stride %ld",
               OPS[op].name, passes ? "refuses" : "accepts", OPS[op].operands[index].name, changed.dtype,
               changed.rows, changed.columns, changed.stride);
}

static void damage_view(Op op, Arguments args, int index) {
    Tensor t = args.operands[index];
    const Tensor damaged[] = {
        {NULL, -1, t.columns, t.stride, t.dtype},
        {NULL, t.rows, -t.columns, t.stride, t.dtype},
        {NULL, t.rows, t.columns, -t.stride, t.dtype},
        {NULL, t.rows, t.columns, INT64_MAX, t.dtype},
        {NULL, INT64_MAX, t.columns, t.stride, t.dtype},
        {NULL, t.rows, INT64_MAX, 0, t.dtype},
        {NULL, t.rows, t.columns, t.stride, DTYPE_COUNT},
        {NULL, t.rows, t.columns, t.stride, t.dtype == DTYPE_U8 ? DTYPE_I32 : DTYPE_U8},
    };
    for (size_t i = 0; i < COUNT_OF(damaged); i++)
        check_verdict(op, args, index, damaged[i], false);
    if (t.columns > 1)
        check_verdict(op, args, index, (Tensor){NULL, t.rows, t.columns, t.columns - 1, t.dtype}, false);
    if (!OPS[op].operands[index].optional)
        check_verdict(op, args, index, (Tensor){0}, false);
    bool may_repeat = !OPS[op].operands[index].written && op != OP_quantize_nf4 && op != OP_quantize_fp4;
    check_verdict(op, args, index, (Tensor){NULL, t.rows, t.columns, 0, t.dtype}, may_repeat);
}

TEST(no_operand_may_be_missing_negative_huge_overlapping_or_of_another_kind) {
    each_operand(damage_view);
}

// The operands whose rows, columns or both no other operand fixes.
static const char FREE_ROWS[] =
    " sample.history gather_rows.table scatter_rows.out group_sum.out group_spread.x "
    "add_rows.table sum_columns.x raise_largest.x "
    "put_rows.table attention.segments attention_backward.segments "
    "convolution.segments convolution_backward.segments convolution.cache "
    "delta_rule.segments delta_rule_backward.segments delta_rule.cache "
    "combine.x ";
static const char FREE_COLUMNS[] =
    " sample.logits row_norms.x convolution.weight convolution_backward.weight "
    "route.choices route_backward.choices combine.places divergence.reference ";
static const char FREE_SHAPES[] =
    " deal_columns.x deal_columns.out collect_columns.x collect_columns.out "
    " fill.out random.out pad.x pad.out sum.x sum_squares.x unscale.x "
    "expert_gate.weights grouped_outer.narrow pads.x0 pads.out0 pads.x1 pads.out1 pads.x2 pads.out2 pads.x3 "
    "pads.out3 pads.x4 pads.out4 pads.x5 pads.out5 pads.x6 pads.out6 pads.x7 pads.out7 ";

static void resize(Op op, Arguments args, int index) {
    Tensor t = args.operands[index];
    char *name = text_format(" %s.%s ", OPS[op].name, OPS[op].operands[index].name);
    bool free_rows = strstr(FREE_ROWS, name), free_shape = strstr(FREE_SHAPES, name);
    bool free_columns = strstr(FREE_COLUMNS, name);
    if (strstr(" grouped_matmul.a grouped_outer.wide ", name))
        free_rows = args.operands[op_operand_named(op, "indices")].columns > 0;
    int64_t most_columns = strstr(name, "convolution") ? MAX_TAPS : INT64_MAX;
    free(name);
    for (int change = -1; change <= 1 && !free_shape; change += 2) {
        check_verdict(op, args, index, shaped(t.dtype, t.rows + change, t.columns), free_rows);
        check_verdict(op, args, index, shaped(t.dtype, t.rows, t.columns + change),
                      free_columns && t.columns + change <= most_columns);
    }
}

TEST(no_operand_may_gain_or_lose_a_row_or_column) {
    each_operand(resize);
}

TEST(attributes_that_index_memory_are_bounded) {
    CHECK_REFUSED(pad, row = 1, "rows must lie inside");
    CHECK_REFUSED(pad, row = INT64_MAX, "rows must lie inside");
    CHECK_REFUSED(pad, column = -1, "columns must lie inside");
    CHECK_REFUSED(gated, function = ACTIVATION_COUNT, "known activation");
    CHECK_REFUSED(activation, function = -1, "known activation");
    CHECK_REFUSED(matmul, transpose_a = 2, "0 or 1");
    CHECK_REFUSED(rope, head_size = 64, "2n at most head_size");
    CHECK_REFUSED(rope, head_size = MAX_HEAD_SIZE + 8, "head_size must be");
    CHECK_REFUSED(attention, head_size = 0, "head_size must be");
    CHECK_REFUSED(attention, head_size = 4, "head_size must be");
    CHECK_REFUSED(attention_backward, head_size = 64, "lse must be");
    CHECK_REFUSED(attention_backward, window = -1, "window must be");
    CHECK_REFUSED(rope_table, frequencies = NULL, "frequencies");
}

TEST(rates_and_sites_are_checked) {
    const Numbers four = {4, (double[]){0, 1, 2, 3}}, five_halves = {1, (double[]){2.5}},
                  unknown = {1, (double[]){NAN}};
    CHECK_REFUSED(attention, rate = 1, "rate must be");
    CHECK_REFUSED(attention, rate = 0.5; args.attention.keys = (Tensor){0}, "keys must be");
    CHECK_REFUSED(attention_backward, cap = -1, "cap must be");
    CHECK_REFUSED(dropout, rate = 1, "rate must be");
    CHECK_REFUSED(dropout_matmul, rate = NAN, "rate must be");
    CHECK_REFUSED(dropout_matmul, sites = NULL, "1 to 3 sites");
    CHECK_REFUSED(dropout_matmul_dx, sites = &four, "1 to 3 sites");
    CHECK_REFUSED(dropout_matmul_dw, sites = &five_halves, "whole number");
    CHECK_REFUSED(dropout_matmul_dw, sites = &unknown, "whole number");
    CHECK_REFUSED(adamw, beta2 = 1, "betas");
    CHECK_REFUSED(pads, columns = &five_halves, "column");
    CHECK_REFUSED(pads, out1.rows = 0, "inside out");
    CHECK_REFUSED(rmsnorm, eps = -1, "eps");
    CHECK_REFUSED(rmsnorm_narrow, weight.columns = 8, "as wide as x");
    CHECK_REFUSED(rmsnorm_narrow_backward, narrow.rows++, "narrow and dnarrow");
    CHECK_REFUSED(rope_narrow_backward, rotated = 1 << 20, "some of dy's columns");
}

TEST(types_alignment_and_scratch_are_checked) {
    static float memory[2];
    CHECK_REFUSED(add, b.dtype = DTYPE_F16, "one float type");
    CHECK_REFUSED(matmul, out.dtype = DTYPE_F16, "a's type or be f32");
    CHECK_REFUSED(dropout_matmul_dw, dw.dtype = DTYPE_BF16, "dw must be f32");
    CHECK_REFUSED(dequantize_nf4, offset.columns = 0, "come together");
    CHECK_REFUSED(quantize_nf4, x.stride++, "no gaps");
    CHECK_REFUSED(sum, x.data = (char *)memory + 2, "aligned to its element");
    CHECK_REFUSED(matmul, scratch = shaped(DTYPE_F32, 1, 256), "scratch must be u8");
    CHECK_REFUSED(attention_backward, scratch = shaped(DTYPE_U8, 1, 1), "scratch is too small");
}

TEST(ops_without_a_kernel_are_checked_too) {
    Tensor one = shaped(DTYPE_F32, 1, 1);
    CHECK(op_check(OP_COUNT, &(Arguments){0}));
    CHECK(!op_check(OP_report, &(Arguments){.report = {one, .name = "loss"}}));
    CHECK(op_check(OP_report, &(Arguments){.report = {shaped(DTYPE_F32, 0, 1), .name = "loss"}}));
    CHECK(op_check(OP_load, &(Arguments){.load = {.out = one, .source = "model"}}));
    CHECK(op_check(OP_feed, &(Arguments){.feed = {one, NULL}}));
    CHECK(op_check(OP_wait, &(Arguments){.wait = {-1}}));
}

// A norm's last case has bf16 x and f32 out.
TEST(a_norm_mixes_only_16_bits_and_f32_in_whole_rows_that_are_not_centered) {
    CHECK_REFUSED(rmsnorm, out.dtype = DTYPE_F16, "be 16-bit and f32");
    CHECK_REFUSED(rmsnorm, centered = 1, "be 16-bit and f32");
    CHECK_REFUSED(rmsnorm, weight.dtype = DTYPE_F32, "narrower type");
    CHECK_REFUSED(rmsnorm, weight.columns = 8, "narrower type");
    CHECK_REFUSED(rmsnorm, shift = args.rmsnorm.x, "out's shape and type");
    CHECK_REFUSED(rmsnorm_backward, dx.dtype = DTYPE_F32, "x's shape and type");
    CHECK_REFUSED(rmsnorm_backward, out.dtype = DTYPE_F16, "dy's shape and type");
}
