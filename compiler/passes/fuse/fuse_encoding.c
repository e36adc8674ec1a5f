// Has the instruction that writes an FP8 matmul's left factor encode it too, which spares reading it again.
#include "compiler/passes/passes.h"

// Operands of an instruction that can encode its results, which are `first` and then `second`.
typedef struct {
    View first, second, *codes, *scales;
} Encoder;

static Encoder as_encoder(Instruction *instruction) {
    gated_fields *gate = &instruction->gated;
    gated_backward_fields *gradient = &instruction->gated_backward;
    switch (instruction->op) {
    case OP_gated:
        return (Encoder){gate->out, .codes = &gate->codes, &gate->scales};
    case OP_gated_backward:
        return (Encoder){gradient->dgate, gradient->dup, &gradient->codes, &gradient->scales};
    default:
        return (Encoder){0};
    }
}

static bool can_encode(Encoder encoder, View wide) {
    int64_t half = encoder.first.columns;
    return encoder.codes && !encoder.codes->buffer &&
           views_equal(encoder.first, view_columns(wide, 0, half)) &&
           (half == wide.columns ||
            views_equal(encoder.second, view_columns(wide, half, wide.columns - half))) &&
           half + encoder.second.columns == wide.columns;
}

static void move_to_writer(const Pass *pass, Instruction *instruction) {
    quantize_fp8_fields op = instruction->quantize_fp8;
    View wide = view_columns(op.x, 0, op.x.columns - op.split);
    FOR_EACH (write, uses_writes(pass->uses, wide)) {
        Encoder encoder = as_encoder(write->instruction);
        if (write->instruction->region != instruction->region || !can_encode(encoder, wide))
            continue;
        *encoder.codes = view_columns(op.codes, op.codes.columns - wide.columns, wide.columns);
        *encoder.scales = op.scales;
        if (op.split)
            REPLACE(instruction, complete_fp8, op.x, op.codes, op.scales, op.split, op.leading);
        else
            graph_remove(instruction);
        return;
    }
}

void fuse_encoding(Pass *pass) {
    pass->idle = !pass->learning->fp8;
    FOR_EACH (instruction, pass->graph->program.instructions)
        if (instruction->op == OP_quantize_fp8)
            move_to_writer(pass, instruction);
}
