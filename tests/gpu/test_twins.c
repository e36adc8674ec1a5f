// Every CUDA kernel against its CPU twin, on the cases of tests/support/twins.
#include "tests/support/twins/twins.h"

static void matches_the_cpu(Op op) {
    const char *reason;
    const Backend *cuda = backend_load_cuda(&reason);
    DeviceInfo info;
    if (!cuda || (reason = cuda->describe(0, &info)) != NULL)
        check_skip(reason);
    CHECK_THAT(twins_failures(cuda, op, cpu_reference, stderr) == 0, "%s differs on %s", OPS[op].name,
               info.name);
}

#define OP(name, ...) OP_TEST(name, matches_the_cpu)
#define RUNTIME_OP(...)
#include "kernels/ops.def"
