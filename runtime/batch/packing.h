// Chooses each step's examples, from a token file or from memory, and deals them into micro-batches.
// The result is a pure function of the seed, the step, the capacity and the number of replicas, so every rank
// computes the whole of it, and keeps its own share.
#ifndef QLC_BATCH_PACKING_H
#define QLC_BATCH_PACKING_H

#include "runtime/batch/dealing.h"
#include "runtime/batch/dividing.h"
#include "runtime/format/settings.h"
#include "runtime/format/tokens.h"

typedef struct {
    int32_t replica, replicas;
    int32_t part, parts; // of the replica's tokens; only packer_open takes more than one
} Share;

#define ALONE ((Share){0, 1, 0, 1})

// The examples first to first + count of `order`, or of the split itself if that is NULL.
typedef struct {
    Split split;
    const uint32_t *order;
    size_t first, count;
} Selection;

static inline uint32_t selection_at(Selection selection, size_t i) {
    return selection.order ? selection.order[selection.first + i] : (uint32_t)(selection.first + i);
}

typedef struct {
    Tokens *tokens;
    const Settings *settings;
    const Program *program;
    Share share;
    int64_t capacity[PACKING_COUNTS]; // of a whole micro-batch
    bool attends;
    uint32_t *order; // of the training examples in `epoch`
    int64_t epoch;

    const Example *listed; // the batch's examples, or NULL if they are in the file's `split`
    Split split;
    uint64_t step_key;
    Dealer dealer;
    Divider divider;
    LIST(size_t) starts; // the first placement of each of this replica's micro-batches, and then their end
    int32_t *roots; // of a step's examples, if they share prefixes; the next is then for inputs_sort_targets
    int32_t *sorting;
    int64_t token_count; // of the whole batch; each path from a root to a leaf counts in full
    Inputs inputs;
    Batch batch;
    int64_t skipped_steps; // whose updates overflowed; the schedule does not count them
} Packer;

// The packer must not move, and is closed whatever these return. The second is for a token file: it allocates
// all that packing will need, and refuses an example that the program cannot take.
void packer_init(Packer *packer, const Program *program, Share share);
bool packer_open(Packer *packer, Tokens *tokens, const Settings *settings, const Program *program,
                 Share share, Error *error);
void packer_close(Packer *packer);

// Gives a step's examples, and sets its dropout keys and its schedule for whatever is packed next.
Selection packer_begin_step(Packer *packer, int64_t step);

// Each sets packer->batch. Steps count from 1, and an evaluation is one batch of its whole split.
// All replicas get the same number of micro-batches, of which some may be empty.
// They fail if the token file cannot be read.
bool packer_prepare(Packer *packer, Selection selection, Error *error);
bool packer_prepare_step(Packer *packer, int64_t step, Error *error);
bool packer_prepare_evaluation(Packer *packer, Error *error);
bool packer_prepare_part(Packer *packer, Range part,
                         Error *error); // of the evaluation split, as far as that goes
// The examples must outlast the batch. It refuses what packer_open would.
bool packer_prepare_list(Packer *packer, const Example *examples, size_t count, Error *error);

// Every example that the run will meet, in batches that count from 1. Each is packed as the step or the
// evaluation that first meets its examples will be.
int64_t packer_first_meetings(const Packer *packer);
bool packer_prepare_first_meeting(Packer *packer, int64_t batch, Error *error);

#endif
