// A verified plan together with the files that it needs on this machine. Opening one touches no device.
#ifndef QLC_EXEC_JOB_H
#define QLC_EXEC_JOB_H

#include "runtime/device/sources.h"
#include "runtime/format/plan.h"
#include "runtime/format/settings.h"
#include "runtime/format/tokens.h"

#define RUN_FILE "run.json" // the stamp of an output folder, or of a finished adapter

// Where things are, when not where the plan says. Any but `plan` may be NULL or empty.
typedef struct {
    const char *plan, *output, *model, *teacher, *tokens;
    LIST(const char *) adapters; // each NAME=DIR
} Locations;

// A tensor that checkpoints hold, as the lowest rank that has it lays it out.
typedef struct {
    const Binding *binding;
    const Program *program;
    int32_t rank;
    const Group *group; // if that rank's subgroup of it divides the tensor
} Saved;

typedef struct {
    Plan plan;
    uint64_t plan_hash;
    int32_t rank;
    const Program *program; // this rank's
    LIST(Saved) saved;      // of all ranks
    Settings settings;
    Tokens *tokens;
    Sources sources;
    char *output;
} Job;

// The job is closed whatever these return. A finished run needs only the first.
bool job_open(Job *job, const Locations *locations, Error *error);
bool job_open_inputs(Job *job, const Locations *locations, Error *error);
void job_close(Job *job);

// An open job is rank 0's until this is called.
bool job_take_rank(Job *job, int32_t rank, Error *error);

// The shape that files give a tensor, from that of the share of one of so many ranks.
static inline Tensor whole_shape(const Binding *binding, Tensor share, int32_t members) {
    *(binding->run == share.rows * share.columns ? &share.rows : &share.columns) *= members;
    return (Tensor){NULL, share.rows, share.columns, share.columns, share.dtype};
}

// What one rank holds of it. With no `arenas`, its data is NULL.
static inline Tensor saved_share(const Saved *saved, char *const arenas[SPACE_COUNT]) {
    return view_bind(saved->program, saved->binding->view, saved->program->capacity, arenas);
}

static inline int32_t saved_shares(const Saved *saved) {
    return saved->group ? saved->group->size : 1;
}

static inline Tensor saved_shape(const Saved *saved) {
    return whole_shape(saved->binding, saved_share(saved, NULL), saved_shares(saved));
}

static inline int64_t saved_bytes(const Saved *saved) {
    Tensor tensor = saved_shape(saved);
    return tensor.rows * tensor.columns * dtype_bytes(tensor.dtype);
}

#endif
