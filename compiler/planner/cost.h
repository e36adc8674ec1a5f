// Predicts how long a routine takes: each instruction runs at its roofline, plus a fixed cost to launch.
#ifndef QLC_PLANNER_COST_H
#define QLC_PLANNER_COST_H

#include "runtime/exec/work.h"
#include "runtime/format/program.h"

// Rates that kernels sustain, not the data sheet's.
typedef struct {
    double flops_per_s[WORK_KINDS];
    double bytes_per_s, launch_s;
} Speeds;

// A routine's micro-batches, taken as all alike.
typedef struct {
    int64_t micro_batches;
    int64_t counts[COUNT_KINDS];
    double keys_per_query;
} Load;

double cost_routine_seconds(const Program *program, Routine routine, const Load *load, const Speeds *speeds);

#endif
