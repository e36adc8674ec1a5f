// What a program that samples and the generator that drives it agree on.
//
// The routine of TRIGGER_SAMPLING has a call for each SamplingCall, in that order. The first comes before the
// loop and makes the cache, which ends with the routine as any temporary does. The generator then issues the
// others as often, and in whatever order, it needs.
#ifndef QLC_FORMAT_SAMPLING_H
#define QLC_FORMAT_SAMPLING_H

#include "kernels/generation/runs.h"

typedef enum {
    SAMPLING_OPEN,
    SAMPLING_PREFILL, // caches pieces of prompts; it has the feed of `segments` too
    SAMPLING_FORK,    // copies the recurrent states of its first cursor's place to those of the others
    SAMPLING_DECODE,  // caches one token for each place, and draws the next
    SAMPLING_CALLS
} SamplingCall;

// Two pinned tables with a row for each row of the cache. The host writes the prompts' tokens, and decoding
// writes each drawn token, with its scores, in the row after the one that it was drawn from.
#define SAMPLED_TOKENS "sampling.tokens" // i32
#define SAMPLED_SCORES "sampling.scores" // f32: the token's log-probability, or every output of a score head

// A row of FEED_CURSORS: where a token stands.
typedef struct {
    int32_t row; // of the cache
    int32_t position;
    int32_t length; // of its sequence so far, with what is still to come of the prompt
    int32_t place;
    Runs runs;      // in decoding
    int32_t key[2]; // of the draw that follows it
    // Row i has the pass's segment i as the recurrent ops see it, whose keys start at its place's slot.
    Segment state;
} Cursor;

enum {
    CURSOR_COLUMNS = sizeof(Cursor) / sizeof(int32_t),
    STATE_SLOT_ROWS = 1 << 16, // those ops' slot_rows: far more than a pass has tokens
};

#endif
