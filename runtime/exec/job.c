#include "runtime/exec/job.h"

#include <fnmatch.h>
#include <string.h>

#include "runtime/base/file.h"
#include "runtime/exec/verify.h"
#include "runtime/format/hub_cache.h"

// A path of the manifest is relative to the plan.
static char *locate(const char *given, const Locations *locations, const char *planned) {
    if (given)
        return text_copy(given);
    char *folder = path_folder(locations->plan), *path = path_join(folder, planned);
    free(folder);
    return path;
}

static bool is_among(const Binding *binding, const Saved *saved, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(saved[i].binding->name, binding->name) == 0 &&
            strcmp(saved[i].binding->file, binding->file) == 0)
            return true;
    return false;
}

static void list_saved(Job *job) {
    const Plan *plan = &job->plan;
    bool *listed = allocate(plan->programs.count, sizeof *listed);
    FOR_EACH (rank, plan->layout.ranks) {
        const Program *program = &plan->programs.items[rank->program];
        size_t earlier = job->saved.count;
        if (listed[rank->program])
            continue;
        listed[rank->program] = true;
        FOR_EACH (binding, program->bindings)
            if (*binding->file && !is_among(binding, job->saved.items, earlier))
                LIST_PUSH(job->saved,
                          (Saved){binding, program, (int32_t)(rank - plan->layout.ranks.items),
                                  binding->group ? layout_group(&plan->layout, binding->group) : NULL});
    }
    free(listed);
}

static bool has_random_weights(const Job *job, const char *source) {
    json_object *model = json_member(job->plan.manifest, source, json_type_object);
    return strcmp(json_text(model, "weights", ""), "random") == 0;
}

bool job_take_rank(Job *job, int32_t rank, Error *error) {
    const Plan *plan = &job->plan;
    if ((size_t)rank >= plan->layout.ranks.count)
        return FAIL(error, "the plan has no rank %d", rank);
    job->rank = rank;
    job->program = &plan->programs.items[plan->layout.ranks.items[rank].program];
    bool ok = settings_read(plan->manifest, rank, &job->settings, error);
    job->settings.random_weights |= has_random_weights(job, TEACHER_SOURCE);
    return ok;
}

// A plan may lie in a folder of its own output. The run replaces those, and so cannot go back through one.
static char *locate_output(const Locations *locations, const char *planned) {
    char *output = locate(locations->output, locations, planned), *folder = path_folder(locations->plan);
    if (!locations->output && !path_is_outside(folder, output) && path_is_outside(output, folder)) {
        char *direct = path_absolute(output);
        free(output);
        output = direct;
    }
    free(folder);
    return output;
}

bool job_open(Job *job, const Locations *locations, Error *error) {
    *job = (Job){0};
    if (!plan_read(locations->plan, &job->plan, error) || !file_hash(locations->plan, &job->plan_hash, error))
        return false;
    if (!job_take_rank(job, 0, error) || !verify_plan(&job->plan, error))
        return FAIL_AT(error, "%s: the plan is not valid", locations->plan);
    list_saved(job);
    job->output = locate_output(locations, json_text(job->plan.manifest, "output", "out"));
    return true;
}

static bool hash_matches(json_object *entry, uint64_t found) {
    return strtoull(json_text(entry, "hash", ""), NULL, 16) == found;
}

static bool open_tokens(Job *job, const Locations *locations, Error *error) {
    char *path = locations->tokens ? text_copy(locations->tokens) : text_format("%s.tokens", locations->plan);
    bool ok =
        file_exists(path) ||
        FAIL(error, "%s: the plan's token file is missing; copy it too, or name it with --tokens", path);
    job->tokens = ok ? tokens_open(path, error) : NULL;
    ok = job->tokens &&
         (hash_matches(json_member(job->plan.manifest, "tokens", json_type_object),
                       tokens_hash(job->tokens)) ||
          FAIL(error, "%s: these are not the tokens that %s was compiled with; compile it again", path,
               locations->plan));
    free(path);
    return ok;
}

// These say how the weights were saved, and their values are checked apart.
static json_object *without_storage_keys(json_object *config) {
    static const char *const KEYS[] = {"dtype", "torch_dtype", "transformers_version", "_name_or_path"};
    json_object *copy = json_object_new_object();
    json_object_object_foreach (config, key, value) {
        bool nested = json_object_is_type(value, json_type_object);
        json_object_object_add(copy, key, nested ? without_storage_keys(value) : json_object_get(value));
    }
    for (size_t i = 0; i < COUNT_OF(KEYS); i++)
        json_object_object_del(copy, KEYS[i]);
    return copy;
}

static bool is_same_model(json_object *config, json_object *planned) {
    json_object *ours = without_storage_keys(config),
                *theirs = planned ? without_storage_keys(planned) : NULL;
    bool same = json_object_equal(ours, theirs);
    json_object_put(ours);
    json_object_put(theirs);
    return same;
}

// Weights alone, as a folder given with --model may hold, have nothing to compare.
static bool check_config(json_object *model, const char *folder, Error *error) {
    char *path = path_join(folder, "config.json");
    json_object *found = NULL, *planned = json_member(model, "config", json_type_object);
    bool ok = !file_exists(path) ||
              (json_read_object(path, &found, error) &&
               (is_same_model(found, planned) ||
                FAIL(error, "%s: it has changed since the plan was compiled; compile it again", path)));
    json_object_put(found);
    free(path);
    return ok;
}

static bool open_weights(TensorStore *store, json_object *model, const char *folder, Error *error) {
    if (!store_open_model(store, folder, error))
        return false;
    json_object *renames = json_member(model, "renames", json_type_array);
    for (size_t i = 0; renames && i < json_object_array_length(renames); i++) {
        json_object *rename = json_object_array_get_idx(renames, i);
        store_rename(store, json_text(rename, "stored", ""), json_text(rename, "module", ""));
    }
    return true;
}

static bool open_model(Job *job, const Locations *locations, const char *name, const char *given,
                       Error *error) {
    json_object *model = json_member(job->plan.manifest, name, json_type_object);
    if (!model)
        return !given || FAIL(error, "--%s %s: the plan has no %s", name, given, name);
    if (has_random_weights(job, name))
        return true;
    const char *id = given ? NULL : json_text(model, "id", NULL);
    char *folder = id ? hub_snapshot_folder(id, json_text(model, "commit", ""))
                      : locate(given, locations, json_text(model, "folder", ""));
    bool found = id || folder_exists(folder) ||
                 FAIL(error, "%s: the %s's folder is missing; name it with --%s", folder, name, name);
    TensorStore *store = sources_add(&job->sources, name);
    found = found && open_weights(store, model, folder, error);
    json_object *tie = job->rank == 0 ? json_member(model, "tie", json_type_object) : NULL;
    bool ok =
        found && check_config(model, folder, error) &&
        (!tie || store_check_tie(store, json_text(tie, "head", ""), json_text(tie, "embeddings", ""), error));
    free(folder);
    if (!found && id)
        return FAIL_AT(error,
                       "the weights of %s are not all here; run `qlc fetch %s`, or name them with --%s", id,
                       locations->plan, name);
    return ok;
}

static const char *given_adapter(const Locations *locations, const char *name) {
    size_t length = strlen(name);
    FOR_EACH (assignment, locations->adapters)
        if (strncmp(*assignment, name, length) == 0 && (*assignment)[length] == '=')
            return *assignment + length + 1;
    return NULL;
}

// Only a run that finishes leaves its stamp in an adapter's folder; store/adapters.h checks what that says.
static bool require_present(const char *name, const char *result_of, const char *folder, Error *error) {
    char *path = path_join(folder, result_of ? RUN_FILE : ADAPTER_TENSORS_FILE);
    bool ok =
        file_exists(path) ||
        (result_of ? FAIL(error,
                          "%s: no finished result of %s is here; run that recipe first, or "
                          "name its adapter's folder with --adapter %s=DIR",
                          folder, result_of, name)
                   : FAIL(error, "%s: this saved adapter is missing; name its folder with --adapter %s=DIR",
                          path, name));
    free(path);
    return ok;
}

static bool open_adapter(Job *job, const Locations *locations, const char *name, json_object *entry,
                         Error *error) {
    char *folder = locate(given_adapter(locations, name), locations, json_text(entry, "folder", ""));
    char *path = path_join(folder, ADAPTER_TENSORS_FILE), *source = text_format(ADAPTER_SOURCE "%s", name);
    const char *result_of = json_text(entry, "result_of", NULL);
    TensorStore *store = sources_add(&job->sources, source);
    uint64_t *hash = &sources_named(&job->sources, source)->file_hash;
    bool ok = require_present(name, result_of, folder, error) && file_hash(path, hash, error) &&
              (result_of || hash_matches(entry, *hash) ||
               FAIL(error, "%s: it has changed since the plan was compiled; compile it again", path)) &&
              store_open_file(store, path, error);
    free(folder);
    free(path);
    free(source);
    return ok;
}

static bool open_adapters(Job *job, const Locations *locations, Error *error) {
    json_object *saved = json_member(job->plan.manifest, "saved_adapters", json_type_object);
    FOR_EACH (assignment, locations->adapters) {
        char *name = text_format("%.*s", (int)strcspn(*assignment, "="), *assignment);
        bool known = json_member(saved, name, json_type_object);
        free(name);
        if (!known)
            return FAIL(error, "--adapter %s: the plan loads no adapter of that name", *assignment);
    }
    if (!saved)
        return true;
    json_object_object_foreach (saved, name, entry) {
        if (!open_adapter(job, locations, name, entry, error))
            return false;
    }
    return true;
}

static bool matches_any(json_object *patterns, const char *name) {
    for (size_t i = 0; i < json_object_array_length(patterns); i++) {
        const char *pattern = json_object_get_string(json_object_array_get_idx(patterns, i));
        if (pattern && fnmatch(pattern, name, 0) == 0)
            return true;
    }
    return false;
}

// The plan lists, as patterns, the tensors that its family accounts for, and those that it must.
static bool require_all_read(const Job *job, const char *name, Error *error) {
    json_object *planned = json_member(job->plan.manifest, name, json_type_object);
    json_object *known = json_member(planned, "known_tensors", json_type_array);
    json_object *checked = json_member(planned, "checked_tensors", json_type_array);
    const Source *model = sources_named(&job->sources, name);
    for (size_t i = 0; known && model && i < model->store.tensors.count; i++) {
        const StoredTensor *tensor = &model->store.tensors.items[i];
        if (!tensor->reading && (!checked || matches_any(checked, tensor->name)) &&
            !matches_any(known, tensor->name))
            return FAIL(error,
                        "%s: the model's family leaves the tensor %s unread; read it in a family's file or, "
                        "if it changes nothing, declare it there with g:unused, and compile again",
                        tensor->path, tensor->name);
    }
    return true;
}

bool job_open_inputs(Job *job, const Locations *locations, Error *error) {
    return open_tokens(job, locations, error) &&
           open_model(job, locations, MODEL_SOURCE, locations->model, error) &&
           open_model(job, locations, TEACHER_SOURCE, locations->teacher, error) &&
           open_adapters(job, locations, error) && sources_check(&job->sources, &job->plan, error) &&
           require_all_read(job, MODEL_SOURCE, error) && require_all_read(job, TEACHER_SOURCE, error);
}

void job_close(Job *job) {
    sources_close(&job->sources);
    tokens_close(job->tokens);
    plan_free(&job->plan);
    free(job->saved.items);
    free(job->output);
    *job = (Job){0};
}
