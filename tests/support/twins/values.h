// An op's operands as matrices of doubles, which hold every operand type exactly, and the rule for when two
// results agree. None of it uses the kernels' own conversions.
#ifndef QLC_TESTS_TWINS_VALUES_H
#define QLC_TESTS_TWINS_VALUES_H

#include <stdlib.h>

#include "kernels/ops.h"

typedef struct {
    double *values; // with no gaps between rows
    int64_t rows, columns;
    Dtype dtype;
} Matrix;

#define AT(matrix, row, column) ((matrix).values[(row) * (matrix).columns + (column)])

// matmul_values and so on: the fields of matmul_args, with a Matrix for each Tensor.
#define OPERAND_TYPE Matrix
#define FIELDS_NAME(op) op##_values
#include "kernels/fields.h"

typedef union {
    Matrix operands[MAX_OPERANDS];
#define OP(name, ...) name##_values name;
#define RUNTIME_OP(...)
#include "kernels/ops.def"
#undef OP
#undef RUNTIME_OP
} Values;

static inline int64_t elements(Matrix matrix) {
    return matrix.rows * matrix.columns;
}

Matrix matrix_of(Tensor t); // free its values

typedef enum { INPUTS, OUTPUTS } Side;

// Reads the operands of one side and copies the attributes. Outputs that are not read start as zeros.
Values values_of(Op op, const Arguments *args, Side side);
void values_free(Op op, Values *values);

double rounded(Dtype dtype, double value); // to f32, and from there to a 16-bit type

// Describes how an output is further from the expected one than the op allows, or gives NULL.
char *values_mismatch(Op op, const Values *found, const Values *expected);

#endif
