// Runs the head, and a layer's MLP, a few rows at a time, so that the logits and the widest activations never
// exist for the whole micro-batch.
//
// A run of instructions that all work by rows can be repeated for each chunk, with small copies of the
// buffers that never leave it.
#include "compiler/passes/passes.h"

typedef struct {
    Instruction *first, *end;
    Count count;  // whose rows are divided
    int64_t rows; // of a chunk
} Run;

bool works_by_rows(const Instruction *instruction) {
    FOR_EACH_OPERAND (view, role, instruction)
        if (view->count != COUNT_FIXED)
            return op_is(instruction->op, BY_ROWS);
    return OPS[instruction->op].has_kernel;
}

// A result that is summed over the rows must be a total, which each chunk adds into.
static bool extends(const Graph *graph, Run run, const Instruction *next) {
    bool counted = false, overwrites = false;
    FOR_EACH_OPERAND (view, role, next) {
        if (view->count != COUNT_FIXED && view->count != run.count)
            return false;
        counted |= view->count == run.count;
        overwrites |= role->written && view->count == COUNT_FIXED && graph_is_temporary(graph, *view);
    }
    return next->region == run.first->region && next->block == run.first->block && works_by_rows(next) &&
           !(counted && overwrites);
}

static bool is_within(UseList uses, Run run) {
    return !uses.count ||
           (uses.items[0].instruction >= run.first && uses.items[uses.count - 1].instruction < run.end);
}

static bool is_internal(const Pass *pass, Run run, View view) {
    return graph_is_temporary(pass->graph, view) && is_within(uses_writes(pass->uses, view), run) &&
           is_within(uses_reads(pass->uses, view), run);
}

// Each chunk stages its own weights, so that they live only briefly. The first alone does all else that no
// row enters into.
static bool runs_once(const Pass *pass, Run run, const Instruction *instruction) {
    FOR_EACH_OPERAND (view, role, instruction)
        if (view->count == run.count)
            return false;
    if (instruction->op == OP_copy && graph_buffer(pass->graph, instruction->copy.x)->use == USE_ADAPTERS)
        return true;
    FOR_EACH_OPERAND (view, role, instruction)
        if (role->written && is_internal(pass, run, *view))
            FOR_EACH (read, uses_reads(pass->uses, *view))
                if (read->instruction > instruction && !runs_once(pass, run, read->instruction))
                    return false;
    return true;
}

static bool holds_widest(const Pass *pass, Run run, bool inside) {
    for (const Instruction *instruction = run.first; instruction < run.end; instruction++)
        FOR_EACH_OPERAND (view, role, instruction)
            if (op_is(instruction->op, WIDEST) && (!inside || is_internal(pass, run, *view)))
                return true;
    return false;
}

static View chunk_of(Pass *pass, Run run, View view, int64_t first, int64_t rows, int32_t *copies) {
    View part = view.count == run.count ? view_rows(view, first, rows) : view;
    if (!is_internal(pass, run, view) || copies[view.buffer] == view.buffer)
        return part;
    if (!copies[view.buffer]) {
        View whole = graph_whole(pass->graph, view);
        whole.rows = view.count == run.count ? rows : whole.rows;
        copies[view.buffer] = graph_temporary_like(pass->graph, whole).buffer;
    }
    part.buffer = copies[view.buffer];
    part.offset = view.offset;
    return part;
}

static void emit_chunk(Pass *pass, Run run, int64_t first, int64_t rows, int32_t *copies) {
    Graph *graph = pass->graph;
    for (const Instruction *original = run.first; original < run.end; original++) {
        Instruction clone = *original;
        bool once = runs_once(pass, run, original);
        if (once && first > 0)
            continue;
        FOR_EACH_OPERAND (view, role, &clone) {
            if (once && role->written)
                copies[view->buffer] = view->buffer;
            *view = chunk_of(pass, run, *view, first, rows, copies);
        }
        graph_follow(graph, run.first);
        graph->site.module = original->module;
        graph_emit(graph, clone);
    }
    for (const Instruction *original = run.first; original < run.end; original++)
        FOR_EACH_OPERAND (view, role, original)
            copies[view->buffer] = copies[view->buffer] == view->buffer ? view->buffer : 0;
}

// A matmul may round otherwise with fewer rows, and the reference must have the forward block's very bits.
// So the copies of that block keep whole the regions that it keeps whole, which takes no more memory than it
// does.
static bool chooses_to_split(const Pass *pass, Run run, bool *kept_whole) {
    bool *whole = &kept_whole[run.first->region];
    if (*whole && run.first->block != BLOCK_FORWARD && graph_runs_forward(pass->graph, run.first->block))
        return false;
    bool gains = holds_widest(pass, run, true);
    *whole |= !gains && run.first->block == BLOCK_FORWARD && holds_widest(pass, run, false);
    return gains;
}

// Whether the next rows of its region are the targets', as after skip_rows, or the tokens'.
static Count count_from(const Instruction *first, const Instruction *end) {
    for (const Instruction *next = first; next < end && next->region == first->region; next++)
        FOR_EACH_OPERAND (view, role, next)
            if (view->count != COUNT_FIXED)
                return view->count == COUNT_TARGETS ? COUNT_TARGETS : COUNT_TOKENS;
    return COUNT_TOKENS;
}

static Run run_from(const Pass *pass, Instruction *first) {
    const Graph *graph = pass->graph;
    const Instruction *end = graph->program.instructions.items + graph->program.instructions.count;
    RegionKind kind = graph_region(graph, first)->kind;
    Run run = kind == REGION_HEAD ? (Run){first, first, COUNT_TARGETS, pass->choices->head_rows}
                                  : (Run){first, first, count_from(first, end), pass->choices->mlp_rows};
    if ((kind == REGION_HEAD || kind == REGION_LAYER) && first->block != BLOCK_LOAD &&
        !block_samples(first->block) && run.rows < graph->program.capacity[run.count])
        while (run.end < end && extends(graph, run, run.end))
            run.end++;
    return run;
}

void chunk_rows(Pass *pass) {
    Program *program = &pass->graph->program;
    int32_t *copies =
        allocate(program->buffers.count, sizeof *copies); // one that is its own serves all chunks
    bool *kept_whole = allocate(pass->graph->regions.count, sizeof *kept_whole);
    Instruction *next = program->instructions.items, *end = next + program->instructions.count;
    while (next < end) {
        Run run = run_from(pass, next);
        next = MAX(run.end, next + 1);
        if (!chooses_to_split(pass, run, kept_whole))
            continue;
        int64_t all = program->capacity[run.count];
        for (int64_t first = 0; first < all; first += run.rows)
            emit_chunk(pass, run, first, MIN(run.rows, all - first), copies);
        for (Instruction *original = run.first; original < run.end; original++)
            graph_remove(original);
    }
    pass->idle = !pass->graph->emitted.count;
    FREE_ALL(kept_whole, copies);
}
