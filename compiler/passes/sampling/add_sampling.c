// The sampling routine. Its prefill and decode blocks both start as copies of what the logits depend on,
// without dropout, and end by drawing a token. add_caches tells them apart.
#include "compiler/passes/sampling/cursors.h"

typedef struct {
    View logits;
    double cap;
    bool *needed;        // by instruction
    View tokens, scores; // the tables that the host shares
} Sampled;

static bool find_logits(const Graph *graph, Sampled *sampled) {
    FOR_EACH (instruction, graph->program.instructions) {
        int logits = op_operand_named(instruction->op, "logits"),
            cap = op_attribute_named(instruction->op, "cap");
        if (instruction->block != BLOCK_FORWARD || graph_region(graph, instruction)->kind != REGION_HEAD ||
            logits < 0 || cap < 0)
            continue;
        sampled->logits = instruction->operands[logits];
        sampled->cap = instruction_attributes(instruction)[cap].real;
        return true;
    }
    return false;
}

static bool *find_needed(const Program *program, View logits) {
    bool *needed = allocate(program->instructions.count, sizeof *needed),
         *wanted = allocate(program->buffers.count, sizeof *wanted);
    Range forward = program_block(program, BLOCK_FORWARD);
    wanted[logits.buffer] = true;
    for (size_t i = forward.end; i-- > forward.first;) {
        FOR_EACH_OPERAND (view, role, &program->instructions.items[i])
            needed[i] |= role->written && wanted[view->buffer];
        FOR_EACH_OPERAND (view, role, &program->instructions.items[i])
            wanted[view->buffer] |= needed[i] && role->read;
    }
    free(wanted);
    return needed;
}

// size_sampling gives it its rows.
static View add_table(Graph *graph, const char *name, Dtype dtype, int64_t columns) {
    View table = graph_persistent(graph, dtype, USE_SCRATCH, shape_fixed(2, columns));
    graph->program.buffers.items[table.buffer].space = SPACE_PINNED;
    graph_enter(graph, BLOCK_LOAD, AT_END);
    graph_bind(graph, name, "", table);
    EMIT(graph, fill, .out = table);
    return table;
}

// Every token is a target.
static View by_tokens(const Graph *graph, View view) {
    if (view.count == COUNT_TARGETS) {
        view.count = COUNT_TOKENS;
        view.rows = graph->program.capacity[COUNT_TOKENS];
    }
    return view;
}

// What stands in for a feed, or an absent view if it stays.
static View from_cursors(Graph *graph, const Sampled *sampled, const feed_fields *feed) {
    View tokens;
    switch (feed_named(feed->name)) {
    case FEED_TOKENS:
        tokens = graph_temporary_like(graph, feed->out);
        EMIT(graph, gather_rows, .table = sampled->tokens, .indices = CURSOR_VIEW(graph, row), .out = tokens);
        return tokens;
    case FEED_POSITIONS:
        return CURSOR_VIEW(graph, position);
    case FEED_LENGTHS:
        return CURSOR_VIEW(graph, length);
    case FEED_TARGET_ROWS:
        return CURSOR_VIEW(graph, state.query_start);
    default:
        return (View){0};
    }
}

static void emit_copy(Graph *graph, const Sampled *sampled, int32_t block, Instruction copy,
                      int32_t *copies) {
    FOR_EACH_OPERAND (view, role, &copy) {
        if (role->written && view->count == COUNT_TARGETS && !copies[view->buffer])
            copies[view->buffer] =
                graph_temporary_like(graph, by_tokens(graph, graph_whole(graph, *view))).buffer;
        *view = by_tokens(graph, *view);
    }
    graph_serve(graph, block, &copy);
    View stand_in = copy.op == OP_feed ? from_cursors(graph, sampled, &copy.feed) : (View){0};
    if (!stand_in.buffer) {
        emit_without_dropout(graph, &copy, block, copies);
        return;
    }
    View own = graph_temporary_like(graph, copy.feed.out);
    copies[copy.feed.out.buffer] = own.buffer;
    graph_relocate(graph, own, stand_in);
}

static void emit_next_rows(Graph *graph, View x, View table) {
    EMIT(graph, put_rows, .x = x, .indices = CURSOR_VIEW(graph, row),
         .table = view_rows(table, 1, table.rows - 1));
}

static void emit_draw(Graph *graph, const Sampling *how, const Sampled *sampled, View logits) {
    View column = shape_with_columns(logits, 1), tokens = graph_temporary(graph, DTYPE_I32, column),
         scores = graph_temporary(graph, DTYPE_F32, column);
    bool penalizes = how->repetition_penalty != 1;
    EMIT(graph, sample, .logits = logits, .keys = CURSOR_VIEW(graph, key),
         .history = penalizes ? sampled->tokens : (View){0},
         .runs = penalizes ? CURSOR_VIEW(graph, runs) : (View){0}, .tokens = tokens, .logprobs = scores,
         .cap = sampled->cap, .penalty = how->repetition_penalty, .temperature = how->temperature,
         .top_k = how->top_k, .top_p = how->top_p);
    if (how->scores) {
        scores = graph_temporary(graph, DTYPE_F32, logits);
        EMIT(graph, copy, .x = logits, .out = scores);
    }
    emit_next_rows(graph, tokens, sampled->tokens);
    emit_next_rows(graph, scores, sampled->scores);
}

static void emit_block(Pass *pass, const Sampled *sampled, int32_t block) {
    Graph *graph = pass->graph;
    const Instructions *instructions = &graph->program.instructions;
    int32_t *copies = allocate(graph->program.buffers.count, sizeof *copies);
    for (size_t i = 0; i < instructions->count; i++)
        if (sampled->needed[i])
            emit_copy(graph, sampled, block, instructions->items[i], copies);
    View logits = by_tokens(graph, sampled->logits);
    logits.buffer = copies[logits.buffer];
    graph_enter(graph, block, AT_END);
    emit_draw(graph, &pass->learning->sampling, sampled, logits);
    free(copies);
}

void add_sampling(Pass *pass) {
    Graph *graph = pass->graph;
    const Sampling *how = &pass->learning->sampling;
    Sampled sampled = {0};
    pass->idle = !how->wanted;
    if (pass->idle)
        return;
    if (!find_logits(graph, &sampled)) {
        pass->failed = !FAIL(pass->error, "the loss samples, but takes no logits from the head");
        return;
    }
    sampled.needed = find_needed(&graph->program, sampled.logits);
    sampled.tokens = add_table(graph, SAMPLED_TOKENS, DTYPE_I32, 1);
    sampled.scores = add_table(graph, SAMPLED_SCORES, DTYPE_F32, how->scores ? sampled.logits.columns : 1);
    emit_block(pass, &sampled, BLOCK_PREFILL);
    emit_block(pass, &sampled, BLOCK_DECODE);
    ADD_ROUTINE(&graph->program, "sample", TRIGGER_SAMPLING, CALL(BEFORE, BLOCK_OPEN),
                CALL(LOOP, BLOCK_PREFILL), CALL(LOOP, BLOCK_FORK), CALL(LOOP, BLOCK_DECODE));
    free(sampled.needed);
}
