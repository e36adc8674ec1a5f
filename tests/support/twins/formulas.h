// Each op's meaning in ops.def, worked out plainly in double.
#ifndef QLC_TESTS_TWINS_FORMULAS_H
#define QLC_TESTS_TWINS_FORMULAS_H

#include "tests/support/twins/values.h"

// Fills the outputs, which start as zeros, without rounding them.
void formula_apply(Op op, const Values *values);

#endif
