// Brings the trainer's log-probabilities close to those that the answers were drawn with.
//
// The two routines sum in different orders, so each rounding of a value soon falls differently in them. In
// bf16, most of the gap that this opens comes from the logits and the residual stream, which cost little to
// keep in fp32, since no matmul reads them.
#include "compiler/passes/passes.h"

// The op that scores sampled answers, if the step has one. FP8's own error is far above what is won here.
static const Instruction *find_scoring(const Pass *pass) {
    const Graph *graph = pass->graph;
    if (!pass->learning->sampling.wanted || pass->learning->fp8)
        return NULL;
    FOR_EACH (instruction, graph->program.instructions)
        if (instruction->op == OP_logprob && graph_region(graph, instruction)->kind == REGION_HEAD)
            return instruction;
    return NULL;
}

static bool is_wide(const Graph *graph, View view) {
    return graph_buffer(graph, view)->dtype == DTYPE_F32;
}

static bool mixes_types(const Instruction *norm) {
    return norm->op == OP_rmsnorm && !norm->rmsnorm.centered &&
           norm->rmsnorm.weight.columns == norm->rmsnorm.x.columns;
}

// Whether the input has the type of the instruction's result.
static bool passes_through(const Graph *graph, const Instruction *instruction, const View *input) {
    switch (instruction->op) {
    case OP_add:
    case OP_scale:
        return true;
    case OP_scale_rows:
    case OP_dropout:
    case OP_gather_rows:
        return input == instruction->operands && graph_is_temporary(graph, *input);
    case OP_linear:
        return input == &instruction->linear.addend;
    default:
        return false;
    }
}

static bool can_write_wide(const Graph *graph, const Instruction *instruction) {
    return passes_through(graph, instruction, instruction->operands) || instruction->op == OP_gather_rows ||
           (instruction->op == OP_linear && !instruction->linear.offsets.buffer) || mixes_types(instruction);
}

static View result_of(const Instruction *instruction) {
    return instruction->operands[op_operand_named(instruction->op, "out")];
}

// Gives the type fp32 to a value if its writer allows, and then to the terms that it is the sum of.
static void widen(Graph *graph, View value, bool *widened) {
    UseList writes = uses_writes(&graph->uses, value);
    if (!graph_is_temporary(graph, value) || is_wide(graph, value) || writes.count != 1 ||
        !can_write_wide(graph, writes.items->instruction))
        return;
    graph->program.buffers.items[value.buffer].dtype = DTYPE_F32;
    widened[value.buffer] = true;
    FOR_EACH_OPERAND (view, role, writes.items->instruction)
        if (role->read && passes_through(graph, writes.items->instruction, view))
            widen(graph, *view, widened);
}

static Dtype type_to_read(const Graph *graph, const Instruction *reader, const View *input,
                          const bool *widened) {
    Dtype own = graph_buffer(graph, *input)->dtype;
    if (passes_through(graph, reader, input) && widened[result_of(reader).buffer])
        return DTYPE_F32;
    bool takes_wide = reader->op == OP_logprob || (mixes_types(reader) && !is_wide(graph, result_of(reader)));
    return widened[input->buffer] && !takes_wide ? graph->compute : own;
}

static void convert_inputs(Graph *graph, Instruction *reader, const bool *widened) {
    FOR_EACH_OPERAND (view, role, reader) {
        Dtype type = type_to_read(graph, reader, view, widened);
        if (!role->read || type == graph_buffer(graph, *view)->dtype)
            continue;
        View converted = graph_temporary(graph, type, *view);
        graph_precede(graph, reader);
        EMIT(graph, copy, .x = *view, .out = converted);
        *view = converted;
    }
}

// The stream is what the last layer hands on.
void widen_stream(Pass *pass) {
    Graph *graph = pass->graph;
    const Instruction *scoring = find_scoring(pass);
    pass->idle = !scoring || graph->compute != DTYPE_BF16;
    if (pass->idle)
        return;
    bool *widened = allocate(graph->program.buffers.count, sizeof *widened);
    widen(graph, scoring->logprob.logits, widened);
    FOR_EACH (instruction, graph->program.instructions)
        FOR_EACH_OPERAND (view, role, instruction)
            if (instruction->block == BLOCK_FORWARD &&
                graph_region(graph, instruction)->kind == REGION_OUTPUT && graph_is_temporary(graph, *view) &&
                graph_region(graph, uses_writes(pass->uses, *view).items->instruction)->kind == REGION_LAYER)
                widen(graph, *view, widened);
    FOR_EACH (instruction, graph->program.instructions)
        if (instruction->block == BLOCK_FORWARD)
            convert_inputs(graph, instruction, widened);
    free(widened);
}

// decode_linear has no time to multiply levels and scales in fp32, so the step makes its weights as that
// does.
void match_weights(Pass *pass) {
    Graph *graph = pass->graph;
    pass->idle = true;
    if (!find_scoring(pass) || graph->compute == DTYPE_F32)
        return;
    FOR_EACH (instruction, graph->program.instructions)
        if (dequantizes_four_bits(instruction) &&
            !graph_is_temporary(graph, instruction->dequantize_nf4.codes))
            instruction->dequantize_nf4.round_factors = 1;
}
