#include "runtime/base/file.h"
#include "runtime/base/hash.h"
#include "runtime/format/tokens_layout.h"
#include "tests/support/check.h"

enum { EXAMPLES = 300, HELD_OUT = 7, LONG_EXAMPLE = 100, LONG_LENGTH = 10000, TRAILER_BYTES = 40 };

static int32_t length_of(const Example *example) {
    return tree_measure(example->segments, example->segment_count, NULL).length;
}

// A function of its number: a tree of 1 to 5 segments, with labels ignored, equal to the id, or neither.
static Example make_example(uint32_t number) {
    static int32_t ids[LONG_LENGTH], labels[LONG_LENGTH], marks[LONG_LENGTH];
    static float weights[2];
    static ExampleSegment segments[5];
    static const FieldValues FIELDS[] = {{{"mark", DTYPE_I32, COUNT_TOKENS, 1}, marks},
                                         {{"weights", DTYPE_F32, COUNT_EXAMPLES, 2}, weights}};
    Example example = {segments, 1 + (int32_t)number % 5,        ids, labels,
                       FIELDS,   .field_count = COUNT_OF(FIELDS)};
    for (int32_t i = 0; i < example.segment_count; i++)
        segments[i] = (ExampleSegment){
            (i + 1) / 2 - 1, number == LONG_EXAMPLE ? LONG_LENGTH : 2 + (int32_t)(number + i) % 40, i % 2};
    for (int32_t i = 0, length = length_of(&example); i < length; i++) {
        ids[i] = (int32_t)(hash_combine(number, (uint64_t)i) % 200000);
        labels[i] = i % 4 == 3 ? LABEL_IGNORED : ids[i] + (i % 4 == 2);
        marks[i] = i - (int32_t)number;
    }
    weights[1] = (float)number;
    return example;
}

static uint32_t order[EXAMPLES];

static uint64_t write_examples(const char *path, uint32_t count, size_t held_out) {
    Error error;
    TokensWriter *writer = tokens_create(path, &error);
    CHECK(writer);
    for (uint32_t number = 0; number < count; number++) {
        Example example = make_example(number);
        CHECK_THAT(tokens_append(writer, &example, &error), "%s", error.message);
        order[number] = number;
    }
    shuffle(order, count, 1);
    uint64_t hash;
    CHECK(tokens_finish(writer, (const uint32_t *[]){order, order + count - held_out},
                        (size_t[]){count - held_out, held_out}, &hash, &error));
    tokens_writer_free(writer);
    return hash;
}

static Bytes contents_of(const char *path) {
    Error error;
    Bytes contents = {0};
    CHECK(file_read(path, 1 << 24, &contents, &error));
    return contents;
}

static void check_example(Tokens *tokens, Split split, size_t index, uint32_t number) {
    Error error;
    Example found, expected = make_example(number);
    CHECK_THAT(tokens_read(tokens, split, index, &found, &error), "%s", error.message);
    CHECK(found.segment_count == expected.segment_count && found.field_count == expected.field_count);
    CHECK(memcmp(found.segments, expected.segments, found.segment_count * sizeof *found.segments) == 0);
    int32_t length = length_of(&found);
    for (int32_t i = 0; i < found.field_count; i++) {
        Field field = expected.fields[i].field;
        CHECK(fields_match(found.fields[i].field, field) &&
              strcmp(found.fields[i].field.name, field.name) == 0);
        CHECK(memcmp(found.fields[i].values, expected.fields[i].values, field_bytes(field, length)) == 0);
    }
    int32_t targets = 0;
    for (int32_t i = 0; i < length; i++) {
        CHECK(found.ids[i] == expected.ids[i] && found.labels[i] == (i ? expected.labels[i] : LABEL_IGNORED));
        targets += found.labels[i] != LABEL_IGNORED;
    }
    ExampleSize size = tokens_size(tokens, split, index);
    CHECK(size.length == length && size.targets == targets && size.segment_count == found.segment_count);
}

TEST(examples_come_back_in_the_order_of_their_splits) {
    uint64_t hash = write_examples("tokens", EXAMPLES, HELD_OUT);
    Error error;
    Tokens *tokens = tokens_open("tokens", &error);
    CHECK_THAT(tokens, "%s", error.message);
    CHECK(tokens_hash(tokens) == hash);
    CHECK(tokens_count(tokens, SPLIT_TRAIN) == EXAMPLES - HELD_OUT);
    CHECK(tokens_count(tokens, SPLIT_EVAL) == HELD_OUT);
    for (size_t i = 0; i < EXAMPLES - HELD_OUT; i++)
        check_example(tokens, SPLIT_TRAIN, i, order[i]);
    for (size_t i = 0; i < HELD_OUT; i++)
        check_example(tokens, SPLIT_EVAL, i, order[EXAMPLES - HELD_OUT + i]);
    tokens_close(tokens);
}

TEST(equal_examples_give_equal_bytes_and_the_hash_needs_no_file) {
    uint64_t hash = write_examples("first", EXAMPLES, HELD_OUT);
    CHECK(write_examples("second", EXAMPLES, HELD_OUT) == hash);
    CHECK(write_examples(NULL, EXAMPLES, HELD_OUT) == hash);
    CHECK(write_examples(NULL, EXAMPLES, HELD_OUT + 1) != hash);
    Bytes first = contents_of("first"), second = contents_of("second");
    CHECK(first.count == second.count && memcmp(first.items, second.items, first.count) == 0);
    free(first.items);
    free(second.items);
}

// Not through file_write, whose sync would make a thousand of these slow.
static void overwrite(const char *path, const char *data, size_t length) {
    FILE *stream = fopen(path, "wb");
    CHECK(stream && fwrite(data, 1, length, stream) == length && fclose(stream) == 0);
}

static void check_refused(const char *data, size_t length, const char *cause) {
    overwrite("damaged", data, length);
    Error error;
    CHECK(!tokens_open("damaged", &error));
    CHECK_CONTAINS(error.message, "damaged: ");
    CHECK_CONTAINS(error.message, cause);
}

TEST(every_changed_byte_and_every_truncation_is_refused) {
    write_examples("tokens", 4, 1);
    Bytes file = contents_of("tokens");
    for (size_t i = 0; i < file.count; i++) {
        check_refused(file.items, i, "cut short");
        file.items[i] ^= 0x40;
        check_refused(file.items, file.count, i < 8 ? "not a token file" : i < 16 ? "version" : "is damaged");
        file.items[i] ^= 0x40;
    }
    free(file.items);
}

// The index of a file of one block and one example, from its ExampleEntry on.
typedef struct {
    ExampleEntry entry;
    uint32_t split;
    ExampleSegment segment;
    FieldEntry fields[2];
} SmallIndex;

static const SmallIndex SOUND = {
    {1, 1},
    0,
    {NO_PARENT, 2, 0},
    {{"mark", DTYPE_I32, COUNT_TOKENS, 1}, {"weights", DTYPE_F32, COUNT_EXAMPLES, 2}}};

// Gives the file that index with one number changed, and a checksum that agrees.
#define FORGE(file, member, value) forge(file, offsetof(SmallIndex, member), value)
static const Bytes *forge(const Bytes *file, size_t offset, int32_t value) {
    enum { INDEX_BYTES = sizeof(BlockEntry) + sizeof SOUND };
    char *trailer = file->items + file->count - TRAILER_BYTES, *index = trailer - INDEX_BYTES;
    memcpy(trailer - sizeof SOUND, &SOUND, sizeof SOUND);
    memcpy(trailer - sizeof SOUND + offset, &value, sizeof value);
    uint64_t checksum = hash_bytes(index, INDEX_BYTES, hash_bytes(trailer, TRAILER_BYTES - 8, 0));
    memcpy(trailer + TRAILER_BYTES - 8, &checksum, sizeof checksum);
    return file;
}

static void check_contradicts(const Bytes *file) {
    check_refused(file->items, file->count, "contradicts itself");
}

static void check_read_fails(const Bytes *file, const char *cause) {
    overwrite("damaged", file->items, file->count);
    Error error;
    Example example;
    Tokens *tokens = tokens_open("damaged", &error);
    CHECK(tokens && !tokens_read(tokens, SPLIT_TRAIN, 0, &example, &error));
    CHECK_CONTAINS(error.message, cause);
    tokens_close(tokens);
}

TEST(an_index_is_not_trusted_for_its_checksum_alone) {
    write_examples("tokens", 1, 0);
    Bytes file = contents_of("tokens");
    check_contradicts(FORGE(&file, entry.segment_count, 2));
    check_contradicts(FORGE(&file, entry.segment_count, -1));
    check_contradicts(FORGE(&file, entry.targets, 2));
    check_contradicts(FORGE(&file, split, 1));
    check_contradicts(FORGE(&file, segment.parent, 0));
    check_contradicts(FORGE(&file, segment.length, -2));
    check_contradicts(FORGE(&file, segment.length, INT32_MAX));
    check_contradicts(FORGE(&file, fields[0].name[48], -1));
    check_contradicts(FORGE(&file, fields[0].dtype, 99));
    check_contradicts(FORGE(&file, fields[1].count, COUNT_SEGMENTS));
    check_contradicts(FORGE(&file, fields[1].columns, INT32_MAX));
    check_read_fails(FORGE(&file, segment.length, 3), "does not decompress");
    check_read_fails(FORGE(&file, entry.targets, 0), "disagrees with the index");
    free(file.items);
}

static uint64_t hash_of(const ExampleSegment segments[3], const FieldValues *field) {
    static const int32_t IDS[] = {5, 6, 7, 8};
    Error error;
    uint64_t hash = 0;
    TokensWriter *writer = tokens_create(NULL, &error);
    CHECK(tokens_append(writer, &(Example){segments, 3, IDS, IDS, field, .field_count = field != NULL},
                        &error));
    CHECK(tokens_finish(writer, (const uint32_t *[]){order, order}, (size_t[]){1, 0}, &hash, &error));
    CHECK(!tokens_append(writer, &(Example){segments, 3, IDS, IDS, make_example(0).fields, .field_count = 1},
                         &error));
    CHECK_CONTAINS(error.message, "not those of the first example");
    tokens_writer_free(writer);
    return hash;
}

TEST(the_hash_covers_parents_groups_and_fields) {
    const ExampleSegment pair[] = {{NO_PARENT, 2, 0}, {0, 1, 1}, {0, 1, 2}};
    const uint64_t hashes[] = {
        hash_of(pair, NULL),
        hash_of((ExampleSegment[]){pair[0], pair[1], {1, 1, 2}}, NULL),
        hash_of((ExampleSegment[]){pair[0], pair[1], {0, 1, 1}}, NULL),
        hash_of(pair, &(FieldValues){{"a", DTYPE_F32, COUNT_EXAMPLES, 1}, &(float){1}}),
        hash_of(pair, &(FieldValues){{"a", DTYPE_F32, COUNT_EXAMPLES, 1}, &(float){2}}),
        hash_of(pair, &(FieldValues){{"b", DTYPE_F32, COUNT_EXAMPLES, 1}, &(float){1}}),
    };
    for (size_t i = 0; i < COUNT_OF(hashes); i++)
        for (size_t j = 0; j < i; j++)
            CHECK(hashes[i] != hashes[j]);
}

TEST(a_writer_refuses_nonsense_and_leaves_no_file) {
    Error error;
    TokensWriter *writer = tokens_create("tokens", &error);
    const int32_t good[] = {1, 2}, negative[] = {1, -1};
    const ExampleSegment root = {NO_PARENT, 2, 0}, loop[] = {{NO_PARENT, 1, 0}, {1, 1, 0}};
    CHECK(!tokens_append(writer, &(Example){&root, 1, negative, .labels = good}, &error));
    CHECK(!tokens_append(writer, &(Example){&root, 1, good, .labels = negative}, &error));
    CHECK(!tokens_append(writer, &(Example){loop, 2, good, .labels = good}, &error));
    CHECK(!tokens_append(writer, &(Example){0}, &error));
    uint64_t hash;
    CHECK(!tokens_finish(writer, (const uint32_t *[]){order, NULL}, (size_t[]){1, 0}, &hash, &error));
    tokens_writer_free(writer);
    CHECK(!file_exists("tokens"));
    CHECK(!tokens_create("absent/tokens", &error));
    CHECK_CONTAINS(error.message, "absent/tokens");
}
