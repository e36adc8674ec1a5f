// Where the planner found memory to spare, a layer's weights are dequantized once, on loading. A block matmul
// has its adapters beside the weights going forward and under them going backward, so one matrix serves both.
#include "compiler/passes/passes.h"
#include "runtime/base/hash.h"

bool dequantizes_for_matmul(const Graph *graph, const Instruction *instruction) {
    if (!op_is(instruction->op, STAGES_WEIGHTS) || instruction->op == OP_pad ||
        instruction->block == BLOCK_LOAD)
        return false;
    bool does = true;
    FOR_EACH_OPERAND (view, role, instruction) {
        const Instruction *reader = role->written ? uses_reader(&graph->uses, *view, OP_matmul) : NULL;
        does &= role->written ? reader && reader->matmul.b.buffer == view->buffer
                              : !graph_is_temporary(graph, *view);
    }
    return does;
}

// The matrix that is kept for all the matmuls whose weights begin with the same codes.
typedef struct {
    int64_t rows, stride;
    uint64_t codes; // a hash of which ones they all are
    View home;
} Kept;

// Gives NULL unless the instruction is a matmul whose weights are to be kept.
static Kept *kept_for(const Pass *pass, const Instruction *instruction, Kept *by_codes) {
    if (instruction->op != OP_matmul || !indices_hold(&pass->choices->keeping_weights, instruction->layer))
        return NULL;
    Kept *kept = NULL;
    uint64_t codes = 0;
    FOR_EACH (write, uses_writes(pass->uses, instruction->matmul.b))
        if (dequantizes_for_matmul(pass->graph, write->instruction)) {
            int32_t buffer = write->instruction->operands[0].buffer;
            kept = kept ? kept : &by_codes[buffer];
            codes = hash_bytes(&buffer, sizeof buffer, codes);
        }
    if (kept && !kept->rows)
        kept->codes = codes;
    return kept && kept->codes == codes ? kept : NULL;
}

// Right after its codes are made, so that they live only briefly.
static void dequantize_on_loading(Graph *graph, const Instruction *instruction) {
    int64_t after = AT_START;
    FOR_EACH_OPERAND (view, role, instruction)
        FOR_EACH (write, uses_writes(&graph->uses, *view))
            after = role->read ? MAX(after, write->instruction - graph->program.instructions.items) : after;
    graph->site = (Site){BLOCK_LOAD, instruction->region, instruction->module, after};
    graph_emit(graph, *instruction);
}

static void release_unread(Graph *graph, const Instruction *removed) {
    FOR_EACH_OPERAND (view, role, removed) {
        bool is_read = role->written;
        FOR_EACH (read, uses_reads(&graph->uses, *view))
            is_read |= read->instruction->op != OP_COUNT && read->instruction->block != BLOCK_LOAD;
        graph->program.buffers.items[view->buffer].persistent &= is_read;
    }
}

static void move_home(Graph *graph, View staged, Kept *kept, Instructions *removed) {
    bool is_first = !kept->home.buffer;
    if (is_first)
        kept->home =
            graph_persistent(graph, graph->compute, USE_WEIGHTS, shape_fixed(kept->rows, kept->stride));
    FOR_EACH (write, uses_writes(&graph->uses, staged)) {
        if (!dequantizes_for_matmul(graph, write->instruction))
            continue;
        if (is_first)
            dequantize_on_loading(graph, write->instruction);
        LIST_PUSH(*removed, *write->instruction);
        graph_remove(write->instruction);
    }
    graph_relocate(graph, staged, view_corner(kept->home, staged));
}

void keep_weights(Pass *pass) {
    Graph *graph = pass->graph;
    pass->idle = !pass->choices->keeping_weights.count;
    if (pass->idle)
        return;
    Kept *by_codes = allocate(graph->program.buffers.count, sizeof *by_codes), *kept;
    Instructions removed = {0};
    FOR_EACH (instruction, graph->program.instructions)
        if ((kept = kept_for(pass, instruction, by_codes))) {
            View staged = graph_whole(graph, instruction->matmul.b);
            kept->rows = MAX(kept->rows, staged.rows);
            kept->stride = MAX(kept->stride, staged.stride);
        }
    FOR_EACH (instruction, graph->program.instructions)
        if ((kept = kept_for(pass, instruction, by_codes)))
            move_home(graph, graph_whole(graph, instruction->matmul.b), kept, &removed);
    FOR_EACH (instruction, removed)
        release_unread(graph, instruction);
    FREE_ALL(by_codes, removed.items);
}
