// What the step loop needs from a plan's manifest, checked.
#ifndef QLC_FORMAT_SETTINGS_H
#define QLC_FORMAT_SETTINGS_H

#include "runtime/base/json.h"

typedef struct {
    double flops_per_s, bytes_per_s;
} Rates;

typedef enum {
    SCHEDULE_CONSTANT,
    SCHEDULE_LINEAR,
    SCHEDULE_COSINE,
    SCHEDULE_WSD,
    SCHEDULE_KINDS
} ScheduleKind;

enum { MAX_STOPS = 64 };

// The tokens that end an answer.
typedef struct {
    int32_t ids[MAX_STOPS];
    int32_t count;
} Stops;

typedef struct {
    int32_t group; // answers to each prompt; 0 in a plan that does not sample
    int32_t max_new_tokens;
    Stops stops;
} SamplingSettings;

// Its pointers lead into the manifest.
typedef struct {
    int64_t steps, global_batch;
    bool shuffle, share_prefixes;
    uint64_t shuffle_seed, dropout_seed;

    ScheduleKind schedule;
    int64_t warmup_steps, decay_steps;
    double floor; // a share of the peak rate
    double learning_rate, beta1, beta2;

    int64_t eval_every_steps, save_every_steps, keep; // an interval of 0 is never
    double save_every_s;
    json_object *eval_parts; // stretches of that split in order, each with `examples` and its loss's `metric`

    const char *best; // the evaluation's metric that chooses the result, without its prefix; or NULL
    bool best_is_least;
    int64_t patience; // 0 is endless

    SamplingSettings sampling;
    double sampled_share; // the chance that an example is answered anew
    json_object
        *rewards; // each with its `name`, and a `score` unless it is a program; NULL unless it samples
    bool samples_held_out; // or else an evaluation scores the stored answers

    bool gpu, random_weights;
    int least_capability;
    int64_t total_bytes, capacity_bytes, host_bytes; // as planned for this rank; a capacity of 0 is no limit
    int64_t largest_total_bytes;                     // of any rank
    Rates rates;

    const char *fingerprint; // of what is learned
    json_object *adapters;   // for each trained adapter's name, the text of its other files by name
} Settings;

bool settings_read(json_object *manifest, int32_t rank, Settings *settings, Error *error);

// From the object's list `stops`. False if that is too long.
bool stops_read(json_object *object, Stops *stops);

static inline bool is_multiple(int64_t step, int64_t interval) {
    return interval > 0 && step % interval == 0;
}

// The rate of the given step, counted from 1.
double settings_learning_rate(const Settings *settings, int64_t step);

#endif
