// How much scratch each op's GPU kernels take. A released op's least scratch never grows.
#include "kernels/ops.h"

// cuBLAS's documentation recommends this workspace for Hopper.
enum { MATMUL_WORKSPACE_BYTES = 32 << 20 };

ScratchNeed op_scratch(Op op, const Arguments *args) {
    (void)args;
    switch (op) {
    case OP_matmul:
        return (ScratchNeed){0, MATMUL_WORKSPACE_BYTES};
    default:
        return (ScratchNeed){0, 0};
    }
}
