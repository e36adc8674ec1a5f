// Gives the embeddings, the head and norms other weights than the checkpoint's: an adapter's own copy
// (modules_to_save), or a table that has grown to hold added tokens.
//
// A head whose length would slow its matmuls gets rows of zeros beyond its end, and so logits that are zero.
#include <string.h>

#include "compiler/passes/derive/parameters.h"

enum { PADDED_TABLE_ROWS = 64 }; // keeps every row of 16-bit logits on a 128-byte line

Instruction *find_head(const Graph *graph) {
    FOR_EACH (instruction, graph->program.instructions)
        if (instruction->op == OP_linear && instruction->linear.index == graph->head)
            return instruction;
    return NULL;
}

// The first `count` rows of `rows` are there already. Those up to `size` get their mean, and the rest zeros.
static void extend(Graph *graph, View rows, int64_t count, int64_t size) {
    if (size > count) {
        View sum = graph_temporary(graph, DTYPE_F32, shape_fixed(1, rows.columns));
        View mean = graph_temporary_like(graph, sum), added = view_rows(rows, count, size - count);
        EMIT(graph, fill, .out = sum);
        EMIT(graph, sum_columns, .x = view_rows(rows, 0, count), .total = sum);
        EMIT(graph, scale, .x = sum, .out = mean, .factor = 1 / (double)count);
        EMIT(graph, copy, .x = view_repeated(mean, added), .out = added);
    }
    if (rows.rows > size)
        EMIT(graph, fill, .out = view_rows(rows, size, rows.rows - size));
}

// The adapter's copy of the module's weight, with `size` rows in a buffer of `room`, or 0 if none has one.
static int32_t own_copy(Pass *pass, const char *module, ParameterRole role, int32_t index, int64_t size,
                        int64_t room) {
    Graph *graph = pass->graph;
    const Parameter old = *graph_parameter(graph, index);
    FOR_EACH (adapter, pass->learning->adapters)
        FOR_EACH (whole, adapter->whole) {
            if (strcmp(whole->module, module) != 0)
                continue;
            graph->site = (Site){BLOCK_LOAD, old.region, module, AT_END};
            View exact = shape_fixed(size, old.exact.columns), padded = shape_fixed(room, old.exact.columns);
            Adapter holder = *adapter;
            holder.saved &= !whole->added;
            int32_t own = adapter_store(
                graph, &holder,
                &(AdapterTensor){role, module, ".weight", exact, padded, .fixed = whole->fixed});
            View stored = view_corner(graph_parameter(graph, own)->value, exact);
            if (!holder.saved) {
                emit_loading(graph, &old, view_corner(stored, old.exact));
                extend(graph, stored, old.exact.rows, size);
            }
            return own;
        }
    return 0;
}

// The norm's own weight becomes ones, and the trained one multiplies its result.
static void replace_norm(Pass *pass, Instruction *norm) {
    Graph *graph = pass->graph;
    rmsnorm_fields *op = &norm->rmsnorm;
    int32_t index = graph_parameter_in(graph, op->weight);
    int32_t own_index = own_copy(pass, norm->module, PARAMETER_NORM, index, 1, 1);
    if (!own_index)
        return;
    Parameter *old = graph_parameter(graph, index), *own = graph_parameter(graph, own_index);
    old->origin = own->trained ? ORIGIN_CONSTANT : ORIGIN_REPLACED;
    old->number = 1;
    if (!own->trained) {
        op->weight = own->value;
        return;
    }
    View result = op->out;
    op->out = graph_temporary_like(graph, result);
    graph_follow(graph, norm);
    EMIT(graph, scale_columns, .x = op->out, .factors = own->value, .out = result);
}

// The checkpoint's table with `size` rows, in a buffer of `room`. A bias is a table of one column.
static int32_t grown(Graph *graph, int32_t index, int64_t size, int64_t room) {
    const Parameter old = *graph_parameter(graph, index);
    bool is_bias = old.role == PARAMETER_BIAS;
    int64_t count = is_bias ? old.exact.columns : old.exact.rows, width = is_bias ? 1 : old.exact.columns;
    if (!index || room == count)
        return index;
    Parameter fresh = {old.name, old.module, old.role, .origin = ORIGIN_PASS,
                       .exact = is_bias ? shape_fixed(1, size) : shape_fixed(size, width)};
    fresh.value = graph_persistent(graph, graph->compute, USE_WEIGHTS,
                                   is_bias ? shape_fixed(1, room) : shape_fixed(room, width));
    graph_bind(graph, old.name, "", view_corner(fresh.value, old.exact));
    graph->site = (Site){BLOCK_LOAD, old.region, old.module, AT_END};
    emit_loading(graph, &old, view_corner(fresh.value, old.exact));
    extend(graph, (View){fresh.value.buffer, .rows = room, .columns = width, .stride = width}, count, size);
    return graph_add_parameter(graph, fresh);
}

static int64_t padded_rows(int64_t rows) {
    return rows % MATMUL_ALIGNMENT ? round_up(rows, PADDED_TABLE_ROWS) : rows;
}

static void widen_logits(Graph *graph, linear_fields *head, int64_t size, int64_t room) {
    View old = head->out;
    head->out = graph_temporary_like(graph, shape_with_columns(old, room));
    FOR_EACH (read, uses_reads(&graph->uses, old))
        *read->view = view_columns(head->out, 0, size);
}

static void redirect_lookups(Graph *graph, int32_t old, int32_t fresh, int64_t size) {
    FOR_EACH (lookup, uses_reads(&graph->uses, graph_parameter(graph, old)->value))
        *lookup->view = view_rows(graph_parameter(graph, fresh)->value, 0, size);
}

// Tables beside the embeddings and the head, such as Gemma 4's for each layer, need rows for new tokens too.
static void grow_other_tables(Graph *graph, int32_t head, int64_t size) {
    int64_t tokens = graph_parameter(graph, graph->embeddings)->exact.rows;
    for (int32_t index = (int32_t)graph->parameters.count - 1; index > 0 && size > tokens; index--) {
        const Parameter table = *graph_parameter(graph, index);
        if (table.role != PARAMETER_EMBEDDING || table.origin == ORIGIN_REPLACED ||
            table.exact.rows != tokens || index == graph->embeddings || index == head ||
            *table.checkpoint.prefix)
            continue;
        redirect_lookups(graph, index, grown(graph, index, size, size), size);
        graph_parameter(graph, index)->origin = ORIGIN_REPLACED;
    }
}

// A tied table stays one unless an adapter holds a copy of either side, as in PEFT.
static void replace_tables(Pass *pass, Instruction *head) {
    Graph *graph = pass->graph;
    Projection *logits = graph_linear(graph, graph->head)->projections.items;
    const int32_t olds[] = {graph->embeddings, logits->weight, logits->bias};
    const Parameter table = *graph_parameter(graph, graph->embeddings);
    int64_t size = MAX(pass->learning->vocabulary, table.exact.rows);
    grow_other_tables(graph, logits->weight, size);
    const Parameter *weight = graph_parameter(graph, logits->weight);
    int64_t outputs = weight->role == PARAMETER_HEAD ? weight->exact.rows : size; // of scores, or of tokens
    int64_t room = padded_rows(outputs);
    int32_t input = own_copy(pass, table.module, PARAMETER_EMBEDDING, graph->embeddings, size, size);
    int32_t output = own_copy(pass, logits->module, PARAMETER_HEAD, logits->weight, outputs, room);
    bool shared = graph->embeddings == logits->weight && !input && !output;
    output = output ? output : grown(graph, logits->weight, outputs, room);
    input = input ? input : shared ? output : grown(graph, graph->embeddings, size, size);
    *logits =
        (Projection){logits->module, output, grown(graph, logits->bias, outputs, room), .outputs = room};
    graph->embeddings = input;
    redirect_lookups(graph, olds[0], input, size);
    if (olds[1] != olds[0])
        redirect_lookups(graph, olds[1], output, outputs);
    widen_logits(graph, &head->linear, outputs, room);
    for (size_t i = 0; i < COUNT_OF(olds); i++)
        if (olds[i] != input && olds[i] != output && olds[i] != logits->bias)
            graph_parameter(graph, olds[i])->origin = ORIGIN_REPLACED;
}

// No adapter touches a teacher's head, but it is padded likewise.
static void pad_head(Graph *graph, linear_fields *head) {
    Projection *logits = graph_linear(graph, head->index)->projections.items;
    const Projection old = *logits;
    logits->outputs = padded_rows(old.outputs);
    if (logits->outputs == old.outputs)
        return;
    logits->weight = grown(graph, old.weight, old.outputs, logits->outputs);
    logits->bias = grown(graph, old.bias, old.outputs, logits->outputs);
    redirect_lookups(graph, old.weight, logits->weight, old.outputs);
    widen_logits(graph, head, old.outputs, logits->outputs);
    graph_parameter(graph, old.weight)->origin = graph_parameter(graph, old.bias)->origin = ORIGIN_REPLACED;
}

void replace_modules(Pass *pass) {
    Instruction *head = find_head(pass->graph);
    if (head && pass->graph->embeddings)
        replace_tables(pass, head);
    FOR_EACH (instruction, pass->graph->program.instructions)
        if (instruction->op == OP_rmsnorm)
            replace_norm(pass, instruction);
        else if (instruction->op == OP_linear && instruction != head &&
                 graph_region(pass->graph, instruction)->kind == REGION_HEAD)
            pad_head(pass->graph, &instruction->linear);
}
