// A block matmul in FP8:
//
//   [x u] [W B]'    becomes    [split(u) x8] [split(B) W8]',  with a scale for each row of both factors
//
// Split columns keep bf16's precision (kernels/fp8.h), so the adapters still cost no pass over the result.
// They come first, since fast accumulation would cut off their small terms beside a large sum.
// FP8 matmuls take both factors by rows, so the input gradient's weights are staged transposed.
#include "kernels/fp8.h"
#include "compiler/graph/join.h"
#include "compiler/passes/expand/block.h"

// cuBLASLt wants rows of FP8 to be whole 16-byte vectors. Matmuls with other weights stay in bf16.
enum { FP8_ALIGNMENT = 16 };

// Just after a layer's weights are whole, none has long been sent to the host or to other ranks.
Fp8Scales fp8_begin(const Graph *graph) {
    Fp8Scales scales = {allocate(graph->linears.count, sizeof *scales.largest),
                        allocate(graph->regions.count, sizeof(int64_t))};
    FOR_EACH (instruction, graph->program.instructions)
        FOR_EACH_OPERAND (view, role, instruction)
            if (role->written && graph_buffer(graph, *view)->use == USE_WEIGHTS)
                scales.loaded_at[instruction->region] = instruction - graph->program.instructions.items;
    return scales;
}

bool fp8_suits(const Graph *graph, const BlockMatmul *matmul) {
    bool suits = graph->regions.items[graph->site.region].kind == REGION_LAYER && !matmul->routes;
    FOR_EACH (projection, graph_linear(graph, matmul->index)->projections) {
        View weight = graph_parameter(graph, projection->weight)->value;
        suits &= weight.rows % FP8_ALIGNMENT == 0 && weight.columns % FP8_ALIGNMENT == 0;
    }
    return suits;
}

// The scales, or the largest magnitudes, that go with one weight.
static View own_columns(const BlockMatmul *matmul, const Projection *projection, View row) {
    return matmul->backward ? row : view_columns(row, projection->first, projection->outputs);
}

static View frozen_largest(Graph *graph, const BlockMatmul *matmul, Fp8Scales *scales) {
    View *largest = &scales->largest[matmul->index][matmul->backward];
    if (largest->buffer)
        return *largest;
    Site site = enter_load(graph);
    graph->site.after = scales->loaded_at[site.region];
    *largest = graph_persistent(graph, DTYPE_F32, USE_WEIGHTS, shape_fixed(1, matmul->out.columns));
    emit_cleared(graph, *largest,
                 program_text(&graph->program, "%s.weight.largest_by_%s", site.module,
                              matmul->backward ? "input" : "output"));
    FOR_EACH (projection, graph_linear(graph, matmul->index)->projections) {
        View weight = emit_dense(graph, graph_parameter(graph, projection->weight));
        EMIT(graph, raise_largest, .x = weight, .transpose = matmul->backward,
             .largest = own_columns(matmul, projection, *largest));
    }
    graph->site = site;
    return *largest;
}

static void encode_weight(Graph *graph, const BlockMatmul *matmul, const Projection *projection, View codes,
                          View scales) {
    const Parameter *weight = graph_parameter(graph, projection->weight);
    const Storage *stored = &weight->storage;
    QuantFormat format = weight->quantization.format;
    View own = own_columns(matmul, projection, scales);
    View out = matmul->backward ? view_columns(codes, projection->first, projection->outputs)
                                : view_columns(view_rows(codes, projection->first, projection->outputs), 0,
                                               weight->value.columns);
    if (stored->codes.buffer && (format == FORMAT_NF4 || format == FORMAT_FP4)) {
        EMIT(graph, nf4_to_fp8, stored->codes, stored->scales, stored->group_scales, stored->offset, own, out,
             .fp4 = format == FORMAT_FP4, .transpose = matmul->backward);
    } else {
        View dense = emit_dense(graph, weight);
        EMIT(graph, encode_fp8, .x = dense, .scales = own, .out = out, .transpose = matmul->backward);
    }
}

void emit_fp8_matmul(Graph *graph, const BlockMatmul *matmul, Fp8Scales *scales) {
    int64_t split = matmul->folded.columns, outputs = matmul->out.columns;
    int64_t inner = matmul->wide.columns + FP8_SPLIT_COLUMNS * split;
    View largest = frozen_largest(graph, matmul, scales), adapters = {0}, split_codes = {0};
    View a = join_allocate(graph, DTYPE_U8, shape_with_columns(matmul->left, inner));
    View a_scales = graph_temporary(graph, DTYPE_F32, shape_with_columns(matmul->left, 1));
    EMIT(graph, quantize_fp8, matmul->left, a, a_scales, .split = split, .leading = 1);

    View b = join_allocate(graph, DTYPE_U8, shape_fixed(outputs, inner));
    View b_scales = graph_temporary_like(graph, largest);
    if (split) {
        adapters =
            graph_temporary(graph, graph->compute,
                            matmul->backward ? shape_fixed(split, outputs) : shape_fixed(outputs, split));
        split_codes = view_columns(b, 0, FP8_SPLIT_COLUMNS * split);
        stage_adapters(graph, matmul, adapters);
    }
    EMIT(graph, split_fp8, .largest = largest, .x = adapters, .scales = b_scales, .codes = split_codes,
         .transpose = matmul->backward);
    FOR_EACH (projection, graph_linear(graph, matmul->index)->projections)
        encode_weight(graph, matmul, projection,
                      view_columns(b, FP8_SPLIT_COLUMNS * split, matmul->wide.columns), b_scales);
    EMIT(graph, matmul_fp8, a, a_scales, b, b_scales, matmul->addend, matmul->out, .alpha = 1, .fast = 1);
}
