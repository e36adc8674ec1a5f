// A micro-batch's rows among the ranks of a context.
#include <string.h>

#include "kernels/cpu/kernels.h"
#include "runtime/batch/dividing.h"
#include "tests/support/check.h"

enum { MOST_TOKENS = (1 << 20) + 100, MOST_PARTS = 8 };

// Each token's id is its row in the whole, and all but an example's first are trained.
static int32_t ids[MOST_TOKENS];

static Program program_for(int32_t parts, int64_t tokens) {
    Program program = {.capacity = {0, divide_up(tokens, parts), divide_up(tokens, parts) + 9, 9, 4}};
    LIST_PUSH(program.counts, count_whole_tokens(parts));
    LIST_PUSH(program.counts, COUNT_OWN_SEGMENTS);
    return program;
}

static void append_trees(Inputs *inputs, const ExampleSegment *segments, int32_t count) {
    for (int32_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && segments[end].parent != NO_PARENT)
            end++;
        const int32_t *own = ids + inputs->counts[COUNT_TOKENS];
        Example example = {segments + first, end - first, own, .labels = own};
        CHECK(inputs_append(inputs, &example, first, 0, &(Stem){0}, &(Error){0}));
    }
}

// Each query must be the key of its own token, at its own position. Padding is a sequence of its own.
static int64_t count_scores(const Inputs *inputs, const Segment *segments, int32_t tokens) {
    const int32_t *own_ids = inputs_of(inputs, FEED_TOKENS), *positions = inputs_of(inputs, FEED_POSITIONS);
    int64_t scores = 0;
    for (const Segment *own = segments; own < segments + SEGMENT_PIECES * inputs->counts[COUNT_SEGMENTS];
         own++) {
        int32_t inherited = 0, skipped = own->key_length - own->query_length;
        for (int32_t parent = own->parent; parent != NO_PARENT; parent = segments[parent].parent)
            inherited += segments[parent].key_length;
        for (int32_t i = 0; i < own->query_length && own->key_start + skipped + i < tokens; i++) {
            CHECK(own_ids[own->query_start + i] == own->key_start + skipped + i);
            CHECK(positions[own->query_start + i] == inherited + skipped + i);
            scores += inherited + skipped + i + 1;
        }
    }
    return scores;
}

// Gives the most scores that a part has, over the least.
static double imbalance(const ExampleSegment *segments, int32_t count, int32_t parts) {
    int64_t tokens = 0, targets = 0, least = INT64_MAX, most = 0;
    for (int32_t i = 0; i < count; i++) {
        tokens += segments[i].length;
        targets += segments[i].length - (segments[i].parent == NO_PARENT);
    }
    for (int32_t row = 0; row < tokens; row++)
        ids[row] = row;
    Program program = program_for(parts, tokens);
    for (int32_t part = 0; part < parts; part++) {
        Inputs inputs = {0};
        Divider divider = {.part = part, .parts = parts};
        inputs_allocate(&inputs, &program, parts);
        CHECK(divider_open(&divider, &inputs, &program, &(Error){0}));
        append_trees(&inputs, segments, count);
        divider_divide(&divider, &inputs);
        int64_t rows = inputs.counts[COUNT_TOKENS];
        Tensor own = {divider.segments, SEGMENT_PIECES * inputs.counts[COUNT_SEGMENTS], SEGMENT_COLUMNS,
                      SEGMENT_COLUMNS, DTYPE_I32};
        CHECK(rows == divide_up(tokens, parts) && segments_are_sound(&own, rows, rows * parts, NO_QUERIES));
        for (int32_t row = 0; row < rows * parts; row++)
            CHECK(divider.order[divider.order[row].place].source == row);
        int64_t scores = count_scores(&inputs, divider.segments, (int32_t)tokens);
        least = MIN(least, scores);
        most = MAX(most, scores);
        targets -= inputs.counts[COUNT_TARGETS];
        divider_free(&divider);
        inputs_free(&inputs);
    }
    program_free(&program);
    CHECK(targets == 0);
    return (double)most / (double)MAX(least, 1);
}

TEST(every_part_has_as_many_rows_and_about_as_many_scores) {
    const ExampleSegment packed[] = {{NO_PARENT, 9001, 0}, {NO_PARENT, 2, 0}, {NO_PARENT, 3000, 0},
                                     {0, 4999, 1},         {0, 1, 2},         {NO_PARENT, 777, 0}};
    for (int32_t parts = 2; parts <= MOST_PARTS; parts++)
        CHECK(imbalance(packed, COUNT_OF(packed), parts) < 1.005);
}

TEST(a_million_tokens_are_divided_evenly) {
    CHECK(imbalance(&(ExampleSegment){NO_PARENT, 1 << 20, 0}, 1, 3) < 1.0001);
}

TEST(a_program_is_refused_by_another_number_of_parts) {
    Program program = program_for(2, 10);
    for (int32_t parts = 1; parts <= 3; parts += 2)
        CHECK(!divider_open(&(Divider){.parts = parts}, &(Inputs){0}, &program, &(Error){0}));
    program_free(&program);
}
