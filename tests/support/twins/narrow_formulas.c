// The ops that hold an adapter's narrow matmuls. Those read the other results as they are rounded.
#include "kernels/fp8.h"
#include "runtime/base/memory.h"
#include "tests/support/twins/formulas.h"

// A copy of the left half of x, or of the right.
static Matrix half_of(Matrix x, int side) {
    Matrix half = {allocate(elements(x) / 2 + 1, sizeof(double)), x.rows, x.columns / 2, x.dtype};
    for (int64_t i = 0; i < elements(half); i++)
        half.values[i] = AT(x, i / half.columns, side * half.columns + i % half.columns);
    return half;
}

static void round_all(Matrix matrix) {
    for (int64_t i = 0; i < elements(matrix); i++)
        matrix.values[i] = rounded(matrix.dtype == DTYPE_U8 ? DTYPE_BF16 : matrix.dtype, matrix.values[i]);
}

// Replaces the floats with their codes, if there are scales.
static void encode_blocks(Matrix result, Matrix scales) {
    Matrix blocks = {allocate(elements(result) + 1, sizeof(double)), elements(scales), FP8_BLOCK, DTYPE_BF16},
           codes = blocks;
    memcpy(blocks.values, result.values, elements(result) * sizeof(double));
    codes.values = result.values;
    formula_quantize_fp8(&(quantize_fp8_values){blocks, codes, scales, 0, 0});
    free(blocks.values);
}

void formula_narrow_backward(const narrow_backward_values *v) {
    int64_t rank = v->b.columns;
    for (int64_t column = 0, part = 0; column < v->dy.columns; column++) {
        part += (double)column == v->ends->values[part];
        for (int64_t row = 0; row < v->dy.rows; row++)
            for (int64_t j = 0; j < rank; j++) {
                AT(v->dnarrow, row, part * rank + j) +=
                    v->alpha * AT(v->dy, row, column) * AT(v->b, column, j);
                AT(v->db, column, j) += AT(v->dy, row, column) * AT(v->narrow, row, part * rank + j);
            }
    }
}

void formula_rope_narrow_backward(const rope_narrow_backward_values *v) {
    Matrix heads = {allocate(v->rotated, sizeof(double)), 1, v->rotated, v->dy.dtype};
    for (int64_t row = 0; row < v->dy.rows; row++) {
        Matrix out = {&AT(v->dy, row, 0), 1, v->rotated, v->dy.dtype},
               table = {&AT(v->table, row, 0), 1, v->table.columns, DTYPE_F32};
        memcpy(heads.values, out.values, v->rotated * sizeof(double));
        formula_apply(OP_rope, &(Values){.rope = {heads, table, out, v->head_size, 1}});
    }
    round_all(v->dy);
    formula_narrow_backward(&(narrow_backward_values){v->dy, v->b, v->narrow, v->dnarrow, v->db,
                                                      .ends = v->ends, .alpha = v->alpha});
    free(heads.values);
}

void formula_gated_narrow(const gated_narrow_values *v) {
    formula_apply(OP_gated, &(Values){.gated = {v->gate, v->up, v->out, .function = v->function}});
    round_all(v->out);
    formula_apply(OP_matmul,
                  &(Values){.matmul = {v->out, v->a, .out = v->narrow, .transpose_b = 1, .alpha = v->alpha}});
    encode_blocks(v->out, v->scales);
}

// Both results are rounded first.
static void multiply_gradients(Matrix out, Matrix dnext, Matrix da, narrow_backward_values before) {
    round_all(before.dy);
    round_all(out);
    formula_apply(OP_matmul, &(Values){.matmul = {dnext, out, da, da, .transpose_a = 1, .alpha = 1}});
    if (before.b.columns)
        formula_narrow_backward(&before);
}

void formula_gated_narrow_backward(const gated_narrow_backward_values *v) {
    Matrix gate = half_of(v->x, 0), up = half_of(v->x, 1), dgate = half_of(v->dx, 0), dup = half_of(v->dx, 1);
    Matrix spare = half_of(v->dx, 0), out = v->out.columns ? v->out : spare;
    formula_apply(OP_gated_backward,
                  &(Values){.gated_backward = {gate, up, v->dy, dgate, dup, out, .function = v->function}});
    for (int64_t i = 0; i < elements(gate); i++) {
        AT(v->dx, i / gate.columns, i % gate.columns) = dgate.values[i];
        AT(v->dx, i / gate.columns, gate.columns + i % gate.columns) = dup.values[i];
    }
    multiply_gradients(out, v->dnext, v->da,
                       (narrow_backward_values){v->dx, v->b, v->narrow, v->dnarrow, v->db, .ends = v->ends,
                                                .alpha = v->alpha});
    encode_blocks(v->dx, v->scales);
    free(gate.values), free(up.values), free(dgate.values), free(dup.values), free(spare.values);
}

void formula_rmsnorm_narrow(const rmsnorm_narrow_values *v) {
    formula_apply(OP_rmsnorm,
                  &(Values){.rmsnorm = {v->x, v->weight, v->out, .eps = v->eps, .plus_one = v->plus_one}});
    round_all(v->out);
    formula_apply(OP_matmul,
                  &(Values){.matmul = {v->out, v->a, .out = v->narrow, .transpose_b = 1, .alpha = v->alpha}});
}

void formula_rmsnorm_narrow_backward(const rmsnorm_narrow_backward_values *v) {
    Matrix out = {allocate(elements(v->x) + 1, sizeof(double)), v->x.rows, v->x.columns, v->x.dtype};
    formula_apply(OP_rmsnorm_backward,
                  &(Values){.rmsnorm_backward = {v->x, v->weight, v->dy, v->addend, v->dx, out, .eps = v->eps,
                                                 .plus_one = v->plus_one}});
    multiply_gradients(out, v->dnext, v->da,
                       (narrow_backward_values){v->dx, v->b, v->narrow, v->dnarrow, v->db, .ends = v->ends,
                                                .alpha = v->alpha});
    free(out.values);
}
