#include "compiler/passes/lives.h"

#include <string.h>

// From the first instruction of the step's loop to its last.
static Range loop_of(const Program *program) {
    Range loop = {SIZE_MAX, 0};
    FOR_EACH (call, program->calls)
        if (call->routine == ROUTINE_STEP && call->phase == PHASE_LOOP) {
            Range block = program_block(program, call->block);
            loop = (Range){MIN(loop.first, block.first), MAX(loop.end, block.end)};
        }
    return loop;
}

Life *find_lives(const Program *program) {
    int64_t end = (int64_t)program->instructions.count;
    Life *lives = allocate(program->buffers.count, sizeof *lives);
    Range loop = loop_of(program);
    for (size_t i = 0; i < program->buffers.count; i++) {
        const Buffer *buffer = &program->buffers.items[i];
        lives[i] =
            (Life){(int32_t)i, buffer->lasting ? 0 : end, buffer->lasting ? end : 0, buffer_bytes(buffer), 0};
        if (buffer->extra_slots) {
            lives[i].first = (int64_t)loop.first;
            lives[i].last = (int64_t)loop.end - 1;
        }
    }
    // Going backward, a wait is met before the record that it waits for, and that before the work it follows.
    int64_t *awaited_at = allocate(program_event_count(program), sizeof *awaited_at),
            joined_at[STREAM_COUNT] = {0};
    for (int64_t i = end; i-- > 0;) {
        const Instruction *instruction = &program->instructions.items[i];
        if (instruction->op == OP_wait)
            awaited_at[instruction->wait.event] = i;
        else if (instruction->op == OP_record)
            joined_at[instruction->stream] = awaited_at[instruction->record.event];
        int64_t done = instruction->stream == STREAM_COMPUTE ? i : joined_at[instruction->stream];
        FOR_EACH_OPERAND (view, role, instruction) {
            lives[view->buffer].first = MIN(lives[view->buffer].first, i);
            lives[view->buffer].last = MAX(lives[view->buffer].last, done);
        }
    }
    free(awaited_at);
    return lives;
}

int64_t *measure_room(const Program *program, const Life *lives, Space space) {
    size_t moments = program->instructions.count + 2;
    int64_t *bytes = allocate(moments, sizeof *bytes), peak = 0;
    for (size_t i = 1; i < program->buffers.count; i++)
        if (program->buffers.items[i].space == space && lives[i].first <= lives[i].last) {
            bytes[lives[i].first] += lives[i].bytes;
            bytes[lives[i].last + 1] -= lives[i].bytes;
        }
    for (size_t moment = 1; moment < moments; moment++) {
        bytes[moment] += bytes[moment - 1];
        peak = MAX(peak, bytes[moment]);
    }
    for (size_t moment = 0; moment < moments; moment++)
        bytes[moment] = peak - bytes[moment];
    return bytes;
}

int64_t measure_peak(const Program *program, Space space, int64_t bytes_by_use[USE_KINDS]) {
    size_t moments = program->instructions.count + 2;
    int64_t(*changes)[USE_KINDS] = allocate(moments, sizeof *changes);
    Life *lives = find_lives(program);
    for (size_t i = 1; i < program->buffers.count; i++) {
        const Buffer *buffer = &program->buffers.items[i];
        if (buffer->space == space && lives[i].first <= lives[i].last) {
            changes[lives[i].first][buffer->use] += lives[i].bytes;
            changes[lives[i].last + 1][buffer->use] -= lives[i].bytes;
        }
    }
    int64_t live[USE_KINDS] = {0}, total = 0, peak = -1;
    for (size_t moment = 0; moment < moments; moment++) {
        for (BufferUse use = 0; use < USE_KINDS; use++) {
            live[use] += changes[moment][use];
            total += changes[moment][use];
        }
        if (total > peak)
            memcpy(bytes_by_use, live, sizeof live);
        peak = MAX(peak, total);
    }
    free(changes);
    free(lives);
    return peak;
}
