#include "compiler/planner/cost.h"

#include <math.h>

static double block_seconds(const Program *program, int32_t block, const Load *load, const Speeds *speeds) {
    Range range = program_block(program, block);
    double seconds = 0;
    for (size_t i = range.first; i < range.end; i++) {
        const Instruction *instruction = &program->instructions.items[i];
        Arguments args;
        instruction_bind(program, instruction, load->counts, NULL, &args);
        Work work = op_work(instruction->op, &args, load->keys_per_query);
        double arithmetic_s = work.flops > 0 ? work.flops / speeds->flops_per_s[work.kind] : 0;
        seconds += speeds->launch_s + fmax(arithmetic_s, work.bytes / speeds->bytes_per_s);
    }
    return seconds;
}

double cost_routine_seconds(const Program *program, Routine routine, const Load *load, const Speeds *speeds) {
    double seconds = 0;
    FOR_EACH (call, program->calls)
        if (call->routine == routine)
            seconds += block_seconds(program, call->block, load, speeds) *
                       (call->phase == PHASE_LOOP ? (double)load->micro_batches : 1);
    return seconds;
}
