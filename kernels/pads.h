// The op `pads`, as the plain ops that it stands for.
#ifndef QLC_KERNELS_PADS_H
#define QLC_KERNELS_PADS_H

#include "kernels/ops.h"

enum { MAX_PADS = 8 };

static inline pad_args pad_of(const pads_args *op, int64_t index) {
    const Tensor *operands = ((const Arguments *)op)->operands;
    pad_args pad = {operands[2 * index], operands[2 * index + 1], 0, (int64_t)op->columns->values[index]};
    return pad;
}

#endif
