// Stages a layer's adapters in one launch, at the first of the short ones that would each keep the GPU
// waiting.
#include <stdlib.h>

#include "compiler/passes/passes.h"
#include "kernels/pads.h"

// The results live longer, so a batch stays small.
enum { MAX_BATCH_ELEMENTS = 1 << 21 };

typedef struct {
    Instruction *members[MAX_PADS];
    int64_t count, elements;
} PadBatch;

// A copy is a pad that adds nothing. Any other instruction gives no `out`.
static pad_fields as_pad(const Instruction *instruction) {
    return instruction->op == OP_pad    ? instruction->pad
           : instruction->op == OP_copy ? (pad_fields){.x = instruction->copy.x, .out = instruction->copy.out}
                                        : (pad_fields){0};
}

// By buffer: it lies among dequantized weights, or is staged further, and so its pads stay with that work.
static bool *find_staged(const Graph *graph) {
    bool *staged = allocate(graph->program.buffers.count, sizeof *staged);
    FOR_EACH (instruction, graph->program.instructions)
        if (op_is(instruction->op, STAGES_WEIGHTS))
            FOR_EACH_OPERAND (view, role, instruction)
                staged[view->buffer] |= role->read || instruction->op != OP_pad;
    return staged;
}

static bool can_move_up(const Pass *pass, const Instruction *instruction, const bool *staged) {
    pad_fields pad = as_pad(instruction);
    if (!pad.out.buffer || pad.row || instruction->layer == NO_LAYER || instruction->block == BLOCK_LOAD ||
        block_samples(instruction->block) || graph_buffer(pass->graph, pad.x)->use != USE_ADAPTERS)
        return false;
    if (!graph_is_temporary(pass->graph, pad.out))
        return graph_buffer(pass->graph, pad.out)->use == USE_WEIGHTS;
    return !staged[pad.out.buffer];
}

static bool has_room(const PadBatch *batch, const Instruction *next) {
    View out = as_pad(next).out;
    bool has = batch->count < MAX_PADS && batch->elements + out.rows * out.columns <= MAX_BATCH_ELEMENTS;
    for (int64_t i = 0; i < batch->count; i++) {
        const Instruction *member = batch->members[i];
        has &= member->block == next->block && member->region == next->region &&
               !views_overlap(as_pad(member).out, out);
    }
    return has;
}

static void emit_batch(Graph *graph, const PadBatch *batch) {
    Instruction all = {.op = OP_pads};
    double columns[MAX_PADS];
    for (int64_t i = 0; i < batch->count; i++) {
        pad_fields pad = as_pad(batch->members[i]);
        all.operands[2 * i] = pad.x, all.operands[2 * i + 1] = pad.out, columns[i] = (double)pad.column;
    }
    all.pads.columns = program_numbers(&graph->program, columns, batch->count);
    graph_follow(graph, batch->members[0]);
    graph_emit(graph, all);
    for (int64_t i = 0; i < batch->count; i++)
        graph_remove(batch->members[i]);
}

void batch_pads(Pass *pass) {
    LIST(PadBatch) batches = {0};
    bool *staged = find_staged(pass->graph);
    FOR_EACH (instruction, pass->graph->program.instructions) {
        if (!can_move_up(pass, instruction, staged))
            continue;
        if (!batches.count || !has_room(&batches.items[batches.count - 1], instruction))
            LIST_PUSH(batches, (PadBatch){0});
        PadBatch *batch = &batches.items[batches.count - 1];
        batch->members[batch->count++] = instruction;
        batch->elements += as_pad(instruction).out.rows * as_pad(instruction).out.columns;
    }
    FOR_EACH (batch, batches)
        if (batch->count > 1)
            emit_batch(pass->graph, batch);
    pass->idle = !pass->graph->emitted.count;
    FREE_ALL(batches.items, staged);
}
