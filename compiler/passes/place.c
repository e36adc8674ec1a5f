// Gives every buffer its offset: the largest first, at the lowest offset that is free for all of its life.
// It sees only sizes and lifetimes; exec/verify_placement.c checks the result without either.
#include <string.h>

#include "compiler/passes/passes.h"

// Lives span instruction numbers, both ends included. A temporary never outlives one pass through the loop.
typedef struct {
    int32_t buffer;
    int64_t first, last, bytes, offset_bytes;
} Life;

// A life for each buffer, by number.
static Life *find_lives(const Program *program) {
    int64_t end = (int64_t)program->instructions.count;
    Life *lives = allocate(program->buffers.count, sizeof *lives);
    for (size_t i = 0; i < program->buffers.count; i++) {
        const Buffer *buffer = &program->buffers.items[i];
        lives[i] =
            (Life){(int32_t)i, buffer->lasting ? 0 : end, buffer->lasting ? end : 0, buffer_bytes(buffer), 0};
    }
    for (int64_t i = 0; i < end; i++)
        FOR_EACH_OPERAND (view, role, &program->instructions.items[i]) {
            lives[view->buffer].first = MIN(lives[view->buffer].first, i);
            lives[view->buffer].last = MAX(lives[view->buffer].last, i);
        }
    return lives;
}

void measure_peak(const Program *program, Space space, int64_t bytes_by_use[USE_KINDS]) {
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
}

static int longest_lived_of_the_largest_first(const void *a, const void *b) {
    const Life *left = a, *right = b;
    int64_t difference = right->bytes - left->bytes;
    if (!difference)
        difference = (right->last - right->first) - (left->last - left->first);
    return difference ? (difference > 0) - (difference < 0) : left->buffer - right->buffer;
}

// `placed` is sorted by offset, and stays so.
static void place_one(Life *life, Life *placed, size_t count) {
    for (size_t i = 0; i < count && placed[i].offset_bytes < life->offset_bytes + life->bytes; i++)
        if (placed[i].first <= life->last && life->first <= placed[i].last)
            life->offset_bytes = MAX(life->offset_bytes, placed[i].offset_bytes + placed[i].bytes);
    size_t slot = count;
    while (slot > 0 && placed[slot - 1].offset_bytes > life->offset_bytes)
        slot--;
    memmove(&placed[slot + 1], &placed[slot], (count - slot) * sizeof *placed);
    placed[slot] = *life;
}

// Lasting buffers share with nothing, so they are simply stacked at the bottom.
static int64_t place_space(Program *program, Space space, Life *lives) {
    Life *placed = allocate(program->buffers.count, sizeof *placed);
    int64_t lasting_bytes = 0, shared_bytes = 0;
    FOR_EACH (buffer, program->buffers)
        if (buffer->space == space && buffer->lasting) {
            buffer->offset_bytes = lasting_bytes;
            lasting_bytes += buffer_bytes(buffer);
        }
    for (size_t i = 0, count = 0; i < program->buffers.count; i++) {
        Buffer *buffer = &program->buffers.items[lives[i].buffer];
        if (buffer->space != space || buffer->lasting || !lives[i].bytes)
            continue;
        place_one(&lives[i], placed, count++);
        buffer->offset_bytes = lasting_bytes + lives[i].offset_bytes;
        shared_bytes = MAX(shared_bytes, lives[i].offset_bytes + lives[i].bytes);
    }
    free(placed);
    return lasting_bytes + shared_bytes;
}

void place(Pass *pass) {
    Program *program = &pass->graph->program;
    Life *lives = find_lives(program);
    qsort(lives, program->buffers.count, sizeof *lives, longest_lived_of_the_largest_first);
    for (Space space = 0; space < SPACE_COUNT; space++)
        program->arena_bytes[space] = place_space(program, space, lives);
    free(lives);
}
