#include "runtime/format/settings.h"

#include <math.h>
#include <string.h>

#include "runtime/format/example.h"

static const char *const SCHEDULE_NAMES[SCHEDULE_KINDS] = {"constant", "linear", "cosine", "wsd"};

static bool is_plain_name(const char *name) {
    return name[0] && name[0] != '.' && !strchr(name, '/');
}

// These names become paths in the output folder.
static bool has_plain_files(json_object *files) {
    json_object_object_foreach (files, file, text) {
        if (!is_plain_name(file) || !json_object_is_type(text, json_type_string))
            return false;
    }
    return true;
}

static bool has_plain_names(json_object *adapters, json_object *stack) {
    json_object_object_foreach (adapters, name, files) {
        if (!is_plain_name(name) || !json_object_is_type(files, json_type_object) || !has_plain_files(files))
            return false;
    }
    json_object *stack_files = json_member(stack, "files", json_type_object);
    return !stack_files || has_plain_files(stack_files);
}

bool stops_read(json_object *object, Stops *stops) {
    json_object *list = json_member(object, "stops", json_type_array);
    size_t count = list ? json_object_array_length(list) : 0;
    for (stops->count = 0; stops->count < (int32_t)MIN(count, MAX_STOPS); stops->count++)
        stops->ids[stops->count] = json_object_get_int(json_object_array_get_idx(list, stops->count));
    return count <= MAX_STOPS;
}

static bool read_sampling(json_object *given, SamplingSettings *sampling) {
    int64_t group = json_integer(given, "group", 0), tokens = json_integer(given, "max_new_tokens", 0);
    *sampling = (SamplingSettings){(int32_t)group, .max_new_tokens = (int32_t)tokens};
    return !given || (MIN(group, tokens) > 0 && MAX(group, tokens) <= EXAMPLE_MAX_TOKENS &&
                      stops_read(given, &sampling->stops));
}

bool settings_read(json_object *manifest, int32_t rank, Settings *settings, Error *error) {
    json_object *training = json_member(manifest, "training", json_type_object);
    json_object *rollout = json_member(manifest, "rollout", json_type_object);
    json_object *device = json_member(manifest, "device", json_type_object);
    json_object *model = json_member(manifest, "model", json_type_object);
    json_object *ranks =
        json_member(json_member(manifest, "summary", json_type_object), "devices", json_type_array);
    json_object *memory = ranks ? json_object_array_get_idx(ranks, rank) : NULL;
    *settings = (Settings){
        .steps = json_integer(training, "steps", 0),
        .global_batch = json_integer(training, "global_batch", 0),
        .shuffle = json_flag(training, "shuffle", false),
        .share_prefixes = json_flag(training, "share_prefixes", false),
        .shuffle_seed = (uint64_t)json_integer(training, "shuffle_seed", 0),
        .dropout_seed = (uint64_t)json_integer(training, "dropout_seed", 0),
        .warmup_steps = json_integer(training, "warmup_steps", 0),
        .decay_steps = json_integer(training, "decay_steps", 0),
        .floor = json_number(training, "floor", 0),
        .learning_rate = json_number(training, "learning_rate", 0),
        .beta1 = json_number(training, "beta1", 0),
        .beta2 = json_number(training, "beta2", 0),
        .eval_every_steps = json_integer(training, "eval_every_steps", 0),
        .save_every_steps = json_integer(training, "save_every_steps", 0),
        .save_every_s = json_number(training, "save_every_s", 0),
        .eval_parts = json_member(training, "eval_parts", json_type_array),
        .keep = json_integer(training, "keep", 0),
        .best = json_text(training, "best", NULL),
        .best_is_least = json_flag(training, "best_is_least", false),
        .patience = json_integer(training, "patience", 0),
        .sampled_share = json_number(rollout, "share", 1),
        .rewards = json_member(rollout, "rewards", json_type_array),
        .samples_held_out = json_flag(rollout, "held_out", false),
        .gpu = strcmp(json_text(device, "backend", ""), "cuda") == 0,
        .random_weights = strcmp(json_text(model, "weights", ""), "random") == 0,
        .least_capability = (int)json_integer(device, "least_capability", 0),
        .total_bytes = json_integer(memory, "total_bytes", 0),
        .capacity_bytes = json_integer(memory, "capacity_bytes", 0),
        .host_bytes = json_integer(memory, "host_bytes", 0),
        .rates = {json_number(device, "flops_per_s", 1), json_number(device, "bytes_per_s", 1)},
        .fingerprint = json_text(json_member(manifest, "fingerprints", json_type_object), "learning", NULL),
        .adapters = json_member(manifest, "adapter_files", json_type_object),
    };
    for (size_t i = 0; ranks && i < json_object_array_length(ranks); i++) {
        int64_t bytes = json_integer(json_object_array_get_idx(ranks, i), "total_bytes", 0);
        if (bytes > settings->largest_total_bytes)
            settings->largest_total_bytes = bytes;
    }
    const char *schedule = json_text(training, "schedule", "");
    while (settings->schedule < SCHEDULE_KINDS && strcmp(SCHEDULE_NAMES[settings->schedule], schedule) != 0)
        settings->schedule++;
    bool valid = settings->steps > 0 && settings->global_batch > 0 && settings->keep > 0 &&
                 settings->schedule < SCHEDULE_KINDS && settings->fingerprint && settings->adapters &&
                 read_sampling(json_member(training, "sampling", json_type_object), &settings->sampling) &&
                 has_plain_names(settings->adapters, json_member(manifest, "stack", json_type_object));
    return valid || FAIL(error, "its manifest lacks a setting, or holds one that is out of range");
}

// As in transformers, only wsd warms up from its floor.
double settings_learning_rate(const Settings *settings, int64_t step) {
    bool is_wsd = settings->schedule == SCHEDULE_WSD;
    double peak = settings->learning_rate, least = settings->floor * peak, first = is_wsd ? least : 0;
    double done = (double)(step - 1), warmup = (double)settings->warmup_steps;
    if (done < warmup)
        return first + (peak - first) * done / warmup;
    double decay_start = is_wsd ? (double)(settings->steps - settings->decay_steps) : warmup;
    if (settings->schedule == SCHEDULE_CONSTANT || done < decay_start)
        return peak;
    double progress = (done - decay_start) / fmax(1, (double)settings->steps - decay_start);
    if (settings->schedule == SCHEDULE_LINEAR)
        return peak * (1 - progress);
    return least + (peak - least) * 0.5 * (1 + cos(M_PI * progress));
}
