// Every CPU kernel, in every float type, against its formula in double, on the cases of tests/support/twins.
#include "tests/support/twins/twins.h"

static void matches_its_formula(Op op) {
    CHECK(twins_failures(&CPU_BACKEND, op, formula_reference, stderr) == 0);
}

#define OP(name, ...) OP_TEST(name, matches_its_formula)
#define RUNTIME_OP(...)
#include "kernels/ops.def"
