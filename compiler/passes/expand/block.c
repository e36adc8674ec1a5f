#include "compiler/passes/expand/block.h"

#include "compiler/graph/join.h"
#include "compiler/graph/regions.h"

// Each B's launch also writes the zeros before it, and the last one's those after it.
static void stage_b(Graph *graph, Terms terms, int32_t projection, View out) {
    Terms last = {0};
    int64_t filled = 0;
    FOR_EACH_RUN (one, graph, terms, ONE_EACH)
        last = one.items->projection == projection ? one : last;
    FOR_EACH_RUN (one, graph, terms, ONE_EACH) {
        if (one.items->projection != projection)
            continue;
        int64_t end = one.items == last.items ? out.columns : one.first + one.columns;
        EMIT(graph, pad, .x = graph_parameter(graph, one.items->b)->value,
             .out = view_columns(out, filled, end - filled), .column = one.first - filled);
        filled = end;
    }
    if (!filled)
        EMIT(graph, fill, .out = out);
}

void stage_adapters(Graph *graph, const BlockMatmul *matmul, View out) {
    const Linear *linear = graph_linear(graph, matmul->index);
    if (matmul->backward) {
        stage_a(graph, matmul->folded, out);
        return;
    }
    FOR_EACH (projection, linear->projections) {
        graph->site.module = projection->module;
        stage_b(graph, matmul->folded, (int32_t)(projection - linear->projections.items),
                view_rows(out, projection->first, projection->outputs));
    }
    graph->site.module = linear->projections.items->module;
}

static View emit_blocks(Expander *expander, const BlockMatmul *matmul) {
    Graph *graph = expander->graph;
    const Linear *linear = graph_linear(graph, matmul->index);
    int64_t wide = matmul->wide.columns, narrow = matmul->folded.columns, other = matmul->out.columns;
    if (linear->projections.count == 1 && !narrow)
        return operand_of(expander, linear->projections.items->weight);
    View blocks = join_allocate(graph, graph->compute,
                                matmul->backward ? shape_fixed(wide + narrow, other)
                                                 : shape_fixed(other, wide + narrow));
    FOR_EACH (projection, linear->projections) {
        const Parameter *weight = graph_parameter(graph, projection->weight);
        graph->site.module = projection->module;
        stage_parameter(graph, weight, view_corner(view_rows(blocks, projection->first, 0), weight->value));
    }
    graph->site.module = linear->projections.items->module;
    if (narrow)
        stage_adapters(graph, matmul,
                       matmul->backward ? view_rows(blocks, wide, narrow)
                                        : view_columns(blocks, wide, narrow));
    return blocks;
}

// `wide` and `narrow` side by side. A value that other regions see keeps its own buffer, unless it is a
// gradient, since a forward buffer is saved or made again by the region that writes it.
static View beside(Graph *graph, View wide, View narrow, bool backward) {
    bool is_own = !backward && regions_writer(graph, wide) == graph->site.region;
    FOR_EACH (read, uses_reads(&graph->uses, wide))
        is_own &= read->instruction->region == graph->site.region;
    if (!graph_is_movable(graph, wide) || !(is_own || backward)) {
        View copy = graph_temporary_like(graph, wide);
        EMIT(graph, copy, .x = wide, .out = copy);
        wide = copy;
    }
    return join(graph, (View[]){wide, narrow}, 2);
}

// Copying weights into a block never pays in decoding, and in prefilling only if they are dequantized anyway.
static bool reads_in_place(const Expander *expander, const Linear *linear) {
    const Graph *graph = expander->graph;
    bool is_packed = graph_parameter(graph, linear->projections.items->weight)->storage.codes.buffer;
    return graph->site.block == BLOCK_DECODE ||
           (graph->site.block == BLOCK_PREFILL && !is_packed && !expander->fp8);
}

static View emit_in_place(Expander *expander, BlockMatmul matmul, View narrow) {
    Graph *graph = expander->graph;
    View addend = matmul.addend, out = graph_temporary_like(graph, matmul.out);
    if (matmul.folded.count) {
        View b = graph_temporary(graph, graph->compute, shape_fixed(out.columns, narrow.columns));
        stage_adapters(graph, &matmul, b);
        addend = graph_temporary_like(graph, out);
        EMIT(graph, matmul, narrow, b, matmul.addend, addend, .transpose_b = 1, .alpha = 1);
    }
    FOR_EACH (part, graph_linear(graph, matmul.index)->projections) {
        View weight = operand_of(expander, part->weight);
        EMIT(graph, matmul, matmul.wide, weight,
             addend.buffer ? view_columns(addend, part->first, part->outputs) : (View){0},
             view_columns(out, part->first, part->outputs), .transpose_b = 1, .alpha = 1);
    }
    return out;
}

View emit_block_matmul(Expander *expander, BlockMatmul matmul, View narrow) {
    Graph *graph = expander->graph;
    if (reads_in_place(expander, graph_linear(graph, matmul.index)))
        return emit_in_place(expander, matmul, narrow);
    matmul.out = graph_temporary_like(graph, matmul.out);
    matmul.left = matmul.wide;
    if (matmul.folded.count)
        matmul.left = view_columns(beside(graph, matmul.wide, narrow, matmul.backward), 0,
                                   matmul.wide.columns + matmul.folded.columns);
    if (expander->fp8 && fp8_suits(graph, &matmul)) {
        emit_fp8_matmul(graph, &matmul, &expander->scales);
    } else {
        View blocks = emit_blocks(expander, &matmul);
        EMIT(graph, matmul, matmul.left, blocks, matmul.addend, matmul.out, .transpose_b = !matmul.backward,
             .alpha = 1);
    }
    return matmul.out;
}
