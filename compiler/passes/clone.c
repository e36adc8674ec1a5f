// Copies of instructions, and the evaluation block, which is a copy of the forward one.
#include "compiler/passes/passes.h"

void emit_clone(Graph *graph, const Instruction *original, int32_t *copies) {
    Instruction clone = *original;
    FOR_EACH_OPERAND (view, role, &clone) {
        if (role->written && graph_is_temporary(graph, *view) && !copies[view->buffer])
            copies[view->buffer] = graph_temporary_like(graph, graph_whole(graph, *view)).buffer;
        if (copies[view->buffer])
            view->buffer = copies[view->buffer];
    }
    graph_emit(graph, clone);
}

static void switch_off_dropout(Instruction *instruction) {
    if (instruction->op == OP_linear)
        instruction->linear.keys = (View){0};
    if (instruction->op != OP_attention)
        return;
    instruction->attention.keys = (View){0};
    instruction->attention.rate = 0;
    instruction->attention.site = 0;
}

void emit_without_dropout(Graph *graph, const Instruction *original, int32_t block, int32_t *copies) {
    Instruction undropped = *original;
    switch_off_dropout(&undropped);
    graph_serve(graph, block, original);
    if (original->op != OP_dropout) {
        emit_clone(graph, &undropped, copies);
        return;
    }
    View x = original->dropout.x, out = graph_temporary_like(graph, x);
    x.buffer = copies[x.buffer];
    copies[original->dropout.out.buffer] = out.buffer;
    graph_relocate(graph, out, x);
}

static bool only_writes_temporaries(const Graph *graph, const Instruction *instruction) {
    FOR_EACH_OPERAND (view, role, instruction)
        if (role->written && !graph_is_temporary(graph, *view))
            return false;
    return true;
}

int32_t *emit_forward_values(Graph *graph, int32_t block) {
    int32_t *copies = allocate(graph->program.buffers.count, sizeof *copies);
    FOR_EACH (instruction, graph->program.instructions)
        if (instruction->block == BLOCK_FORWARD && only_writes_temporaries(graph, instruction))
            emit_without_dropout(graph, instruction, block, copies);
    return copies;
}

// For a loss that trains without it.
void remove_dropout(Pass *pass) {
    pass->idle = pass->learning->dropout;
    if (pass->idle)
        return;
    FOR_EACH (instruction, pass->graph->program.instructions) {
        switch_off_dropout(instruction);
        if (instruction->op == OP_dropout) {
            graph_relocate(pass->graph, instruction->dropout.out, instruction->dropout.x);
            graph_remove(instruction);
        }
    }
}

// The forward block again, without dropout.
void add_evaluation(Pass *pass) {
    Graph *graph = pass->graph;
    pass->idle = !pass->learning->evaluate;
    if (pass->idle)
        return;
    int32_t *copies = allocate(graph->program.buffers.count, sizeof *copies);
    FOR_EACH (instruction, graph->program.instructions)
        if (instruction->block == BLOCK_FORWARD)
            emit_without_dropout(graph, instruction, BLOCK_EVALUATE, copies);
    free(copies);
}
