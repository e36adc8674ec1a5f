// Puts a gate at the end of the matmul that makes its inputs, so that a GPU need not read them again. The
// gate's results then exist beside the matmul's weights, so it is left out where that would raise the peak.
#include "compiler/passes/lives.h"
#include "compiler/passes/passes.h"

// All absent unless it is a gate whose results are floats alone.
static gated_narrow_fields gate_of(const Instruction *instruction) {
    gated_fields bare = instruction->gated;
    if (instruction->op == OP_gated && !bare.scales.buffer)
        return (gated_narrow_fields){bare.gate, bare.up, .out = bare.out, .function = bare.function};
    if (instruction->op == OP_gated_narrow && !instruction->gated_narrow.scales.buffer)
        return instruction->gated_narrow;
    return (gated_narrow_fields){0};
}

static bool makes_inputs(const Graph *graph, const Instruction *instruction, gated_narrow_fields gate) {
    matmul_fields matmul = instruction->matmul;
    int64_t half = gate.out.columns;
    return instruction->op == OP_matmul && !matmul.transpose_a && matmul.transpose_b &&
           !matmul.addend.buffer && matmul.alpha == 1 && matmul.out.columns == 2 * half &&
           views_equal(view_columns(matmul.out, 0, half), gate.gate) &&
           views_equal(view_columns(matmul.out, half, half), gate.up) &&
           graph_buffer(graph, matmul.a)->dtype == graph_buffer(graph, gate.out)->dtype;
}

static int64_t bytes_born_at(const Life *lives, View view, int64_t position) {
    return view.buffer && lives[view.buffer].first == position ? lives[view.buffer].bytes : 0;
}

void end_with_gates(Pass *pass) {
    Program *program = &pass->graph->program;
    pass->idle = true;
    // A reference that is scored once must have the forward block's very bits, whatever room each has.
    if (block_runs_at(program, BLOCK_REFERENCE, TRIGGER_ONCE))
        return;
    Life *lives = find_lives(program);
    int64_t *room_bytes = measure_room(program, lives, SPACE_DEVICE);
    for (int64_t i = 1; i < (int64_t)program->instructions.count; i++) {
        Instruction *second = &program->instructions.items[i], *first = second - 1;
        gated_narrow_fields gate = gate_of(second);
        if (!gate.out.buffer || first->block != second->block || !makes_inputs(pass->graph, first, gate))
            continue;
        int64_t added_bytes = bytes_born_at(lives, gate.out, i);
        added_bytes += gate.narrow.buffer == gate.out.buffer ? 0 : bytes_born_at(lives, gate.narrow, i);
        if (added_bytes > room_bytes[i - 1])
            continue;
        matmul_fields matmul = first->matmul;
        REPLACE(first, matmul_gated, matmul.a, matmul.b, gate.a, matmul.out, gate.out, gate.narrow,
                matmul.scratch, gate.function, gate.alpha);
        graph_remove(second);
        pass->idle = false;
    }
    free(room_bytes);
    free(lives);
}
