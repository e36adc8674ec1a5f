// How much scratch each op's GPU kernels take. A released op's least scratch never grows.
#include "kernels/attention_scratch.h"
#include "kernels/ops.h"

// cuBLAS's documentation recommends this workspace for Hopper.
enum { MATMUL_WORKSPACE_BYTES = 32 << 20 };

ScratchNeed op_scratch(Op op, const Arguments *args) {
    switch (op) {
    case OP_matmul:
        return (ScratchNeed){0, MATMUL_WORKSPACE_BYTES};
    case OP_attention: {
        int64_t bytes = attention_list_bytes(args->attention.q.rows, args->attention.segments.rows);
        return (ScratchNeed){bytes, bytes};
    }
    case OP_attention_backward: {
        int64_t bytes = attention_backward_scratch(&args->attention_backward).end;
        return (ScratchNeed){bytes, bytes};
    }
    default:
        return (ScratchNeed){0, 0};
    }
}
