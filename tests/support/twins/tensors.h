// Small tensors for tests that call a kernel directly. They last until the process ends.
#ifndef QLC_TESTS_TWINS_TENSORS_H
#define QLC_TESTS_TWINS_TENSORS_H

#include "kernels/ops.h"

Tensor tensor_zeros(Dtype dtype, int64_t rows, int64_t columns);
Tensor tensor_random(int64_t rows, int64_t columns); // f32, bell-shaped, and different at each call
Tensor tensor_like(Tensor model);                    // random too

static inline Tensor tensor_of_integers(void *values, int64_t rows, int64_t columns) {
    return (Tensor){values, rows, columns, columns, DTYPE_I32};
}

#endif
