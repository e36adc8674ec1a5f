// Draws answers to prompts with a program's sampling routine. Each answer in flight has a place, and those
// that end hand theirs to the next prompts. The host reads each token while the device draws the next, always
// just that far behind, so the work never depends on timing.
#ifndef QLC_SERVE_GENERATOR_H
#define QLC_SERVE_GENERATOR_H

#include "runtime/format/settings.h"
#include "runtime/serve/cache_rows.h"
#include "runtime/serve/sampler.h"

typedef struct {
    const int32_t *ids;
    int32_t length;  // at least 1, like the next two
    int32_t members; // answers wanted; as many of them as there are places share one reading of the prompt
    int32_t max_new_tokens;
    uint64_t key; // with the member and the position, it decides each draw
} Prompt;

typedef enum { ENDING_NONE, ENDING_STOP, ENDING_LENGTH } Ending;

typedef struct {
    LIST(int32_t) ids;    // with the stop token, if one came
    LIST(float) logprobs; // each token's row of SAMPLED_SCORES
    Ending ending;
} Answer;

// Some of a prompt's members, which await places. One that has begun its answer comes alone.
typedef struct {
    const Prompt *prompt;
    int32_t member, members;
    size_t answer; // the first one's
} Party;

typedef struct {
    Party party;        // without members while the place is free
    Runs runs;          // the own one has the tokens that have been issued
    int32_t most, read; // tokens to issue, and those whose successors the host has read
    bool in_flight;     // it has a token in the last pass
} Place;

typedef struct {
    Sampler sampler;
    Stops stops;
    // Sees an answer each time that it has grown; it may be NULL.
    bool (*observe)(void *context, size_t answer, Error *error);
    void *context;
    // No other routine runs between two prompts, which come one at a time and with one member, so the cache
    // serves what each has in common with the last.
    bool converses;
    int32_t cached; // tokens of the last one

    LIST(Answer) answers; // of the last run: the first prompt's members, the second's, and so on
    bool diverged;        // it failed on logits that are not finite
    LIST(Party) waiting;  // the last is next
    Place *places;
    int32_t free_places;
    CacheRows rows;
} Generator;

// The generator starts zeroed, and is closed whatever these return.
bool generator_open(Generator *generator, Interpreter *interpreter, Stops stops, Error *error);
void generator_close(Generator *generator);

// Returns when the device has finished. No other rank takes part.
bool generator_run(Generator *generator, const Prompt *prompts, size_t count, Error *error);

#endif
