// Each op's meaning in ops.def, worked out plainly in double. The formulas share only the random generator
// and the quantizing tables with the kernels.
#ifndef QLC_TESTS_TWINS_FORMULAS_H
#define QLC_TESTS_TWINS_FORMULAS_H

#include "tests/support/twins/values.h"

// Fills the outputs, which start as zeros, without rounding them.
void formula_apply(Op op, const Values *values);

Segment segment_of(Matrix segments, int64_t index);

#define OP(name, ...) void formula_##name(const name##_values *v);
#define RUNTIME_OP(...)
#include "kernels/ops.def"
#undef OP
#undef RUNTIME_OP

#endif
