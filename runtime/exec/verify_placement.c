// Plays the routines without running them, keeping a vector clock for each stream and, for each piece of an
// arena, who wrote and read it last. It shares no code or lifetimes with the pass that placed the buffers.
#include <string.h>

#include "runtime/exec/verify.h"

typedef struct {
    int64_t seen[STREAM_COUNT]; // the latest work of each stream that is known to be done
} Clock;

// The bytes between two neighbouring buffer boundaries.
typedef struct {
    int32_t owner;
    Stream writer;
    int64_t written_at, read_at[STREAM_COUNT];
} Cell;

typedef struct {
    size_t first_cell, end_cell;
    const Instruction *first_use; // where a buffer that is not lasting starts its life
    int64_t micro_batch;          // whose data it holds, or -1
    bool intact;
} Tenancy;

typedef struct {
    const Program *program;
    Cell *cells;
    Tenancy *buffers;
    Clock streams[STREAM_COUNT], *events;
} Rehearsal;

static int compare_positions(const void *a, const void *b) {
    int64_t left = *(const int64_t *)a, right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

// The arenas are laid end to end on one line.
static int64_t position_of(const Program *program, const Buffer *buffer) {
    int64_t position = buffer->offset_bytes;
    for (Space space = 0; space < buffer->space; space++)
        position += program->arena_bytes[space];
    return position;
}

static void divide_into_cells(Rehearsal *rehearsal) {
    const Program *program = rehearsal->program;
    size_t count = program->buffers.count, distinct = 0;
    int64_t *bounds = allocate(2 * count, sizeof *bounds);
    for (size_t i = 0; i < count; i++) {
        bounds[2 * i] = position_of(program, &program->buffers.items[i]);
        bounds[2 * i + 1] = bounds[2 * i] + buffer_bytes(&program->buffers.items[i]);
    }
    qsort(bounds, 2 * count, sizeof *bounds, compare_positions);
    for (size_t i = 0; i < 2 * count; i++)
        if (!distinct || bounds[i] != bounds[distinct - 1])
            bounds[distinct++] = bounds[i];
    for (size_t i = 0; i < count; i++) {
        int64_t start = position_of(program, &program->buffers.items[i]);
        int64_t end = start + buffer_bytes(&program->buffers.items[i]);
        const int64_t *first = bsearch(&start, bounds, distinct, sizeof *bounds, compare_positions);
        const int64_t *last = bsearch(&end, bounds, distinct, sizeof *bounds, compare_positions);
        rehearsal->buffers[i] = (Tenancy){.first_cell = first - bounds, .end_cell = last - bounds};
    }
    rehearsal->cells = allocate(distinct, sizeof(Cell));
    free(bounds);
}

static void learn(Clock *clock, const Clock *other) {
    for (Stream stream = 0; stream < STREAM_COUNT; stream++)
        clock->seen[stream] = MAX(clock->seen[stream], other->seen[stream]);
}

static bool touch(Rehearsal *rehearsal, int32_t buffer, Stream stream, bool writing, Error *error) {
    const Tenancy *tenancy = &rehearsal->buffers[buffer];
    const int64_t *seen = rehearsal->streams[stream].seen;
    for (size_t i = tenancy->first_cell; i < tenancy->end_cell; i++) {
        Cell *cell = &rehearsal->cells[i];
        bool ordered = cell->written_at <= seen[cell->writer];
        for (Stream reader = 0; writing && reader < STREAM_COUNT; reader++)
            ordered &= cell->read_at[reader] <= seen[reader];
        if (!ordered)
            return FAIL(error, "no event orders it after another stream's use of buffer %d", cell->owner);
        if (!writing) {
            cell->read_at[stream] = seen[stream];
            continue;
        }
        if (cell->owner != buffer)
            rehearsal->buffers[cell->owner].intact = false;
        *cell = (Cell){.owner = buffer, .writer = stream, .written_at = seen[stream]};
    }
    return true;
}

static bool require_intact(const Rehearsal *rehearsal, int32_t buffer, int64_t micro_batch, Error *error) {
    const Tenancy *tenancy = &rehearsal->buffers[buffer];
    if (!tenancy->intact)
        return FAIL(error, "buffer %d was never written, or another buffer has overwritten it", buffer);
    return tenancy->micro_batch < 0 || tenancy->micro_batch == micro_batch ||
           FAIL(error, "buffer %d holds another micro-batch's data", buffer);
}

static bool play_operands(Rehearsal *rehearsal, const Instruction *instruction, int64_t micro_batch,
                          Error *error) {
    FOR_EACH_OPERAND (view, role, instruction)
        if (role->read && !(require_intact(rehearsal, view->buffer, micro_batch, error) &&
                            touch(rehearsal, view->buffer, instruction->stream, false, error)))
            return false;
    FOR_EACH_OPERAND (view, role, instruction) {
        Tenancy *tenancy = &rehearsal->buffers[view->buffer];
        if (!role->written)
            continue;
        if (!tenancy->first_use)
            tenancy->first_use = instruction;
        if (tenancy->first_use == instruction) {
            tenancy->intact = true;
            tenancy->micro_batch = rehearsal->program->buffers.items[view->buffer].lasting ? -1 : micro_batch;
        }
        if (!touch(rehearsal, view->buffer, instruction->stream, true, error))
            return false;
    }
    // Again, since an output may have landed on one of this instruction's own operands.
    FOR_EACH_OPERAND (view, role, instruction)
        if (!require_intact(rehearsal, view->buffer, micro_batch, error))
            return false;
    return true;
}

static bool play_block(void *context, int32_t block, int64_t micro_batch, Error *error) {
    Rehearsal *rehearsal = context;
    Range range = program_block(rehearsal->program, block);
    for (size_t i = range.first; i < range.end; i++) {
        const Instruction *instruction = &rehearsal->program->instructions.items[i];
        Clock *clock = &rehearsal->streams[instruction->stream];
        clock->seen[instruction->stream]++;
        if (instruction->op == OP_record)
            rehearsal->events[instruction->record.event] = *clock;
        else if (instruction->op == OP_wait)
            learn(clock, &rehearsal->events[instruction->wait.event]);
        else if (!play_operands(rehearsal, instruction, micro_batch, error))
            return fail_at_instruction(rehearsal->program, instruction, error);
    }
    return true;
}

static bool play_routine(Rehearsal *rehearsal, Routine routine, int64_t micro_batches, Error *error) {
    const Program *program = rehearsal->program;
    if (!program_walk(program, routine, micro_batches, play_block, rehearsal, error))
        return false;
    for (Stream stream = 0; stream < STREAM_COUNT; stream++) // the host waits for all of them
        for (Stream other = 0; other < STREAM_COUNT; other++)
            learn(&rehearsal->streams[stream], &rehearsal->streams[other]);
    for (size_t i = 1; i < program->buffers.count; i++)
        if (program->buffers.items[i].lasting && rehearsal->buffers[i].first_use &&
            !rehearsal->buffers[i].intact)
            return FAIL(error, "lasting buffer %zu is overwritten in routine %s", i, ROUTINE_NAMES[routine]);
    return true;
}

static bool check_bounds(const Program *program, Error *error) {
    const Buffer *staging = &program->buffers.items[program->staging];
    if (staging->space != SPACE_PINNED || staging->dtype != DTYPE_U8 ||
        buffer_bytes(staging) < MIN_STAGING_BYTES)
        return FAIL(error, "the staging buffer is not pinned, or is too small");
    FOR_EACH (buffer, program->buffers) {
        int64_t end = buffer->offset_bytes + buffer_bytes(buffer);
        ptrdiff_t number = buffer - program->buffers.items;
        if (end > program->arena_bytes[buffer->space])
            return FAIL(error, "buffer %td reaches outside its arena", number);
        if (buffer != staging && buffer->space == SPACE_PINNED && end > staging->offset_bytes &&
            buffer->offset_bytes < staging->offset_bytes + buffer_bytes(staging))
            return FAIL(error, "buffer %td overlaps the staging buffer", number);
    }
    return true;
}

static bool check_saved_tensors(const Rehearsal *rehearsal, Error *error) {
    FOR_EACH (binding, rehearsal->program->bindings)
        if (*binding->file && !rehearsal->buffers[binding->view.buffer].intact)
            return FAIL(error, "tensor %s is saved but never written", binding->name);
    return true;
}

bool verify_placement(const Program *program, Error *error) {
    if (!check_bounds(program, error))
        return false;
    Rehearsal rehearsal = {
        .program = program,
        .buffers = allocate(program->buffers.count, sizeof(Tenancy)),
        .events = allocate(program_event_count(program), sizeof(Clock)),
    };
    divide_into_cells(&rehearsal);
    int64_t steady = 2; // enough micro-batches for every block to run twice with all lags in flight
    FOR_EACH (call, program->calls)
        steady = MAX(steady, call->lag + 2);
    bool ok = play_routine(&rehearsal, ROUTINE_LOAD, 0, error) &&
              play_routine(&rehearsal, ROUTINE_EVALUATE, steady, error) &&
              play_routine(&rehearsal, ROUTINE_STEP, 1, error) &&
              play_routine(&rehearsal, ROUTINE_EVALUATE, 1, error) &&
              play_routine(&rehearsal, ROUTINE_STEP, steady, error) && check_saved_tensors(&rehearsal, error);
    free(rehearsal.cells);
    free(rehearsal.buffers);
    free(rehearsal.events);
    return ok;
}
