#include "compiler/passes/overlap.h"

Mover mover_for(Graph *graph) {
    return (Mover){graph, graph->program.instructions.items, program_event_count(&graph->program)};
}

static void emit_on(Graph *graph, Stream stream, Instruction instruction) {
    instruction.stream = stream;
    graph_emit(graph, instruction);
}

static void emit_event(Graph *graph, Stream stream, Op op, int64_t event) {
    emit_on(graph, stream, (Instruction){.op = op, .record = {event}});
}

static void follow(Mover *mover, int64_t position) {
    graph_follow(mover->graph, &mover->instructions[position]);
    mover->graph->site.module = "";
}

void overlap(Mover *mover, Stream stream, const Instruction *work, size_t count, int64_t start,
             int64_t deadline) {
    Graph *graph = mover->graph;
    int64_t started = mover->next_event++, finished = mover->next_event++;
    follow(mover, start);
    if (stream == STREAM_DEQUANTIZE) // it may start as the layer before ends
        graph->site.region = work->region;
    emit_event(graph, STREAM_COMPUTE, OP_record, started);
    emit_event(graph, stream, OP_wait, started);
    for (size_t i = 0; i < count; i++) {
        graph->site.module = work[i].module ? work[i].module : "";
        emit_on(graph, stream, work[i]);
    }
    graph->site.module = "";
    emit_event(graph, stream, OP_record, finished);
    follow(mover, deadline);
    emit_event(graph, STREAM_COMPUTE, OP_wait, finished);
}

Range layer_around(const Mover *mover, int64_t position) {
    const Instruction *at = &mover->instructions[position], *first = at, *end = at;
    while (first[-1].layer == at->layer && first[-1].block == at->block)
        first--;
    while (end->layer == at->layer && end->block == at->block)
        end++;
    return (Range){first - mover->instructions, end - mover->instructions};
}

int64_t earliest_start(const Mover *mover, int32_t block) {
    Range range = program_block(&mover->graph->program, block);
    for (size_t i = range.first; i < range.end && mover->instructions[i].layer == NO_LAYER; i++)
        if (mover->instructions[i].op == OP_exchange)
            return (int64_t)i;
    return block == BLOCK_BACKWARD ? earliest_start(mover, BLOCK_FORWARD) : (int64_t)range.first;
}

int64_t read_from_copy(Mover *mover, View stored, int32_t block, View *copy) {
    Graph *graph = mover->graph;
    int64_t first = -1;
    FOR_EACH (read, uses_reads(&graph->uses, stored)) {
        if (read->instruction->block != block)
            continue;
        if (first < 0) {
            first = read->instruction - mover->instructions;
            *copy = graph_temporary_like(graph, stored);
            graph->program.buffers.items[copy->buffer].use = graph_buffer(graph, stored)->use;
        }
        read->view->buffer = copy->buffer;
    }
    return first;
}

static void add_fetch(Graph *graph, Instructions *work, Instruction fetch) {
    View *x = &fetch.operands[op_operand_named(fetch.op, "x")];
    if (fetch.op != OP_transfer && graph_buffer(graph, *x)->space == SPACE_PINNED) {
        View uploaded = graph_temporary_like(graph, *x);
        graph->program.buffers.items[uploaded.buffer].use = USE_WEIGHTS;
        LIST_PUSH(*work, (Instruction){.op = OP_transfer, .transfer = {*x, uploaded}});
        *x = uploaded;
    }
    LIST_PUSH(*work, fetch);
}

static void fetch_for_block(Mover *mover, const Remote *remotes, size_t count, Stream stream, int32_t block) {
    Instructions fetches = {0};
    int64_t needed = -1;
    for (size_t i = 0; i < count; i++) {
        Instruction fetch = remotes[i].fetch;
        View *out = &fetch.operands[op_operand_named(fetch.op, "out")];
        int64_t first = read_from_copy(mover, remotes[i].weight, block, out);
        if (first >= 0) {
            add_fetch(mover->graph, &fetches, fetch);
            needed = first;
        }
    }
    if (needed >= 0) {
        int64_t deadline = (int64_t)layer_around(mover, needed).first - 1;
        int64_t start = MAX(earliest_start(mover, block), (int64_t)layer_around(mover, deadline).first - 1);
        overlap(mover, stream, fetches.items, fetches.count, start, deadline);
    }
    free(fetches.items);
}

// Loading has nothing to hide a fetch behind.
static void fetch_for_loading(Mover *mover, Remote remote) {
    View *out = &remote.fetch.operands[op_operand_named(remote.fetch.op, "out")];
    int64_t first = read_from_copy(mover, remote.weight, BLOCK_LOAD, out);
    if (first < 0)
        return;
    graph_precede(mover->graph, &mover->instructions[first]);
    Instructions work = {0};
    add_fetch(mover->graph, &work, remote.fetch);
    FOR_EACH (instruction, work)
        graph_emit(mover->graph, *instruction);
    free(work.items);
}

Views layer_weights(const Graph *graph, int32_t layer) {
    Views buffers = {0};
    FOR_EACH (region, graph->regions)
        FOR_EACH (weight, region->weights)
            if (region->layer == layer && !views_find(&buffers, graph_resolve(graph, *weight)))
                LIST_PUSH(buffers, graph_whole(graph, graph_resolve(graph, *weight)));
    return buffers;
}

void fetch_layers(Pass *pass, Mover *mover, const Indices *layers, Stream stream, WeightMover *move_away) {
    Graph *graph = pass->graph;
    FOR_EACH (layer, *layers) {
        LIST(Remote) remotes = {0};
        Views weights = layer_weights(graph, *layer);
        FOR_EACH (weight, weights)
            LIST_PUSH(remotes, move_away(pass, *weight));
        FOR_EACH (remote, remotes)
            fetch_for_loading(mover, *remote);
        for (int32_t block = 0; block < BLOCK_COUNT; block++)
            if (block_loops(&graph->program, block))
                fetch_for_block(mover, remotes.items, remotes.count, stream, block);
        FREE_ALL(remotes.items, weights.items);
    }
}
