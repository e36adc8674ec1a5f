// For programs that train nothing: those that evaluate, and those that generate text.
#include "compiler/passes/passes.h"

// The evaluation block is the forward one without dropout, so it is all that is needed. A program
// that does not evaluate computes the reference, or samples.
void drop_training(Pass *pass) {
    FOR_EACH (instruction, pass->graph->program.instructions)
        if (instruction->block == BLOCK_FORWARD ||
            (pass->learning->evaluate ? block_runs_at(&pass->graph->program, instruction->block, TRIGGER_ONCE)
                                      : instruction->block == BLOCK_SURVEY))
            graph_remove(instruction);
}
