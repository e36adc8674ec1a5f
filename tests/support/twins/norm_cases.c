// The cases of norms and RoPE.
#include <string.h>

#include "tests/support/twins/families.h"

static const Shape NORMS[] = {{0, 8, 0},     {1, 1, 0},      {3, 7, 0},      {37, 128, 0},
                              {30, 576, 0},  {3, 1031, 0},   {5, 4096, 0},   {2, 8200, 0},
                              {1, 20000, 0}, {2200, 264, 0}, {3, 24, 8},     {7, 240, 80},
                              {9, 640, 128}, {3, 512, 256},  {9, 1024, 512}, {5, 984, 328}};
static const Shape HEADS[] = {{0, 64, 64},  {1, 8, 8},      {7, 48, 16},   {70, 576, 64},  {9, 240, 80},
                              {5, 192, 96}, {9, 1280, 128}, {3, 512, 256}, {3, 1024, 512}, {1100, 1024, 128}};

// The options take turns at the plain norm, LayerNorm and 1 + weight. A depth is a head size.
BUILDER(rmsnorm) {
    Tensor x = matrix(type, shape), weight = list(type, shape.depth ? shape.depth : shape.columns);
    int kind = option % 3;
    // With one column, a small eps leaves a gradient that is all cancellation.
    double eps = shape.rows % 2 && shape.columns > 1 ? 1e-5 : 0.3;
    return (Case){.args.rmsnorm = {x, weight, x, kind ? x : ABSENT, eps, kind == 1 && !shape.depth,
                                   kind == 2 || (kind && shape.depth)}};
}

BUILDER(rmsnorm_backward) {
    rmsnorm_args norm = rmsnorm_case(type, shape, option).args.rmsnorm;
    Tensor x = norm.x;
    return (Case){.args.rmsnorm_backward = {x, norm.weight, x, option & 1 ? ABSENT : x, x,
                                            option / 2 == 1 ? ABSENT : x, norm.shift, norm.eps, norm.centered,
                                            norm.plus_one}};
}

PREPARER(prepare_rope_table) {
    confine(&placed->rope_table.positions, 0, 131072);
    confine(&placed->rope_table.lengths, 4095, 4099);
}

BUILDER(rope_table) {
    static double values[MAX_HEAD_SIZE];
    static Numbers frequencies[MAX_HEAD_SIZE + 1];
    int64_t count = option == 2 ? shape.depth : shape.depth / 2;
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = pow(0.87, (double)i);
    frequencies[count] = (Numbers){count, values};
    return (Case){.args.rope_table = {indices(shape), shaped(type, shape.rows, shape.depth),
                                      option == 2 ? indices(shape) : ABSENT, &frequencies[count],
                                      option ? 1.19 : 1, 4096, 0.1, option == 1 ? 8192 : 0},
                  .prepare = prepare_rope_table};
}

BUILDER(rope) {
    Tensor x = matrix(type, shape),
           table = shaped(DTYPE_F32, shape.rows, option & 2 ? shape.depth * 3 / 4 : shape.depth);
    return (Case){.args.rope = {x, table, x, shape.depth, option & 1}};
}

static const Family FAMILIES[OP_COUNT] = {
    [OP_rmsnorm] = ANY_FLOAT(rmsnorm, NORMS, 3),
    [OP_rmsnorm_backward] = ANY_FLOAT(rmsnorm_backward, NORMS, 6),
    [OP_rope_table] = ONLY_F32(rope_table, HEADS, 3),
    [OP_rope] = ANY_FLOAT(rope, HEADS, 4),
};

// A 16-bit norm with either x, dx and addend in f32, or out, shift and dy.
static Case widened_norm(Op op, Case norm, bool wide_x) {
    for (int i = 0; i < OPS[op].operand_count; i++) {
        const char *name = OPS[op].operands[i].name;
        bool goes_with_x = strcmp(name, "x") == 0 || strcmp(name, "dx") == 0 || strcmp(name, "addend") == 0;
        if (strcmp(name, "weight") != 0 && goes_with_x == wide_x)
            norm.args.operands[i].dtype = DTYPE_F32;
    }
    return norm;
}

static void add_mixed_norms(Cases *cases, Op op) {
    for (size_t i = 0, count = cases->count; i < count; i++) {
        Case norm = cases->items[i];
        rmsnorm_args forward =
            op == OP_rmsnorm ? norm.args.rmsnorm : rmsnorm_forward_of(&norm.args.rmsnorm_backward);
        if (forward.x.dtype == DTYPE_F32 || forward.centered || forward.weight.columns != forward.x.columns)
            continue;
        cases_add(cases, widened_norm(op, norm, true));
        cases_add(cases, widened_norm(op, norm, false));
    }
}

void cases_add_norms(Cases *cases, Op op) {
    cases_add_family(cases, &FAMILIES[op]);
    if (op == OP_rmsnorm || op == OP_rmsnorm_backward)
        add_mixed_norms(cases, op);
}
