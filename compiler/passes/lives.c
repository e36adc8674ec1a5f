#include "compiler/passes/lives.h"

#include <string.h>

// From the first instruction of the routine's loop to its last.
static Range loop_of(const Program *program, int32_t routine) {
    Range loop = {SIZE_MAX, 0};
    FOR_EACH (call, program->calls)
        if (call->routine == routine && call->phase == PHASE_LOOP) {
            Range block = program_block(program, call->block);
            loop = (Range){MIN(loop.first, block.first), MAX(loop.end, block.end)};
        }
    return loop;
}

// A later tick needs what has slots, and what was written before the loop.
static void extend_over_loop(const Program *program, Range loop, Life *lives) {
    int64_t first = (int64_t)loop.first, last = (int64_t)loop.end - 1;
    for (size_t i = 0; i < program->buffers.count; i++) {
        if (lives[i].last < first || lives[i].last > last)
            continue;
        if (program->buffers.items[i].extra_slots || lives[i].first < first) {
            lives[i].first = MIN(lives[i].first, first);
            lives[i].last = last;
        }
    }
}

// Work on another stream may start once its event is recorded, so it meets any compute that is listed
// between.
static void extend_to_starts(const Program *program, int32_t events, Life *lives) {
    const Instruction *instructions = program->instructions.items;
    int64_t *recorded_at = allocate(events, sizeof *recorded_at), started_at[STREAM_COUNT] = {0};
    for (int64_t i = 0; i < (int64_t)program->instructions.count; i++) {
        const Instruction *instruction = &instructions[i];
        int64_t *start = &started_at[instruction->stream];
        if (instruction->op == OP_record)
            recorded_at[instruction->record.event] = i;
        else if (instruction->op == OP_wait)
            *start = recorded_at[instruction->wait.event] + 1;
        if (instruction->stream == STREAM_COMPUTE)
            continue;
        while (*start < i && instructions[*start].stream != STREAM_COMPUTE)
            ++*start;
        FOR_EACH_OPERAND (view, role, instruction)
            lives[view->buffer].first = MIN(lives[view->buffer].first, *start);
    }
    free(recorded_at);
}

Life *find_lives(const Program *program) {
    int64_t end = (int64_t)program->instructions.count;
    Life *lives = allocate(program->buffers.count, sizeof *lives);
    for (size_t i = 0; i < program->buffers.count; i++) {
        const Buffer *buffer = &program->buffers.items[i];
        lives[i] = (Life){(int32_t)i, buffer->persistent ? 0 : end, buffer->persistent ? end : 0,
                          buffer_bytes(buffer), 0};
    }
    // Going backward, a wait is met before the record that it waits for, and that before the work it follows.
    int32_t events = program_event_count(program);
    bool has_streams = false;
    int64_t *awaited_at = allocate(events, sizeof *awaited_at), joined_at[STREAM_COUNT] = {0};
    for (int64_t i = end; i-- > 0;) {
        const Instruction *instruction = &program->instructions.items[i];
        if (instruction->op == OP_wait)
            awaited_at[instruction->wait.event] = i;
        else if (instruction->op == OP_record)
            joined_at[instruction->stream] = awaited_at[instruction->record.event];
        has_streams |= instruction->stream != STREAM_COMPUTE;
        int64_t done = instruction->stream == STREAM_COMPUTE ? i : joined_at[instruction->stream];
        FOR_EACH_OPERAND (view, role, instruction) {
            lives[view->buffer].first = MIN(lives[view->buffer].first, i);
            lives[view->buffer].last = MAX(lives[view->buffer].last, done);
        }
    }
    free(awaited_at);
    if (has_streams)
        extend_to_starts(program, events, lives);
    for (int32_t routine = 0; routine < (int32_t)program->routines.count; routine++)
        extend_over_loop(program, loop_of(program, routine), lives);
    return lives;
}

// The bytes that are live at each instruction, and at the end. `fullest` is the first with the most.
static int64_t *measure_live(const Program *program, const Life *lives, Space space, int64_t *fullest) {
    int64_t end = (int64_t)program->instructions.count, *bytes = allocate(end + 2, sizeof *bytes);
    for (size_t i = 1; i < program->buffers.count; i++)
        if (program->buffers.items[i].space == space && lives[i].first <= lives[i].last) {
            bytes[lives[i].first] += lives[i].bytes;
            bytes[lives[i].last + 1] -= lives[i].bytes;
        }
    *fullest = 0;
    for (int64_t moment = 1; moment <= end; moment++) {
        bytes[moment] += bytes[moment - 1];
        *fullest = bytes[moment] > bytes[*fullest] ? moment : *fullest;
    }
    return bytes;
}

int64_t measure_peak_of(const Program *program, const Life *lives, Space space) {
    int64_t fullest, *bytes = measure_live(program, lives, space, &fullest), peak = bytes[fullest];
    free(bytes);
    return peak;
}

int64_t measure_peak(const Program *program, Space space, int64_t bytes_by_use[USE_KINDS]) {
    Life *lives = find_lives(program);
    int64_t fullest, *bytes = measure_live(program, lives, space, &fullest), peak = bytes[fullest];
    memset(bytes_by_use, 0, USE_KINDS * sizeof *bytes_by_use);
    for (size_t i = 1; i < program->buffers.count; i++) {
        const Buffer *buffer = &program->buffers.items[i];
        if (buffer->space == space && lives[i].first <= fullest && fullest <= lives[i].last)
            bytes_by_use[buffer->use] += lives[i].bytes;
    }
    free(bytes);
    free(lives);
    return peak;
}

int64_t *measure_room(const Program *program, const Life *lives, Space space) {
    int64_t fullest, *bytes = measure_live(program, lives, space, &fullest), peak = bytes[fullest];
    for (size_t moment = 0; moment < program->instructions.count; moment++)
        bytes[moment] = peak - bytes[moment];
    return bytes;
}
