#include "runtime/format/feeds.h"

#include <string.h>

#include "runtime/format/sampling.h"

const Field FEEDS[FEED_KINDS] = {
    [FEED_TOKENS] = {"tokens", DTYPE_I32, COUNT_TOKENS, 1},
    [FEED_POSITIONS] = {"positions", DTYPE_I32, COUNT_TOKENS, 1},
    [FEED_LENGTHS] = {"lengths", DTYPE_I32, COUNT_TOKENS, 1},
    [FEED_DROPOUT_KEYS] = {"dropout_keys", DTYPE_I32, COUNT_TOKENS, 2},
    [FEED_CURSORS] = {"cursors", DTYPE_I32, COUNT_TOKENS, CURSOR_COLUMNS},
    [FEED_TOKEN_EXAMPLES] = {"token_examples", DTYPE_I32, COUNT_TOKENS, 1},
    [FEED_TOKEN_PATHS] = {"token_paths", DTYPE_F32, COUNT_TOKENS, 1},
    [FEED_SEGMENTS] = {"segments", DTYPE_I32, COUNT_SEGMENTS, SEGMENT_COLUMNS},
    [FEED_TARGET_ROWS] = {"target_rows", DTYPE_I32, COUNT_TARGETS, 1},
    [FEED_TARGET_TOKENS] = {"target_tokens", DTYPE_I32, COUNT_TARGETS, 1},
    [FEED_TARGET_EXAMPLES] = {"target_examples", DTYPE_I32, COUNT_TARGETS, 1},
    [FEED_TARGET_GROUPS] = {"target_groups", DTYPE_I32, COUNT_TARGETS, 1},
    [FEED_STEP_TARGETS] = {"step_targets", DTYPE_F32, COUNT_FIXED, 1},
    [FEED_STEP_EXAMPLES] = {"step_examples", DTYPE_F32, COUNT_FIXED, 1},
    [FEED_EXAMPLE_IDS] = {"example_ids", DTYPE_I32, COUNT_EXAMPLES, 1},
    [FEED_LEADS] = {"leads", DTYPE_F32, COUNT_FIXED, 1},
    [FEED_SCHEDULE] = {"schedule", DTYPE_F32, COUNT_FIXED, 3},
};

const CountInfo COUNT_OWN_SEGMENTS = {"own_segments", COUNT_SEGMENTS, .factor = SEGMENT_PIECES};

CountInfo count_whole_tokens(int32_t parts) {
    return (CountInfo){"whole_tokens", COUNT_TOKENS, .factor = parts};
}

Field feed_row_order(const Program *program) {
    return (Field){"row_order", DTYPE_I32, program_count_named(program, count_whole_tokens(1).name), 2};
}

Field feed_own_segments(const Program *program) {
    const char *name = COUNT_OWN_SEGMENTS.name;
    return (Field){name, DTYPE_I32, program_count_named(program, name), SEGMENT_COLUMNS};
}

bool field_is_storable(Field field) {
    return (field.dtype == DTYPE_F32 || field.dtype == DTYPE_I32) &&
           (field.count == COUNT_EXAMPLES || field.count == COUNT_TOKENS || field.count == COUNT_TARGETS) &&
           field.columns >= 1 && field.columns <= MAX_FIELD_COLUMNS;
}

bool fields_match(Field a, Field b) {
    return a.dtype == b.dtype && a.count == b.count && a.columns == b.columns;
}

Feed feed_named(const char *name) {
    Feed feed = 0;
    while (feed < FEED_KINDS && strcmp(FEEDS[feed].name, name) != 0)
        feed++;
    return feed;
}

static const char *after(const char *prefix, const char *name) {
    return strncmp(name, prefix, strlen(prefix)) == 0 ? name + strlen(prefix) : NULL;
}

int32_t feed_group(const char *prefix, const char *name) {
    const char *digits = after(prefix, name);
    size_t count = digits ? strspn(digits, "0123456789") : 0;
    return count >= 1 && count <= 9 && !digits[count] ? (int32_t)strtol(digits, NULL, 10) : -1;
}

const char *feed_field(const char *name) {
    return after(FIELD_PREFIX, name);
}

bool feed_resolve(const Program *program, Field *feed) {
    const Field divided[] = {feed_row_order(program), feed_own_segments(program)};
    for (size_t i = 0; i < COUNT_OF(divided); i++)
        if (divided[i].count >= 0 && strcmp(divided[i].name, feed->name) == 0) {
            *feed = divided[i];
            return true;
        }
    Feed fact = feed_named(feed->name);
    if (fact < FEED_KINDS)
        *feed = FEEDS[fact];
    else if (feed_group(GROUP_TOKENS_PREFIX, feed->name) >= 0)
        *feed = (Field){feed->name, DTYPE_F32, COUNT_FIXED, 1};
    else if (feed_group(LAST_ROWS_PREFIX, feed->name) >= 0)
        *feed = (Field){feed->name, DTYPE_I32, COUNT_EXAMPLES, 1};
    else
        return feed_field(feed->name) && field_is_storable(*feed);
    return true;
}

int64_t feed_rows(const Program *program, Field feed) {
    if (feed.count != COUNT_FIXED)
        return program_capacity(program, feed.count);
    return feed_named(feed.name) == FEED_SCHEDULE ? (int64_t)program->lr_factors.count : 1;
}

Field feed_of(const Program *program, const feed_fields *instruction) {
    View out = instruction->out;
    return (Field){instruction->name, program->buffers.items[out.buffer].dtype, out.count,
                   (int32_t)MIN(out.columns, INT32_MAX)};
}
