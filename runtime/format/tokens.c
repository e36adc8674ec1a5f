// Reads a token file.
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zstd.h>

#include "runtime/base/file.h"
#include "runtime/format/migrate.h"
#include "runtime/format/tokens_layout.h"

typedef struct {
    int64_t offset_bytes;
    size_t bytes;
} BlockPlace;

typedef struct {
    uint32_t block, bytes_before, first_segment;
} ExamplePlace;

struct Tokens {
    char *path;
    int descriptor;
    unsigned permissions;
    TokensTrailer trailer;
    Bytes index;
    const BlockEntry *blocks; // these five point into the index
    const ExampleEntry *examples;
    const uint32_t *splits[SPLIT_COUNT];
    const ExampleSegment *segments;
    const FieldEntry *fields;
    size_t field_count;
    BlockPlace *block_places;
    ExamplePlace *example_places;
    ZSTD_DCtx *decompressor;
    char *stored, *block;
    int32_t *labels;
    FieldValues values[EXAMPLE_MAX_FIELDS];
    const BlockEntry *decoded; // whose tokens `block` holds
};

static bool fail_damaged(const Tokens *tokens, const char *cause, Error *error) {
    return FAIL(error, "%s: the token file is damaged (%s); compile the recipe again", tokens->path, cause);
}

static bool read_bytes(const Tokens *tokens, void *to, size_t length, int64_t offset, Error *error) {
    return file_read_at(tokens->descriptor, tokens->path, to, length, offset, error);
}

static bool read_header(const Tokens *tokens, TokensHeader *header, Error *error) {
    if (!read_bytes(tokens, header, sizeof *header, 0, error))
        return false;
    if (memcmp(header->signature, TOKENS_SIGNATURE, sizeof header->signature) != 0)
        return FAIL(error, "%s: not a token file", tokens->path);
    return migrate_knows(header->version) ||
           FAIL(error, "%s: a token file of version %llu; this build reads %d", tokens->path,
                (unsigned long long)header->version, FORMAT_VERSION);
}

static bool read_index(Tokens *tokens, uint64_t file_bytes, Error *error) {
    TokensTrailer *trailer = &tokens->trailer;
    if (file_bytes < sizeof(TokensHeader) + sizeof *trailer)
        return fail_damaged(tokens, "it is cut short", error);
    uint64_t index_end = file_bytes - sizeof *trailer;
    if (!read_bytes(tokens, trailer, sizeof *trailer, (int64_t)index_end, error))
        return false;
    if (trailer->index_offset < sizeof(TokensHeader) || trailer->index_offset > index_end)
        return fail_damaged(tokens, "it is cut short, or its end is overwritten", error);
    size_t bytes = index_end - trailer->index_offset;
    tokens->index = (Bytes){allocate(bytes + 1, 1), bytes, bytes + 1};
    return read_bytes(tokens, tokens->index.items, bytes, (int64_t)trailer->index_offset, error) &&
           (index_checksum(&tokens->index, trailer) == trailer->checksum ||
            fail_damaged(tokens, "it is cut short, or its index fails its checksum", error));
}

// Finds the index's lists. This and the next are false when it contradicts itself.
static bool divide_index(Tokens *tokens) {
    const TokensTrailer *trailer = &tokens->trailer;
    size_t size = tokens->index.count;
    size_t used = trailer->block_count * sizeof(BlockEntry) + trailer->example_count * sizeof(ExampleEntry) +
                  splits_bytes(trailer);
    if (used > size)
        return false;
    tokens->blocks = (const void *)tokens->index.items;
    tokens->examples = (const ExampleEntry *)(tokens->blocks + trailer->block_count);
    tokens->splits[SPLIT_TRAIN] = (const uint32_t *)(tokens->examples + trailer->example_count);
    tokens->splits[SPLIT_EVAL] = tokens->splits[SPLIT_TRAIN] + trailer->split_sizes[SPLIT_TRAIN];
    tokens->segments = (const void *)(tokens->index.items + used);
    for (uint32_t i = 0; i < trailer->example_count && used <= size; i++)
        used += (uint32_t)tokens->examples[i].segment_count * sizeof(ExampleSegment);
    if (used > size || (size - used) % sizeof(FieldEntry) ||
        size - used > EXAMPLE_MAX_FIELDS * sizeof(FieldEntry))
        return false;
    tokens->fields = (const void *)(tokens->index.items + used);
    tokens->field_count = (size - used) / sizeof(FieldEntry);
    for (const FieldEntry *entry = tokens->fields; entry < tokens->fields + tokens->field_count; entry++)
        if (entry->name[sizeof entry->name - 1] || !field_is_storable(field_of(entry)))
            return false;
    return true;
}

static const ExampleSegment *segments_of(const Tokens *tokens, uint32_t example) {
    return tokens->segments + tokens->example_places[example].first_segment;
}

static uint32_t note_bytes_of(const Tokens *tokens, uint32_t example) {
    int32_t count = tokens->examples[example].segment_count;
    const ExampleSegment *segments = segments_of(tokens, example);
    return count > 0 && segments[count - 1].parent == NOTE_PARENT ? (uint32_t)segments[count - 1].length : 0;
}

static ExampleSize size_of(const Tokens *tokens, uint32_t example) {
    const ExampleEntry *entry = &tokens->examples[example];
    const ExampleSegment *segments = segments_of(tokens, example);
    int32_t count = entry->segment_count - (note_bytes_of(tokens, example) > 0);
    return (ExampleSize){segments, count, tree_measure(segments, count, NULL).length, entry->targets};
}

// Finds every block and example.
static bool place_examples(Tokens *tokens) {
    const TokensTrailer *trailer = &tokens->trailer;
    tokens->block_places = allocate((size_t)trailer->block_count + 1, sizeof(BlockPlace));
    tokens->example_places = allocate((size_t)trailer->example_count + 1, sizeof(ExamplePlace));
    uint32_t example = 0, segment = 0;
    int64_t offset_bytes = sizeof(TokensHeader);
    for (uint32_t block = 0; block < trailer->block_count; block++) {
        if (tokens->blocks[block].example_count > trailer->example_count - example)
            return false;
        size_t held = 0;
        for (uint32_t i = 0; i < tokens->blocks[block].example_count; i++, example++) {
            tokens->example_places[example] = (ExamplePlace){block, (uint32_t)held, segment};
            ExampleSize size = size_of(tokens, example);
            held += example_bytes(size.length, tokens->fields, tokens->field_count,
                                  note_bytes_of(tokens, example));
            segment += tokens->examples[example].segment_count;
            if (size.targets < 0 || size.targets >= size.length || held > BLOCK_BYTES + EXAMPLE_MAX_BYTES)
                return false;
        }
        tokens->block_places[block] = (BlockPlace){offset_bytes, held};
        offset_bytes += tokens->blocks[block].stored_bytes;
    }
    for (int split = 0; split < SPLIT_COUNT; split++)
        for (uint32_t i = 0; i < trailer->split_sizes[split]; i++)
            if (tokens->splits[split][i] >= trailer->example_count)
                return false;
    return example == trailer->example_count && (uint64_t)offset_bytes == trailer->index_offset;
}

static bool allocate_buffers(Tokens *tokens, Error *error) {
    size_t most_stored = 1, most_plain = TOKEN_BYTES;
    for (uint32_t block = 0; block < tokens->trailer.block_count; block++) {
        most_stored = MAX(most_stored, tokens->blocks[block].stored_bytes);
        most_plain = MAX(most_plain, tokens->block_places[block].bytes);
    }
    tokens->stored = allocate(most_stored, 1);
    tokens->block = allocate(most_plain, 1);
    tokens->labels = allocate(most_plain / TOKEN_BYTES, sizeof(int32_t));
    tokens->decompressor = ZSTD_createDCtx();
    return tokens->decompressor || FAIL(error, "%s: out of memory", tokens->path);
}

static bool read_block(Tokens *tokens, uint32_t block, Error *error) {
    const BlockEntry *entry = &tokens->blocks[block];
    return read_bytes(tokens, tokens->stored, entry->stored_bytes, tokens->block_places[block].offset_bytes,
                      error) &&
           (hash_bytes(tokens->stored, entry->stored_bytes, 0) == entry->checksum ||
            fail_damaged(tokens, "a block fails its checksum", error));
}

static bool load(Tokens *tokens, Error *error) {
    struct stat status;
    if (tokens->descriptor < 0 || fstat(tokens->descriptor, &status) != 0)
        return FAIL(error, "%s: %s", tokens->path, strerror(errno));
    tokens->permissions = status.st_mode & DEFFILEMODE;
    TokensHeader header;
    if (!read_header(tokens, &header, error) || !read_index(tokens, (uint64_t)status.st_size, error))
        return false;
    bool sound =
        (header.version == FORMAT_VERSION || migrate_token_index(&tokens->trailer, &tokens->index)) &&
        divide_index(tokens) && place_examples(tokens);
    bool ok =
        sound ? allocate_buffers(tokens, error) : fail_damaged(tokens, "the index contradicts itself", error);
    for (uint32_t block = 0; ok && block < tokens->trailer.block_count; block++)
        ok = read_block(tokens, block, error);
    return ok;
}

Tokens *tokens_open(const char *path, Error *error) {
    Tokens *tokens = allocate(1, sizeof *tokens);
    tokens->path = text_copy(path);
    tokens->descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (load(tokens, error))
        return tokens;
    tokens_close(tokens);
    return NULL;
}

void tokens_close(Tokens *tokens) {
    if (!tokens)
        return;
    if (tokens->descriptor >= 0)
        close(tokens->descriptor);
    ZSTD_freeDCtx(tokens->decompressor);
    free(tokens->path);
    free(tokens->index.items);
    free(tokens->block_places);
    free(tokens->example_places);
    free(tokens->stored);
    free(tokens->block);
    free(tokens->labels);
    free(tokens);
}

uint64_t tokens_hash(const Tokens *tokens) {
    return tokens->trailer.hash;
}

unsigned tokens_permissions(const Tokens *tokens) {
    return tokens->permissions;
}

size_t tokens_count(const Tokens *tokens, Split split) {
    return tokens->trailer.split_sizes[split];
}

ExampleSize tokens_size(const Tokens *tokens, Split split, size_t index) {
    return size_of(tokens, tokens->splits[split][index]);
}

static bool decode_block(Tokens *tokens, uint32_t block, Error *error) {
    if (tokens->decoded == &tokens->blocks[block])
        return true;
    tokens->decoded = NULL;
    if (!read_block(tokens, block, error))
        return false;
    size_t plain_bytes = tokens->block_places[block].bytes;
    if (ZSTD_decompressDCtx(tokens->decompressor, tokens->block, plain_bytes, tokens->stored,
                            tokens->blocks[block].stored_bytes) != plain_bytes)
        return fail_damaged(tokens, "a block does not decompress", error);
    tokens->decoded = &tokens->blocks[block];
    return true;
}

bool tokens_read(Tokens *tokens, Split split, size_t index, Example *example, Error *error) {
    ExampleSize size = tokens_size(tokens, split, index);
    ExamplePlace place = tokens->example_places[tokens->splits[split][index]];
    if (!decode_block(tokens, place.block, error))
        return false;
    int32_t length = size.length, targets = 0;
    const int32_t *ids = (const void *)(tokens->block + place.bytes_before), *stored_labels = ids + length;
    bool valid = stored_labels[0] == LABEL_IGNORED;
    for (int32_t i = 0; i < length; i++) {
        int32_t label = stored_labels[i] == LABEL_OWN_ID ? ids[i] : stored_labels[i];
        valid &= ids[i] >= 0 && (label >= 0 || label == LABEL_IGNORED);
        targets += label != LABEL_IGNORED;
        tokens->labels[i] = label;
    }
    char *next = tokens->block + place.bytes_before + (size_t)length * TOKEN_BYTES;
    for (size_t i = 0; i < tokens->field_count; i++) {
        tokens->values[i] = (FieldValues){field_of(&tokens->fields[i]), next};
        next += field_bytes(tokens->values[i].field, length);
    }
    *example = (Example){size.segments,
                         size.segment_count,
                         ids,
                         tokens->labels,
                         tokens->values,
                         (int32_t)tokens->field_count,
                         .note = next,
                         .note_bytes = (int32_t)note_bytes_of(tokens, tokens->splits[split][index])};
    // Callers size their buffers by the index, so an example must agree with it.
    return (valid && targets == size.targets) ||
           fail_damaged(tokens, "an example disagrees with the index", error);
}
