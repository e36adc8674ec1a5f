// An example: a tree of segments of tokens, and named fields.
#ifndef QLC_FORMAT_EXAMPLE_H
#define QLC_FORMAT_EXAMPLE_H

#include "runtime/format/feeds.h"

enum { LABEL_IGNORED = -100, NO_PARENT = -1 };
enum { EXAMPLE_MAX_TOKENS = 1 << 24, TREE_MAX_SEGMENTS = 1024, EXAMPLE_MAX_FIELDS = 16 };

// It continues its parent, unseen by its siblings. The root comes first, and a parent before its children.
// Only a root with children may be empty, as it is for sequences that share nothing.
typedef struct {
    int32_t parent, length;
    int32_t group; // how a loss tells its targets from others of the example
} ExampleSegment;

// The ids, the labels and a field of tokens or targets each have a row for every token, segment after
// segment. A label is unshifted: the target at its own position. The root's first label is always ignored.
typedef struct {
    const ExampleSegment *segments;
    int32_t segment_count;
    const int32_t *ids, *labels;
    const FieldValues *fields;
    int32_t field_count;
    const char *note; // bytes that a token file keeps with it, and that no program reads
    int32_t note_bytes;
} Example;

// What is known of an example without its tokens.
typedef struct {
    const ExampleSegment *segments;
    int32_t segment_count, length, targets;
} ExampleSize;

typedef struct {
    int32_t length; // of all segments together; 0 unless they are a tree within the limits
    int32_t longest_path;
    int64_t path_tokens; // over all paths from the root to a leaf
} Tree;

// `positions`, unless it is NULL, receives that of each segment's first token.
Tree tree_measure(const ExampleSegment *segments, int32_t count, int32_t *positions);

// Fails unless the segments are a tree within the limits.
bool example_size(const Example *example, ExampleSize *size, Error *error);

// The tokens before the last run of targets, which is the answer; all of them if there is none.
int32_t prompt_length(const int32_t *labels, int32_t length);

// What a field takes in an example of this length.
static inline size_t field_bytes(Field field, int32_t length) {
    return (size_t)(field.count == COUNT_EXAMPLES ? 1 : length) * field.columns * dtype_bytes(field.dtype);
}

#endif
