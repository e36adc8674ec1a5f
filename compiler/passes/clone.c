// The two passes that run forward instructions a second time: for evaluation, and in the backward pass.
#include "compiler/passes/passes.h"

void emit_clone(Graph *graph, const Instruction *original, int32_t *copies) {
    Instruction clone = *original;
    FOR_EACH_OPERAND (view, role, &clone) {
        if (role->written && graph_is_temporary(graph, *view) && !copies[view->buffer]) {
            const Buffer *buffer = graph_buffer(graph, *view);
            View shape = {.count = view->count, .rows = buffer->rows, .columns = buffer->columns};
            copies[view->buffer] = graph_temporary(graph, buffer->dtype, shape).buffer;
        }
        if (copies[view->buffer])
            view->buffer = copies[view->buffer];
    }
    graph_emit(graph, clone);
}

// The forward block again, without dropout.
void add_evaluation(Pass *pass) {
    Graph *graph = pass->graph;
    if (!pass->lowering->evaluate)
        return;
    int32_t *copies = allocate(graph->program.buffers.count, sizeof *copies);
    FOR_EACH (instruction, graph->program.instructions) {
        if (instruction->block != BLOCK_FORWARD)
            continue;
        graph->site = (Site){BLOCK_EVALUATE, instruction->layer, instruction->module, AT_END};
        if (instruction->op == OP_dropout)
            copies[instruction->dropout.out.buffer] = copies[instruction->dropout.x.buffer];
        else
            emit_clone(graph, instruction, copies);
    }
    free(copies);
}

static bool is_recomputed(const Lowering *lowering, const Instruction *instruction) {
    return instruction->block == BLOCK_FORWARD && instruction->layer != NO_LAYER &&
           (size_t)instruction->layer < lowering->recompute.count &&
           lowering->recompute.items[instruction->layer];
}

// A layer's result stays for the next layer's sake, and the narrow copies of narrow_saved cost next to
// nothing.
static bool is_kept(const Pass *pass, const Instruction *instruction) {
    if (instruction->op == OP_copy && graph_is_temporary(pass->graph, instruction->copy.x))
        return true;
    FOR_EACH_OPERAND (view, role, instruction) {
        if (!role->written)
            continue;
        if (!graph_is_temporary(pass->graph, *view))
            return true;
        FOR_EACH (read, uses_reads(pass->uses, *view))
            if (read->instruction->block == BLOCK_FORWARD && read->instruction->layer != instruction->layer)
                return true;
    }
    return false;
}

// The clones go at the end of the backward block. Scheduling moves each to where it is first needed, and
// drops those that never are.
void recompute(Pass *pass) {
    Graph *graph = pass->graph;
    int32_t *copies = allocate(graph->program.buffers.count, sizeof *copies);
    FOR_EACH (instruction, graph->program.instructions) {
        if (is_recomputed(pass->lowering, instruction) && !is_kept(pass, instruction)) {
            graph->site = (Site){BLOCK_BACKWARD, instruction->layer, instruction->module, AT_END};
            emit_clone(graph, instruction, copies);
        } else if (instruction->block == BLOCK_BACKWARD) {
            FOR_EACH_OPERAND (view, role, instruction)
                if (copies[view->buffer])
                    view->buffer = copies[view->buffer];
        }
    }
    free(copies);
}
