// Runs a matmul whose staged weights are too large as two, so that only half of them exist at a time.
#include "compiler/passes/passes.h"

static int64_t first_row_of(View part) {
    return part.offset / part.stride;
}

// The row nearest to the middle that no writer's rows go across, or 0.
static int64_t cut_of(const Pass *pass, View weights) {
    UseList writes = uses_writes(pass->uses, weights);
    int64_t best = 0;
    FOR_EACH (write, writes) {
        if (!op_is(write->instruction->op, STAGES_WEIGHTS) && write->instruction->op != OP_fill)
            return 0;
        int64_t row = first_row_of(*write->view);
        bool clean = row % MATMUL_ALIGNMENT == 0 && 4 * row >= weights.rows && 4 * row <= 3 * weights.rows;
        FOR_EACH (other, writes)
            clean &=
                first_row_of(*other->view) >= row || first_row_of(*other->view) + other->view->rows <= row;
        if (clean && labs(2 * row - weights.rows) < labs(2 * best - weights.rows))
            best = row;
    }
    return best;
}

// Gives the writers of some rows a buffer of their own.
static View move_rows(const Pass *pass, View weights, int64_t first, int64_t rows) {
    int32_t buffer =
        graph_temporary_like(pass->graph, shape_with_columns(view_rows(weights, 0, rows), weights.stride))
            .buffer;
    FOR_EACH (write, uses_writes(pass->uses, weights)) {
        int64_t row = first_row_of(*write->view);
        if (write->view->buffer == weights.buffer && row >= first && row < first + rows) {
            write->view->buffer = buffer;
            write->view->offset -= first * weights.stride;
        }
    }
    weights.buffer = buffer;
    return view_rows(weights, 0, rows);
}

static void halve(const Pass *pass, Instruction *instruction, int64_t cut) {
    matmul_fields whole = instruction->matmul, halves[2] = {whole, whole};
    for (int i = 0; i < 2; i++) {
        int64_t first = i ? cut : 0, rows = i ? whole.b.rows - cut : cut;
        halves[i].b = move_rows(pass, whole.b, first, rows);
        if (whole.transpose_b) {
            halves[i].out = view_columns(whole.out, first, rows);
            halves[i].addend = whole.addend.buffer ? view_columns(whole.addend, first, rows) : whole.addend;
        } else {
            halves[i].a = view_columns(whole.a, first, rows);
        }
    }
    if (!whole.transpose_b)
        halves[0].out = halves[1].addend = graph_temporary_like(pass->graph, whole.out);
    instruction->matmul = halves[0];
    graph_follow(pass->graph, instruction);
    graph_emit(pass->graph, (Instruction){.op = OP_matmul, .matmul = halves[1]});
}

// 0 unless it is a matmul with weights of its own.
static int64_t staged_bytes(const Pass *pass, const Instruction *instruction) {
    View weights = instruction->matmul.b;
    bool is_staged = instruction->op == OP_matmul && !instruction->matmul.transpose_a &&
                     graph_is_temporary(pass->graph, weights) && weights.offset == 0 &&
                     weights.rows == graph_buffer(pass->graph, weights)->rows &&
                     uses_reads(pass->uses, weights).count == 1;
    return is_staged ? buffer_bytes(graph_buffer(pass->graph, weights)) : 0;
}

// Nothing is gained below half of the largest.
void halve_weights(Pass *pass) {
    int64_t most_bytes = pass->choices->most_staged_bytes;
    FOR_EACH (instruction, pass->graph->program.instructions)
        most_bytes = MAX(most_bytes, staged_bytes(pass, instruction) / 2);
    FOR_EACH (instruction, pass->graph->program.instructions) {
        int64_t cut = staged_bytes(pass, instruction) > most_bytes ? cut_of(pass, instruction->matmul.b) : 0;
        if (cut)
            halve(pass, instruction, cut);
    }
    pass->idle = !pass->graph->emitted.count;
}
