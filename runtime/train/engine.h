// A job on its device: the arena allocated, the weights loaded, ready to run steps.
#ifndef QLC_TRAIN_ENGINE_H
#define QLC_TRAIN_ENGINE_H

#include "runtime/train/rollout.h"

typedef struct {
    const Job *job;
    Machine machine;
    Cluster cluster;
    Interpreter interpreter;
    Packer packer;
    Rollout rollout;
} Engine;

typedef struct {
    Metrics metrics;
    int64_t tokens;
    double seconds;
    double learning_rate;  // of a step
    int64_t skipped_steps; // up to and with it
} Outcome;

// The engine starts zeroed, must not move, and is stopped whatever these return. One of several ranks
// joins the others first; a rank alone need not.
bool engine_join(Engine *engine, const Job *job, Pulse *pulse, Error *error);
ExitStatus engine_start(Engine *engine, const Job *job, bool rehearsing, Error *error);
void engine_stop(Engine *engine);

// How many the routines of TRIGGER_ONCE must see; a longer run may meet more examples.
int64_t engine_batches_to_prepare(const Engine *engine);

// Runs a routine of TRIGGER_ONCE on the packer's batch.
bool engine_prepare(Engine *engine, int32_t routine, Error *error);
bool engine_step(Engine *engine, int64_t step, Outcome *outcome, Error *error);
bool engine_evaluate(Engine *engine, int64_t step, Outcome *outcome, Error *error);

#endif
