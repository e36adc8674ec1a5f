// Has the instruction that writes an FP8 matmul's left factor encode it too, which spares reading it again.
#include "compiler/passes/passes.h"
#include "kernels/fp8.h"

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

// Whether no instruction but `reader` reads the value, or may yet come to.
static bool is_private(const Pass *pass, View value, const Instruction *reader) {
    bool is = true;
    FOR_EACH (read, uses_reads(pass->uses, value))
        is &= read->instruction == reader || !views_overlap(*read->view, value);
    FOR_EACH (restored, pass->graph->restored)
        is &= restored->original.buffer != value.buffer;
    return is;
}

// A gate with narrow matmuls sees only blocks of a row, and encodes each by itself. Its result then never
// exists in floats, and the narrow columns move to a buffer of their own.
static bool encode_in_blocks(const Pass *pass, Instruction *gate, Instruction *instruction, View wide) {
    quantize_fp8_fields op = instruction->quantize_fp8;
    gated_narrow_fields *forward = &gate->gated_narrow;
    gated_narrow_backward_fields *backward = &gate->gated_narrow_backward;
    bool is_forward = gate->op == OP_gated_narrow;
    View *result = is_forward ? &forward->out : &backward->dx,
         *narrow = is_forward ? &forward->narrow : &backward->dnarrow;
    View split = view_columns(op.x, wide.columns, op.split);
    if ((!is_forward && gate->op != OP_gated_narrow_backward) || !views_equal(*result, wide) ||
        !views_equal(*narrow, split) || uses_writes(pass->uses, wide).count != 2 ||
        wide.columns % (is_forward ? FP8_BLOCK : 2 * FP8_BLOCK) || !is_private(pass, wide, instruction))
        return false;
    *narrow = graph_temporary_like(pass->graph, split);
    FOR_EACH (read, uses_reads(pass->uses, split))
        if (read->instruction != instruction)
            *read->view = view_columns(*narrow, read->view->offset - split.offset, read->view->columns);
    View block_scales =
        graph_temporary(pass->graph, DTYPE_F32, shape_with_columns(wide, wide.columns / FP8_BLOCK));
    *result = view_columns(op.codes, op.codes.columns - wide.columns, wide.columns);
    *(is_forward ? &forward->scales : &backward->scales) = block_scales;
    REPLACE(instruction, merge_fp8, *narrow, block_scales, op.codes, op.scales);
    return true;
}

static void move_to_writer(const Pass *pass, Instruction *instruction) {
    quantize_fp8_fields op = instruction->quantize_fp8;
    View wide = view_columns(op.x, 0, op.x.columns - op.split);
    FOR_EACH (write, uses_writes(pass->uses, wide)) {
        Encoder encoder = as_encoder(write->instruction);
        if (write->instruction->region != instruction->region)
            continue;
        if (encode_in_blocks(pass, write->instruction, instruction, wide))
            return;
        if (!can_encode(encoder, wide))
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
