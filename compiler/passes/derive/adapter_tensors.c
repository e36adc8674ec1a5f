// The tensors that adapters own: the names that files know them by, and where they lie.
#include <string.h>

#include "compiler/passes/derive/parameters.h"

const AdapterTarget *adapter_target(const Adapter *adapter, const char *module) {
    FOR_EACH (target, adapter->targets)
        if (strcmp(target->module, module) == 0)
            return target;
    return NULL;
}

const char *adapter_key(Graph *graph, const AdapterTensor *tensor) {
    return program_text(&graph->program, "base_model.model.%s%s", tensor->path, tensor->suffix);
}

Site enter_load(Graph *graph) {
    Site old = graph->site;
    graph->site = (Site){BLOCK_LOAD, old.region, old.module, AT_END};
    return old;
}

int32_t adapter_store(Graph *graph, const Adapter *adapter, const AdapterTensor *tensor) {
    Program *program = &graph->program;
    bool trained = adapter->trainable && !tensor->fixed;
    bool vector = tensor->role == PARAMETER_MAGNITUDE || tensor->role == PARAMETER_NORM;
    Dtype dtype = trained || tensor->role == PARAMETER_MAGNITUDE ? DTYPE_F32 : graph->compute;
    View stored = graph_persistent(graph, dtype, USE_ADAPTERS, tensor->padded);
    View exact = view_corner(stored, tensor->exact);
    const char *key = adapter_key(graph, tensor);
    const char *file =
        adapter->trainable ? program_text(program, "%s/" ADAPTER_TENSORS_FILE, adapter->name) : "";
    LIST_PUSH(program->bindings, (Binding){key, file, exact, .vector = vector});
    if (adapter->saved && !tensor->in_pieces) {
        View out = view_is_dense(exact) ? exact : graph_temporary_like(graph, exact);
        EMIT(graph, load, .out = out, .source = program_text(program, "adapter %s", adapter->name),
             .name = key);
        if (!view_is_dense(exact))
            EMIT(graph, copy, .x = out, .out = exact);
    }
    return graph_add_parameter(graph,
                               (Parameter){program_text(program, "%s/%s", adapter->name, tensor->path),
                                           graph->site.module, tensor->role, .origin = ORIGIN_PASS,
                                           .value = stored, .exact = tensor->exact, .trained = trained});
}

// One of Pieces' names, for an expert and with a suffix.
static const char *piece_name(Graph *graph, const char *pattern, int64_t expert, const char *suffix) {
    const char *star = strchr(pattern, '*');
    if (!star)
        return program_text(&graph->program, "%s%s", pattern, suffix);
    return program_text(&graph->program, "%.*s%d%s%s", (int)(star - pattern), pattern, (int)expert, star + 1,
                        suffix);
}

// An expert's pieces have their A's one under the other, and their B's along a diagonal.
void load_adapter_pieces(Graph *graph, const Adapter *adapter, const AdapterTarget *target,
                         ParameterRole role, View out) {
    const char *source = program_text(&graph->program, "adapter %s", adapter->name);
    bool is_a = role == PARAMETER_LORA_A;
    int64_t count = target->pieces.count, rank = target->rank / count, outputs = out.rows / count;
    int64_t experts = (is_a ? out.rows : out.columns) / target->rank;
    View by_expert =
        is_a ? out : graph_temporary(graph, DTYPE_F32, shape_fixed(experts * out.rows, target->rank));
    for (int64_t i = 0; i < experts * count; i++) {
        const char *path =
            piece_name(graph, target->pieces.names[i % count], i / count, is_a ? ".lora_A" : ".lora_B");
        View piece = is_a ? view_rows(out, i * rank, rank)
                          : graph_temporary(graph, DTYPE_F32, shape_fixed(outputs, rank));
        EMIT(graph, load, .out = piece, .source = source,
             .name = adapter_key(graph, &(AdapterTensor){.path = path, .suffix = ".weight"}));
        if (!is_a)
            EMIT(graph, pad, .x = piece, .out = view_rows(by_expert, i * outputs, outputs),
                 .column = i % count * rank);
    }
    if (is_a)
        return;
    View fused =
        graph_temporary(graph, DTYPE_F32, out); // `out` may be relocated, which no reshaped view survives
    EMIT(graph, transpose, view_reshaped(by_expert, experts), view_reshaped(fused, out.rows * target->rank));
    EMIT(graph, copy, .x = fused, .out = out);
}

View emit_b_by_expert(Graph *graph, View b, int64_t experts) {
    View stack = graph_temporary(graph, graph->compute, shape_fixed(experts * b.rows, b.columns / experts));
    EMIT(graph, transpose, view_reshaped(b, b.rows * stack.columns), view_reshaped(stack, experts));
    return stack;
}

void emit_cleared(Graph *graph, View flat, const char *name) {
    if (!flat.buffer)
        return;
    graph_bind(graph, name, "", flat);
    EMIT(graph, fill, .out = flat);
}

// One buffer each for the trained tensors, and for the frozen ones of each type.
static void pack(Graph *graph, View flats[1 + DTYPE_COUNT], int32_t index) {
    Parameter *parameter = graph_parameter(graph, index);
    const Buffer own = *graph_buffer(graph, parameter->value);
    View *flat = &flats[parameter->trained ? 0 : 1 + own.dtype];
    if (own.use != USE_ADAPTERS || parameter->value.buffer == flat->buffer) // two regions may list it
        return;
    View home = graph_append(graph, flat, own.dtype, USE_ADAPTERS, parameter->value);
    graph_relocate(graph, parameter->value, home);
    parameter->value = home;
    if (parameter->trained)
        LIST_PUSH(graph->trained, index);
}

// Lays the adapters' tensors end to end: by role, then as the regions list them. One launch then clears,
// casts or updates many, and the A's that read one input are one matrix.
void pack_adapters(Pass *pass) {
    Graph *graph = pass->graph;
    View flats[1 + DTYPE_COUNT] = {0};
    for (ParameterRole role = 0; role < PARAMETER_ROLES; role++)
        FOR_EACH (region, graph->regions)
            FOR_EACH (index, region->parameters)
                if (graph_parameter(graph, *index)->role == role)
                    pack(graph, flats, *index);
    graph_enter(graph, BLOCK_LOAD, AT_START);
    for (size_t i = 0; i < COUNT_OF(flats); i++)
        emit_cleared(graph, flats[i],
                     i ? program_text(&graph->program, "frozen.%s", DTYPE_NAMES[i - 1]) : "trained.values");
    if (flats[0].buffer && !graph->forward_only) {
        graph->gradients = graph_persistent(graph, DTYPE_F32, USE_ADAPTERS, flats[0]);
        emit_cleared(graph, graph->gradients, "trained.gradients");
    }
}
