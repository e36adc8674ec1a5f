// The token file's records, for its writer, its reader and their migration. docs/reference/formats.md gives
// the layout: a header, the blocks, the index and a trailer, all little-endian. The trailer's checksum covers
// the index, and the index's cover the blocks.
#ifndef QLC_FORMAT_TOKENS_LAYOUT_H
#define QLC_FORMAT_TOKENS_LAYOUT_H

#include "runtime/base/hash.h"
#include "runtime/format/tokens.h"

#define TOKENS_SIGNATURE "QLCTOKEN"

enum {
    TOKEN_BYTES = 2 * sizeof(int32_t), // an id and a label
    BLOCK_BYTES =
        4096 * TOKEN_BYTES, // a shuffled read decodes a whole block, so it closes once it holds these
    EXAMPLE_MAX_BYTES = EXAMPLE_MAX_TOKENS * TOKEN_BYTES, // with its fields
    LABEL_OWN_ID = -1, // the usual label, stored in a form that compresses to nothing
    NOTE_PARENT = -2,  // of an entry after an example's segments, whose length is the bytes of its note
};

typedef struct {
    char signature[8];
    uint64_t version;
} TokensHeader;

// The index holds these for the blocks, these for the examples, the splits, all segments, and then the
// fields.
typedef struct {
    uint32_t stored_bytes, example_count;
    uint64_t checksum;
} BlockEntry;

typedef struct {
    int32_t segment_count, targets;
} ExampleEntry;

typedef struct {
    char name[52];
    int32_t dtype, count, columns;
} FieldEntry;

typedef struct {
    uint64_t index_offset;
    uint32_t block_count, example_count, split_sizes[SPLIT_COUNT];
    uint64_t hash, checksum;
} TokensTrailer;

static inline Field field_of(const FieldEntry *entry) {
    return (Field){entry->name, (Dtype)entry->dtype, entry->count, entry->columns};
}

// What an example takes in its block: its ids, its labels, each field, and its note in whole words.
static inline size_t example_bytes(int32_t length, const FieldEntry *fields, size_t field_count,
                                   uint32_t note_bytes) {
    size_t bytes = (size_t)length * TOKEN_BYTES + round_up(note_bytes, sizeof(int32_t));
    for (size_t i = 0; i < field_count; i++)
        bytes += field_bytes(field_of(&fields[i]), length);
    return bytes;
}

static inline size_t splits_bytes(const TokensTrailer *trailer) {
    return ((size_t)trailer->split_sizes[SPLIT_TRAIN] + trailer->split_sizes[SPLIT_EVAL]) * sizeof(uint32_t);
}

static inline uint64_t index_checksum(const Bytes *index, const TokensTrailer *trailer) {
    return hash_bytes(index->items, index->count, hash_bytes(trailer, offsetof(TokensTrailer, checksum), 0));
}

#endif
