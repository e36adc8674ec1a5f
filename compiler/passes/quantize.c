// Stores the chosen modules' weights in NF4. Each is loaded into a temporary and quantized in the arena,
// and is dequantized again just before each product that reads it.
#include <string.h>

#include "compiler/passes/passes.h"
#include "kernels/nf4.h"

static bool is_chosen(const Learning *learning, const char *module) {
    FOR_EACH (name, learning->quantized)
        if (strcmp(*name, module) == 0)
            return true;
    return false;
}

static View add_part(Graph *graph, const char *suffix, Dtype dtype, int64_t length) {
    View part = graph_lasting(graph, dtype, USE_WEIGHTS, shape_fixed(1, length));
    graph_bind(graph, program_text(&graph->program, "%s.weight.%s", graph->site.module, suffix), "", part);
    return part;
}

// Gives the operands that a dequantize of this weight reads.
static dequantize_nf4_fields quantize_on_loading(Graph *graph, Use writing, bool double_quant) {
    View exact = *writing.view = graph_temporary(graph, graph->stored, *writing.view);
    int64_t elements = exact.rows * exact.columns, blocks = divide_up(elements, NF4_BLOCK);
    graph_follow(graph, writing.instruction);
    dequantize_nf4_fields parts = {.codes = add_part(graph, "codes", DTYPE_U8, divide_up(elements, 2))};
    parts.scales = add_part(graph, "scales", double_quant ? DTYPE_U8 : DTYPE_F32, blocks);
    View scales = double_quant ? graph_temporary(graph, DTYPE_F32, parts.scales) : parts.scales;
    EMIT(graph, quantize_nf4, .x = exact, .codes = parts.codes, .scales = scales);
    if (double_quant) {
        parts.group_scales = add_part(graph, "group_scales", DTYPE_F32, divide_up(blocks, NF4_GROUP));
        parts.offset = add_part(graph, "offset", DTYPE_F32, 1);
        EMIT(graph, quantize_scales, .x = scales, .scales = parts.scales, .group_scales = parts.group_scales,
             .offset = parts.offset);
    }
    return parts;
}

void quantize(Pass *pass) {
    Graph *graph = pass->graph;
    FOR_EACH (product, graph->program.instructions) {
        if (product->op != OP_matmul || !is_chosen(pass->learning, product->module))
            continue;
        View weight = product->matmul.b;
        UseList writes = uses_writes(pass->uses, weight);
        if (graph_is_temporary(graph, weight) || writes.count != 1)
            continue;
        dequantize_nf4_fields parts =
            quantize_on_loading(graph, writes.items[0], pass->learning->double_quant);
        FOR_EACH (read, uses_reads(pass->uses, weight)) {
            parts.out = *read->view = graph_temporary_like(graph, weight);
            graph_follow(graph, read->instruction);
            graph_emit(graph, (Instruction){.op = OP_dequantize_nf4, .dequantize_nf4 = parts});
        }
    }
}
