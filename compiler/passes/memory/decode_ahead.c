// Prepares each matmul's weights on a stream of their own, beside the work that follows the matmul before.
// A matmul fills the GPU, so nothing is gained by starting sooner. The start is put off where the weights
// would raise the peak of memory.
#include "compiler/passes/lives.h"
#include "compiler/passes/overlap.h"

// The preparations since the last matmul.
typedef struct {
    Mover mover;
    const Life *lives;
    const int64_t *room_bytes;     // by position
    int64_t *written_at, *used_at; // by buffer: the last positions on the compute stream
    LIST(Instruction *) pending;
    int64_t start; // they must follow this position
} Stager;

static int64_t position_of(const Stager *stager, const Instruction *instruction) {
    return instruction - stager->mover.instructions;
}

static bool must_wait(const Stager *stager, const Instruction *instruction) {
    FOR_EACH (preparation, stager->pending)
        FOR_EACH_OPERAND (prepared, prepared_role, *preparation)
            FOR_EACH_OPERAND (view, role, instruction)
                if (view->buffer == prepared->buffer && (role->written || prepared_role->written))
                    return true;
    return false;
}

static int64_t added_bytes_at(const Stager *stager, const Indices *buffers, int64_t position) {
    int64_t bytes = 0;
    FOR_EACH (buffer, *buffers) {
        const Life *life = &stager->lives[*buffer];
        bytes += position < life->first || position > life->last ? life->bytes : 0;
    }
    return bytes;
}

static int64_t start_within_memory(const Stager *stager, int64_t deadline) {
    Indices buffers = {0};
    FOR_EACH (preparation, stager->pending)
        FOR_EACH_OPERAND (view, role, *preparation)
            if (!indices_hold(&buffers, view->buffer))
                LIST_PUSH(buffers, view->buffer);
    int64_t start = deadline;
    while (start > stager->start && added_bytes_at(stager, &buffers, start) <= stager->room_bytes[start])
        start--;
    free(buffers.items);
    return start;
}

// The events cost about a launch, which an adapter's few copies alone would not repay.
static bool is_worth_moving(const Stager *stager, int64_t start, int64_t deadline) {
    int64_t beside = deadline - start;
    bool dequantizes = false;
    FOR_EACH (preparation, stager->pending) {
        beside -= position_of(stager, *preparation) > start;
        dequantizes |= (*preparation)->op != OP_pad;
    }
    return dequantizes && beside > 0;
}

// One pair of events serves all, since each move is awaited before the next starts.
static void move_pending(Stager *stager, int64_t deadline) {
    int64_t start = start_within_memory(stager, deadline);
    if (is_worth_moving(stager, start, deadline)) {
        Mover mover = stager->mover;
        Instructions work = {0};
        FOR_EACH (preparation, stager->pending) {
            LIST_PUSH(work, **preparation);
            graph_remove(*preparation);
        }
        overlap(&mover, STREAM_DEQUANTIZE, work.items, work.count, start, deadline);
        free(work.items);
    }
    stager->pending.count = 0;
}

static void visit(Stager *stager, Instruction *instruction) {
    int64_t position = position_of(stager, instruction);
    if (instruction->stream != STREAM_COMPUTE)
        return;
    if (op_is(instruction->op, STAGES_WEIGHTS) && instruction->operands[0].count == COUNT_FIXED) {
        LIST_PUSH(stager->pending, instruction);
        FOR_EACH_OPERAND (view, role, instruction)
            stager->start =
                MAX(stager->start, (role->written ? stager->used_at : stager->written_at)[view->buffer]);
        return;
    }
    if (must_wait(stager, instruction)) {
        move_pending(stager, position - 1);
        stager->start = position;
    }
    FOR_EACH_OPERAND (view, role, instruction) {
        stager->used_at[view->buffer] = position;
        if (role->written)
            stager->written_at[view->buffer] = position;
    }
}

// While copies keep the link to the host busy, the events cost more than they save.
static bool has_transfers(const Mover *mover, int64_t position) {
    Range layer = layer_around(mover, position);
    for (size_t i = layer.first; i < layer.end; i++)
        if (mover->instructions[i].op == OP_transfer)
            return true;
    return false;
}

void decode_ahead(Pass *pass) {
    const Program *program = &pass->graph->program;
    pass->idle = !pass->choices->decode_ahead;
    if (pass->idle)
        return;
    Life *lives = find_lives(program);
    int64_t *room_bytes = measure_room(program, lives, SPACE_DEVICE);
    Stager stager = {mover_for(pass->graph), lives, room_bytes,
                     .written_at = allocate(program->buffers.count, sizeof(int64_t)),
                     .used_at = allocate(program->buffers.count, sizeof(int64_t))};
    bool moves = false;
    for (size_t i = program_block(program, BLOCK_FORWARD).first; i < program->instructions.count; i++) {
        Instruction *instruction = &program->instructions.items[i];
        bool opens_block = instruction->block != instruction[-1].block;
        if (opens_block || instruction->layer != instruction[-1].layer) {
            stager.pending.count = 0;
            stager.start = (int64_t)i - !opens_block;
            bool has_many_rows = !block_samples(instruction->block) || instruction->block == BLOCK_PREFILL;
            moves =
                instruction->layer != NO_LAYER && has_many_rows && !has_transfers(&stager.mover, (int64_t)i);
        }
        if (moves)
            visit(&stager, instruction);
    }
    free(stager.pending.items);
    free(stager.written_at);
    free(stager.used_at);
    free(room_bytes);
    free(lives);
}
