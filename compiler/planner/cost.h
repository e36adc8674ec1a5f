// Predicts an instruction's time from its roofline, and prices a derived step for the search.
#ifndef QLC_PLANNER_COST_H
#define QLC_PLANNER_COST_H

#include "compiler/passes/passes.h"
#include "runtime/base/json.h"
#include "runtime/exec/work.h"

// Rates that kernels sustain, not the data sheet's.
typedef struct {
    double flops_per_s[WORK_KINDS];
    double bytes_per_s, launch_s;
    bool hopper_kernels;
} Speeds;

typedef struct {
    int64_t counts[PACKING_COUNTS];
    int64_t layer_targets; // in a chunk of a layer, where `counts` has those in a chunk of the head
    double keys_per_query;
    double idle_tokens; // that a matmul pays for beyond the real ones
    CodeReading code_reading;
    Speeds speeds;
    json_object *links; // by the name of a group that divides layers' work: its members and bytes_per_s
    double message_s;   // beyond the time of its bytes
    double fill;        // of the capacity, by the micro-batch
} Conditions;

// What dequantizing ahead saves, and cost_seconds leaves out.
double cost_hidden_seconds(const Instruction *instruction, const Speeds *speeds);

double cost_seconds(const Program *program, const Instruction *instruction, const Conditions *conditions);

// The times and sizes that .ci/types/graph.lua describes as Prices.
json_object *price_step(const Graph *graph, const Conditions *conditions);

// Likewise SamplingPrices.
json_object *price_sampling(const Program *program, const Conditions *conditions);

#endif
