// Gives every buffer its offset: the largest first, at the lowest offset that is free for all of its life.
// It sees only sizes and lifetimes; exec/verify_placement.c checks the result without either.
#include <string.h>

#include "compiler/passes/lives.h"
#include "compiler/passes/passes.h"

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
