// The qlc process that judges a plan's sampled answers. It has the tokenizer, the rewards and the loss's own
// arithmetic, and keeps the files of samples. docs/internals/rollouts.md has the requests and replies.
#ifndef QLC_TRAIN_JUDGE_H
#define QLC_TRAIN_JUDGE_H

#include "runtime/base/child.h"
#include "runtime/exec/interpreter.h"
#include "runtime/exec/job.h"

typedef struct {
    const Locations *locations;
    LIST(const char *) programs; // each NAME=COMMAND
    int64_t timeout_s;
} Judging;

// Starts zeroed, and is closed whatever happens. Only rank 0 has the process.
typedef struct {
    Cluster *cluster; // NULL unless it is open
    Child process;
    Bytes line;
    json_object *reply;
} Judge;

// Whether the programs are just those that the plan's rewards need.
bool judge_check_programs(const Job *job, const Judging *judging, Error *error);

// Every rank calls each of these, and all fail together. A plan that samples nothing leaves it closed.
bool judge_open(Judge *judge, const Job *job, const Judging *judging, Cluster *cluster, Error *error);
// Releases the request, which only rank 0 needs. An `abortable` one fails on a request to stop. The reply
// lasts until the next.
bool judge_ask(Judge *judge, json_object *request, bool abortable, Error *error);
// The last reply's, if there is one. Their names last as long as it does.
bool judge_add_metrics(const Judge *judge, Metrics *metrics, Error *error);
void judge_close(Judge *judge);

#endif
