// matmul_gated, as the plain ops that it stands for.
#ifndef QLC_KERNELS_MATMUL_GATED_H
#define QLC_KERNELS_MATMUL_GATED_H

#include "kernels/narrow.h"

static inline matmul_args bare_matmul_of(const matmul_gated_args *op) {
    return projecting(op->a, op->b, op->x, op->scratch, 1);
}

// Without `next`, only its bare gate is whole.
static inline gated_narrow_args gate_after(const matmul_gated_args *op) {
    int64_t half = op->out.columns;
    gated_narrow_args gate = {some_columns(op->x, 0, half),
                              some_columns(op->x, half, half),
                              op->next,
                              op->out,
                              op->narrow,
                              no_tensor(),
                              op->scratch,
                              op->function,
                              op->alpha};
    return gate;
}

#endif
