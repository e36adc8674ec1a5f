// The reference: values that a loss wants as they were before step 1. A block of their own computes them once
// for each example, into a table with a column for each, and the forward block looks them up. Sampled
// targets are new at each step, so there the block runs each time, with the trained parameters set back.
#include "compiler/passes/derive/parameters.h"

// It has a row for each example of the token file, or each target of a batch, so it stays on the host, which
// the lookup reads in place.
static View add_table(Graph *graph, const Learning *learning) {
    bool each_step = reference_runs_each_step(graph);
    View table = graph_persistent(graph, DTYPE_F32, USE_OPTIMIZER,
                                  shape_fixed(each_step ? learning->sampled_targets : learning->examples,
                                              (int64_t)graph->references.count));
    graph->program.buffers.items[table.buffer].space = SPACE_PINNED;
    graph_bind(graph, REFERENCE_TABLE, each_step ? "" : OPTIMIZER_FILE, table);
    graph_enter(graph, BLOCK_LOAD, AT_END);
    EMIT(graph, fill, .out = table);
    return table;
}

void add_reference(Pass *pass) {
    Graph *graph = pass->graph;
    pass->idle = !graph->references.count;
    if (pass->idle)
        return;
    int32_t *copies = emit_forward_values(graph, BLOCK_REFERENCE);
    View table = add_table(graph, pass->learning);
    Field rows = reference_runs_each_step(graph)
                     ? (Field){FIELD_PREFIX TARGET_NUMBER_FIELD, DTYPE_I32, COUNT_TARGETS, 1}
                     : FEEDS[FEED_EXAMPLE_IDS];
    FOR_EACH (reference, graph->references) {
        Instruction *stand_in = uses_writer(pass->uses, *reference, OP_copy);
        View column = view_columns(table, reference - graph->references.items, 1), value = stand_in->copy.x;
        value.buffer = copies[value.buffer];
        graph_serve(graph, BLOCK_REFERENCE, stand_in);
        EMIT(graph, put_rows, .x = value, .indices = graph_input(graph, rows), .table = column);
        graph_follow(graph, stand_in);
        REPLACE(stand_in, gather_rows, .table = column, .indices = graph_input(graph, rows),
                .out = *reference);
    }
    if (!reference_runs_each_step(graph))
        ADD_ROUTINE(&graph->program, "prepare", TRIGGER_ONCE, CALL(LOOP, BLOCK_REFERENCE));
    free(copies);
}

// The starting values are copied at the end of loading, before any checkpoint is read. While they are in
// place, the trained ones wait in the gradients, which are zeros between steps.
void add_rewinding(Pass *pass) {
    Graph *graph = pass->graph;
    pass->idle = !reference_runs_each_step(graph) || !graph->trained.count;
    if (pass->idle)
        return;
    View trained = graph_whole(graph, graph_parameter(graph, graph->trained.items[0])->value);
    View starting = graph_persistent(graph, DTYPE_F32, USE_ADAPTERS, trained), kept = graph->gradients;
    graph->program.buffers.items[starting.buffer].space = SPACE_PINNED;
    graph_bind(graph, "trained.starting", "", starting);
    graph_enter(graph, BLOCK_LOAD, AT_END);
    EMIT(graph, transfer, .x = trained, .out = starting);
    graph_enter(graph, BLOCK_REWIND, AT_END);
    EMIT(graph, transfer, .x = trained, .out = kept);
    EMIT(graph, transfer, .x = starting, .out = trained);
    graph_enter(graph, BLOCK_RETURN, AT_END);
    EMIT(graph, transfer, .x = kept, .out = trained);
    EMIT(graph, fill, .out = kept);
}
