// The cases of matmul_gated, and those large enough for Hopper's own matmul.
#include "tests/support/twins/families.h"

static const Shape SMALL[] = {{0, 8, 16}, {3, 7, 5}, {37, 40, 72}};

// Two rounds of tiles on 132 processors, with short ones at both edges and each length of a last step.
static const Shape FILLING[] = {{2803, 3048, 1024}, {2803, 3048, 1032}, {2803, 3048, 1064}};

// Small multiples of a power of two add up exactly in any order, so a gate's inputs round one way only.
static void make_multiples(const Tensor *t, float unit) {
    for (int64_t row = 0; row < t->rows; row++)
        for (int64_t column = 0; column < t->columns; column++) {
            float value;
            span_load(t, (Span){row, column, 1}, &value);
            set_float(t, row, column, rintf(4 * value) * unit);
        }
}

PREPARER(prepare_factors) {
    make_multiples(&placed->matmul_gated.a, 0x1p-2f);
    make_multiples(&placed->matmul_gated.b, 0x1p-6f);
}

BUILDER(matmul_gated) {
    int64_t rank = (int64_t[]){16, 0, 8}[option];
    Tensor next = rank ? shaped(type, rank, shape.columns) : ABSENT;
    return (Case){.args.matmul_gated = {shaped(type, shape.rows, shape.depth),
                                        shaped(type, 2 * shape.columns, shape.depth), next,
                                        shaped(type, shape.rows, 2 * shape.columns), matrix(type, shape),
                                        rank ? shaped(type, shape.rows, rank) : ABSENT, ABSENT, option, 2},
                  .prepare = prepare_factors};
}

BUILDER(matmul) {
    bool transpose_b = option != 1;
    Tensor b =
        transpose_b ? shaped(type, shape.columns, shape.depth) : shaped(type, shape.depth, shape.columns);
    Tensor out = matrix(type, shape);
    return (Case){.args.matmul = {shaped(type, shape.rows, shape.depth), b, option ? out : ABSENT, out,
                                  ABSENT, false, transpose_b, 1}};
}

void cases_add_dense(Cases *cases, Op op) {
    if (op == OP_matmul_gated)
        cases_add_family(cases, &(Family)ANY_FLOAT(matmul_gated, SMALL, 3));
    else if (op != OP_matmul)
        return;
    for (int option = 0; option < (int)COUNT_OF(FILLING); option++) {
        Shape shape = FILLING[option], half = {shape.rows, shape.columns / 16 * 8, shape.depth};
        Case built = op == OP_matmul ? matmul_case(DTYPE_BF16, shape, option)
                                     : matmul_gated_case(DTYPE_BF16, half, option);
        built.gpu_only = true;
        built.placement = option ? PADDED : PACKED;
        built.in_place = option == 1;
        cases_add(cases, built);
    }
}
