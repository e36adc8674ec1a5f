// A run's record of its steps and evaluations: metrics.jsonl, and the same numbers as TensorBoard's events.
#ifndef QLC_STORE_HISTORY_H
#define QLC_STORE_HISTORY_H

#include "runtime/store/folder.h"

#define METRICS_FILE "metrics.jsonl"
#define EVENTS_FOLDER "tensorboard"

// The judge of a plan with rewards writes these. Steps that will run again stay in them, for their rewards.
#define SAMPLES_FILE "samples.jsonl"
#define EVAL_SAMPLES_FILE "eval_samples.jsonl"

typedef struct {
    FILE *stream;
    Path path;
} HistoryFile;

// Starts zeroed, and is closed whatever happens.
typedef struct {
    HistoryFile metrics, events;
} History;

// Forgets the steps after `done_steps`, since they will run again.
bool history_open(History *history, const Job *job, int64_t done_steps, Error *error);
void history_close(History *history);

// Removes an earlier run's. Only in a `stamped` folder are its files of lines known to be ours.
bool history_discard(const Job *job, bool stamped, Error *error);

// Forgets the samples after a finished run's last step.
bool history_end_samples(const Job *job, int64_t last_step, Error *error);

// `line` is an object with a `step`.
bool history_append(const History *history, json_object *line, Error *error);

// Puts what has been appended on the disk. Another thread may go on appending.
bool history_sync(const History *history, Error *error);

#endif
