// Moves what the planner chose to pinned host memory: embeddings, the optimizer's moments, layers' weights
// and saved activations. Each transfer has one layer's worth of compute to hide behind.
#include "compiler/passes/overlap.h"

static int64_t length_around(const Mover *mover, int64_t position) {
    Range layer = layer_around(mover, position);
    return (int64_t)(layer.end - layer.first);
}

static void move_to_host(Graph *graph, View view) {
    graph->program.buffers.items[view.buffer].space = SPACE_PINNED;
}

static Instruction transfer_of(View x, View out) {
    return (Instruction){.op = OP_transfer, .transfer = {x, out}};
}

static void offload(Mover *mover, int32_t buffer) {
    Graph *graph = mover->graph;
    UseList writes = uses_writes(&graph->uses, (View){.buffer = buffer});
    const Use *last_write = &writes.items[writes.count - 1];
    View value = graph_whole(graph, *last_write->view), fetched;
    int64_t written = last_write->instruction - mover->instructions;
    int64_t needed = read_from_copy(mover, value, BLOCK_BACKWARD, &fetched);
    if (needed < 0)
        return;
    View parked = graph_temporary_like(graph, value);
    move_to_host(graph, parked);
    int64_t limit =
        backward_lag(&graph->program) ? (int64_t)program_block(&graph->program, BLOCK_FORWARD).end : needed;
    int64_t sent = MIN(written + length_around(mover, written), limit - 1);
    Instruction down = transfer_of(value, parked), up = transfer_of(parked, fetched);
    overlap(mover, STREAM_DOWNLOAD, &down, 1, written, sent);
    int64_t start = MAX(sent, needed - 1 - length_around(mover, needed));
    overlap(mover, STREAM_UPLOAD, &up, 1, MAX(start, earliest_start(mover, BLOCK_BACKWARD)), needed - 1);
}

// The weight is made on the device as ever, and then sent to its place on the host.
static Remote park_on_loading(Pass *pass, View weight) {
    Graph *graph = pass->graph;
    UseList writes = uses_writes(&graph->uses, weight);
    View made = graph_temporary_like(graph, weight);
    FOR_EACH (write, writes)
        write->view->buffer = made.buffer;
    graph_follow(graph, writes.items[writes.count - 1].instruction);
    EMIT(graph, transfer, .x = made, .out = weight);
    move_to_host(graph, weight);
    return (Remote){weight, transfer_of(weight, (View){0})};
}

void use_host_memory(Pass *pass) {
    Mover mover = mover_for(pass->graph);
    pass->idle = !pass->choices->streamed.count && !pass->choices->offloaded.count;
    FOR_EACH (region, pass->graph->regions)
        FOR_EACH (table, region->weights)
            if (region->kind == REGION_INPUT &&
                pass->choices->host_embeddings) // its few rows are read across the link
                move_to_host(pass->graph, *table);
    FOR_EACH (buffer, pass->graph->program.buffers)
        if (buffer->use == USE_OPTIMIZER && pass->choices->host_optimizer) // AdamW works across the link too
            buffer->space = SPACE_PINNED;
    if (!pass->choices->sharded.count) // shard_weights streams their slices
        fetch_layers(pass, &mover, &pass->choices->streamed, STREAM_UPLOAD, park_on_loading);
    FOR_EACH (buffer, pass->choices->offloaded)
        offload(&mover, *buffer);
}
