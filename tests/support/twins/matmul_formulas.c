// Matmuls. Those with dropout are written as dropout and matmul.
#include "tests/support/twins/formula_helpers.h"

FORMULA(matmul) {
    int inner = (int)(v->transpose_a ? v->a.rows : v->a.columns);
    int a_row = (int)v->a.columns, b_row = (int)v->b.columns;
    EACH_CELL (row, column, v->out)
        AT(v->out, row, column) =
            v->alpha * cblas_ddot(inner, v->a.values + row * (v->transpose_a ? 1 : a_row),
                                  v->transpose_a ? a_row : 1,
                                  v->b.values + column * (v->transpose_b ? b_row : 1),
                                  v->transpose_b ? 1 : b_row) +
            (v->addend.columns ? AT(v->addend, row, column) : 0);
}

FORMULA(matmul_nf4) {
    int64_t inner = v->a.columns, outer = v->out.columns;
    Matrix b = {allocate(inner * outer, sizeof(double)), v->transpose ? outer : inner,
                v->transpose ? inner : outer, v->a.dtype};
    int64_t columns = b.columns - (v->transpose ? v->factor.columns : 0), top = 0;
    for (int part = 0; part < MAX_PARTS; part++) {
        Matrix weights = dequantized_part(&v->a, part, columns, v->fp4, false);
        EACH_CELL (row, column, weights)
            AT(b, top + row, column) = AT(weights, row, column);
        top += weights.rows;
        free(weights.values);
    }
    EACH_CELL (row, column, v->factor)
        AT(b, row + (v->transpose ? 0 : top), column + (v->transpose ? columns : 0)) =
            AT(v->factor, row, column);
    formula_matmul(&(matmul_values){v->a, b, v->addend, v->out, .transpose_b = v->transpose, .alpha = 1});
    free(b.values);
}

FORMULA(dropout) {
    RandomBlock block = {0};
    EACH_CELL (row, column, v->x) {
        if (column % 8 == 0)
            block = dropout_block(v->site, (int32_t)AT(v->keys, row, 0), (int32_t)AT(v->keys, row, 1),
                                  column / 8);
        bool kept = dropout_keeps(&block, (int)(column % 8), dropout_threshold(v->rate));
        AT(v->out, row, column) = kept ? AT(v->x, row, column) / (1 - v->rate) : 0;
    }
    EACH_ELEMENT (i, v->addend)
        v->out.values[i] += v->addend.values[i];
}

static Matrix zeros_shaped_like(Matrix model) {
    model.values = allocate(elements(model) + 1, sizeof(double));
    return model;
}

FORMULA(matmul_gated) {
    Matrix gate = zeros_shaped_like(v->out), up = zeros_shaped_like(v->out);
    formula_matmul(&(matmul_values){v->a, v->b, .out = v->x, .transpose_b = 1, .alpha = 1});
    EACH_CELL (row, column, v->out) {
        AT(gate, row, column) = rounded(v->x.dtype, AT(v->x, row, column));
        AT(up, row, column) = rounded(v->x.dtype, AT(v->x, row, gate.columns + column));
    }
    formula_gated_narrow(
        &(gated_narrow_values){gate, up, v->next, v->out, v->narrow, .function = v->function, v->alpha});
    free(gate.values), free(up.values);
}

FORMULA(dropout_matmul) {
    Matrix dropped = zeros_shaped_like(v->x);
    for (int64_t site = 0, rank = v->w.rows / v->sites->count; site < v->sites->count; site++) {
        formula_dropout(
            &(dropout_values){v->x, v->keys, dropped, .rate = v->rate, (int64_t)v->sites->values[site]});
        for (int64_t row = 0; row < v->x.rows; row++)
            for (int64_t i = site * rank; i < (site + 1) * rank; i++)
                AT(v->out, row, i) = v->alpha * dot(&AT(dropped, row, 0), &AT(v->w, i, 0), v->x.columns);
    }
    free(dropped.values);
}

FORMULA(dropout_matmul_dx) {
    for (int64_t site = 0, rank = v->w.rows / v->sites->count; site < v->sites->count; site++) {
        Matrix term = zeros_shaped_like(v->dx);
        for (int64_t row = 0; row < v->dx.rows; row++)
            for (int64_t i = site * rank; i < (site + 1) * rank; i++)
                add_scaled(&AT(term, row, 0), AT(v->dy, row, i), &AT(v->w, i, 0), v->dx.columns);
        formula_dropout(
            &(dropout_values){term, v->keys, term, .rate = v->rate, (int64_t)v->sites->values[site]});
        formula_add(&(add_values){v->dx, term, v->dx});
        free(term.values);
    }
}

FORMULA(dropout_matmul_dw) {
    Matrix dropped = zeros_shaped_like(v->x);
    for (int64_t site = 0, rank = v->dw.rows / v->sites->count; site < v->sites->count; site++) {
        formula_dropout(
            &(dropout_values){v->x, v->keys, dropped, .rate = v->rate, (int64_t)v->sites->values[site]});
        for (int64_t row = 0; row < v->x.rows; row++)
            for (int64_t i = site * rank; i < (site + 1) * rank; i++)
                add_scaled(&AT(v->dw, i, 0), AT(v->dy, row, i), &AT(dropped, row, 0), v->x.columns);
    }
    free(dropped.values);
}
