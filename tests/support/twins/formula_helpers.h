// What the formulas are written with. In each, `v` is the op's values.
#ifndef QLC_TESTS_TWINS_FORMULA_HELPERS_H
#define QLC_TESTS_TWINS_FORMULA_HELPERS_H

#include <cblas.h>
#include <math.h>

#include "kernels/nf4.h"
#include "kernels/parts.h"
#include "kernels/random.h"
#include "runtime/base/memory.h"
#include "tests/support/twins/formulas.h"

#define FORMULA(name) void formula_##name(const name##_values *v)
#define EACH_ELEMENT(i, matrix) for (int64_t i = 0; i < elements(matrix); i++)
#define EACH_CELL(row, column, matrix)                                                                       \
    for (int64_t row = 0; row < (matrix).rows; row++)                                                        \
        for (int64_t column = 0; column < (matrix).columns; column++)
#define ELEMENTWISE(name, result, expression)                                                                \
    FORMULA(name) {                                                                                          \
        EACH_ELEMENT (i, v->result)                                                                          \
            v->result.values[i] = expression;                                                                \
    }

static inline double dot(const double *a, const double *b, int64_t count) {
    return cblas_ddot((int)count, a, 1, b, 1);
}

static inline void add_scaled(double *sum, double factor, const double *x, int64_t count) {
    cblas_daxpy((int)count, factor, x, 1, sum, 1);
}

static inline int nearest_level(float level(int), int count, float value, double largest) {
    float unit = largest > 0 ? value * (1 / (float)largest) : 0;
    int code = 0;
    while (code + 1 < count && unit > (level(code) + level(code + 1)) / 2)
        code++;
    return code;
}

static inline Matrix rounded_result(Op op, Values values, Dtype dtype, int64_t rows, int64_t columns) {
    Matrix out = {allocate(rows * columns + 1, sizeof(double)), rows, columns, dtype};
    values.operands[op_operand_named(op, "out")] = out;
    formula_apply(op, &values);
    for (int64_t i = 0; i < elements(out); i++)
        out.values[i] = rounded(dtype, out.values[i]);
    return out;
}

static inline Matrix dequantized_part(const Matrix *operands, int64_t part, int64_t columns, bool fp4,
                                      bool round_factors) {
    const Matrix *own = operands + FIRST_PART_OPERAND + part * PART_OPERANDS;
    return rounded_result(
        fp4 ? OP_dequantize_fp4 : OP_dequantize_nf4,
        (Values){.dequantize_nf4 = {own[0], own[1], own[2], own[3], .round_factors = round_factors}},
        operands->dtype, 2 * own[0].columns / columns, columns);
}

static inline double capped(double score, double cap) {
    return cap > 0 ? cap * tanh(score / cap) : score;
}

#endif
