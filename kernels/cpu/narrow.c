// The ops that hold an adapter's narrow matmuls. Fusing them gains nothing here, so each runs its plain ops.
#include "kernels/narrow.h"

#include "kernels/cpu/kernels.h"

static void multiply(matmul_args matmul) {
    cpu_matmul(&matmul);
}

void cpu_narrow_backward(const narrow_backward_args *args) {
    for (int64_t index = 0; index < 2 * args->ends->count; index++)
        multiply(narrow_backward_matmul(args, index));
}

void cpu_gated_narrow(const gated_narrow_args *args) {
    gated_args gate = bare_gate_of(args);
    cpu_gated(&gate);
    multiply(projecting(args->out, args->a, args->narrow, no_tensor(), args->alpha));
}

void cpu_gated_narrow_backward(const gated_narrow_backward_args *args) {
    int64_t rows = restores_in_scratch(args) ? LEAST_SLAB_ROWS : args->dy.rows;
    for (int64_t first = 0; first < args->dy.rows; first += rows) {
        gated_backward_args gate = gate_gradient_of(args, first, rows);
        cpu_gated_backward(&gate);
        if (args->da.columns)
            multiply(accumulating(some_rows(args->dnext, first, rows), gate.out, args->da, no_tensor()));
    }
    narrow_backward_args narrow = narrow_gradient_of(args);
    if (args->b.columns)
        cpu_narrow_backward(&narrow);
}
