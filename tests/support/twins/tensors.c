#include "tests/support/twins/tensors.h"

#include "kernels/cpu/kernels.h"
#include "runtime/base/memory.h"

// Holding every block keeps a leak checker quiet.
static LIST(void *) blocks;

Tensor tensor_zeros(Dtype dtype, int64_t rows, int64_t columns) {
    void *data = allocate(rows * columns, dtype_bytes(dtype));
    LIST_PUSH(blocks, data);
    return (Tensor){data, rows, columns, columns, dtype};
}

Tensor tensor_random(int64_t rows, int64_t columns) {
    Tensor t = tensor_zeros(DTYPE_F32, rows, columns);
    cpu_random(&(random_args){t, (int64_t)blocks.count, .normal = 1, .scale = 1});
    return t;
}

Tensor tensor_like(Tensor model) {
    return tensor_random(model.rows, model.columns);
}
