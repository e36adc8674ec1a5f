// A gate at the end of its matmul gains nothing here, so it runs its plain ops.
#include "kernels/matmul_gated.h"

#include "kernels/cpu/kernels.h"

void cpu_matmul_gated(const matmul_gated_args *args) {
    matmul_args matmul = bare_matmul_of(args);
    gated_narrow_args gate = gate_after(args);
    gated_args bare = bare_gate_of(&gate);
    cpu_matmul(&matmul);
    if (args->next.columns)
        cpu_gated_narrow(&gate);
    else
        cpu_gated(&bare);
}
