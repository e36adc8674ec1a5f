// Gives every buffer its offset. With time running across and offsets up, the placed buffers form a skyline.
// Its lowest ledge takes the best buffer whose life fits on it, or else is raised to its lower neighbour.
// It sees only sizes and lifetimes; exec/verify_placement.c checks the result without either.
#include <string.h>

#include "compiler/passes/lives.h"
#include "compiler/passes/passes.h"

// Another ranking is tried only while the best so far wastes more than this.
enum { TOLERATED_BYTES = 4 << 20, UNPLACED = -1 };

typedef double Ranking(double length, double bytes);

static double by_area(double length, double bytes) {
    return length * bytes;
}

static double by_length(double length, double bytes) {
    (void)bytes;
    return length;
}

static double mostly_by_length(double length, double bytes) {
    return length * length * bytes;
}

static double mostly_by_size(double length, double bytes) {
    return length * bytes * bytes;
}

static Ranking *const RANKINGS[] = {by_area, by_length, mostly_by_length, mostly_by_size};

static double rank_of(Ranking *rank, const Life *life) {
    return rank((double)(life->last - life->first + 1), (double)life->bytes);
}

// It runs until the next ledge starts.
typedef struct {
    int64_t start, height_bytes;
} Ledge;

// Neighbours differ in height. The last ledge is a wall, and only marks the end.
typedef LIST(Ledge) Skyline;

static const Ledge WALL = {INT64_MAX, INT64_MAX};

static void insert_ledge(Skyline *skyline, size_t index, Ledge ledge) {
    LIST_RESERVE(*skyline, 1);
    memmove(&skyline->items[index + 1], &skyline->items[index], (skyline->count++ - index) * sizeof ledge);
    skyline->items[index] = ledge;
}

static void merge_with_previous(Skyline *skyline, size_t index) {
    Ledge *ledge = &skyline->items[index];
    if (index > 0 && ledge[-1].height_bytes == ledge->height_bytes)
        memmove(ledge, ledge + 1, (--skyline->count - index) * sizeof *ledge);
}

// Raises the part of a ledge from `first` up to `end`.
static void build_on(Skyline *skyline, size_t index, int64_t first, int64_t end, int64_t height_bytes) {
    Ledge old = skyline->items[index];
    if (end < skyline->items[index + 1].start)
        insert_ledge(skyline, index + 1, (Ledge){end, old.height_bytes});
    if (first > old.start)
        insert_ledge(skyline, ++index, (Ledge){first, old.height_bytes});
    skyline->items[index].height_bytes = height_bytes;
    merge_with_previous(skyline, index + 1);
    merge_with_previous(skyline, index);
}

static size_t lowest_ledge(const Skyline *skyline) {
    size_t lowest = 0;
    for (size_t i = 1; i < skyline->count; i++)
        if (skyline->items[i].height_bytes < skyline->items[lowest].height_bytes)
            lowest = i;
    return lowest;
}

static int by_birth(const void *a, const void *b) {
    const Life *left = a, *right = b;
    return left->first != right->first ? (left->first > right->first) - (left->first < right->first)
                                       : left->buffer - right->buffer;
}

// `lives` are in order of birth.
static Life *best_within(Life *lives, size_t count, int64_t start, int64_t end, Ranking *rank) {
    size_t low = 0;
    for (size_t high = count; low < high;) {
        size_t middle = (low + high) / 2;
        if (lives[middle].first < start)
            low = middle + 1;
        else
            high = middle;
    }
    Life *best = NULL;
    for (Life *life = &lives[low]; life < lives + count && life->first < end; life++)
        if (life->offset_bytes == UNPLACED && life->last < end &&
            (!best || rank_of(rank, life) >= rank_of(rank, best)))
            best = life;
    return best;
}

// Gives the skyline's greatest height.
static int64_t place_lives(Life *lives, size_t count, int64_t base_bytes, Ranking *rank) {
    Skyline skyline = {0};
    int64_t top_bytes = base_bytes;
    LIST_PUSH(skyline, (Ledge){0, base_bytes});
    LIST_PUSH(skyline, WALL);
    for (size_t i = 0; i < count; i++)
        lives[i].offset_bytes = UNPLACED;
    for (size_t left = count; left > 0;) {
        size_t index = lowest_ledge(&skyline);
        Ledge ledge = skyline.items[index], next = skyline.items[index + 1];
        Life *life = best_within(lives, count, ledge.start, next.start, rank);
        if (life) {
            life->offset_bytes = ledge.height_bytes;
            top_bytes = MAX(top_bytes, ledge.height_bytes + life->bytes);
            build_on(&skyline, index, life->first, life->last + 1, ledge.height_bytes + life->bytes);
            left--;
        } else {
            Ledge previous = index ? skyline.items[index - 1] : WALL;
            build_on(&skyline, index, ledge.start, next.start, MIN(previous.height_bytes, next.height_bytes));
        }
    }
    free(skyline.items);
    return top_bytes;
}

// Persistent buffers share with nothing, so they are simply stacked at the bottom.
static int64_t place_space(Program *program, const Life *all, Space space) {
    Life *lives = allocate(program->buffers.count, sizeof *lives);
    int64_t persistent_bytes = 0, best_bytes = INT64_MAX;
    size_t count = 0;
    for (size_t i = 1; i < program->buffers.count; i++) {
        Buffer *buffer = &program->buffers.items[i];
        if (buffer->space == space && buffer->persistent) {
            buffer->offset_bytes = persistent_bytes;
            persistent_bytes += buffer_bytes(buffer);
        } else if (buffer->space == space) {
            lives[count++] = all[i];
        }
    }
    qsort(lives, count, sizeof *lives, by_birth);
    int64_t enough_bytes = measure_peak_of(program, all, space) + TOLERATED_BYTES;
    for (size_t ranking = 0; ranking < COUNT_OF(RANKINGS) && best_bytes > enough_bytes; ranking++) {
        int64_t bytes = place_lives(lives, count, persistent_bytes, RANKINGS[ranking]);
        for (size_t i = 0; bytes < best_bytes && i < count; i++)
            program->buffers.items[lives[i].buffer].offset_bytes = lives[i].offset_bytes;
        best_bytes = MIN(best_bytes, bytes);
    }
    free(lives);
    return best_bytes;
}

void place(Pass *pass) {
    pass->idle = true;
    Life *lives = find_lives(&pass->graph->program);
    for (Space space = 0; space < SPACE_COUNT; space++)
        pass->graph->program.arena_bytes[space] = place_space(&pass->graph->program, lives, space);
    free(lives);
}
