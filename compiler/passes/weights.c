// Traces a product's operand back to the tensor that it was staged from.
#include "compiler/passes/passes.h"

Weight weight_of(const Graph *graph, View operand) {
    Weight weight = {.stored = operand};
    if ((weight.staging = uses_writer(&graph->uses, operand, OP_dequantize_nf4)))
        weight.stored = weight.staging->dequantize_nf4.codes;
    else if ((weight.staging = uses_writer(&graph->uses, operand, OP_copy)))
        weight.stored = weight.staging->copy.x;
    const Buffer *buffer = graph_buffer(graph, weight.stored);
    if (!buffer->lasting)
        return (Weight){0};
    weight.kind = buffer->use == USE_ADAPTERS ? WEIGHT_ADAPTER : WEIGHT_FROZEN;
    return weight;
}

int weight_compare(Weight a, Weight b) {
    if (a.kind != b.kind)
        return a.kind == WEIGHT_FROZEN ? -1 : 1;
    if (a.stored.buffer != b.stored.buffer)
        return a.stored.buffer < b.stored.buffer ? -1 : 1;
    return (a.stored.offset > b.stored.offset) - (a.stored.offset < b.stored.offset);
}
