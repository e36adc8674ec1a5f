// The compiler's pipeline.
#include "compiler/graph/printer.h"
#include "compiler/passes/passes.h"
#include "runtime/exec/verify.h"

enum {
    FUSION = 1,    // skipped when fusion is off
    UNORDERED = 2, // may leave dead instructions, or one before its inputs, for `schedule` to sort out
};

#define PASS(function, flags)                                                                                \
    { #function, function, flags }

static const struct {
    const char *name;
    PassFunction *run;
    int flags;
} PASSES[] = {
    PASS(quantize, UNORDERED),
    PASS(adapt, UNORDERED),
    PASS(add_evaluation, UNORDERED),
    PASS(differentiate, UNORDERED),
    PASS(add_update, 0),
    PASS(chunk_head, UNORDERED),
    PASS(flatten_trained, FUSION),
    PASS(fuse_gates, FUSION | UNORDERED),
    PASS(fuse_scaling, FUSION | UNORDERED),
    PASS(fuse_dropout, FUSION | UNORDERED),
    PASS(fuse_norms, FUSION | UNORDERED),
    PASS(restore_inputs, FUSION | UNORDERED),
    PASS(fold_products, FUSION | UNORDERED),
    PASS(stack_products, FUSION | UNORDERED),
    PASS(fuse_ropes, FUSION | UNORDERED),
    PASS(narrow_saved, FUSION),
    PASS(recompute, UNORDERED),
    PASS(coalesce, FUSION),
    PASS(reuse_inputs, 0),
    PASS(add_scratch, 0),
    PASS(compact, 0),
    PASS(place, 0),
};

static void add_routines(Program *program, bool evaluate) {
    static const Call CALLS[] = {
        {ROUTINE_LOAD, PHASE_BEFORE, BLOCK_LOAD, 0},      {ROUTINE_STEP, PHASE_BEFORE, BLOCK_BEGIN, 0},
        {ROUTINE_STEP, PHASE_LOOP, BLOCK_FORWARD, 0},     {ROUTINE_STEP, PHASE_LOOP, BLOCK_BACKWARD, 0},
        {ROUTINE_STEP, PHASE_AFTER, BLOCK_REPORT, 0},     {ROUTINE_STEP, PHASE_AFTER, BLOCK_UPDATE, 0},
        {ROUTINE_EVALUATE, PHASE_BEFORE, BLOCK_BEGIN, 0}, {ROUTINE_EVALUATE, PHASE_LOOP, BLOCK_EVALUATE, 0},
        {ROUTINE_EVALUATE, PHASE_AFTER, BLOCK_REPORT, 0},
    };
    for (size_t i = 0; i < COUNT_OF(CALLS); i++)
        if (evaluate || CALLS[i].routine != ROUTINE_EVALUATE)
            LIST_PUSH(program->calls, CALLS[i]);
}

static bool run_pass(Pass *pass, PassFunction *run) {
    run(pass);
    graph_commit(pass->graph);
    return !pass->failed;
}

static void dump(const Program *program, const char *stage, Bytes *dumps) {
    if (!dumps)
        return;
    bytes_format(dumps, "\n==== after %s\n", stage);
    print_program(program, false, dumps);
}

bool lower(Graph *graph, const Lowering *lowering, Bytes *dumps, Error *error) {
    Program *program = &graph->program;
    Pass pass = {graph, &graph->uses, lowering, error, false};
    add_routines(program, lowering->evaluate);
    graph_commit(graph);
    dump(program, "building", dumps);
    for (size_t i = 0; i < COUNT_OF(PASSES); i++) {
        if ((PASSES[i].flags & FUSION) && !lowering->fuse)
            continue;
        if (!run_pass(&pass, PASSES[i].run) ||
            ((PASSES[i].flags & UNORDERED) && !run_pass(&pass, schedule)) ||
            !verify_instructions(program, error))
            return FAIL_AT(error, "pass %s", PASSES[i].name);
        dump(program, PASSES[i].name, dumps);
    }
    return verify_placement(program, error) || FAIL_AT(error, "the placement is unsound");
}
