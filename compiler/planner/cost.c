#include "compiler/planner/cost.h"

#include <math.h>

double cost_seconds(const Program *program, const Instruction *instruction, const Conditions *conditions) {
    const Speeds *speeds = &conditions->speeds;
    Arguments args;
    instruction_bind(program, instruction, conditions->counts, NULL, &args);
    Work work = op_work(instruction->op, &args, conditions->keys_per_query);
    double arithmetic_s = work.flops > 0 ? work.flops / speeds->flops_per_s[work.kind] : 0;
    return speeds->launch_s + fmax(arithmetic_s, work.bytes / speeds->bytes_per_s);
}
