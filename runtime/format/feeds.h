// The inputs that a `feed` instruction can name: a fact that packing knows, a group's total over the step, or
// a field of the examples. A target is one token to predict; targets ascend by row.
#ifndef QLC_FORMAT_FEEDS_H
#define QLC_FORMAT_FEEDS_H

#include "runtime/format/program.h"

typedef enum {
    FEED_TOKENS,
    FEED_POSITIONS,
    FEED_LENGTHS,         // of the token's example: its longest path from root to leaf
    FEED_DROPOUT_KEYS,    // a function of the seed, step, example and position alone
    FEED_CURSORS,         // rows of Cursor, from the generator; a pass may have room for fewer than all
    FEED_TOKEN_EXAMPLES,  // within the micro-batch
    FEED_TOKEN_PATHS,     // how many of its example's paths from root to leaf pass through it
    FEED_SEGMENTS,        // rows of Segment
    FEED_TARGET_ROWS,     // the row that predicts it
    FEED_TARGET_TOKENS,   // what it should be
    FEED_TARGET_EXAMPLES, // within the micro-batch
    FEED_TARGET_GROUPS,   // of the segment that holds it
    FEED_STEP_TARGETS,    // over all micro-batches of the step
    FEED_STEP_EXAMPLES,   // likewise
    FEED_EXAMPLE_IDS,     // numbered through the training split and then the evaluation split
    FEED_LEADS,           // 1 on the first of the ranks that divide the tokens, and 0 on the others
    // A row for each of the program's lr_factors, so list those before asking for it. Row g is adamw's
    // `schedule` for optimizer group g: the step's rate times lr_factors[g], then the two bias corrections.
    FEED_SCHEDULE,
    FEED_KINDS
} Feed;

// A group's number follows each of these.
#define GROUP_TOKENS_PREFIX "step_tokens." // the step's tokens in segments of that group
#define LAST_ROWS_PREFIX "last_rows."      // each example's last row in that group, or -1

#define FIELD_PREFIX "field." // then the name of a field

// The fields with a row for each target that sampled examples have.
#define SAMPLED_LOGPROB_FIELD "sampled_logprob" // f32; 0 in an answer that is the data's
#define TARGET_NUMBER_FIELD "target_number"     // i32: from 0, through the batch

// What an input, or a field of the examples, is called and how it is shaped.
typedef struct {
    const char *name;
    Dtype dtype;
    Count count;
    int32_t columns;
} Field;

typedef struct {
    Field field;
    void *values;
} FieldValues;

enum { MAX_FIELD_COLUMNS = 1 << 16 };

extern const Field FEEDS[FEED_KINDS];

// A program whose ranks divide each micro-batch's tokens declares two counts, and each has a feed.
enum { SEGMENT_PIECES = 3 };
extern const CountInfo COUNT_OWN_SEGMENTS;
CountInfo count_whole_tokens(int32_t parts);

// Between the rows of the whole micro-batch and those of its parts, laid end to end.
typedef struct {
    int32_t place;  // of this row of the whole
    int32_t source; // of this row of the parts
} RowOrder;

// Their count is negative in any other program.
Field feed_row_order(const Program *program);
Field feed_own_segments(const Program *program); // for the rank's own queries, and the keys of the whole

// Examples can hold f32 and i32 values, with a row for each example, token or target.
bool field_is_storable(Field field);
bool fields_match(Field a, Field b); // in shape, whatever their names

Feed feed_named(const char *name);                        // FEED_KINDS unless it is a fact
int32_t feed_group(const char *prefix, const char *name); // -1 unless it is that prefix and a group
const char *feed_field(const char *name);                 // NULL unless it is a field

// Gives a fact or a total the shape that goes with its name; a field keeps its own. False if it is none of
// these.
bool feed_resolve(const Program *program, Field *feed);
int64_t feed_rows(const Program *program, Field feed);                 // at the program's capacity
Field feed_of(const Program *program, const feed_fields *instruction); // as it asks for it

#endif
