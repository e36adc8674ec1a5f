// Decoding has so few rows that reading the weights is all its cost. So a 4-bit linear layer becomes one
// decode_linear, which reads them as they are stored.
#include "compiler/passes/expand/operands.h"
#include "kernels/generation/linear.h"
#include "kernels/nf4.h"

static bool is_computed(const Graph *graph, View value) {
    return graph_buffer(graph, value)->dtype == graph->compute;
}

static bool suits(const Graph *graph, const linear_fields *op) {
    const Linear *linear = graph_linear(graph, op->index);
    Quantization first = graph_parameter(graph, linear->projections.items->weight)->quantization;
    FOR_EACH (projection, linear->projections) {
        const Parameter *weight = graph_parameter(graph, projection->weight);
        if (!weight->storage.codes.buffer || weight->quantization.format != first.format ||
            weight->quantization.double_quant != first.double_quant)
            return false;
    }
    return (first.format == FORMAT_NF4 || first.format == FORMAT_FP4) && !op->offsets.buffer &&
           op->x.columns % NF4_BLOCK == 0 && is_computed(graph, op->x);
}

// Takes in the norm or the gate that serves this layer alone.
static void absorb_writer(const Graph *graph, decode_linear_fields *op) {
    const Instruction *norm = uses_private_writer(&graph->uses, op->x, OP_rmsnorm),
                      *gate = uses_private_writer(&graph->uses, op->x, OP_gated);
    if (gate && views_equal(gate->gated.out, op->x)) {
        op->x = gate->gated.gate;
        op->up = gate->gated.up;
        op->function = gate->gated.function;
    } else if (norm && views_equal(norm->rmsnorm.out, op->x) && is_computed(graph, norm->rmsnorm.x) &&
               norm->rmsnorm.weight.columns == op->x.columns && !norm->rmsnorm.centered &&
               !norm->rmsnorm.shift.buffer) {
        op->x = norm->rmsnorm.x;
        op->norm = norm->rmsnorm.weight;
        op->eps = norm->rmsnorm.eps;
        op->plus_one = norm->rmsnorm.plus_one;
    }
}

static int64_t rank_of(const Graph *graph, const Linear *linear, const Projection *part) {
    int64_t rank = 0;
    FOR_EACH (term, linear->adapters)
        rank += &linear->projections.items[term->projection] == part ? a_of(graph, term)->value.rows : 0;
    return rank;
}

// A part's adapters one after another, and then zeros. B takes whatever of its scale `alpha` lacks.
static void stage_part(Graph *graph, const Linear *linear, const Projection *part, View a, View b,
                       double alpha) {
    int64_t first = 0;
    FOR_EACH (term, linear->adapters) {
        if (&linear->projections.items[term->projection] != part)
            continue;
        View own_b = graph_parameter(graph, term->b)->value, scaled = own_b;
        if (term->scale != alpha) {
            scaled = graph_temporary_like(graph, own_b);
            EMIT(graph, scale, .x = own_b, .out = scaled, .factor = term->scale / alpha);
        }
        EMIT(graph, pad, .x = a_of(graph, term)->value, .out = view_rows(a, first, own_b.columns));
        EMIT(graph, pad, .x = scaled, .out = view_columns(b, first, own_b.columns));
        first += own_b.columns;
    }
    if (first == a.rows)
        return;
    EMIT(graph, fill, .out = view_rows(a, first, a.rows - first));
    EMIT(graph, fill, .out = view_columns(b, first, a.rows - first));
}

static void give_adapters(Graph *graph, const Linear *linear, const Projection *parts, int64_t count,
                          decode_linear_fields *op) {
    int64_t rank = 0;
    for (int64_t i = 0; i < count; i++)
        rank = MAX(rank, round_up(rank_of(graph, linear, &parts[i]), MATMUL_ALIGNMENT));
    if (!rank)
        return;
    op->a = graph_temporary(graph, graph->compute, shape_fixed(count * rank, op->x.columns));
    op->b = graph_temporary(graph, graph->compute, shape_fixed(op->out.columns, rank));
    op->alpha = linear->adapters.items->scale != 0 ? linear->adapters.items->scale : 1;
    for (int64_t i = 0; i < count; i++)
        stage_part(graph, linear, &parts[i], view_rows(op->a, i * rank, rank),
                   view_rows(op->b, parts[i].first - parts->first, parts[i].outputs), op->alpha);
}

static void emit_parts(Graph *graph, const linear_fields *op, const Projection *parts, int64_t count) {
    const Linear *linear = graph_linear(graph, op->index);
    int64_t first = parts->first, columns = parts[count - 1].first + parts[count - 1].outputs - first;
    View biases = graph_parameter(graph, linear->projections.items->bias)->value;
    biases.stride = 0; // the other projections' follow it in its row
    Instruction instruction = {
        .op = OP_decode_linear,
        .decode_linear = {.x = op->x,
                          .bias = biases.buffer ? view_columns(biases, first, columns) : (View){0},
                          .addend = op->addend.buffer ? view_columns(op->addend, first, columns) : (View){0},
                          .out = view_columns(op->out, first, columns),
                          .fp4 = graph_parameter(graph, parts->weight)->quantization.format == FORMAT_FP4}};
    for (int64_t i = 0; i < count * QUANTIZED_PARTS; i++)
        instruction.operands[FIRST_PART_OPERAND + i] =
            graph_parameter(graph, parts[i / QUANTIZED_PARTS].weight)->storage.parts[i % QUANTIZED_PARTS];
    if (linear->projections.count <= MAX_PARTS)
        absorb_writer(graph, &instruction.decode_linear);
    give_adapters(graph, linear, parts, count, &instruction.decode_linear);
    graph_emit(graph, instruction);
}

void expand_decoding(Pass *pass) {
    Graph *graph = pass->graph;
    FOR_EACH (instruction, graph->program.instructions) {
        const linear_fields *op = &instruction->linear;
        if (instruction->op != OP_linear || instruction->block != BLOCK_DECODE || !suits(graph, op))
            continue;
        const Linear *linear = graph_linear(graph, op->index);
        graph_follow(graph, instruction);
        for (size_t i = 0; i < linear->projections.count; i += MAX_PARTS)
            emit_parts(graph, op, &linear->projections.items[i],
                       (int64_t)MIN(MAX_PARTS, linear->projections.count - i));
        graph_remove(instruction);
    }
    pass->idle = !graph->emitted.count;
}
