// The compiler's pipeline.
#include "compiler/graph/printer.h"
#include "compiler/graph/regions.h"
#include "compiler/passes/lives.h"
#include "compiler/passes/passes.h"
#include "runtime/exec/verify.h"

enum {
    FUSION = 1,    // skipped when fusion is off
    UNORDERED = 2, // may leave dead instructions, or one before its inputs, for `schedule` to sort out
    TRAINING = 4,  // skipped in a program that only runs forward
    SERVING = 8,   // skipped in one that trains
};

#define PASS(function, flags)                                                                                \
    { #function, function, flags }

typedef struct {
    const char *name;
    PassFunction *run;
    int flags;
} Stage;

static void list_parameters(Pass *pass) {
    regions_find_parameters(pass->graph);
    pass->idle = true;
}

// What the planner and the second half read.
static void list_values(Pass *pass) {
    regions_find_values(pass->graph, BLOCK_FORWARD);
    regions_find_weights(pass->graph);
    pass->idle = true;
}

// clang-format off
static const Stage DERIVING[] = {
    PASS(quantize, 0),
    PASS(replace_modules, 0),
    PASS(load_weights, 0),
    PASS(replace_rows, 0),
    PASS(adapt, 0),
    PASS(remove_dropout, 0),
    PASS(fuse_gates, FUSION | UNORDERED),
    PASS(join_linears, FUSION),
    PASS(divide_tokens, TRAINING | UNORDERED),
    PASS(divide_experts, TRAINING | UNORDERED),
    PASS(skip_rows, FUSION),
    PASS(widen_stream, TRAINING),
    PASS(list_parameters, 0),
    PASS(add_reference, UNORDERED),
    PASS(add_survey, UNORDERED),
    PASS(add_evaluation, 0),
    PASS(add_sampling, UNORDERED),
    PASS(drop_training, SERVING),
    PASS(partition, TRAINING | UNORDERED),
    PASS(pack_adapters, 0),
    PASS(add_rewinding, TRAINING),
    PASS(differentiate, TRAINING),
    PASS(add_update, TRAINING),
    PASS(add_reductions, TRAINING),
    PASS(scale_loss, TRAINING),
    PASS(fold_head, TRAINING),
    PASS(fuse_addends, FUSION),
    PASS(expand_decoding, FUSION),
    PASS(expand, UNORDERED),
    PASS(match_weights, TRAINING),
    PASS(hoist_constants, 0),
    PASS(share_weights, FUSION),
    PASS(restore_inputs, FUSION | UNORDERED),
    PASS(fuse_narrow, FUSION | UNORDERED),
    PASS(fuse_encoding, FUSION),
    PASS(fuse_ropes, FUSION),
    PASS(rotate_in_place, FUSION),
    PASS(fuse_rotation, FUSION),
    PASS(narrow_saved, FUSION),
    PASS(compact, 0),
    PASS(list_values, 0),
    {0},
};

static const Stage MERGING[] = {
    PASS(quantize, 0),
    PASS(replace_modules, 0),
    PASS(load_weights, 0),
    PASS(replace_rows, 0),
    PASS(merge_adapters, 0),
    {0},
};

static const Stage LOWERING[] = {
    PASS(resize, 0),
    PASS(isolate_tensor, SERVING | UNORDERED),
    PASS(unpack_weights, SERVING),
    PASS(keep_inputs, 0),
    PASS(recompute, UNORDERED),
    PASS(add_caches, UNORDERED),
    PASS(keep_weights, 0),
    PASS(fuse_dequantizing, 0),
    PASS(halve_weights, UNORDERED),
    PASS(size_sampling, 0), // `schedule` cannot order the caches' uses after this
    PASS(chunk_rows, 0),
    PASS(batch_pads, 0),
    PASS(add_exchanges, 0),
    PASS(bundle_weights, 0),
    PASS(shard_weights, 0),
    PASS(use_host_memory, 0),
    PASS(overlap_reductions, 0),
    PASS(queue_collectives, 0),
    PASS(reuse_inputs, 0),
    PASS(add_slots, 0),
    PASS(add_scratch, 0),
    {0},
};

static const Stage PLACING[] = {
    PASS(end_with_gates, 0),
    PASS(decode_ahead, 0),
    PASS(compact, 0),
    PASS(place, 0),
    PASS(widen_scratch, 0),
    {0},
};
// clang-format on

static void add_survey_routine(Graph *graph, const char *name, Trigger when) {
    if (graph->step_sums.count)
        ADD_ROUTINE(&graph->program, name, when, CALL(BEFORE, BLOCK_BEGIN), CALL(LOOP, BLOCK_SURVEY),
                    CALL(AFTER, BLOCK_TALLY));
}

static void add_reference_routine(Graph *graph, const char *name, Trigger when) {
    if (reference_runs_each_step(graph))
        ADD_ROUTINE(&graph->program, name, when, CALL(BEFORE, BLOCK_REWIND), CALL(LOOP, BLOCK_REFERENCE),
                    CALL(AFTER, BLOCK_RETURN));
}

static void add_routines(Graph *graph, bool evaluate) {
    Program *program = &graph->program;
    ADD_ROUTINE(program, "load", TRIGGER_LOAD, CALL(BEFORE, BLOCK_LOAD));
    add_reference_routine(graph, "reference", TRIGGER_STEP);
    add_survey_routine(graph, "survey", TRIGGER_STEP);
    ADD_ROUTINE(program, "step", TRIGGER_STEP, CALL(BEFORE, BLOCK_BEGIN), CALL(LOOP, BLOCK_FORWARD),
                CALL(LOOP, BLOCK_BACKWARD), CALL(AFTER, BLOCK_REPORT), CALL(AFTER, BLOCK_UPDATE));
    if (!evaluate)
        return;
    add_reference_routine(graph, "reference_evaluation", TRIGGER_EVALUATION);
    add_survey_routine(graph, "survey_evaluation", TRIGGER_EVALUATION);
    ADD_ROUTINE(program, "evaluate", TRIGGER_EVALUATION, CALL(BEFORE, BLOCK_BEGIN),
                CALL(LOOP, BLOCK_EVALUATE), CALL(AFTER, BLOCK_REPORT));
}

static bool run_pass(Pass *pass, PassFunction *run) {
    pass->idle = false;
    run(pass);
    if (!pass->idle)
        graph_commit(pass->graph);
    return !pass->failed;
}

static void dump(const Program *program, const char *stage, Bytes *dumps) {
    if (!dumps)
        return;
    bytes_format(dumps, "\n==== after %s\n", stage);
    print_program(program, false, dumps);
}

static bool run_stage(Pass *pass, const Stage *stage, bool verify) {
    if (!run_pass(pass, stage->run))
        return false;
    if ((stage->flags & UNORDERED) && !pass->idle && !run_pass(pass, schedule))
        return false;
    return !verify || verify_instructions(&pass->graph->program, pass->error);
}

static bool run_stages(Pass *pass, const Stage *stages, bool fuse, Inspection inspection) {
    const Program *program = &pass->graph->program;
    for (const Stage *stage = stages; stage->run; stage++) {
        if (((stage->flags & FUSION) && !fuse) ||
            (stage->flags & (pass->graph->forward_only ? TRAINING : SERVING)))
            continue;
        if (!run_stage(pass, stage, inspection.dumps))
            return FAIL_AT(pass->error, "pass %s", stage->name);
        dump(program, stage->name, inspection.dumps);
    }
    return inspection.trial || verify_instructions(program, pass->error);
}

bool derive_step(Graph *graph, const Learning *learning, Inspection inspection, Error *error) {
    Pass pass = {graph, &graph->uses, .learning = learning, .error = error};
    add_routines(graph, learning->evaluate);
    graph->forward_only = learning->forward_only;
    graph_commit(graph);
    dump(&graph->program, "building", inspection.dumps);
    return run_stages(&pass, learning->merge ? MERGING : DERIVING, learning->fuse, inspection);
}

bool lower_step(Graph *graph, const Choices *choices, Inspection inspection, Error *error) {
    Pass pass = {graph, &graph->uses, .choices = choices, .error = error};
    if (!run_stages(&pass, LOWERING, false, inspection))
        return false;
    if (inspection.trial) {
        Life *lives = find_lives(&graph->program);
        for (Space space = 0; space < SPACE_COUNT; space++)
            graph->program.arena_bytes[space] = measure_peak_of(&graph->program, lives, space);
        free(lives);
        return true;
    }
    return place_step(graph, choices, inspection, error);
}

bool place_step(Graph *graph, const Choices *choices, Inspection inspection, Error *error) {
    Pass pass = {graph, &graph->uses, .choices = choices, .error = error};
    if (!run_stages(&pass, PLACING, false, inspection))
        return false;
    return inspection.trial || verify_placement(&graph->program, error) || FAIL_AT(error, "pass place");
}
