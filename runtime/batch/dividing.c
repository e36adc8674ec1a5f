#include "runtime/batch/dividing.h"

#include <string.h>

// A part's targets are its tokens and one more for each branch, unless shared rows are targets many times.
// Then the program has room for them all.
void dividing_capacity(const Program *program, int32_t parts, bool shares_prefixes,
                       int64_t whole[PACKING_COUNTS]) {
    memcpy(whole, program->capacity, sizeof program->capacity);
    whole[COUNT_TOKENS] *= parts;
    whole[COUNT_TARGETS] *= shares_prefixes ? 1 : parts;
    whole[COUNT_SEGMENTS] -= parts > 1; // for the padding
}

static bool declares(const Program *program, Count count, CountInfo wanted) {
    return count >= 0 && program_count(program, count).base == wanted.base &&
           program_count(program, count).factor == wanted.factor;
}

bool divider_open(Divider *divider, Inputs *inputs, const Program *program, Error *error) {
    Field order = feed_row_order(program), segments = feed_own_segments(program);
    if (divider->parts == 1 && order.count < 0)
        return true;
    if (!declares(program, order.count, count_whole_tokens(divider->parts)) ||
        !declares(program, segments.count, COUNT_OWN_SEGMENTS))
        return FAIL(error, "the plan's program was not made for %d ranks to divide", divider->parts);
    divider->order = inputs_add(inputs, order, feed_rows(program, order));
    divider->segments = inputs_add(inputs, segments, feed_rows(program, segments));
    divider->portions = allocate(divider->parts, sizeof(Portion));
    *(float *)inputs_of(inputs, FEED_LEADS) = divider->part == 0;
    return true;
}

void divider_free(Divider *divider) {
    free(divider->portions);
}

static char *row_at(const FieldValues *feed, int64_t row) {
    return (char *)feed->values + row * field_bytes(feed->field, 1);
}

static void move_row(const Inputs *inputs, Count count, int64_t to, int64_t from) {
    FOR_EACH (feed, inputs->feeds)
        if (feed->field.count == count)
            memmove(row_at(feed, to), row_at(feed, from), field_bytes(feed->field, 1));
}

// With a sequence of its own, which predicts nothing and has no weight in its example's sums.
static void pad(Inputs *inputs, int32_t parts) {
    int32_t first = (int32_t)inputs->counts[COUNT_TOKENS], rows = (int32_t)round_up(first, parts) - first;
    if (!rows)
        return;
    for (int32_t row = first; row < first + rows; row++) {
        move_row(inputs, COUNT_TOKENS, row, first - 1);
        ((float *)inputs_of(inputs, FEED_TOKEN_PATHS))[row] = 0;
    }
    Segment *segments = inputs_of(inputs, FEED_SEGMENTS);
    segments[inputs->counts[COUNT_SEGMENTS]++] = (Segment){first, rows, first, rows, NO_PARENT};
    inputs->counts[COUNT_TOKENS] += rows;
}

// The parts take a segment's first half in turn, and its second half in the reverse order. Rows that are left
// over go round them, from `*lucky` on.
static void cut_half(Divider *divider, Segment segment, int half, int32_t *lucky) {
    int32_t parts = divider->parts, middle = segment.query_length / 2;
    int32_t row = segment.query_start + half * middle, rows = half ? segment.query_length - middle : middle;
    for (int32_t turn = 0; turn < parts; turn++) {
        int32_t part = half ? parts - 1 - turn : turn;
        Portion *portion = &divider->portions[part];
        portion->lengths[half] = rows / parts + ((part - *lucky + parts) % parts < rows % parts);
        portion->ends[half] = row += portion->lengths[half];
    }
    *lucky = (*lucky + rows) % parts;
}

// Each of the part's pieces is the last of some keys, and the keys after both are for the children.
static void write_own_segments(const Divider *divider, Segment whole, int32_t index) {
    const Portion *own = &divider->portions[divider->part];
    int32_t first = index * SEGMENT_PIECES, query = own->rows, key = whole.key_start;
    int32_t parent = whole.parent == NO_PARENT ? NO_PARENT : (whole.parent + 1) * SEGMENT_PIECES - 1;
    for (int piece = 0; piece < SEGMENT_PIECES; piece++) {
        bool last = piece == SEGMENT_PIECES - 1;
        int32_t queries = last ? 0 : own->lengths[piece];
        int32_t end = last ? whole.key_start + whole.key_length : own->ends[piece];
        divider->segments[first + piece] = (Segment){query, queries, key, end - key, parent};
        query += queries;
        key = end;
        parent = first + piece;
    }
}

static void order_rows(Divider *divider, int32_t own_rows) {
    for (int32_t part = 0; part < divider->parts; part++) {
        Portion *portion = &divider->portions[part];
        for (int half = 0; half < 2; half++)
            for (int32_t row = portion->ends[half] - portion->lengths[half]; row < portion->ends[half];
                 row++) {
                int32_t place = part * own_rows + portion->rows++;
                divider->order[row].place = place;
                divider->order[place].source = row;
            }
    }
}

// A part's rows keep their order, so they can move down in place.
static void keep_own(const Divider *divider, Inputs *inputs, int32_t own_rows) {
    int32_t first = divider->part * own_rows, *target_rows = inputs_of(inputs, FEED_TARGET_ROWS);
    for (int32_t row = 0; row < own_rows; row++)
        move_row(inputs, COUNT_TOKENS, row, divider->order[first + row].source);
    int64_t kept = 0;
    for (int64_t target = 0; target < inputs->counts[COUNT_TARGETS]; target++) {
        int32_t row = target_rows[target] = divider->order[target_rows[target]].place - first;
        if (row >= 0 && row < own_rows)
            move_row(inputs, COUNT_TARGETS, kept++, target);
    }
    inputs->counts[COUNT_TOKENS] = own_rows;
    inputs->counts[COUNT_TARGETS] = kept;
}

void divider_divide(Divider *divider, Inputs *inputs) {
    if (!divider->order)
        return;
    pad(inputs, divider->parts);
    const Segment *segments = inputs_of(inputs, FEED_SEGMENTS);
    int32_t own_rows = (int32_t)(inputs->counts[COUNT_TOKENS] / divider->parts), lucky = 0;
    memset(divider->portions, 0, divider->parts * sizeof(Portion));
    for (int32_t index = 0; index < inputs->counts[COUNT_SEGMENTS]; index++) {
        cut_half(divider, segments[index], 0, &lucky);
        cut_half(divider, segments[index], 1, &lucky);
        write_own_segments(divider, segments[index], index);
        order_rows(divider, own_rows);
    }
    keep_own(divider, inputs, own_rows);
}
