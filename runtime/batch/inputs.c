#include "runtime/batch/inputs.h"

#include <string.h>

void *inputs_add(Inputs *inputs, Field feed, int64_t rows) {
    if (!inputs_find(inputs, feed.name))
        LIST_PUSH(inputs->feeds, (FieldValues){feed, allocate(rows, field_bytes(feed, 1))});
    return inputs_find(inputs, feed.name)->values;
}

static void add_input(Inputs *inputs, const Program *program, Field feed, int32_t parts) {
    bool is_divided = feed.count == COUNT_TOKENS || feed.count == COUNT_TARGETS;
    inputs_add(inputs, feed, feed_rows(program, feed) * (is_divided ? parts : 1));
}

void inputs_allocate(Inputs *inputs, const Program *program, int32_t parts) {
    for (Feed feed = 0; feed < FEED_KINDS; feed++)
        add_input(inputs, program, FEEDS[feed], parts);
    FOR_EACH (instruction, program->instructions)
        if (instruction->op == OP_feed)
            add_input(inputs, program, feed_of(program, &instruction->feed), parts);
}

void inputs_free(Inputs *inputs) {
    FOR_EACH (feed, inputs->feeds)
        free(feed->values);
    free(inputs->feeds.items);
}

// A feed, and the values that the example has for it.
typedef struct {
    const FieldValues *feed;
    const char *values;
} Supply;

// The example at hand. Its rows start at the inputs' count of tokens, which moves only once it is written.
typedef struct {
    Inputs *inputs;
    const Example *example;
    Stem stem;             // its segment ends with it, or is NO_PARENT
    int32_t first_segment; // 1 leaves out a root that has no rows of its own
    Supply fields[EXAMPLE_MAX_FIELDS];
    int32_t field_count;
} Writer;

static bool find_fields(Writer *writer, Error *error) {
    const Example *example = writer->example;
    for (size_t i = FEED_KINDS; i < writer->inputs->feeds.count; i++) {
        const FieldValues *feed = &writer->inputs->feeds.items[i];
        const char *name = feed_field(feed->field.name);
        if (!name)
            continue;
        int32_t own = MIN(example->field_count, EXAMPLE_MAX_FIELDS) - 1;
        while (own >= 0 && strcmp(example->fields[own].field.name, name) != 0)
            own--;
        if (own < 0 || !fields_match(example->fields[own].field, feed->field))
            return FAIL(error, "an example has no field %s of the shape that the loss reads", name);
        writer->fields[writer->field_count++] = (Supply){feed, example->fields[own].values};
    }
    return true;
}

// Copies the example's rows from `first` on to the inputs' from `row` on, in the fields of one count.
static void copy_rows(const Writer *writer, Count count, int64_t row, int32_t first, int32_t rows) {
    for (const Supply *supply = writer->fields; supply < writer->fields + writer->field_count; supply++) {
        size_t row_bytes = field_bytes(supply->feed->field, 1);
        if (supply->feed->field.count == count)
            memcpy((char *)supply->feed->values + row * row_bytes, supply->values + first * row_bytes,
                   rows * row_bytes);
    }
}

static Segment *segments_of(const Inputs *inputs) {
    return inputs_of(inputs, FEED_SEGMENTS);
}

static int32_t first_position(const Inputs *inputs, int32_t segment) {
    return ((const int32_t *)inputs_of(inputs, FEED_POSITIONS))[segments_of(inputs)[segment].query_start];
}

// Of a segment and its ancestors, the one with the token at this position.
static int32_t segment_holding(const Inputs *inputs, int32_t segment, int32_t position) {
    while (first_position(inputs, segment) > position)
        segment = segments_of(inputs)[segment].parent;
    return segment;
}

// Gives the segment that ends with the stem. One that goes on is cut there, and its children follow the rest.
static int32_t fork_after(Inputs *inputs, Stem stem) {
    int32_t index = segment_holding(inputs, stem.segment, stem.length - 1);
    Segment *segments = segments_of(inputs), *cut = &segments[index];
    int32_t kept = stem.length - first_position(inputs, index), rest = cut->query_length - kept;
    if (rest == 0)
        return index;
    for (int64_t later = inputs->counts[COUNT_SEGMENTS]++; later > index + 1; later--) {
        segments[later] = segments[later - 1];
        segments[later].parent += segments[later].parent >= index;
    }
    cut[1] = (Segment){cut->query_start + kept, rest, cut->key_start + kept, rest, index};
    cut->query_length = cut->key_length = kept;
    return index;
}

// The row of the inputs that holds one of the example's tokens.
static int32_t row_of(const Writer *writer, int32_t token) {
    const Inputs *inputs = writer->inputs;
    if (token >= writer->stem.length)
        return (int32_t)inputs->counts[COUNT_TOKENS] + token - writer->stem.length;
    int32_t segment = segment_holding(inputs, writer->stem.segment, token);
    return segments_of(inputs)[segment].query_start + token - first_position(inputs, segment);
}

// The example's `count` tokens from `from` on predict those from `to` on, wherever these have a label.
static void append_run(const Writer *writer, int32_t from, int32_t to, int32_t count, int32_t group) {
    Inputs *inputs = writer->inputs;
    const int32_t *labels = writer->example->labels + to;
    int32_t *rows = inputs_of(inputs, FEED_TARGET_ROWS), *tokens = inputs_of(inputs, FEED_TARGET_TOKENS);
    int32_t *examples = inputs_of(inputs, FEED_TARGET_EXAMPLES),
            *groups = inputs_of(inputs, FEED_TARGET_GROUPS);
    for (int32_t i = 0; i < count; i++)
        if (labels[i] != LABEL_IGNORED) {
            int64_t target = inputs->counts[COUNT_TARGETS]++;
            rows[target] = row_of(writer, from + i);
            tokens[target] = labels[i];
            examples[target] = (int32_t)inputs->counts[COUNT_EXAMPLES];
            groups[target] = group;
            copy_rows(writer, COUNT_TARGETS, target, to + i, 1);
        }
}

// A segment's last token predicts the first of each of its children.
static void append_targets(const Writer *writer, int32_t segment, int32_t start) {
    const ExampleSegment *segments = writer->example->segments;
    int32_t last = start + segments[segment].length - 1;
    append_run(writer, start, start + 1, last - start, segments[segment].group);
    for (int32_t later = segment + 1, first = last + 1; later < writer->example->segment_count;
         first += segments[later++].length)
        if (segments[later].parent == segment)
            append_run(writer, last, first, 1, segments[later].group);
}

static int32_t paths_through(const Example *example, int32_t segment) {
    int32_t paths = 0;
    for (int32_t later = segment + 1; later < example->segment_count; later++)
        paths += example->segments[later].parent == segment ? paths_through(example, later) : 0;
    return MAX(paths, 1);
}

static void write_segment(const Writer *writer, int32_t index, int32_t start, int32_t position) {
    Inputs *inputs = writer->inputs;
    ExampleSegment own = writer->example->segments[index];
    int32_t inherited = index ? 0 : writer->stem.length;
    own.length -= inherited;
    position += inherited;
    int32_t row = row_of(writer, start + inherited),
            root = (int32_t)inputs->counts[COUNT_SEGMENTS] - writer->first_segment;
    segments_of(inputs)[root + index] =
        (Segment){row, own.length, row, own.length,
                  own.parent >= writer->first_segment ? root + own.parent : writer->stem.segment};
    int32_t *positions = (int32_t *)inputs_of(inputs, FEED_POSITIONS) + row;
    int32_t *examples = (int32_t *)inputs_of(inputs, FEED_TOKEN_EXAMPLES) + row;
    float *paths = (float *)inputs_of(inputs, FEED_TOKEN_PATHS) + row,
          through = (float)paths_through(writer->example, index);
    for (int32_t i = 0; i < own.length; i++) {
        positions[i] = position + i;
        examples[i] = (int32_t)inputs->counts[COUNT_EXAMPLES];
        paths[i] = through;
    }
    inputs->keys_per_query += own.length * (position + (own.length + 1) / 2.0);
}

static int32_t last_row(const Writer *writer, int32_t group) {
    const Example *example = writer->example;
    int32_t last = -1;
    for (int32_t i = 0, end = 0; i < example->segment_count; i++) {
        end += example->segments[i].length;
        last = example->segments[i].group == group ? end - 1 : last;
    }
    return last < 0 ? -1 : row_of(writer, last);
}

static void write_last_rows(const Writer *writer) {
    const Inputs *inputs = writer->inputs;
    for (size_t i = FEED_KINDS; i < inputs->feeds.count; i++) {
        const FieldValues *feed = &inputs->feeds.items[i];
        int32_t group = feed_group(LAST_ROWS_PREFIX, feed->field.name);
        if (group >= 0)
            ((int32_t *)feed->values)[inputs->counts[COUNT_EXAMPLES]] = last_row(writer, group);
    }
}

// Those of the example's own rows.
static void write_tokens(const Writer *writer, Tree tree, uint64_t key) {
    const Inputs *inputs = writer->inputs;
    const Example *example = writer->example;
    int32_t *ids = inputs_of(inputs, FEED_TOKENS), *lengths = inputs_of(inputs, FEED_LENGTHS);
    uint64_t *keys = inputs_of(inputs, FEED_DROPOUT_KEYS);
    int32_t first = writer->stem.length, row = row_of(writer, first);
    copy_rows(writer, COUNT_TOKENS, row, first, tree.length - first);
    for (int32_t i = first; i < tree.length; i++, row++) {
        ids[row] = example->ids[i];
        lengths[row] = tree.longest_path;
        keys[row] = key + (uint64_t)i;
    }
}

bool inputs_append(Inputs *inputs, const Example *example, int32_t id, uint64_t key, Stem *stem,
                   Error *error) {
    Writer writer = {inputs,
                     example,
                     {stem->length, stem->length ? fork_after(inputs, *stem) : NO_PARENT},
                     example->segments[0].length == stem->length,
                     .field_count = 0};
    if (!find_fields(&writer, error))
        return false;
    int32_t positions[example->segment_count];
    Tree tree = tree_measure(example->segments, example->segment_count, positions);
    for (int32_t i = 0, start = 0; i < example->segment_count; start += example->segments[i++].length) {
        if (i >= writer.first_segment)
            write_segment(&writer, i, start, positions[i]);
        if (example->segments[i].length)
            append_targets(&writer, i, start);
    }
    int64_t *counts = inputs->counts;
    write_tokens(&writer, tree, key);
    write_last_rows(&writer);
    ((int32_t *)inputs_of(inputs, FEED_EXAMPLE_IDS))[counts[COUNT_EXAMPLES]] = id;
    copy_rows(&writer, COUNT_EXAMPLES, counts[COUNT_EXAMPLES], 0, 1);
    stem->segment = writer.first_segment ? writer.stem.segment : (int32_t)counts[COUNT_SEGMENTS];
    counts[COUNT_TOKENS] += tree.length - stem->length;
    counts[COUNT_SEGMENTS] += example->segment_count - writer.first_segment;
    counts[COUNT_EXAMPLES]++;
    return true;
}

static void swap_words(int32_t *a, int32_t *b, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        int32_t word = a[i];
        a[i] = b[i];
        b[i] = word;
    }
}

// A counting sort. Every feed of the targets has elements of four bytes.
void inputs_sort_targets(Inputs *inputs, int32_t *scratch) {
    const int32_t *rows = inputs_of(inputs, FEED_TARGET_ROWS);
    int64_t tokens = inputs->counts[COUNT_TOKENS], targets = inputs->counts[COUNT_TARGETS];
    int32_t *ends = memset(scratch, 0, tokens * sizeof *scratch), *places = scratch + tokens;
    for (int64_t target = 0; target < targets; target++)
        ends[rows[target]]++;
    for (int64_t row = 1; row < tokens; row++)
        ends[row] += ends[row - 1];
    for (int64_t target = targets; target-- > 0;)
        places[target] = --ends[rows[target]];
    for (int64_t target = 0; target < targets; target++)
        for (int64_t other; (other = places[target]) != target;
             swap_words(places + target, places + other, 1))
            FOR_EACH (feed, inputs->feeds) {
                int32_t *values = feed->values, columns = feed->field.columns;
                if (feed->field.count == COUNT_TARGETS)
                    swap_words(values + target * columns, values + other * columns, columns);
            }
}
