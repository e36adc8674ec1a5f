// Adds LoRA to the targeted products: y = x W^T + scale * dropout(x) A^T B^T, for each adapter in turn.
// A and B are fp32, and are copied to the compute type just before use.
#include <math.h>
#include <string.h>

#include "compiler/passes/passes.h"

static const AdapterTarget *target_of(const Adapter *adapter, const char *module) {
    FOR_EACH (target, adapter->targets)
        if (strcmp(target->module, module) == 0)
            return target;
    return NULL;
}

// `bound` limits a new matrix's uniform values.
static View add_matrix(Graph *graph, const Adapter *adapter, const char *letter, View shape, double bound) {
    Program *program = &graph->program;
    Site use_site = graph->site;
    const char *name = program_text(program, "base_model.model.%s.lora_%s.weight", use_site.module, letter);
    View matrix = graph_lasting(graph, DTYPE_F32, USE_ADAPTERS, shape);
    graph->site = (Site){BLOCK_LOAD, use_site.layer, use_site.module, AT_END};
    if (adapter->saved)
        EMIT(graph, load, .out = matrix, .source = program_text(program, "adapter %s", adapter->name),
             .name = name);
    else if (bound > 0)
        EMIT(graph, random, .out = matrix, .scale = bound,
             .seed = graph_seed_for(graph, program_text(program, "%s/%s", adapter->name, name)));
    else
        EMIT(graph, fill, .out = matrix);
    const char *file =
        adapter->trainable ? program_text(program, "%s/" ADAPTER_TENSORS_FILE, adapter->name) : "";
    graph_bind(graph, name, file, matrix);
    if (adapter->trainable)
        LIST_PUSH(graph->trained, (Trained){.name = program_text(program, "%s/%s.lora_%s", adapter->name,
                                                                 use_site.module, letter),
                                            .site = graph->site,
                                            .value = matrix});
    graph->site = use_site;
    View staged = graph_temporary(graph, graph->compute, shape);
    EMIT(graph, copy, .x = matrix, .out = staged);
    return staged;
}

static View project(Graph *graph, View x, View weight) {
    View out = graph_temporary_like(graph, shape_with_columns(x, weight.rows));
    EMIT(graph, matmul, .a = x, .b = weight, .out = out, .transpose_b = 1, .alpha = 1);
    return out;
}

static View low_rank_update(Graph *graph, const Adapter *adapter, const AdapterTarget *target, View x,
                            int64_t outputs) {
    if (adapter->dropout > 0) {
        View kept = graph_temporary_like(graph, x);
        const char *site = program_text(&graph->program, "%s/%s/dropout", adapter->name, target->module);
        EMIT(graph, dropout, .x = x, .keys = graph_feed(graph, FEED_DROPOUT_KEYS), .out = kept,
             .rate = adapter->dropout, .site = graph_seed_for(graph, site));
        x = kept;
    }
    View a =
        add_matrix(graph, adapter, "A", shape_fixed(target->rank, x.columns), 1 / sqrt((double)x.columns));
    View narrow = project(graph, x, a), scaled = graph_temporary_like(graph, narrow);
    EMIT(graph, scale, .x = narrow, .out = scaled, .factor = target->scale);
    return project(graph, scaled, add_matrix(graph, adapter, "B", shape_fixed(outputs, target->rank), 0));
}

static void adapt_product(Graph *graph, const Learning *learning, Instruction *product) {
    View *last_out = &product->matmul.out;
    View result = *last_out;
    graph_follow(graph, product);
    FOR_EACH (adapter, learning->adapters) {
        const AdapterTarget *target = target_of(adapter, product->module);
        if (!target)
            continue;
        View so_far = *last_out = graph_temporary_like(graph, result);
        View update = low_rank_update(graph, adapter, target, product->matmul.a, result.columns);
        EMIT(graph, add, .a = so_far, .b = update, .out = result);
        last_out = &graph->emitted.items[graph->emitted.count - 1].instruction.add.out;
    }
}

void adapt(Pass *pass) {
    FOR_EACH (instruction, pass->graph->program.instructions)
        if (instruction->op == OP_matmul)
            adapt_product(pass->graph, pass->learning, instruction);
}
