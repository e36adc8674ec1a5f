// Turns a batch of stored examples into one of sampled answers. An example's prompt is all that precedes its
// last run of targets, and each answer makes an example of one segment with it, so packing shares the prompt.
// The ranks divide the sampling, and each ends up with the whole batch.
#ifndef QLC_TRAIN_ROLLOUT_H
#define QLC_TRAIN_ROLLOUT_H

#include "runtime/batch/packing.h"
#include "runtime/serve/generator.h"
#include "runtime/train/judge.h"

// A stored example.
typedef struct {
    uint32_t index; // in its split
    bool sampled;   // or else it is trained as it is
    size_t first_token, first_example, note;
    int32_t length, note_bytes; // the first is its prompt's, if it is sampled
} Seed;

// What is known of an answer, beside its tokens.
typedef struct {
    int32_t length, cut_off;
} Outline;

// Starts zeroed, must not move, and is closed whatever happens.
typedef struct {
    Packer *packer; // NULL unless the plan samples
    Cluster *cluster;
    Generator generator;
    Judge judge;   // while it is closed, its fields are zeros
    bool unjudged; // it has failed, and so the step has changed nothing

    LIST(Seed) seeds;
    LIST(Prompt) prompts;
    Bytes notes;
    // By example:
    LIST(Example) examples;
    LIST(ExampleSegment) segments;
    LIST(Outline) outlines;
    LIST(FieldValues) fields;
    LIST(float) judged;
    // By token, with room for every answer to be as long as it may:
    LIST(int32_t) ids;
    LIST(int32_t) labels;
    LIST(int32_t) numbers;
    LIST(float) logprobs;
} Rollout;

bool rollout_open(Rollout *rollout, Packer *packer, Interpreter *interpreter, Error *error);
void rollout_close(Rollout *rollout);

// Sets the packer's batch. An evaluation follows `step`, and has the same draws as every other.
bool rollout_prepare(Rollout *rollout, Selection selection, int64_t step, Error *error);

// Packs what the last batch made of some of its stored examples.
bool rollout_prepare_part(Rollout *rollout, Range part, Error *error);

#endif
