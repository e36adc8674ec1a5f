// Gives a gate the narrow matmuls that read its results, which spares reading a layer's widest values again.
#include "compiler/passes/passes.h"
#include "kernels/narrow.h"

static bool is_beside(const Instruction *gate, const Instruction *reader, Op op) {
    return reader->op == op && reader->block == gate->block && reader->region == gate->region;
}

static void fuse_forward(const Pass *pass, Instruction *instruction) {
    gated_fields gate = instruction->gated;
    FOR_EACH (read, uses_reads(pass->uses, gate.out)) {
        matmul_fields matmul = read->instruction->matmul;
        if (is_beside(instruction, read->instruction, OP_matmul) && views_equal(matmul.a, gate.out) &&
            !matmul.transpose_a && matmul.transpose_b && !matmul.addend.buffer &&
            matmul.b.count == COUNT_FIXED && matmul.b.rows <= MAX_GATED_RANK &&
            graph_buffer(pass->graph, matmul.out)->dtype == graph_buffer(pass->graph, gate.out)->dtype) {
            REPLACE(instruction, gated_narrow, gate.gate, gate.up, matmul.b, gate.out, matmul.out,
                    .function = gate.function, .alpha = matmul.alpha);
            graph_remove(read->instruction);
            return;
        }
    }
}

// Both, or an absent view unless the second follows the first.
static View side_by_side(View first, View second) {
    return views_equal(view_columns(first, first.columns, first.columns), second)
               ? shape_with_columns(first, 2 * first.columns)
               : (View){0};
}

static void take_b(const Pass *pass, const Instruction *instruction, gated_narrow_backward_fields *fused) {
    FOR_EACH (read, uses_reads(pass->uses, fused->dx)) {
        narrow_backward_fields narrow = read->instruction->narrow_backward;
        if (is_beside(instruction, read->instruction, OP_narrow_backward) &&
            views_equal(narrow.dy, fused->dx) && narrow.b.columns <= MAX_GATED_RANK) {
            fused->b = narrow.b, fused->narrow = narrow.narrow, fused->dnarrow = narrow.dnarrow,
            fused->db = narrow.db;
            fused->ends = narrow.ends, fused->alpha = narrow.alpha;
            graph_remove(read->instruction);
            return;
        }
    }
}

// Then nothing needs the gate's result, restored or saved.
static void take_a(const Pass *pass, gated_narrow_backward_fields *fused) {
    Graph *graph = pass->graph;
    Instruction *reader = fused->out.buffer ? uses_reader(pass->uses, fused->out, OP_matmul) : NULL;
    matmul_fields matmul = reader ? reader->matmul : (matmul_fields){0};
    if (!matmul.transpose_a || matmul.transpose_b || matmul.alpha != 1 ||
        !views_equal(matmul.b, fused->out) || matmul.out.buffer != graph->gradients.buffer ||
        !views_equal(matmul.addend, matmul.out) || matmul.a.columns > MAX_GATED_RANK)
        return;
    size_t kept = 0;
    FOR_EACH (value, graph->restored)
        if (value->again.buffer != fused->out.buffer)
            graph->restored.items[kept++] = *value;
    graph->restored.count = kept;
    fused->dnext = matmul.a, fused->da = matmul.out, fused->out = (View){0};
    graph_remove(reader);
}

static void fuse_backward(const Pass *pass, Instruction *instruction) {
    static const Numbers NO_ENDS = {0};
    gated_backward_fields gate = instruction->gated_backward;
    gated_narrow_backward_fields fused = {side_by_side(gate.gate, gate.up),   gate.dy,
                                          side_by_side(gate.dgate, gate.dup), gate.out,
                                          .function = gate.function,          .ends = &NO_ENDS};
    if (!fused.x.buffer || !fused.dx.buffer)
        return;
    take_b(pass, instruction, &fused);
    take_a(pass, &fused);
    if (fused.b.buffer || fused.da.buffer)
        graph_replace(instruction,
                      (Instruction){.op = OP_gated_narrow_backward, .gated_narrow_backward = fused});
}

void fuse_narrow(Pass *pass) {
    FOR_EACH (instruction, pass->graph->program.instructions)
        if (instruction->op == OP_gated)
            fuse_forward(pass, instruction);
        else if (instruction->op == OP_gated_backward)
            fuse_backward(pass, instruction);
}
