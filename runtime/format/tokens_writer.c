// Writes a token file, and hashes its contents.
#include <errno.h>
#include <string.h>
#include <zstd.h>

#include "runtime/base/file.h"
#include "runtime/format/migrate.h"
#include "runtime/format/tokens_layout.h"

enum { COMPRESSION_LEVEL = 3 };

struct TokensWriter {
    Draft draft; // has no stream when only the hash is wanted
    ZSTD_CCtx *compressor;
    Bytes block; // the open one
    uint32_t block_examples;
    Bytes stored;
    LIST(BlockEntry) blocks;
    LIST(ExampleEntry) examples;
    LIST(ExampleSegment) segments;
    LIST(FieldEntry) fields;
    uint64_t written_bytes, hash;
};

static void write_bytes(TokensWriter *writer, const void *data, size_t length) {
    fwrite(data, 1, length, writer->draft.stream);
    writer->written_bytes += length;
}

TokensWriter *tokens_create(const char *path, Error *error) {
    TokensWriter *writer = allocate(1, sizeof *writer);
    if (!path)
        return writer;
    writer->compressor = ZSTD_createCCtx();
    if (!(writer->compressor || FAIL(error, "%s: out of memory", path)) ||
        !draft_open(&writer->draft, path, error)) {
        tokens_writer_free(writer);
        return NULL;
    }
    TokensHeader header = {.version = FORMAT_VERSION};
    memcpy(header.signature, TOKENS_SIGNATURE, sizeof header.signature);
    write_bytes(writer, &header, sizeof header);
    return writer;
}

static bool write_block(TokensWriter *writer, Error *error) {
    size_t plain_bytes = writer->block.count, room = ZSTD_compressBound(plain_bytes);
    LIST_RESERVE(writer->stored, room);
    char *stored = writer->stored.items;
    size_t stored_bytes = ZSTD_compressCCtx(writer->compressor, stored, room, writer->block.items,
                                            plain_bytes, COMPRESSION_LEVEL);
    if (ZSTD_isError(stored_bytes))
        return FAIL(error, "%s: %s", writer->draft.path, ZSTD_getErrorName(stored_bytes));
    LIST_PUSH(writer->blocks, (BlockEntry){(uint32_t)stored_bytes, writer->block_examples,
                                           hash_bytes(stored, stored_bytes, 0)});
    write_bytes(writer, stored, stored_bytes);
    return !ferror(writer->draft.stream) || FAIL(error, "%s: %s", writer->draft.path, strerror(errno));
}

static bool close_block(TokensWriter *writer, Error *error) {
    bool ok = !writer->draft.stream || !writer->block_examples || write_block(writer, error);
    writer->block.count = writer->block_examples = 0;
    return ok;
}

static bool check_fields(TokensWriter *writer, const Example *example, Error *error) {
    if (example->field_count > EXAMPLE_MAX_FIELDS)
        return FAIL(error, "an example may have at most %d fields", EXAMPLE_MAX_FIELDS);
    if (!writer->examples.count)
        writer->fields.count = 0;
    bool same = !writer->examples.count || (size_t)example->field_count == writer->fields.count;
    for (int32_t i = 0; same && i < example->field_count; i++) {
        Field field = example->fields[i].field;
        FieldEntry entry = {"", field.dtype, field.count, field.columns};
        if (!field_is_storable(field) || strlen(field.name) >= sizeof entry.name)
            return FAIL(error,
                        "a token file cannot hold the field %s: check its type, rows, columns and name",
                        field.name);
        memcpy(entry.name, field.name, strlen(field.name));
        if (!writer->examples.count)
            LIST_PUSH(writer->fields, entry);
        same = memcmp(&entry, &writer->fields.items[i], sizeof entry) == 0;
    }
    return same || FAIL(error, "an example's fields are not those of the first example");
}

// Checkpoints hold the hash, so an example must keep its own across versions. The first lengths say all about
// a root with up to two children, each in the group of its number, and only other trees are hashed whole.
static void hash_tree(TokensWriter *writer, ExampleSize size) {
    enum { LENGTHS = 3 };
    int32_t outline[LENGTHS + 2] = {size.segment_count, [LENGTHS + 1] = size.targets};
    bool says_all = size.segment_count <= LENGTHS;
    for (int32_t i = 0; i < MIN(size.segment_count, LENGTHS); i++) {
        outline[1 + i] = size.segments[i].length;
        says_all &= size.segments[i].parent <= 0 && size.segments[i].group == i;
    }
    writer->hash = hash_bytes(outline, sizeof outline, writer->hash);
    if (!says_all)
        writer->hash = hash_bytes(size.segments, size.segment_count * sizeof *size.segments, writer->hash);
}

bool tokens_append(TokensWriter *writer, const Example *example, Error *error) {
    ExampleSize size;
    if (!example_size(example, &size, error) || !check_fields(writer, example, error))
        return false;
    size_t bytes =
        example_bytes(size.length, writer->fields.items, writer->fields.count, example->note_bytes);
    if (bytes > EXAMPLE_MAX_BYTES)
        return FAIL(error, "an example and its fields take more than %d MiB", EXAMPLE_MAX_BYTES >> 20);
    LIST_RESERVE(writer->block, bytes);
    int32_t *ids = (void *)(writer->block.items + writer->block.count), *labels = ids + size.length;
    for (int32_t i = 0; i < size.length; i++) {
        int32_t label = i == 0 ? LABEL_IGNORED : example->labels[i];
        if (example->ids[i] < 0 || (label < 0 && label != LABEL_IGNORED))
            return FAIL(error, "token %d of an example has a negative id or label", i + 1);
        ids[i] = example->ids[i];
        labels[i] = label == ids[i] ? LABEL_OWN_ID : label;
    }
    char *next = (char *)(labels + size.length);
    for (int32_t i = 0; i < example->field_count; i++)
        next = mempcpy(next, example->fields[i].values, field_bytes(example->fields[i].field, size.length));
    memset(next, 0, round_up(example->note_bytes, sizeof(int32_t)));
    if (example->note_bytes)
        memcpy(next, example->note, example->note_bytes);
    hash_tree(writer, size);
    writer->hash = hash_bytes(ids, bytes, writer->hash);
    LIST_PUSH(writer->examples, (ExampleEntry){size.segment_count + (example->note_bytes > 0), size.targets});
    for (int32_t i = 0; i < size.segment_count; i++)
        LIST_PUSH(writer->segments, size.segments[i]);
    if (example->note_bytes)
        LIST_PUSH(writer->segments, (ExampleSegment){NOTE_PARENT, example->note_bytes, 0});
    writer->block.count += bytes;
    writer->block_examples++;
    return writer->block.count < BLOCK_BYTES || close_block(writer, error);
}

static void append_items(Bytes *bytes, const void *items, size_t count, size_t item_bytes) {
    if (count)
        bytes_append(bytes, items, count * item_bytes);
}

static void write_index(TokensWriter *writer, const uint32_t *const splits[SPLIT_COUNT],
                        const size_t split_sizes[SPLIT_COUNT]) {
    TokensTrailer trailer = {.index_offset = writer->written_bytes,
                             .block_count = (uint32_t)writer->blocks.count,
                             .example_count = (uint32_t)writer->examples.count,
                             .hash = writer->hash};
    Bytes index = {0};
    append_items(&index, writer->blocks.items, writer->blocks.count, sizeof(BlockEntry));
    append_items(&index, writer->examples.items, writer->examples.count, sizeof(ExampleEntry));
    for (int split = 0; split < SPLIT_COUNT; split++) {
        trailer.split_sizes[split] = (uint32_t)split_sizes[split];
        append_items(&index, splits[split], split_sizes[split], sizeof(uint32_t));
    }
    append_items(&index, writer->segments.items, writer->segments.count, sizeof(ExampleSegment));
    append_items(&index, writer->fields.items, writer->fields.count, sizeof(FieldEntry));
    trailer.checksum = index_checksum(&index, &trailer);
    bytes_append(&index, &trailer, sizeof trailer);
    write_bytes(writer, index.items, index.count);
    free(index.items);
}

bool tokens_finish(TokensWriter *writer, const uint32_t *const splits[SPLIT_COUNT],
                   const size_t split_sizes[SPLIT_COUNT], uint64_t *hash, Error *error) {
    for (int split = 0; split < SPLIT_COUNT; split++) {
        for (size_t i = 0; i < split_sizes[split]; i++)
            if (splits[split][i] >= writer->examples.count)
                return FAIL(error, "a split lists example %u, which was never appended", splits[split][i]);
        writer->hash = hash_bytes(splits[split], split_sizes[split] * sizeof(uint32_t), writer->hash);
    }
    FOR_EACH (field, writer->fields)
        writer->hash = hash_bytes(field, sizeof *field, writer->hash);
    *hash = writer->hash;
    if (!writer->draft.stream)
        return true;
    if (!close_block(writer, error))
        return false;
    write_index(writer, splits, split_sizes);
    return draft_commit(&writer->draft, error);
}

void tokens_writer_free(TokensWriter *writer) {
    if (!writer)
        return;
    draft_discard(&writer->draft);
    ZSTD_freeCCtx(writer->compressor);
    free(writer->block.items);
    free(writer->stored.items);
    free(writer->blocks.items);
    free(writer->examples.items);
    free(writer->segments.items);
    free(writer->fields.items);
    free(writer);
}
