// Plays the routines without running them, keeping a vector clock for each stream and, for each piece of an
// arena, who wrote and read it last. It shares no code or lifetimes with the pass that placed the buffers.
#include <string.h>

#include "runtime/exec/verify.h"

typedef struct {
    int64_t seen[STREAM_COUNT]; // the latest work of each stream that is known to be done
} Clock;

// The bytes between two neighbouring boundaries.
typedef struct {
    size_t owner; // a tenancy
    Stream writer;
    int64_t written_at, read_at[STREAM_COUNT];
} Cell;

// Of one slot of a buffer.
typedef struct {
    int32_t buffer;
    size_t first_cell, end_cell;
    const Instruction *first_use; // where a buffer that is not persistent starts its life
    int64_t micro_batch;          // whose data it holds, or -1
    bool intact;
} Tenancy;

typedef struct {
    const Program *program;
    LIST(int64_t) bounds; // where each cell starts
    Cell *cells;
    LIST(Tenancy) tenancies;
    size_t *first_tenancy;        // by buffer
    LIST(const Tenancy *) posted; // of the sends and receives that await an exchange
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

typedef struct {
    int64_t start, end;
} Extent;

static Extent extent_of(const Program *program, View view) {
    const Buffer *buffer = &program->buffers.items[view.buffer];
    int64_t start = position_of(program, buffer), unit = dtype_bytes(buffer->dtype);
    return (Extent){start + view.offset * unit, start + view_end(view) * unit};
}

// At each slot's ends, and around the parts of a buffer that are summed while others are still being written.
static void find_bounds(Rehearsal *rehearsal) {
    const Program *program = rehearsal->program;
    FOR_EACH (buffer, program->buffers)
        for (int32_t slot = 0; slot <= buffer->extra_slots + 1; slot++)
            LIST_PUSH(rehearsal->bounds, position_of(program, buffer) + slot * buffer_slot_bytes(buffer));
    FOR_EACH (instruction, program->instructions)
        if (instruction->op == OP_all_reduce) {
            LIST_PUSH(rehearsal->bounds, extent_of(program, instruction->all_reduce.x).start);
            LIST_PUSH(rehearsal->bounds, extent_of(program, instruction->all_reduce.x).end);
        }
    int64_t *bounds = rehearsal->bounds.items;
    if (!bounds)
        return;
    size_t distinct = 0;
    qsort(bounds, rehearsal->bounds.count, sizeof *bounds, compare_positions);
    FOR_EACH (bound, rehearsal->bounds)
        if (!distinct || *bound != bounds[distinct - 1])
            bounds[distinct++] = *bound;
    rehearsal->bounds.count = distinct;
}

static size_t cell_at(const Rehearsal *rehearsal, int64_t position) {
    const int64_t *bounds = rehearsal->bounds.items;
    return (const int64_t *)bsearch(&position, bounds, rehearsal->bounds.count, sizeof *bounds,
                                    compare_positions) -
           bounds;
}

static void divide_into_cells(Rehearsal *rehearsal) {
    const Program *program = rehearsal->program;
    find_bounds(rehearsal);
    rehearsal->cells = allocate(rehearsal->bounds.count, sizeof(Cell));
    rehearsal->first_tenancy = allocate(program->buffers.count, sizeof(size_t));
    for (int32_t number = 0; number < (int32_t)program->buffers.count; number++) {
        const Buffer *buffer = &program->buffers.items[number];
        int64_t start = position_of(program, buffer), bytes = buffer_slot_bytes(buffer);
        rehearsal->first_tenancy[number] = rehearsal->tenancies.count;
        for (int32_t slot = 0; slot <= buffer->extra_slots; slot++, start += bytes)
            LIST_PUSH(rehearsal->tenancies, (Tenancy){number, cell_at(rehearsal, start),
                                                      .end_cell = cell_at(rehearsal, start + bytes)});
    }
}

static Tenancy *tenancy_of(const Rehearsal *rehearsal, int32_t buffer, int64_t micro_batch) {
    int32_t slot = buffer_slot(&rehearsal->program->buffers.items[buffer], micro_batch);
    return &rehearsal->tenancies.items[rehearsal->first_tenancy[buffer] + slot];
}

static void learn(Clock *clock, const Clock *other) {
    for (Stream stream = 0; stream < STREAM_COUNT; stream++)
        clock->seen[stream] = MAX(clock->seen[stream], other->seen[stream]);
}

static bool require_not_posted(const Rehearsal *rehearsal, const Tenancy *tenancy, Error *error) {
    FOR_EACH (posted, rehearsal->posted)
        if ((*posted)->first_cell < tenancy->end_cell && tenancy->first_cell < (*posted)->end_cell)
            return FAIL(error, "buffer %d is still waiting for its exchange", (*posted)->buffer);
    return true;
}

// A temporary is used whole, and a persistent buffer only where the view lies.
static Range cells_under(const Rehearsal *rehearsal, const Tenancy *tenancy, View view) {
    Range cells = {tenancy->first_cell, tenancy->end_cell};
    if (!rehearsal->program->buffers.items[view.buffer].persistent)
        return cells;
    Extent extent = extent_of(rehearsal->program, view);
    while (rehearsal->bounds.items[cells.first + 1] <= extent.start)
        cells.first++;
    while (rehearsal->bounds.items[cells.end - 1] >= extent.end)
        cells.end--;
    return cells;
}

static bool touch(Rehearsal *rehearsal, const Tenancy *tenancy, View view, Stream stream, bool writing,
                  Error *error) {
    const int64_t *seen = rehearsal->streams[stream].seen;
    size_t self = tenancy - rehearsal->tenancies.items;
    Range cells = cells_under(rehearsal, tenancy, view);
    for (size_t i = cells.first; i < cells.end; i++) {
        Cell *cell = &rehearsal->cells[i];
        Tenancy *owner = &rehearsal->tenancies.items[cell->owner];
        bool ordered = cell->written_at <= seen[cell->writer];
        for (Stream reader = 0; writing && reader < STREAM_COUNT; reader++)
            ordered &= cell->read_at[reader] <= seen[reader];
        if (!ordered)
            return FAIL(error, "no event orders it after another stream's use of buffer %d", owner->buffer);
        if (!writing) {
            cell->read_at[stream] = seen[stream];
            continue;
        }
        if (cell->owner != self)
            owner->intact = false;
        *cell = (Cell){.owner = self, .writer = stream, .written_at = seen[stream]};
    }
    return require_not_posted(rehearsal, tenancy, error);
}

static bool require_intact(const Tenancy *tenancy, int64_t micro_batch, Error *error) {
    if (!tenancy->intact)
        return FAIL(error, "buffer %d was never written, or another buffer has overwritten it",
                    tenancy->buffer);
    return tenancy->micro_batch < 0 || tenancy->micro_batch == micro_batch ||
           FAIL(error, "buffer %d holds another micro-batch's data", tenancy->buffer);
}

static bool play_operands(Rehearsal *rehearsal, const Instruction *instruction, int64_t micro_batch,
                          Error *error) {
    FOR_EACH_OPERAND (view, role, instruction) {
        const Tenancy *tenancy = tenancy_of(rehearsal, view->buffer, micro_batch);
        if (role->read && !(require_intact(tenancy, micro_batch, error) &&
                            touch(rehearsal, tenancy, *view, instruction->stream, false, error)))
            return false;
    }
    FOR_EACH_OPERAND (view, role, instruction) {
        Tenancy *tenancy = tenancy_of(rehearsal, view->buffer, micro_batch);
        if (!role->written)
            continue;
        if (!tenancy->first_use)
            tenancy->first_use = instruction;
        if (tenancy->first_use == instruction) {
            tenancy->intact = true;
            tenancy->micro_batch =
                rehearsal->program->buffers.items[view->buffer].persistent ? -1 : micro_batch;
        }
        if (!touch(rehearsal, tenancy, *view, instruction->stream, true, error))
            return false;
    }
    // Again, since an output may have landed on one of this instruction's own operands.
    FOR_EACH_OPERAND (view, role, instruction) {
        const Tenancy *tenancy = tenancy_of(rehearsal, view->buffer, micro_batch);
        if (!require_intact(tenancy, micro_batch, error))
            return false;
        if (instruction->op == OP_send || instruction->op == OP_receive)
            LIST_PUSH(rehearsal->posted, tenancy);
    }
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
        else if (instruction->op == OP_exchange)
            rehearsal->posted.count = 0;
        else if (!play_operands(rehearsal, instruction, micro_batch, error))
            return fail_at_instruction(rehearsal->program, instruction, error);
    }
    return true;
}

static bool play_routine(Rehearsal *rehearsal, int32_t routine, int64_t micro_batches, Error *error) {
    const Program *program = rehearsal->program;
    const char *name = program->routines.items[routine].name;
    if (!program_walk(program, routine, micro_batches, play_block, rehearsal, error))
        return false;
    for (Stream stream = 0; stream < STREAM_COUNT; stream++) // the host waits for all of them
        for (Stream other = 0; other < STREAM_COUNT; other++)
            learn(&rehearsal->streams[stream], &rehearsal->streams[other]);
    FOR_EACH (tenancy, rehearsal->tenancies)
        if (!program->buffers.items[tenancy->buffer].persistent)
            tenancy->intact = false; // any routine may come next
        else if (tenancy->first_use && !tenancy->intact)
            return FAIL(error, "persistent buffer %d is overwritten in routine %s", tenancy->buffer, name);
    return !rehearsal->posted.count || FAIL(error, "routine %s ends before an exchange that is due", name);
}

static bool play(Rehearsal *rehearsal, Trigger when, int64_t micro_batches, Error *error) {
    const Program *program = rehearsal->program;
    for (int32_t routine = 0; routine < (int32_t)program->routines.count; routine++)
        if (program->routines.items[routine].when == when &&
            !play_routine(rehearsal, routine, micro_batches, error))
            return false;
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
        if (*binding->file && !tenancy_of(rehearsal, binding->view.buffer, 0)->intact)
            return FAIL(error, "tensor %s is saved but never written", binding->name);
    return true;
}

bool verify_placement(const Program *program, Error *error) {
    if (!check_bounds(program, error))
        return false;
    Rehearsal rehearsal = {
        .program = program,
        .events = allocate(program_event_count(program), sizeof(Clock)),
    };
    divide_into_cells(&rehearsal);
    int64_t steady = 2; // enough micro-batches for every block to run twice with all lags in flight
    FOR_EACH (call, program->calls)
        steady = MAX(steady, call->lag + 2);
    bool ok = play(&rehearsal, TRIGGER_LOAD, 0, error) && play(&rehearsal, TRIGGER_ONCE, steady, error) &&
              play(&rehearsal, TRIGGER_SAMPLING, steady, error) &&
              play(&rehearsal, TRIGGER_EVALUATION, steady, error) &&
              play(&rehearsal, TRIGGER_STEP, 1, error) && play(&rehearsal, TRIGGER_SAMPLING, 1, error) &&
              play(&rehearsal, TRIGGER_EVALUATION, 1, error) &&
              play(&rehearsal, TRIGGER_STEP, steady, error) && check_saved_tensors(&rehearsal, error);
    free(rehearsal.cells);
    free(rehearsal.bounds.items);
    free(rehearsal.tenancies.items);
    free(rehearsal.first_tenancy);
    free(rehearsal.posted.items);
    free(rehearsal.events);
    return ok;
}
