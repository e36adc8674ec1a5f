// The cases of the ops that treat each element alike, and of the sums over all of them.
#include "kernels/pads.h"
#include "tests/support/twins/families.h"

// Where a careless exp overflows, and both zeros.
PREPARER(plant_extremes) {
    static const float extremes[] = {0.0f, -0.0f, 12, -12, 100, -100};
    const Tensor *x = &placed->operands[0];
    for (size_t i = 0; x->rows > 0 && x->columns > 1000 && i < COUNT_OF(extremes); i++)
        set_float(x, x->rows - 1, (int64_t)i, extremes[i]);
}

PREPARER(prepare_div) {
    make_positive(&placed->div.b);
}

BUILDER(fill) {
    return (Case){.args.fill = {matrix(option ? type : DTYPE_U8, shape), option ? -1.3 : 127}};
}

BUILDER(random) {
    return (Case){.args.random = {matrix(type, shape), 0x123456789ABCDEF + shape.rows, option, 0.02}};
}

BUILDER(copy) {
    return (Case){.args.copy = {matrix(type, shape), matrix(float_after(type, option), shape)}};
}

BUILDER(pad) {
    int64_t row = option * 2, column = option == 1 ? 3 : option * 8;
    Tensor out = shaped(float_after(type, option), shape.rows + 2 * row, shape.columns + 2 * column);
    return (Case){.args.pad = {matrix(type, shape), out, row, column}};
}

BUILDER(pads) {
    static const double COLUMNS[MAX_PADS] = {0, 8, 3, 0, 16, 0, 0, 32};
    static const Numbers LISTS[] = {{2, COLUMNS}, {MAX_PADS, COLUMNS}};
    Case built = {.args.pads.columns = &LISTS[option]};
    for (int64_t i = 0; i < LISTS[option].count; i++) {
        int64_t rows = i ? MIN(shape.rows, 3 * i) : shape.rows,
                columns = i ? MIN(shape.columns, 8 * i) : shape.columns;
        built.args.operands[2 * i] = shaped(type, rows, columns);
        built.args.operands[2 * i + 1] =
            shaped(float_after(type, option), rows, columns + 2 * (int64_t)COLUMNS[i]);
    }
    return built;
}

BUILDER(scale) {
    return (Case){.args.scale = {matrix(type, shape), matrix(type, shape), -0.37}};
}

BUILDER(binary) {
    return (Case){.args.add = {matrix(type, shape), matrix(type, shape), matrix(type, shape)}};
}

BUILDER(div) {
    Case built = binary_case(type, shape, option);
    built.prepare = prepare_div;
    return built;
}

BUILDER(activation) {
    Tensor x = matrix(type, shape);
    return (Case){.args.activation = {x, x, option}, .prepare = plant_extremes};
}

BUILDER(activation_backward) {
    Tensor x = matrix(type, shape);
    return (Case){.args.activation_backward = {x, x, x, option & 2 ? ABSENT : x, option % 2},
                  .prepare = plant_extremes};
}

BUILDER(gated) {
    Tensor x = matrix(type, shape);
    return (Case){.args.gated = {x, x, x, .function = option % 2},
                  .beside = option & 2 ? 1 << 1 : 0,
                  .prepare = plant_extremes};
}

BUILDER(gated_backward) {
    Tensor x = matrix(type, shape);
    return (Case){.args.gated_backward = {x, x, x, x, x, option & 2 ? ABSENT : x, .function = option % 2},
                  .beside = option % 3 ? 0 : 1 << 1 | 1 << 4,
                  .prepare = plant_extremes};
}

// Certainty, and nearly so, among log-probabilities. Their huge slopes would hide errors in the other rows.
PREPARER(prepare_curve) {
    const Tensor *x = &placed->curve.x;
    make_positive(x);
    for (int64_t row = 0; row < x->rows; row++)
        for (int64_t column = 0; column < x->columns; column++)
            f32_row(x, row)[column] = x->columns == 1 ? -powf(0.3f, (float)(row % 36)) * (float)(row < 36)
                                                      : -fabsf(f32_row(x, row)[column]);
}

BUILDER(curve) {
    int function = option / 2;
    return (Case){.args.curve = {matrix(type, shape), matrix(type, shape), function, option % 2},
                  .prepare =
                      function == CURVE_LOG_ODDS || function == CURVE_EXP ? prepare_curve : plant_extremes};
}

BUILDER(total) {
    return (Case){.args.sum = {matrix(type, shape), shaped(type, 1, 1)}, .prepare = prepare_total};
}

static const Family FAMILIES[OP_COUNT] = {
    [OP_fill] = ANY_FLOAT(fill, ELEMENTWISE, 2),
    [OP_random] = ANY_FLOAT(random, ELEMENTWISE, 2),
    [OP_copy] = ANY_FLOAT(copy, ELEMENTWISE, 3),
    [OP_pad] = ANY_FLOAT(pad, ELEMENTWISE, 3),
    [OP_pads] = ANY_FLOAT(pads, ELEMENTWISE, 2),
    [OP_scale] = ANY_FLOAT(scale, ELEMENTWISE, 1),
    [OP_add] = ANY_FLOAT(binary, ELEMENTWISE, 1),
    [OP_mul] = ANY_FLOAT(binary, ELEMENTWISE, 1),
    [OP_div] = ANY_FLOAT(div, ELEMENTWISE, 1),
    [OP_activation] = ANY_FLOAT(activation, ELEMENTWISE, ACTIVATION_COUNT),
    [OP_activation_backward] = ANY_FLOAT(activation_backward, ELEMENTWISE, 4),
    [OP_gated] = ANY_FLOAT(gated, ELEMENTWISE, 4),
    [OP_gated_backward] = ANY_FLOAT(gated_backward, ELEMENTWISE, 4),
    [OP_curve] = ONLY_F32(curve, ELEMENTWISE, 2 * CURVE_COUNT),
    [OP_sum] = ONLY_F32(total, ELEMENTWISE, 1),
    [OP_sum_squares] = ONLY_F32(total, ELEMENTWISE, 1),
};

void cases_add_elementwise(Cases *cases, Op op) {
    cases_add_family(cases, &FAMILIES[op]);
}
