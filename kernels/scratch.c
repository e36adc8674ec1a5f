// How much scratch each op's kernels take. A released op's least scratch never grows.
#include "kernels/attention_scratch.h"
#include "kernels/generation/linear.h"
#include "kernels/generation/sampling.h"
#include "kernels/narrow.h"
#include "kernels/parts.h"
#include "kernels/recurrent/delta_rule.h"

// cuBLAS's documentation recommends this workspace for Hopper.
enum { MATMUL_WORKSPACE_BYTES = 32 << 20 };

// For each element of whole tiles, were a sweep to give every tile a block.
enum { SWEPT_BYTES = 32 };

// A double for each block, on any card.
enum { SUM_SQUARES_BYTES = 8 << 10 };

// A dropout matmul that would leave processors idle is split. Each of at most 512 blocks then leaves fp32
// sums for at most 128 rows or columns of x and every row of the weight.
static ScratchNeed split_matmul(int64_t weight_rows) {
    int64_t counted_rows = weight_rows < 128 ? weight_rows : 128; // higher ranks make more blocks unsplit
    return (ScratchNeed){0, counted_rows * 512 * 128 * (int64_t)sizeof(float)};
}

static ScratchNeed swept(Tensor wide, int64_t slab_row_bytes) {
    int64_t least = (wide.rows < LEAST_SLAB_ROWS ? wide.rows : LEAST_SLAB_ROWS) * slab_row_bytes;
    int64_t useful = SWEPT_BYTES * (wide.rows + 16) * (wide.columns + 512);
    useful = useful < MATMUL_WORKSPACE_BYTES ? useful : MATMUL_WORKSPACE_BYTES;
    return (ScratchNeed){least, least > useful ? least : useful};
}

ScratchNeed op_scratch(Op op, const Arguments *args) {
    switch (op) {
    case OP_matmul:
    case OP_matmul_gated:
    case OP_matmul_fp8:
    case OP_narrow_backward:
    case OP_rope_narrow_backward:
    case OP_rmsnorm_narrow:
        return (ScratchNeed){0, MATMUL_WORKSPACE_BYTES};
    case OP_matmul_nf4: {
        int64_t least = nf4_least_slice_bytes(&args->matmul_nf4);
        return (ScratchNeed){least, least > MATMUL_WORKSPACE_BYTES ? least : MATMUL_WORKSPACE_BYTES};
    }
    case OP_gated_narrow:
        return swept(args->gated_narrow.gate, gate_slab_row_bytes(&args->gated_narrow));
    case OP_gated_narrow_backward:
        return swept(args->gated_narrow_backward.dy, gradient_slab_row_bytes(&args->gated_narrow_backward));
    case OP_rmsnorm_narrow_backward:
        return swept(args->rmsnorm_narrow_backward.x, norm_slab_row_bytes(&args->rmsnorm_narrow_backward));
    case OP_attention: {
        int64_t bytes = attention_list_bytes(args->attention.q.rows, args->attention.segments.rows);
        return (ScratchNeed){bytes, bytes};
    }
    case OP_attention_backward: {
        AttentionScratch layout = attention_backward_scratch(&args->attention_backward);
        return (ScratchNeed){layout.least_end, layout.end};
    }
    case OP_delta_rule:
    case OP_delta_rule_backward: {
        int64_t bytes =
            delta_scratch_bytes(op == OP_delta_rule ? delta_of(&args->delta_rule)
                                                    : delta_backward_of(&args->delta_rule_backward));
        return (ScratchNeed){bytes, bytes};
    }
    case OP_dropout_matmul:
        return split_matmul(args->dropout_matmul.w.rows);
    case OP_dropout_matmul_dw:
        return split_matmul(args->dropout_matmul_dw.dw.rows);
    case OP_decode_linear: {
        LinearScratch scratch = linear_scratch(&args->decode_linear);
        return (ScratchNeed){scratch.least_bytes, scratch.useful_bytes};
    }
    case OP_decode_attention: {
        int64_t bytes = MAX_KEY_SPLITS * key_split_bytes(&args->decode_attention);
        return (ScratchNeed){0, bytes < MAX_KEY_PARTIAL_BYTES ? bytes : MAX_KEY_PARTIAL_BYTES};
    }
    case OP_sample: {
        int64_t bytes = args->sample.logits.rows * seen_words(&args->sample) * 4;
        return (ScratchNeed){bytes, bytes};
    }
    case OP_sum_squares:
        return (ScratchNeed){0, SUM_SQUARES_BYTES};
    default:
        return (ScratchNeed){0, 0};
    }
}
