// Adds the memory that is no value of the graph: the kernels' scratch, and the pinned staging ring.
#include "compiler/passes/lives.h"
#include "compiler/passes/passes.h"

static View add_persistent_bytes(Graph *graph, const char *name, int64_t bytes) {
    View view = graph_persistent(graph, DTYPE_U8, USE_SCRATCH, shape_fixed(1, bytes));
    graph_bind(graph, name, "", view);
    return view;
}

static ScratchNeed need_of(const Program *program, const Instruction *instruction) {
    Arguments args;
    instruction_bind(program, instruction, program->capacity, NULL, &args);
    return op_scratch(instruction->op, &args);
}

// NULL if the op takes none.
static View *scratch_of(Instruction *instruction) {
    int last = OPS[instruction->op].operand_count - 1;
    return last >= 0 && OPS[instruction->op].operands[last].scratch ? &instruction->operands[last] : NULL;
}

// A GPU's kernels share one workspace. One that needs more gets a temporary of its own.
static void give_scratch(Graph *graph, const Choices *choices) {
    View workspace =
        choices->gpu ? add_persistent_bytes(graph, "workspace", choices->workspace_bytes) : (View){0};
    FOR_EACH (instruction, graph->program.instructions) {
        View *scratch = scratch_of(instruction);
        if (!scratch || !(choices->gpu || op_is(instruction->op, CPU_SCRATCH)))
            continue;
        ScratchNeed need = need_of(&graph->program, instruction);
        if (need.useful_bytes)
            *scratch = need.least_bytes <= workspace.columns
                           ? workspace
                           : graph_temporary(graph, DTYPE_U8, shape_fixed(1, need.least_bytes));
    }
}

void add_scratch(Pass *pass) {
    Program *program = &pass->graph->program;
    pass->idle = true; // no later pass asks who uses scratch
    program->staging = add_persistent_bytes(pass->graph, "staging", pass->choices->staging_bytes).buffer;
    program->buffers.items[program->staging].space = SPACE_PINNED;
    give_scratch(pass->graph, pass->choices);
}

static int by_offset(const void *a, const void *b) {
    const Life *left = a, *right = b;
    return (left->offset_bytes > right->offset_bytes) - (left->offset_bytes < right->offset_bytes);
}

// The lowest offset with `bytes` that no buffer but `own` uses at this position. It may lie past the arena's
// end.
static int64_t find_gap(const Program *program, const Life *lives, size_t count, int64_t position,
                        int32_t own, int64_t bytes) {
    int64_t offset_bytes = 0;
    for (const Life *life = lives; life < lives + count && life->offset_bytes < offset_bytes + bytes;
         life++) {
        const Buffer *buffer = &program->buffers.items[life->buffer];
        if (buffer->space == SPACE_DEVICE && life->first <= position && position <= life->last &&
            (buffer->persistent || life->buffer != own))
            offset_bytes = life->offset_bytes + life->bytes;
    }
    return offset_bytes;
}

// A kernel that is faster with more scratch gets it wherever the placed buffers leave a gap, so at no cost.
void widen_scratch(Pass *pass) {
    Program *program = &pass->graph->program;
    pass->idle = true;
    if (!pass->choices->gpu)
        return;
    size_t count = program->buffers.count;
    Life *lives = find_lives(program);
    int64_t *room_bytes = measure_room(program, lives, SPACE_DEVICE);
    for (size_t i = 0; i < count; i++)
        lives[i].offset_bytes = program->buffers.items[i].offset_bytes;
    qsort(lives + 1, count - 1, sizeof *lives, by_offset);
    FOR_EACH (instruction, program->instructions) {
        View *scratch = scratch_of(instruction);
        if (!scratch || !scratch->buffer || instruction->stream != STREAM_COMPUTE)
            continue;
        int64_t position = instruction - program->instructions.items;
        int64_t bytes = round_up(need_of(program, instruction).useful_bytes, BUFFER_ALIGNMENT);
        if (bytes <= round_up(scratch->columns, BUFFER_ALIGNMENT) || bytes > room_bytes[position])
            continue;
        int64_t offset_bytes = find_gap(program, lives + 1, count - 1, position, scratch->buffer, bytes);
        if (offset_bytes + bytes > program->arena_bytes[SPACE_DEVICE])
            continue;
        if (graph_buffer(pass->graph, *scratch)->persistent)
            *scratch = graph_temporary(pass->graph, DTYPE_U8, shape_fixed(1, bytes));
        Buffer *buffer = &program->buffers.items[scratch->buffer];
        buffer->columns = scratch->columns = scratch->stride = bytes;
        buffer->offset_bytes = offset_bytes;
    }
    free(room_bytes);
    free(lives);
}
