// The cases of the ops that hold an adapter's narrow matmuls.
#include "kernels/narrow.h"
#include "tests/support/twins/cases.h"

typedef struct {
    int64_t rows, rank;
    int64_t parts;
    double ends[MAX_NARROW_PARTS];
    bool gpu_only;
} Shape;

static const Shape MATMULS[] = {{0, 8, 1, {16}, false},
                                {3, 3, 2, {2, 7}, false},
                                {37, 16, 3, {24, 40, 56}, false},
                                {263, 8, 1, {72}, false},
                                {300, 16, 4, {520, 528, 1552, 1600}, true},
                                {1500, 24, 2, {1024, 2088}, true},
                                {290, 32, 3, {512, 640, 1168}, true},
                                {400, 64, 1, {2056}, true},
                                {2100, 16, 1, {4104}, true}};

// The first end is the gate's width.
static const Shape GATES[] = {
    {0, 8, 2, {8, 16}, false},        {3, 3, 2, {7, 14}, false},        {37, 16, 2, {40, 80}, false},
    {150, 8, 2, {24, 48}, false},     {5, 8, 2, {256, 512}, false},     {333, 16, 2, {1280, 2560}, true},
    {300, 16, 2, {1096, 2192}, true}, {700, 8, 2, {6152, 12304}, true}, {70, 24, 2, {264, 528}, true}};

// The last part is the values', of two heads or four.
static const Shape ROPES[] = {{0, 8, 2, {32, 64}, false},
                              {5, 3, 2, {96, 192}, false},
                              {37, 8, 3, {64, 96, 128}, false},
                              {300, 8, 3, {1280, 1536, 1792}, true},
                              {1401, 16, 3, {2048, 2304, 2560}, true},
                              {70, 32, 2, {512, 640}, true}};

// The rank is that of one adapter, and up to three read the norm.
static const Shape NORMS[] = {{0, 8, 1, {16}, false},     {3, 3, 1, {7}, false},
                              {150, 8, 1, {40}, false},   {5, 16, 1, {520}, true},
                              {333, 8, 1, {2568}, true},  {1401, 16, 1, {4096}, true},
                              {300, 24, 1, {1024}, true}, {140, 16, 1, {4104}, true}};

static Numbers *ends_of(const Shape *shape, bool whole) {
    static Numbers kept[COUNT_OF(MATMULS) + COUNT_OF(GATES)][2];
    bool is_gate = shape->parts == 2 && shape->ends[1] == 2 * shape->ends[0];
    Numbers *ends = &kept[is_gate ? shape - GATES + COUNT_OF(MATMULS) : (size_t)(shape - MATMULS)][whole];
    *ends = whole ? (Numbers){1, &shape->ends[shape->parts - 1]} : (Numbers){shape->parts, shape->ends};
    return ends;
}

static Case case_of(Op op, const Shape *shape, Dtype type, int option) {
    int64_t rows = shape->rows, rank = shape->rank, columns = (int64_t)shape->ends[shape->parts - 1];
    const Numbers *ends = ends_of(shape, option == 1);
    Tensor wide = shaped(type, rows, columns), half = shaped(type, rows, columns / 2), absent = {0};
    Tensor one = shaped(type, rows, rank), narrow = shaped(type, rows, ends->count * rank);
    Tensor b = shaped(type, columns, rank), db = shaped(DTYPE_F32, columns, rank);
    Case built = {.gpu_only = shape->gpu_only};
    gated_narrow_backward_args *gradient = &built.args.gated_narrow_backward;
    if (op == OP_narrow_backward) {
        built.args.narrow_backward = (narrow_backward_args){wide, b, narrow, narrow, db, absent, ends, 2};
    } else if (op == OP_gated_narrow) {
        built.args.gated_narrow = (gated_narrow_args){
            half, half, shaped(type, rank, half.columns), half, one, .function = option, .alpha = 2};
    } else { // with all of its matmuls, with one B for both halves, with only B's, or with only A's
        *gradient = (gated_narrow_backward_args){wide, half, wide, option % 3 ? half : absent,
                                                 .function = option % 3};
        if (option != 3) {
            gradient->b = b, gradient->narrow = gradient->dnarrow = narrow, gradient->db = db;
            gradient->ends = ends, gradient->alpha = -0.3;
        }
        if (option != 2)
            gradient->dnext = one, gradient->da = shaped(DTYPE_F32, rank, half.columns);
    }
    return built;
}

static void add_in_fp8(Cases *cases, Op op, Case added) {
    Tensor *result = &added.args.operands[op_operand_named(op, op == OP_gated_narrow ? "out" : "dx")];
    if (result->dtype != DTYPE_BF16 || result->columns % FP8_BLOCK)
        return;
    result->dtype = DTYPE_U8;
    added.args.operands[op_operand_named(op, "scales")] =
        shaped(DTYPE_F32, result->rows, result->columns / FP8_BLOCK);
    cases_add(cases, added);
    cases_add_varied(cases, added);
}

// Option 1 has smaller heads, and rotates half of each.
static Case rope_case_of(Op op, const Shape *shape, Dtype type, int option) {
    static Numbers ends[COUNT_OF(ROPES)];
    ends[shape - ROPES] = (Numbers){shape->parts, shape->ends};
    int64_t rows = shape->rows, columns = (int64_t)shape->ends[shape->parts - 1],
            rotated = (int64_t)shape->ends[shape->parts - 2];
    int64_t head_size = (columns - rotated) / (2 << option);
    Tensor narrow = shaped(type, rows, shape->parts * shape->rank);
    (void)op;
    return (Case){.args.rope_narrow_backward = {shaped(type, rows, columns),
                                                shaped(DTYPE_F32, rows, head_size >> option),
                                                shaped(type, columns, shape->rank), narrow, narrow,
                                                shaped(DTYPE_F32, columns, shape->rank),
                                                .ends = &ends[shape - ROPES], 2, rotated, head_size},
                  .gpu_only = shape->gpu_only};
}

// One, two or three adapters read the norm, or in the gradient none. That has B's matmuls unless three do.
static Case norm_case_of(Op op, const Shape *shape, Dtype type, int option) {
    static Numbers ends[COUNT_OF(NORMS)];
    int64_t rows = shape->rows, columns = (int64_t)shape->ends[0], ranks = (option % 3 + 1) * shape->rank;
    Tensor x = shaped(type, rows, columns), weight = shaped(type, 1, columns), absent = {0};
    Case built = {.gpu_only = shape->gpu_only};
    if (op == OP_rmsnorm_narrow) {
        built.args.rmsnorm_narrow = (rmsnorm_narrow_args){
            x,           weight, shaped(type, ranks, columns), x, shaped(type, rows, ranks), absent, 1e-5,
            option == 1, 2};
        return built;
    }
    rmsnorm_narrow_backward_args *gradient = &built.args.rmsnorm_narrow_backward;
    *gradient = (rmsnorm_narrow_backward_args){
        x, weight, x, option % 3 ? x : absent, x, .eps = 1e-5, .plus_one = option % 3 == 0};
    if (option != 2) {
        ends[shape - NORMS] = (Numbers){1, shape->ends};
        gradient->b = shaped(type, columns, shape->rank),
        gradient->db = shaped(DTYPE_F32, columns, shape->rank);
        gradient->narrow = gradient->dnarrow = shaped(type, rows, shape->rank);
        gradient->ends = &ends[shape - NORMS], gradient->alpha = -0.3;
    }
    if (option != 3)
        gradient->dnext = shaped(type, rows, ranks), gradient->da = shaped(DTYPE_F32, ranks, columns);
    return built;
}

static const struct {
    const Shape *shapes;
    size_t count;
    int options;
    Case (*build)(Op op, const Shape *shape, Dtype type, int option);
} LISTS[OP_COUNT] = {
    [OP_narrow_backward] = {MATMULS, COUNT_OF(MATMULS), 2, case_of},
    [OP_rope_narrow_backward] = {ROPES, COUNT_OF(ROPES), 2, rope_case_of},
    [OP_gated_narrow] = {GATES, COUNT_OF(GATES), 2, case_of},
    [OP_gated_narrow_backward] = {GATES, COUNT_OF(GATES), 4, case_of},
    [OP_rmsnorm_narrow] = {NORMS, COUNT_OF(NORMS), 3, norm_case_of},
    [OP_rmsnorm_narrow_backward] = {NORMS, COUNT_OF(NORMS), 4, norm_case_of},
};

void cases_add_narrow(Cases *cases, Op op) {
    for (size_t i = 0; i < LISTS[op].count; i++) {
        const Shape *shape = &LISTS[op].shapes[i];
        for (int option = 0; option < LISTS[op].options; option++)
            for (Dtype type = shape->gpu_only ? DTYPE_BF16 : DTYPE_F32; type <= DTYPE_F16; type++) {
                Case built = LISTS[op].build(op, shape, type, option);
                built.placement = shape->gpu_only && type == DTYPE_F16 ? PADDED : PACKED;
                built.in_place = built.placement == PADDED;
                if (LISTS[op].shapes == GATES)
                    add_in_fp8(cases, op, built);
                cases_add(cases, built);
                if (!shape->gpu_only)
                    cases_add_varied(cases, built);
            }
    }
}
