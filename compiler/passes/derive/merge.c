// Turns a model with frozen adapters into a program that only loads: it computes the weights of the same
// model without adapters. Those that differ from the checkpoint's are bound to MERGED_FILE, under their own
// names.
#include <string.h>

#include "compiler/passes/derive/parameters.h"

static View load_part(Graph *graph, const Adapter *adapter, const char *part, View shape) {
    const char *path = adapter_target(adapter, graph->site.module)->path;
    View out = graph_temporary(graph, DTYPE_F32, shape);
    EMIT(graph, load, .out = out, .source = program_text(&graph->program, "adapter %s", adapter->name),
         .name = program_text(&graph->program, "base_model.model.%s.%s", path, part));
    return out;
}

static View emit_updated(Graph *graph, matmul_fields update, View weight) {
    update.addend = weight;
    update.out = graph_temporary_like(graph, weight);
    graph_emit(graph, (Instruction){.op = OP_matmul, .matmul = update});
    return update.out;
}

// DoRA scales each row of `merged` by its magnitude over the norm of that row of `own`.
static View emit_rescaled(Graph *graph, const Adapter *adapter, View merged, View own) {
    View magnitudes = load_part(graph, adapter, "lora_magnitude_vector", shape_fixed(1, own.rows));
    View norms = graph_temporary_like(graph, magnitudes), out = graph_temporary_like(graph, merged);
    View factors = graph_temporary(graph, DTYPE_F32, shape_fixed(own.rows, 1)), as_row = norms;
    as_row.buffer = factors.buffer;
    EMIT(graph, row_norms, .x = own, .out = norms);
    EMIT(graph, div, .a = magnitudes, .b = norms, .out = as_row);
    EMIT(graph, scale_rows, .x = merged, .factors = factors, .out = out);
    return out;
}

static View load_factor(Graph *graph, const Adapter *adapter, const AdapterTarget *target, ParameterRole role,
                        View shape) {
    if (!target->pieces.count)
        return load_part(graph, adapter, role == PARAMETER_LORA_A ? "lora_A.weight" : "lora_B.weight", shape);
    View out = graph_temporary(graph, DTYPE_F32, shape);
    load_adapter_pieces(graph, adapter, target, role, out);
    return out;
}

// As `adapt` has it, each adapter acts on what those before it have made, but takes its norms from the base.
static View merge_into(Pass *pass, View base) {
    Graph *graph = pass->graph;
    View merged = base;
    FOR_EACH (adapter, pass->learning->adapters) {
        const AdapterTarget *target = adapter_target(adapter, graph->site.module);
        if (!target)
            continue;
        matmul_fields update = {.alpha = target->scale};
        update.a =
            load_factor(graph, adapter, target, PARAMETER_LORA_B, shape_fixed(base.rows, target->rank));
        update.b =
            load_factor(graph, adapter, target, PARAMETER_LORA_A, shape_fixed(target->rank, base.columns));
        merged = emit_updated(graph, update, merged);
        if (adapter->dora)
            merged = emit_rescaled(graph, adapter, merged, emit_updated(graph, update, base));
    }
    return merged;
}

static void publish(Graph *graph, const char *module, const char *suffix, View weight) {
    graph->program.buffers.items[weight.buffer].persistent = true;
    graph_bind(graph, program_text(&graph->program, "%s.%s", module, suffix), MERGED_FILE, weight);
}

static bool is_as_stored(const Parameter *parameter, const char *module) {
    return parameter->origin <= ORIGIN_TRANSPOSED && !parameter->quantized && !parameter->edited &&
           strcmp(parameter->module, module) == 0;
}

static void publish_parameter(Graph *graph, const char *module, const char *suffix,
                              const Parameter *parameter) {
    if (parameter->origin != ORIGIN_REPLACED && !is_as_stored(parameter, module))
        publish(graph, module, suffix, view_corner(parameter->value, parameter->exact));
}

static void publish_linear(Pass *pass, const Parameter *weight) {
    Graph *graph = pass->graph;
    graph->site = (Site){BLOCK_LOAD, weight->region, weight->module, AT_END};
    bool changes = !is_as_stored(weight, weight->module);
    FOR_EACH (adapter, pass->learning->adapters)
        changes |= adapter_target(adapter, weight->module) != NULL;
    if (changes) // of a stack, this says only that it changes
        publish(graph, weight->module, "weight",
                weight->experts ? weight->value : merge_into(pass, emit_dense(graph, weight)));
}

// A stack can take many GiB, so each expert in turn is written to the same place.
static void publish_stack(Pass *pass, const Parameter *stack) {
    Graph *graph = pass->graph;
    graph->site = (Site){BLOCK_LOAD, stack->region, stack->module, AT_END};
    int64_t experts = stack->experts, outputs = stack->exact.rows / experts, inputs = stack->exact.columns;
    LIST(matmul_fields) updates = {0}; // of all the experts
    FOR_EACH (adapter, pass->learning->adapters) {
        const AdapterTarget *target = adapter_target(adapter, stack->module);
        if (!target)
            continue;
        int64_t ranks = experts * target->rank;
        View a = load_factor(graph, adapter, target, PARAMETER_LORA_A, shape_fixed(ranks, inputs));
        View b = load_factor(graph, adapter, target, PARAMETER_LORA_B, shape_fixed(outputs, ranks));
        LIST_PUSH(updates,
                  (matmul_fields){.a = emit_b_by_expert(graph, b, experts), .b = a, .alpha = target->scale});
    }
    StackReader reader = stack_reader_open(graph, stack);
    View out = graph_temporary(graph, graph->compute, shape_fixed(outputs, inputs)), part = {0};
    for (int32_t expert = 0; expert < experts; expert++) {
        part = expert % reader.step ? part : stack_reader_emit(graph, &reader, expert);
        View merged = view_rows(part, expert % reader.step * outputs, outputs);
        FOR_EACH (all, updates) {
            matmul_fields own = *all;
            own.a = view_rows(all->a, expert * outputs, outputs);
            own.b = view_rows(all->b, expert * all->a.columns, all->a.columns);
            merged = emit_updated(graph, own, merged);
        }
        EMIT(graph, copy, .x = merged, .out = out);
    }
    publish(graph, stack->module, "weight", out);
    free(updates.items);
}

// An adapter's rows for single tokens have the same role.
static bool is_models_table(const Graph *graph, const Parameter *parameter) {
    return parameter->role == PARAMETER_EMBEDDING &&
           graph->program.buffers.items[parameter->value.buffer].use != USE_ADAPTERS;
}

static void publish_all(Pass *pass) {
    Graph *graph = pass->graph;
    const Projection *head = graph_linear(graph, graph->head)->projections.items;
    const Parameter *embeddings = graph_parameter(graph, graph->embeddings);
    const Parameter *outputs = graph_parameter(graph, head->weight);
    publish_parameter(graph, embeddings->module, "weight", embeddings);
    if (outputs != embeddings)
        publish_parameter(graph, head->module, "weight", outputs);
    publish_parameter(graph, head->module, "bias", graph_parameter(graph, head->bias));
    FOR_EACH (parameter, graph->parameters)
        if (parameter->role == PARAMETER_LINEAR)
            publish_linear(pass, parameter);
        else if (parameter->role == PARAMETER_NORM ||
                 (is_models_table(graph, parameter) && parameter != embeddings && parameter != outputs))
            publish_parameter(graph, parameter->module, "weight", parameter);
}

void merge_adapters(Pass *pass) {
    const char *stack = pass->learning->merged_stack;
    FOR_EACH (parameter, pass->graph->parameters)
        if (stack && parameter->experts && strcmp(parameter->module, stack) == 0)
            publish_stack(pass, parameter);
    if (!stack)
        publish_all(pass);
    FOR_EACH (instruction, pass->graph->program.instructions)
        if (stack || instruction->block != BLOCK_LOAD)
            graph_remove(instruction);
}

// Only one merged tensor lasts, so `schedule` drops all that it is not made from.
void isolate_tensor(Pass *pass) {
    Program *program = &pass->graph->program;
    pass->idle = !pass->choices->merged_tensor;
    if (pass->idle)
        return;
    FOR_EACH (buffer, program->buffers)
        buffer->persistent = false;
    FOR_EACH (binding, program->bindings)
        if (strcmp(binding->file, MERGED_FILE) == 0 &&
            strcmp(binding->name, pass->choices->merged_tensor) == 0) {
            program->buffers.items[binding->view.buffer].persistent = true;
            program->bindings.items[0] = *binding;
            program->bindings.count = 1;
            return;
        }
    pass->failed = !FAIL(pass->error, "no merged tensor is named %s", pass->choices->merged_tensor);
}
