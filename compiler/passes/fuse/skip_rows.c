// Does no work for rows that predict nothing. The gather of the head's rows moves up past all that works by
// rows and serves nothing else, which in most models is the last layer from attention on.
#include "compiler/passes/passes.h"

typedef struct {
    View whole, gathered;
} Gathered;

typedef struct {
    Graph *graph;
    Instruction *gather;
    bool *moved; // by instruction: it comes to work on the gathered rows
    LIST(Gathered) inputs;
} Skipper;

static bool is_moved(const Skipper *skipper, const Instruction *instruction) {
    return skipper->moved[instruction - skipper->graph->program.instructions.items];
}

static bool serves_only_moved(const Skipper *skipper, View result) {
    const Uses *uses = &skipper->graph->uses;
    bool only = result.count == COUNT_TOKENS && graph_is_temporary(skipper->graph, result) &&
                uses_writes(uses, result).count == 1;
    FOR_EACH (read, uses_reads(uses, result))
        only &= is_moved(skipper, read->instruction);
    return only;
}

static bool can_move(const Skipper *skipper, const Instruction *instruction) {
    bool can = op_is(instruction->op, BY_ROWS);
    FOR_EACH_OPERAND (view, role, instruction)
        can &= role->written ? serves_only_moved(skipper, *view)
                             : view->count == COUNT_FIXED || view->count == COUNT_TOKENS;
    return can;
}

static View with_targets(const Skipper *skipper, View view) {
    view.count = COUNT_TARGETS;
    view.rows = skipper->gather->gather_rows.out.rows;
    return view;
}

static View gathered(Skipper *skipper, const Instruction *reader, View whole) {
    Graph *graph = skipper->graph;
    FOR_EACH (input, skipper->inputs)
        if (views_equal(input->whole, whole))
            return input->gathered;
    View out = graph_temporary_like(graph, with_targets(skipper, whole));
    graph_precede(graph, reader);
    EMIT(graph, gather_rows, whole, skipper->gather->gather_rows.indices, out, .ascending = 1);
    LIST_PUSH(skipper->inputs, (Gathered){whole, out});
    return out;
}

static void move(Skipper *skipper, Instruction *instruction) {
    Graph *graph = skipper->graph;
    FOR_EACH_OPERAND (view, role, instruction) {
        if (view->count != COUNT_TOKENS)
            continue;
        bool is_input =
            view->stride && !is_moved(skipper, uses_writes(&graph->uses, *view).items[0].instruction);
        *view = is_input ? gathered(skipper, instruction, *view) : with_targets(skipper, *view);
        if (role->written)
            graph->program.buffers.items[view->buffer].rows = view->rows;
    }
}

static void move_gather(Graph *graph, Instruction *gather) {
    Instruction *start = graph->program.instructions.items, *first = gather;
    Skipper skipper = {graph, gather, allocate(graph->program.instructions.count, sizeof(bool)), {0}};
    int32_t last_layer = gather->region;
    while (last_layer > 0 && graph->regions.items[last_layer].kind != REGION_LAYER)
        last_layer--;
    bool gains = false;
    skipper.moved[gather - start] = true;
    for (; first[-1].block == gather->block && first[-1].region >= last_layer; first--) {
        skipper.moved[first - 1 - start] = can_move(&skipper, first - 1);
        gains |= is_moved(&skipper, first - 1) && first[-1].op == OP_linear;
    }
    for (Instruction *instruction = first; gains && instruction < gather; instruction++)
        if (is_moved(&skipper, instruction))
            move(&skipper, instruction);
    if (gains) {
        graph_relocate(graph, gather->gather_rows.out, with_targets(&skipper, gather->gather_rows.table));
        graph_remove(gather);
    }
    FREE_ALL(skipper.moved, skipper.inputs.items);
}

void skip_rows(Pass *pass) {
    Graph *graph = pass->graph;
    pass->idle = !pass->learning->few_targets;
    FOR_EACH (instruction, graph->program.instructions) {
        const gather_rows_fields *op = &instruction->gather_rows;
        if (!pass->idle && instruction->op == OP_gather_rows && op->ascending &&
            op->out.count == COUNT_TARGETS &&
            graph_buffer(graph, op->table)->dtype == graph_buffer(graph, op->out)->dtype)
            move_gather(graph, instruction);
    }
}
