// Leaves each rank of a subgroup a slice of every layer's weights, and gathers them a layer ahead of each
// use. A streamed layer's slice waits on the host.
#include "compiler/passes/overlap.h"

enum { SLICE_ALIGNMENT = 256 }; // in elements

static int64_t slice_length(const Pass *pass, View whole) {
    return round_up(divide_up(whole.rows * whole.columns, pass->choices->shards), SLICE_ALIGNMENT);
}

// The view, as one row that divides into equal slices.
static View padded(const Pass *pass, View view) {
    view.columns = view.stride = slice_length(pass, view) * pass->choices->shards;
    view.rows = 1;
    return view;
}

static const char *group_name(const Pass *pass) {
    return program_text(&pass->graph->program, "%s", pass->choices->shards_group);
}

// So that it counts for nothing while it waits for `compact`.
static void retire(Graph *graph, View unused) {
    graph->program.buffers.items[unused.buffer].persistent = false;
}

static void bundle_layer(Pass *pass, const Views *weights, Dtype dtype) {
    Graph *graph = pass->graph;
    View bundle = {0};
    int64_t length = 0;
    FOR_EACH (own, *weights) {
        View weight = *own, home = weight;
        if (graph_buffer(graph, weight)->dtype != dtype)
            continue;
        if (!bundle.buffer)
            bundle = graph_persistent(graph, dtype, USE_WEIGHTS, shape_fixed(pass->choices->shards, 0));
        home.buffer = bundle.buffer;
        home.offset = length;
        graph_relocate(graph, weight, home);
        retire(graph, weight);
        length += padded(pass, weight).columns;
        graph->program.buffers.items[bundle.buffer].columns = length / pass->choices->shards;
    }
}

// Lays a layer's weights of one type end to end, so that one collective gathers them all.
void bundle_weights(Pass *pass) {
    pass->idle = !pass->choices->sharded.count;
    FOR_EACH (layer, pass->choices->sharded) {
        Views weights = layer_weights(pass->graph, *layer);
        for (Dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
            bundle_layer(pass, &weights, dtype);
        free(weights.items);
    }
}

void load_in_slices(Graph *graph, Instruction *load, View whole, int64_t members, const char *group) {
    load_fields *op = &load->load;
    if (!load_has_pieces(op->name)) {
        op->rows = op->out.rows;
        op->columns = op->out.columns;
    }
    op->group = group;
    op->out = graph_temporary_like(graph, shape_with_columns(whole, whole.columns / members));
    graph_follow(graph, load);
    EMIT(graph, all_gather, .x = op->out, .out = whole, .group = group);
}

// Many tensors have no end at which a slice's padding would stop.
static bool can_slice(const Pass *pass, const Instruction *load) {
    View out = load->load.out;
    return !load_has_pieces(load->load.name) || padded(pass, out).columns == out.rows * out.columns;
}

static void share_reading(Pass *pass, Instruction *load, View whole) {
    load_in_slices(pass->graph, load, whole, pass->choices->shards, group_name(pass));
}

// A tensor is quantized whole, since its scales share an offset.
static void share_reading_for(Pass *pass, const Instruction *quantizing) {
    Graph *graph = pass->graph;
    FOR_EACH_OPERAND (view, role, quantizing) {
        Instruction *load = role->read ? uses_writer(pass->uses, *view, OP_load) : NULL;
        if (!load || instruction_group(load) || !graph_is_temporary(graph, *view) || !can_slice(pass, load))
            continue;
        View whole = graph_temporary_like(graph, padded(pass, load->load.out));
        UseList reads = uses_reads(pass->uses, *view); // the loop changes *view too
        FOR_EACH (read, reads)
            read->view->buffer = whole.buffer;
        share_reading(pass, load, whole);
    }
}

// The bundle is made whole on every member, as on one device, and each then keeps its slice.
static Remote keep_slice(Pass *pass, View bundle) {
    Graph *graph = pass->graph;
    UseList writes = uses_writes(pass->uses, bundle);
    View whole = graph_temporary_like(graph, bundle);
    View slice = graph_persistent(graph, graph_buffer(graph, bundle)->dtype, USE_WEIGHTS,
                                  shape_fixed(1, bundle.columns));
    FOR_EACH (write, writes) {
        write->view->buffer = whole.buffer;
        if (write->instruction->op != OP_load)
            share_reading_for(pass, write->instruction);
        else if (can_slice(pass, write->instruction))
            share_reading(pass, write->instruction, padded(pass, *write->view));
    }
    graph_follow(graph, writes.items[writes.count - 1].instruction);
    graph->site.module = "";
    EMIT(graph, share, .x = whole, .out = slice, .group = group_name(pass));
    int32_t layer = graph->regions.items[graph->site.region].layer;
    if (indices_hold(&pass->choices->streamed, layer))
        graph->program.buffers.items[slice.buffer].space = SPACE_PINNED;
    const char *type = DTYPE_NAMES[graph_buffer(graph, slice)->dtype];
    graph_bind(graph, program_text(&graph->program, "slices.%d.%s", layer, type), "", slice);
    retire(graph, bundle);
    return (Remote){bundle, {.op = OP_all_gather, .all_gather = {.x = slice, .group = group_name(pass)}}};
}

void shard_weights(Pass *pass) {
    Mover mover = mover_for(pass->graph);
    pass->idle = !pass->choices->sharded.count;
    fetch_layers(pass, &mover, &pass->choices->sharded, STREAM_COLLECTIVE, keep_slice);
}
