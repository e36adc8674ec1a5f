// Moves what follows from the weights alone out of the loops. Where nothing is trained it can be computed
// once, on loading: dequantized matrices, their fused blocks, and adapters in the compute type. That trades
// memory for time. Decoding does likewise for as long as it runs, with all but the dequantized matrices.
#include "compiler/passes/passes.h"

static bool touches_any(const Instruction *instruction, const bool *varies) {
    FOR_EACH_OPERAND (view, role, instruction)
        if (varies[view->buffer] || view->count != COUNT_FIXED)
            return true;
    return !OPS[instruction->op].has_kernel;
}

// `varies` is by buffer. One that varies in part varies as a whole, which can reach back to its other
// writers.
static void spread_variation(const Program *program, Range range, bool *varies) {
    for (bool changed = true; changed;) {
        changed = false;
        for (size_t i = range.first; i < range.end; i++) {
            const Instruction *instruction = &program->instructions.items[i];
            if (!touches_any(instruction, varies))
                continue;
            FOR_EACH_OPERAND (view, role, instruction)
                if (role->written && !varies[view->buffer])
                    changed = varies[view->buffer] = true;
        }
    }
}

static bool *find_varying(const Graph *graph) {
    const Program *program = &graph->program;
    Range after_loading = {program_block(program, BLOCK_LOAD).end, program->instructions.count};
    bool *varies = allocate(program->buffers.count, sizeof *varies);
    for (size_t i = after_loading.first; i < after_loading.end; i++)
        FOR_EACH_OPERAND (view, role, &program->instructions.items[i])
            varies[view->buffer] |= role->written && !graph_is_temporary(graph, *view);
    spread_variation(program, after_loading, varies);
    return varies;
}

// It goes right after the last writer of its inputs, so that each packed weight lives only briefly.
// `ready` has, for each buffer, the instruction of the load block after which it is written.
static void move_to_load(Graph *graph, Instruction *instruction, int64_t *ready) {
    int64_t after = AT_START;
    FOR_EACH_OPERAND (view, role, instruction)
        after = role->read ? MAX(after, ready[view->buffer]) : after;
    FOR_EACH_OPERAND (view, role, instruction)
        if (role->written)
            ready[view->buffer] = MAX(after, ready[view->buffer]);
    graph->site = (Site){BLOCK_LOAD, instruction->region, instruction->module, after};
    graph_emit(graph, *instruction);
    graph_remove(instruction);
}

// A constant lasts only if an instruction that stayed behind reads it.
static void settle_lifetimes(Graph *graph, const bool *varies) {
    for (size_t number = 1; number < graph->uses.buffer_count; number++) {
        Buffer *buffer = &graph->program.buffers.items[number];
        if (varies[number])
            continue;
        buffer->persistent = false;
        FOR_EACH (read, graph->uses.reads[number])
            buffer->persistent |= read->instruction->op != OP_COUNT && read->instruction->block != BLOCK_LOAD;
        buffer->use = buffer->persistent && buffer->use == USE_SCRATCH ? USE_WEIGHTS : buffer->use;
    }
}

void unpack_weights(Pass *pass) {
    Graph *graph = pass->graph;
    pass->idle = !pass->choices->unpacked;
    if (pass->idle)
        return;
    bool *varies = find_varying(graph);
    int64_t *ready = allocate(graph->program.buffers.count, sizeof *ready);
    FOR_EACH (instruction, graph->program.instructions) {
        if (instruction->block == BLOCK_LOAD) {
            FOR_EACH_OPERAND (view, role, instruction)
                if (role->written)
                    ready[view->buffer] = instruction - graph->program.instructions.items;
        } else if (!touches_any(instruction, varies)) {
            move_to_load(graph, instruction, ready);
        }
    }
    settle_lifetimes(graph, varies);
    free(ready);
    free(varies);
}

// A dequantized matrix that meets tokens lives no longer than it must.
static void pin_dequantized(const Pass *pass, const Instruction *instruction, bool *varies) {
    if (!op_is(instruction->op, STAGES_WEIGHTS) || instruction->op == OP_pad)
        return;
    FOR_EACH_OPERAND (view, role, instruction)
        FOR_EACH (read, uses_reads(pass->uses, *view))
            varies[view->buffer] |= role->written && read->instruction->operands[0].count != COUNT_FIXED;
}

void hoist_constants(Pass *pass) {
    Graph *graph = pass->graph;
    Instruction *instructions = graph->program.instructions.items;
    Range decode = program_block(&graph->program, BLOCK_DECODE);
    bool *varies = allocate(graph->program.buffers.count, sizeof *varies);
    pass->idle = decode.first == decode.end;
    for (size_t i = decode.first; i < decode.end; i++)
        pin_dequantized(pass, &instructions[i], varies);
    spread_variation(&graph->program, decode, varies);
    for (size_t i = decode.first; i < decode.end; i++)
        if (!touches_any(&instructions[i], varies)) {
            graph_serve(graph, BLOCK_OPEN, &instructions[i]);
            graph_emit(graph, instructions[i]);
            graph_remove(&instructions[i]);
        }
    free(varies);
}
