// Leaves no logits for the backward pass, so that chunk_rows can run the head a few rows at a time.
//
// The backward pass would scale each row of the slope and multiply it by the head. Those commute, so the
// slope is multiplied at once, in the forward pass, and the backward pass scales narrow rows instead. A
// trained head's gradient needs the scaled slope itself, so there the backward pass makes the slope again.
#include "compiler/passes/passes.h"

View *slope_of(Instruction *instruction) {
    int index = op_operand_named(instruction->op, "slope");
    return index >= 0 && instruction->operands[index].buffer ? &instruction->operands[index] : NULL;
}

static void multiply_at_once(Graph *graph, const Instruction *pick, Instruction *scaling) {
    const scale_rows_fields op = scaling->scale_rows;
    FOR_EACH (read, uses_reads(&graph->uses, op.out)) {
        linear_backward_fields carry = read->instruction->linear_backward;
        View scaled = carry.dx;
        carry.dy = op.x;
        carry.dx = graph_temporary_like(graph, scaled);
        graph_follow(graph, pick);
        graph_emit(graph, (Instruction){.op = OP_linear_backward, .linear_backward = carry});
        REPLACE(read->instruction, scale_rows, .x = carry.dx, .factors = op.factors, .out = scaled);
    }
    graph_remove(scaling);
}

static void clone_logits(Graph *graph, View logits, int32_t *copies) {
    const Instruction *writer = uses_writes(&graph->uses, logits).items[0].instruction;
    if (writer->linear.addend.buffer)
        clone_logits(graph, writer->linear.addend, copies);
    emit_clone(graph, writer, copies);
}

static void make_slope_again(Graph *graph, Instruction *pick, Instruction *scaling) {
    int32_t *copies = allocate(graph->program.buffers.count, sizeof *copies);
    Instruction second = *pick;
    *slope_of(pick) = (View){0};
    graph_precede(graph, scaling);
    FOR_EACH_OPERAND (view, role, &second)
        if (role->read && uses_writes(&graph->uses, *view).items[0].instruction->op == OP_linear)
            clone_logits(graph, *view, copies);
        else if (role->written && role->optional && view != slope_of(&second))
            *view = (View){0};
    emit_clone(graph, &second, copies);
    scaling->scale_rows.x.buffer = copies[scaling->scale_rows.x.buffer];
    free(copies);
}

void fold_head(Pass *pass) {
    FOR_EACH (pick, pass->graph->program.instructions) {
        if (pick->op == OP_COUNT || graph_region(pass->graph, pick)->kind != REGION_HEAD || !slope_of(pick))
            continue;
        Instruction *scaling = uses_reader_in(pass->uses, *slope_of(pick), BLOCK_BACKWARD, OP_scale_rows);
        bool commutes = true;
        FOR_EACH (read, uses_reads(pass->uses, scaling->scale_rows.out))
            commutes &=
                read->instruction->op == OP_linear_backward && !read->instruction->linear_backward.x.buffer;
        if (commutes)
            multiply_at_once(pass->graph, pick, scaling);
        else
            make_slope_again(pass->graph, pick, scaling);
    }
}
