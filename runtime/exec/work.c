#include "runtime/exec/work.h"

const char *const WORK_NAMES[WORK_KINDS] = {"matmul", "attention", "other"};

static double elements(Tensor tensor) {
    return (double)tensor.rows * (double)tensor.columns;
}

static double visible_keys(int64_t window, double keys_per_query) {
    return window > 0 && window < keys_per_query ? (double)window : keys_per_query;
}

static double attention_flops(Tensor queries, int64_t window, double keys_per_query, int matmuls) {
    return 2.0 * matmuls * elements(queries) * visible_keys(window, keys_per_query);
}

Work op_work(Op op, const Arguments *args, double keys_per_query) {
    Work work = {WORK_MATMUL, 0, 0};
    for (int i = 0; i < OPS[op].operand_count; i++) {
        const OperandInfo *role = &OPS[op].operands[i];
        Tensor tensor = args->operands[i];
        if (op == OP_gather_rows && i == 0)
            tensor.rows = args->gather_rows.out.rows;
        if (op == OP_add_rows && role->written)
            tensor.rows = args->add_rows.x.rows;
        if (op == OP_put_rows && role->written)
            tensor.rows = args->put_rows.x.rows / 2; // it is not read
        if (op == OP_decode_attention && role->read && role->written)
            tensor.rows = (int64_t)((double)args->decode_attention.q.rows *
                                    visible_keys(args->decode_attention.window, keys_per_query) / 2);
        if (op == OP_complete_fp8 && i < 2) // x and its codes
            tensor.columns -= args->complete_fp8.x.columns - args->complete_fp8.split;
        if (!role->scratch)
            work.bytes += (role->read + role->written) * elements(tensor) * dtype_bytes(tensor.dtype);
    }
    switch (op) {
    case OP_matmul:
        work.flops = 2 * elements(args->matmul.a) * args->matmul.out.columns;
        break;
    case OP_matmul_gated:
        work.flops = 2 * elements(args->matmul_gated.a) * args->matmul_gated.x.columns;
        break;
    case OP_matmul_fp8:
        work.flops = 2 * elements(args->matmul_fp8.a) * args->matmul_fp8.out.columns;
        break;
    case OP_matmul_nf4:
        work.flops = 2 * elements(args->matmul_nf4.a) * args->matmul_nf4.out.columns;
        break;
    case OP_decode_linear:
        work.flops = 2 * elements(args->decode_linear.x) * args->decode_linear.out.columns;
        break;
    case OP_narrow_backward:
        work.flops = 4 * elements(args->narrow_backward.b) * args->narrow_backward.dy.rows;
        break;
    case OP_grouped_matmul:
        work.flops = 2 * elements(args->grouped_matmul.out) *
                     (double)(args->grouped_matmul.a.columns + args->grouped_matmul.narrow.columns);
        break;
    case OP_grouped_outer:
        work.flops = 2 * elements(args->grouped_outer.narrow) * args->grouped_outer.wide.columns;
        break;
    case OP_dropout_matmul:
        work.flops = 2 * elements(args->dropout_matmul.w) * args->dropout_matmul.x.rows;
        break;
    case OP_dropout_matmul_dx:
        work.flops = 2 * elements(args->dropout_matmul_dx.w) * args->dropout_matmul_dx.dx.rows;
        break;
    case OP_dropout_matmul_dw:
        work.flops = 2 * elements(args->dropout_matmul_dw.dw) * args->dropout_matmul_dw.x.rows;
        break;
    case OP_attention:
        work.kind = WORK_ATTENTION;
        work.flops = attention_flops(args->attention.q, args->attention.window, keys_per_query, 2);
        break;
    case OP_attention_backward:
        work.kind = WORK_ATTENTION;
        work.flops =
            attention_flops(args->attention_backward.q, args->attention_backward.window, keys_per_query, 5);
        break;
    case OP_delta_rule:
    case OP_delta_rule_backward: // its launches pass each other all of the scratch
        work.kind = WORK_OTHER;
        work.bytes += 2 * (double)op_scratch(op, args).least_bytes;
        break;
    default:
        work.kind = WORK_OTHER;
    }
    return work;
}
