// A program's sampling routine: its limits, and its passes. Nothing here waits for the device unless it says
// so.
#ifndef QLC_SERVE_SAMPLER_H
#define QLC_SERVE_SAMPLER_H

#include "runtime/exec/interpreter.h"
#include "runtime/format/sampling.h"

typedef struct {
    Interpreter *interpreter;
    int32_t blocks[SAMPLING_CALLS];
    int32_t places, prefill_tokens, cache_rows, score_columns;
    int64_t long_above; // the length beyond which all of a sequence's positions rotate otherwise, or 0
    bool recurs;        // some layers carry a state along the tokens
    int32_t *tokens;    // SAMPLED_TOKENS
    const float *scores;

    Inputs inputs; // of the pass that is being put together
    Cursor *cursors;
    Segment *segments;
    Event *marks[2];
    int64_t mark_count;
} Sampler;

// The sampler starts zeroed, and is closed whatever this returns.
bool sampler_open(Sampler *sampler, Interpreter *interpreter, Error *error);
void sampler_close(Sampler *sampler);

// The rows of a sequence's tokens from `first` up to `end`, which are in `tokens` already.
typedef struct {
    int32_t place, start; // the latter is the row of position 0
    int32_t first, end, length;
} Passage;

// Adds to a prefill pass, issuing each that is full. The last is left for sampler_issue.
bool sampler_prefill(Sampler *sampler, Passage passage, Error *error);

// Adds to a pass that forks or decodes, for places in rising order.
void sampler_add(Sampler *sampler, int32_t place, Runs runs, uint64_t key);

// Only SAMPLING_OPEN runs without any tokens.
bool sampler_issue(Sampler *sampler, SamplingCall call, Error *error);

// Marks the end of what has been issued, and waits until the device has reached the mark before it.
bool sampler_mark(Sampler *sampler, Error *error);

#endif
