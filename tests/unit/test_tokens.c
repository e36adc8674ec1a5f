#include "runtime/base/file.h"
#include "runtime/base/hash.h"
#include "runtime/format/tokens.h"
#include "tests/support/check.h"

enum { EXAMPLES = 300, HELD_OUT = 7, LONG_EXAMPLE = 100, LONG_LENGTH = 10000, TRAILER_BYTES = 40 };

// A function of its number: of 1 to 3 segments, with labels ignored, equal to the id, or neither.
static Example make_example(uint32_t number) {
    static int32_t ids[LONG_LENGTH], labels[LONG_LENGTH];
    Example example = {.segment_count = 1 + (int32_t)number % 3, .ids = ids, .labels = labels};
    for (int i = 0; i < example.segment_count; i++) {
        example.segment_lengths[i] =
            number == LONG_EXAMPLE ? LONG_LENGTH / 2 : 2 + (int32_t)(number + i) % 40;
        example.length += example.segment_lengths[i];
    }
    for (int32_t i = 0; i < example.length; i++) {
        ids[i] = (int32_t)(hash_combine(number, (uint64_t)i) % 200000);
        labels[i] = i % 4 == 3 ? LABEL_IGNORED : ids[i] + (i % 4 == 2);
    }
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
    CHECK(found.length == expected.length && found.segment_count == expected.segment_count);
    CHECK(memcmp(found.segment_lengths, expected.segment_lengths, sizeof found.segment_lengths) == 0);
    int32_t targets = 0;
    for (int32_t i = 0; i < found.length; i++) {
        CHECK(found.ids[i] == expected.ids[i] && found.labels[i] == (i ? expected.labels[i] : LABEL_IGNORED));
        targets += found.labels[i] != LABEL_IGNORED;
    }
    ExampleSize size = tokens_size(tokens, split, index);
    CHECK(size.length == found.length && size.targets == targets && size.segments == found.segment_count);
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

// Gives a file of one block and one example another index entry, with a checksum that agrees.
static void forge_entry(Bytes *file, const int32_t entry[5]) {
    enum { BLOCK_BYTES = 16, ENTRY_BYTES = 20, INDEX_BYTES = BLOCK_BYTES + ENTRY_BYTES + 4 };
    char *trailer = file->items + file->count - TRAILER_BYTES, *index = trailer - INDEX_BYTES;
    memcpy(index + BLOCK_BYTES, entry, ENTRY_BYTES);
    uint64_t checksum = hash_bytes(index, INDEX_BYTES, hash_bytes(trailer, TRAILER_BYTES - 8, 0));
    memcpy(trailer + TRAILER_BYTES - 8, &checksum, sizeof checksum);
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
    const int32_t impossible[][5] = {
        {4, 2, 1, 1, 1}, {1, -2, 0, 0, 1}, {1, INT32_MAX, 0, 0, 1}, {1, 2, 0, 0, 2}};
    for (size_t i = 0; i < COUNT_OF(impossible); i++) {
        forge_entry(&file, impossible[i]);
        check_refused(file.items, file.count, "contradicts itself");
    }
    forge_entry(&file, (int32_t[]){1, 3, 0, 0, 1});
    check_read_fails(&file, "does not decompress");
    forge_entry(&file, (int32_t[]){1, 2, 0, 0, 0});
    check_read_fails(&file, "disagrees with the index");
    free(file.items);
}

TEST(a_writer_refuses_nonsense_and_leaves_no_file) {
    Error error;
    TokensWriter *writer = tokens_create("tokens", &error);
    const int32_t good[] = {1, 2}, negative[] = {1, -1};
    CHECK(!tokens_append(writer, &(Example){1, {2}, 2, negative, good}, &error));
    CHECK(!tokens_append(writer, &(Example){1, {2}, 2, good, negative}, &error));
    CHECK(!tokens_append(writer, &(Example){1, {1}, 2, good, good}, &error));
    CHECK(!tokens_append(writer, &(Example){0}, &error));
    uint64_t hash;
    CHECK(!tokens_finish(writer, (const uint32_t *[]){order, NULL}, (size_t[]){1, 0}, &hash, &error));
    tokens_writer_free(writer);
    CHECK(!file_exists("tokens"));
    CHECK(!tokens_create("absent/tokens", &error));
    CHECK_CONTAINS(error.message, "absent/tokens");
}
