// Has a rank's collectives take turns on one stream. Two communicators that run at once can deadlock.
#include "compiler/passes/overlap.h"

// A pipeline's messages have their own arrangement: see earliest_start.
static bool communicates_in_line(const Instruction *instruction) {
    Op op = instruction->op;
    return instruction->stream == STREAM_COMPUTE && instruction_group(instruction) && op != OP_share &&
           op != OP_send && op != OP_receive && op != OP_exchange;
}

void queue_collectives(Pass *pass) {
    Program *program = &pass->graph->program;
    const Mover mover = mover_for(pass->graph);
    bool overlaps = false;
    FOR_EACH (instruction, program->instructions)
        overlaps |= instruction->stream == STREAM_COLLECTIVE;
    pass->idle = true;
    FOR_EACH (instruction, program->instructions) {
        if (!overlaps || !communicates_in_line(instruction) || !block_loops(program, instruction->block))
            continue;
        int64_t position = instruction - program->instructions.items;
        Mover same_events = mover; // each is awaited before the next starts
        overlap(&same_events, STREAM_COLLECTIVE, instruction, 1, position, position);
        graph_remove(instruction);
        pass->idle = false;
    }
}
