#include "runtime/store/stamp.h"

#include <inttypes.h>
#include <string.h>

#include "runtime/base/file.h"
#include "runtime/store/kept_plan.h"

#define OTHER_WEIGHTS "it was trained on other weights than the %s's folder holds now"
#define RANDOM "random"

enum { STAMP_VERSION = 1, MOST_CHANGES_SHOWN = 8 };

json_object *json_new_hash(uint64_t hash) {
    char text[17];
    snprintf(text, sizeof text, "%016" PRIx64, hash);
    return json_object_new_string(text);
}

static json_object *saved_adapters_of(const Sources *sources) {
    json_object *hashes = json_object_new_object();
    FOR_EACH (source, *sources)
        if (source_adapter(source))
            json_object_object_add(hashes, source_adapter(source), json_new_hash(source->file_hash));
    return hashes;
}

static const char *digests_key(const Source *model) {
    return strcmp(model->name, TEACHER_SOURCE) == 0 ? "teacher_digests" : "digests";
}

static json_object *digests_of(const Source *model) {
    json_object *digests = json_object_new_object();
    FOR_EACH (tensor, model->loaded)
        json_object_object_add(digests, (*tensor)->name,
                               json_new_hash(digest_value((*tensor)->reading->digest)));
    return digests;
}

static json_object *settings_of(const Job *job) {
    return json_member(job->plan.manifest, "learning", json_type_object);
}

static json_object *equivalents_of(const Job *job) {
    return json_member(job->plan.manifest, "equivalents", json_type_array);
}

// The thread that saves must not count references to the manifest.
static void add_copy(json_object *stamp, const char *key, json_object *value) {
    json_object *copy = NULL;
    if (value && json_object_deep_copy(value, &copy, NULL) == 0)
        json_object_object_add(stamp, key, copy);
}

bool stamp_write(const Job *job, json_object *members, const char *path, Error *error) {
    const Source *model = sources_named(&job->sources, MODEL_SOURCE);
    json_object *stamp = json_object_new_object();
    json_object_object_add(stamp, "version", json_object_new_int(STAMP_VERSION));
    json_object_object_add(stamp, "learning_fingerprint", json_object_new_string(job->settings.fingerprint));
    json_object_object_add(stamp, "weights",
                           model ? json_new_hash(sources_sample(&job->sources))
                                 : json_object_new_string(RANDOM));
    json_object_object_foreach (members, key, value)
        json_object_object_add(stamp, key, json_object_get(value));
    add_copy(stamp, "equivalents", equivalents_of(job));
    add_copy(stamp, "any_length", json_member(job->plan.manifest, "any_length", json_type_string));
    add_copy(stamp, "settings", settings_of(job));
    add_copy(stamp, "scales", json_member(job->plan.manifest, "scales", json_type_object));
    json_object_object_add(stamp, "saved_adapters", saved_adapters_of(&job->sources));
    FOR_EACH (source, job->sources)
        if (!source_adapter(source))
            json_object_object_add(stamp, digests_key(source), digests_of(source));
    char *text = text_format("%s\n", json_print(stamp, true));
    bool ok = file_write(path, text, strlen(text), error);
    free(text);
    json_object_put(stamp);
    json_object_put(members);
    return ok;
}

bool stamp_has_fingerprint(json_object *stamp, const char *fingerprint, json_object *equivalents) {
    json_object *own = json_member(stamp, "learning_fingerprint", json_type_string);
    bool same = own && fingerprint && strcmp(json_object_get_string(own), fingerprint) == 0;
    for (size_t i = 0; own && equivalents && i < json_object_array_length(equivalents); i++)
        same |= json_object_equal(own, json_object_array_get_idx(equivalents, i));
    return same;
}

static void note_change(Bytes *text, int *changes, const char *key, json_object *before, json_object *after) {
    if (!json_object_equal(before, after) && ++*changes <= MOST_CHANGES_SHOWN)
        bytes_format(text, "%s%s (%.80s then, %.80s now)", *changes > 1 ? ", " : "", key,
                     before ? json_print(before, false) : "unset",
                     after ? json_print(after, false) : "unset");
}

static bool check_same(json_object *recorded, json_object *settings, Error *cause) {
    if (!recorded || !settings)
        return true;
    Bytes text = {0};
    int changes = 0;
    json_object_object_foreach (settings, key, value)
        note_change(&text, &changes, key, json_object_object_get(recorded, key), value);
    json_object_object_foreach (recorded, old_key, old_value)
        if (!json_object_object_get(settings, old_key))
            note_change(&text, &changes, old_key, old_value, NULL);
    if (changes > MOST_CHANGES_SHOWN)
        bytes_format(&text, " and %d more", changes - MOST_CHANGES_SHOWN);
    if (changes > 0)
        error_set(cause, "it is from a run of a different recipe, with another %s", text.items);
    free(text.items);
    return changes == 0;
}

bool stamp_check_settings(json_object *stamp, json_object *settings, Error *cause) {
    return check_same(json_member(stamp, "settings", json_type_object), settings, cause);
}

bool stamp_check_sample(json_object *stamp, uint64_t sample, Error *cause) {
    const char *recorded = json_text(stamp, "weights", "");
    return strcmp(recorded, RANDOM) == 0 || strtoull(recorded, NULL, 16) == sample ||
           FAIL(cause, OTHER_WEIGHTS, MODEL_SOURCE);
}

static const char *recorded_digest(json_object *stamp, const Source *model, const StoredTensor *tensor) {
    return json_text(json_member(stamp, digests_key(model), json_type_object), tensor->name, NULL);
}

static bool check_digest(json_object *stamp, const Source *model, const StoredTensor *tensor, Error *cause) {
    const char *recorded = recorded_digest(stamp, model, tensor);
    return !recorded || tensor->reading->bytes < tensor->bytes ||
           strtoull(recorded, NULL, 16) == digest_value(tensor->reading->digest) ||
           FAIL(cause, OTHER_WEIGHTS ": %s differs", model->name, tensor->name);
}

bool stamp_check_model(json_object *stamp, const Source *model, Error *cause) {
    for (size_t i = 0; model && i < model->loaded.count; i++)
        if (!check_digest(stamp, model, model->loaded.items[i], cause))
            return false;
    return true;
}

bool stamp_check_digests(json_object *stamp, const Sources *sources, Error *cause) {
    return stamp_check_model(stamp, sources_named(sources, MODEL_SOURCE), cause) &&
           stamp_check_model(stamp, sources_named(sources, TEACHER_SOURCE), cause);
}

bool stamp_check_all_digests(json_object *stamp, const Sources *sources, Error *cause) {
    const Source *model = sources_named(sources, MODEL_SOURCE);
    for (size_t i = 0; model && i < model->store.tensors.count; i++) {
        StoredTensor tensor = model->store.tensors.items[i];
        tensor.reading = &(Reading){0};
        if (recorded_digest(stamp, model, &tensor) &&
            !(stored_load(&tensor, 0, tensor.bytes, DTYPE_U8, NULL, cause) &&
              check_digest(stamp, model, &tensor, cause)))
            return false;
    }
    return true;
}

bool stamp_allows_extension(const Job *job, json_object *stamp) {
    const char *recorded = json_text(stamp, "any_length", NULL);
    return recorded && strcmp(recorded, json_text(job->plan.manifest, "any_length", "")) == 0;
}

static json_object *keys_of(const Job *job) {
    return json_member(job->plan.manifest, "keys", json_type_object);
}

void stamp_add_recipe(const Job *job, json_object *members) {
    add_copy(members, "keys", keys_of(job));
}

static void explain_difference(const Job *job, json_object *stamp, Error *cause) {
    json_object *recorded = json_member(stamp, "keys", json_type_object);
    if (check_same(json_member(recorded, "learning", json_type_object),
                   json_member(keys_of(job), "learning", json_type_object), cause) &&
        stamp_check_settings(stamp, settings_of(job), cause))
        error_set(cause,
                  "it is from a run of a different recipe, or of other tokens, as edited rows, another "
                  "format function or another version of qlc may give");
}

bool stamp_require_recipe(const Job *job, json_object *stamp, const char *path, Error *error) {
    if (json_integer(stamp, "version", 0) != STAMP_VERSION)
        return FAIL(error, "%s: this version of qlrun cannot read it", path);
    if (stamp_has_fingerprint(stamp, job->settings.fingerprint, equivalents_of(job)))
        return true;
    Error cause;
    explain_difference(job, stamp, &cause);
    Path kept = in_output(job, KEPT_PLAN_FILE);
    bool is_kept = file_exists(kept.text);
    bool extendable = stamp_allows_extension(job, stamp) && json_member(stamp, "keys", json_type_object);
    return FAIL(
        error,
        "%s: %s; to go on with that run, %s or use the old plan%s%s; to keep it beside a new one, choose "
        "another folder with --output; or discard it with --restart",
        path, cause.message, extendable ? "add --extend for the new length," : "undo the change",
        is_kept ? ", " : "", is_kept ? kept.text : "");
}
