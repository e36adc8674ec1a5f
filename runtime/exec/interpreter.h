// Runs a verified program's routines, one instruction after another, and nothing else.
#ifndef QLC_EXEC_INTERPRETER_H
#define QLC_EXEC_INTERPRETER_H

#include "runtime/cluster/cluster.h"
#include "runtime/device/sources.h"
#include "runtime/exec/profile.h"
#include "runtime/format/feeds.h"

enum { MAX_METRICS = 128 };

// What the host knows about the micro-batch at hand.
typedef struct {
    int64_t counts[PACKING_COUNTS];
    LIST(FieldValues) feeds; // the facts, by Feed, and then whatever else the program names
    double keys_per_query;   // for the profile
} Inputs;

const FieldValues *inputs_find(const Inputs *inputs, const char *name); // or NULL

// A routine's data. `select` fills `inputs` for one of the micro-batches.
typedef struct {
    int64_t micro_batches;
    const Inputs *inputs;
    bool (*select)(void *context, int64_t micro_batch, Error *error);
    void *context;
} Batch;

typedef struct {
    int count;
    struct {
        const char *name;
        double value;
    } items[MAX_METRICS];
} Metrics;

double metrics_value(const Metrics *metrics, const char *name); // NAN if it was not reported
bool metrics_add(Metrics *metrics, const char *name, double value, Error *error);

typedef struct {
    const Program *program;
    Machine *machine;
    Cluster *cluster;
    const Sources *sources;
    Event **events;
    Profile *profile; // NULL except while profiling
} Interpreter;

// The program runs on the cluster's machine.
bool interpreter_open(Interpreter *interpreter, const Program *program, Cluster *cluster,
                      const Sources *sources, Error *error);
void interpreter_close(Interpreter *interpreter);

// Each returns when the device has finished, and adds what is reported to `metrics`.
bool interpreter_run(Interpreter *interpreter, int32_t routine, const Batch *batch, Metrics *metrics,
                     Error *error);
bool interpreter_trigger(Interpreter *interpreter, Trigger when, const Batch *batch, Metrics *metrics,
                         Error *error);

// Likewise, for some instructions of a block that is in no loop.
bool interpreter_run_part(Interpreter *interpreter, Range instructions, const Batch *batch, Error *error);

// Issues one block that reports nothing, and does not wait for it.
bool interpreter_issue(Interpreter *interpreter, int32_t block, const Inputs *inputs, Error *error);

#endif
