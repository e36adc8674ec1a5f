// Lets a matmul read its 4-bit weights as they are stored, where that is faster than staging them. Only the
// adapters' blocks are still staged.
#include <math.h>

#include "compiler/passes/passes.h"
#include "kernels/parts.h"

// Gives the matmul without its factor, or no instruction unless the weights are whole parts in order.
static Instruction reading_codes(const Graph *graph, const matmul_fields *matmul) {
    Instruction fused = {
        .op = OP_matmul_nf4,
        .matmul_nf4 = {
            .a = matmul->a, .addend = matmul->addend, .out = matmul->out, .transpose = matmul->transpose_b}};
    int64_t parts = 0, rows = 0, columns = 0;
    bool suits = true;
    FOR_EACH (write, uses_writes(&graph->uses, matmul->b)) {
        const Instruction *writer = write->instruction;
        if (!dequantizes_four_bits(writer)) {
            suits &= writer->op == OP_pad || writer->op == OP_fill;
            continue;
        }
        bool is_fp4 = writer->op == OP_dequantize_fp4;
        View part = *write->view;
        if (parts == MAX_PARTS || writer->dequantize_nf4.round_factors ||
            !dequantizes_for_matmul(graph, writer))
            return (Instruction){.op = OP_COUNT};
        suits &=
            part.offset == rows * part.stride && part.rows % NF4_BLOCK == 0 && part.columns % NF4_BLOCK == 0;
        suits &= !parts || (part.columns == columns && is_fp4 == fused.matmul_nf4.fp4 &&
                            !writer->dequantize_nf4.offset.buffer == !fused.matmul_nf4.offset0.buffer);
        for (int i = 0; i < PART_OPERANDS; i++)
            fused.operands[FIRST_PART_OPERAND + parts * PART_OPERANDS + i] = writer->operands[i];
        fused.matmul_nf4.fp4 = is_fp4;
        parts++, rows += part.rows, columns = part.columns;
    }
    View b = matmul->b;
    fused.matmul_nf4.factor = matmul->transpose_b ? view_columns(b, columns, b.columns - columns)
                                                  : view_rows(b, rows, b.rows - rows);
    suits &= parts && (matmul->transpose_b ? rows == b.rows : columns == b.columns);
    return suits ? fused : (Instruction){.op = OP_COUNT};
}

// The kernel's clusters take tiles in waves. Power bounds an H100, so a wave with a few of them idle is no
// slower for its work. The last two are fits, against a plain matmul.
static const double TILE = 256, CLUSTERS = 66, BUSY_CLUSTERS = 64, FUSED_SLOWDOWN = 1.055,
                    DEQUANTIZING_ROWS = 265;
static const int64_t LEAST_INNER_COLUMNS = 512;

double fused_dequantizing_rows(const Graph *graph, const Instruction *instruction, CodeReading reading) {
    const matmul_fields *matmul = &instruction->matmul;
    bool is_staged = reading.rows && instruction->op == OP_matmul &&
                     graph_region(graph, instruction)->kind == REGION_LAYER &&
                     !block_samples(instruction->block) && matmul->a.count != COUNT_FIXED &&
                     !matmul->transpose_a && matmul->alpha == 1 && graph_is_temporary(graph, matmul->b) &&
                     matmul->b.offset == 0 && uses_reads(&graph->uses, matmul->b).count == 1 &&
                     graph_buffer(graph, matmul->out)->dtype == graph_buffer(graph, matmul->a)->dtype;
    if (!is_staged || reading_codes(graph, matmul).op == OP_COUNT)
        return -1;
    double rows = (double)reading.rows, across = ceil((double)matmul->out.columns / TILE);
    double tiles = (reading.idle_rows ? rows / TILE + 0.5 : ceil(rows / TILE)) * across;
    double waves = reading.idle_rows ? fmax(1, tiles / CLUSTERS + 0.5) : ceil(tiles / CLUSTERS);
    double added =
        FUSED_SLOWDOWN * fmax(tiles, waves * BUSY_CLUSTERS) * TILE * TILE / (double)matmul->out.columns -
        rows - (double)reading.idle_rows;
    bool gains = added < DEQUANTIZING_ROWS && matmul->a.count != COUNT_TARGETS &&
                 matmul->a.columns >= LEAST_INNER_COLUMNS && matmul->a.stride % MATMUL_ALIGNMENT == 0;
    return gains || reading.always ? fmax(added, 0) : -1;
}

// The factor was a part of `staged`, and gets a buffer of its own.
static View move_factor(Graph *graph, View staged, View factor) {
    if (!factor.rows || !factor.columns)
        return (View){0};
    int64_t stride = (factor.columns + MATMUL_ALIGNMENT - 1) / MATMUL_ALIGNMENT * MATMUL_ALIGNMENT;
    View home = view_corner(graph_temporary_like(graph, shape_with_columns(factor, stride)), factor);
    FOR_EACH (write, uses_writes(&graph->uses, staged)) {
        if (write->instruction->op == OP_COUNT)
            continue;
        int64_t offset = write->view->offset - factor.offset;
        *write->view = view_columns(view_rows(home, offset / factor.stride, write->view->rows),
                                    offset % factor.stride, write->view->columns);
    }
    return home;
}

// The reference must have the forward block's very bits, and DoRA's norms keep that block's weights staged.
static bool follows_staging(const Graph *graph, const Instruction *instruction, View codes) {
    bool staged = false;
    FOR_EACH (read, uses_reads(&graph->uses, codes))
        staged |= read->instruction->block == BLOCK_FORWARD && dequantizes_four_bits(read->instruction);
    return staged && instruction->block != BLOCK_FORWARD && graph_runs_forward(graph, instruction->block);
}

void fuse_dequantizing(Pass *pass) {
    Graph *graph = pass->graph;
    pass->idle = !pass->choices->code_reading.rows;
    if (pass->idle)
        return;
    FOR_EACH (instruction, graph->program.instructions) {
        if (fused_dequantizing_rows(graph, instruction, pass->choices->code_reading) < 0)
            continue;
        Instruction fused = reading_codes(graph, &instruction->matmul);
        if (follows_staging(graph, instruction, fused.matmul_nf4.codes0))
            continue;
        View staged = instruction->matmul.b;
        FOR_EACH (write, uses_writes(pass->uses, staged))
            if (dequantizes_four_bits(write->instruction))
                graph_remove(write->instruction);
        fused.matmul_nf4.factor = move_factor(graph, staged, fused.matmul_nf4.factor);
        graph_replace(instruction, fused);
    }
}
