// Writes an output over an input that nothing reads again, where ops.def allows it. This ends SSA form, so
// no later pass may reorder instructions.
#include "compiler/passes/passes.h"

static bool is_last_read(const Pass *pass, const Instruction *instruction, const View *input) {
    FOR_EACH (read, uses_reads(pass->uses, *input))
        if (read->view != input && read->instruction >= instruction && views_overlap(*read->view, *input))
            return false;
    return true;
}

static const Instruction *last_reader(const Pass *pass, View value) {
    UseList reads = uses_reads(pass->uses, value);
    return reads.count ? reads.items[reads.count - 1].instruction : pass->graph->program.instructions.items;
}

static const Instruction *first_writer(const Pass *pass, View value) {
    return uses_writes(pass->uses, value).items[0].instruction;
}

// Moving a value into a larger buffer must not make that buffer live any longer.
static void reuse(Pass *pass, View input, View output) {
    Graph *graph = pass->graph;
    View home = graph_resolve(graph, input);
    bool same_size = buffer_bytes(graph_buffer(graph, home)) == buffer_bytes(graph_buffer(graph, output));
    if (graph_is_movable(graph, output) &&
        (same_size || last_reader(pass, output) <= last_reader(pass, input)))
        graph_relocate(graph, output, home);
    else if (graph_is_movable(graph, input) && first_writer(pass, output) <= first_writer(pass, input))
        graph_relocate(graph, input, output);
}

void reuse_inputs(Pass *pass) {
    Graph *graph = pass->graph;
    FOR_EACH (instruction, graph->program.instructions)
        FOR_EACH_OPERAND (output, role, instruction) {
            const View *input = instruction_input_under(instruction, role);
            if (input && input->stride && graph_is_temporary(graph, *input) &&
                graph_is_temporary(graph, *output) && is_last_read(pass, instruction, input))
                reuse(pass, *input, *output);
        }
}
