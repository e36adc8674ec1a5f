// The cases of the ops that hold an adapter's narrow matmuls.
#include "kernels/narrow.h"
#include "tests/support/twins/cases.h"

enum { OPTIONS = 4 };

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

void cases_add_narrow(Cases *cases, Op op) {
    bool gates = op == OP_gated_narrow || op == OP_gated_narrow_backward;
    if (!gates && op != OP_narrow_backward)
        return;
    const Shape *shapes = gates ? GATES : MATMULS,
                *end = shapes + (gates ? COUNT_OF(GATES) : COUNT_OF(MATMULS));
    for (const Shape *shape = shapes; shape < end; shape++)
        for (int option = 0; option < (op == OP_gated_narrow_backward ? OPTIONS : 2); option++)
            for (Dtype type = shape->gpu_only ? DTYPE_BF16 : DTYPE_F32; type <= DTYPE_F16; type++) {
                Case built = case_of(op, shape, type, option);
                built.placement = shape->gpu_only && type == DTYPE_F16 ? PADDED : PACKED;
                built.in_place = built.placement == PADDED;
                if (gates)
                    add_in_fp8(cases, op, built);
                cases_add(cases, built);
                if (!shape->gpu_only)
                    cases_add_varied(cases, built);
            }
}
