#include "runtime/store/adapters.h"

#include <string.h>
#include <unistd.h>

#include "runtime/base/file.h"
#include "runtime/format/checksums.h"
#include "runtime/store/stamp.h"

#define CONFIG_FILE "adapter_config.json"
#define REPLACED ".replaced-" // starts the name of an adapter's folder while it gives way to its successor

// Of a folder whose stamp lists none.
static const char *const USUAL_FILES[] = {CONFIG_FILE,           "README.md",
                                          "tokenizer.json",      "tokenizer_config.json",
                                          "chat_template.jinja", ADAPTER_TENSORS_FILE};

void adapter_unlink(const char *folder) {
    for (size_t i = 0; i < COUNT_OF(USUAL_FILES); i++)
        unlink(path_in(folder, USUAL_FILES[i]).text);
    rmdir(folder);
}

static bool check_listed(json_object *files, const char *folder, const char *name, Error *error) {
    return checksum_verify(folder, name, strtoull(json_text(files, name, ""), NULL, 16), error);
}

// The stamp says which files are ours, so it goes last. One that has been edited is no longer ours.
static void unlink_own_files(const char *folder) {
    Path path = path_in(folder, RUN_FILE);
    json_object *stamp = NULL;
    if (json_read_object(path.text, &stamp, &(Error){0}) && json_text(stamp, "learning_fingerprint", NULL)) {
        json_object *files = json_member(stamp, "files", json_type_object);
        Names names = names_in(folder, "");
        FOR_EACH (name, names)
            if (json_text(files, *name, NULL) && check_listed(files, folder, *name, &(Error){0}))
                unlink(path_in(folder, *name).text);
        names_free(&names);
        if (!files)
            adapter_unlink(folder);
        unlink(path.text);
    }
    json_object_put(stamp);
}

static bool hand_over(const Job *job, const char *name, Error *error) {
    Path old = in_output(job, REPLACED "%s", name), new = in_output(job, "%s", name);
    if (!path_is_taken(new.text))
        return result_publish(old.text, new.text, error);
    if (path_is_link(old.text) || !folder_exists(old.text))
        return set_aside(old.text, in_output(job, "%s" KEPT, name).text, NOT_OURS, error);
    unlink_own_files(old.text);
    Names names = names_in(old.text, "");
    bool ok = true;
    FOR_EACH (left, names) {
        bool clashes = path_is_taken(path_in(new.text, *left).text);
        ok = ok && set_aside(path_in(old.text, *left).text,
                             in_output(job, "%s/%s%s", name, *left, clashes ? KEPT : "").text,
                             clashes ? NOT_OURS : NULL, error);
    }
    names_free(&names);
    return ok && (rmdir(old.text) == 0 ||
                  set_aside(old.text, in_output(job, "%s" KEPT, name).text, NOT_OURS, error));
}

bool adapters_recover(const Job *job, Error *error) {
    Names names = names_in(job->output, REPLACED);
    bool ok = true;
    FOR_EACH (name, names)
        ok = ok && hand_over(job, *name + strlen(REPLACED), error);
    names_free(&names);
    return ok;
}

// The stamp goes wherever the folder is copied.
static bool stamp_draft(const Job *job, const char *draft, Error *error) {
    json_object *members = json_object_new_object(), *files = json_object_new_object();
    json_object_object_add(members, "finished", json_object_new_boolean(true));
    json_object_object_add(members, "files", files);
    Names names = names_in(draft, "");
    bool ok = true;
    FOR_EACH (name, names) {
        uint64_t hash = 0;
        ok = ok && file_hash(path_in(draft, *name).text, &hash, error);
        json_object_object_add(files, *name, json_new_hash(hash));
    }
    names_free(&names);
    ok = ok && stamp_write(job, json_object_get(members), path_in(draft, RUN_FILE).text, error);
    json_object_put(members);
    return ok;
}

bool adapter_publish(const Job *job, const char *name, Error *error) {
    Path draft = in_output(job, DRAFT_FOLDER), path = in_output(job, "%s", name);
    return stamp_draft(job, draft.text, error) &&
           (!path_is_taken(path.text) ||
            result_publish(path.text, in_output(job, REPLACED "%s", name).text, error)) &&
           result_publish(draft.text, path.text, error) && adapters_recover(job, error);
}

bool adapter_check_files(const char *folder, Error *error) {
    Path path = path_in(folder, RUN_FILE);
    json_object *config = NULL, *stamp = NULL;
    TensorStore store = {0};
    bool ok = store_open_file(&store, path_in(folder, ADAPTER_TENSORS_FILE).text, error) &&
              json_read_object(path_in(folder, CONFIG_FILE).text, &config, error) &&
              (!file_exists(path.text) || json_read_object(path.text, &stamp, error));
    json_object *files = json_member(stamp, "files", json_type_object);
    ok = ok && (!files || check_listed(files, folder, ADAPTER_TENSORS_FILE, error));
    store_close(&store);
    json_object_put(config);
    json_object_put(stamp);
    return ok;
}

static bool check_result(const Job *job, json_object *entry, json_object *stamp, const Source *source,
                         Error *cause) {
    if (!stamp_has_fingerprint(stamp, json_text(entry, "hash", ""),
                               json_member(entry, "equivalents", json_type_array))) {
        if (stamp_check_settings(stamp, json_member(entry, "learning", json_type_object), cause))
            error_set(cause, "its recipe, rows or length were others");
        return false;
    }
    const char *hash = json_text(json_member(stamp, "files", json_type_object), ADAPTER_TENSORS_FILE, NULL);
    if (hash && strtoull(hash, NULL, 16) != source->file_hash)
        return FAIL(cause, ADAPTER_TENSORS_FILE " has changed since it was written");
    const Source *model = sources_named(&job->sources, MODEL_SOURCE);
    bool sample_suits = model && json_flag(entry, "loads_model_alone", false);
    return (!sample_suits || stamp_check_sample(stamp, model->sample, cause)) &&
           stamp_check_model(stamp, model, cause);
}

static bool require_result(const Job *job, json_object *entry, const Source *source, Error *error) {
    char *folder = path_folder(source->store.origin);
    json_object *stamp = NULL;
    Error cause;
    bool ok = json_read_object(path_in(folder, RUN_FILE).text, &stamp, error) &&
              (check_result(job, entry, stamp, source, &cause) ||
               FAIL(error,
                    "%s: this is not the result of %s as the plan needs it: %s; run that recipe again, or "
                    "compile this one again",
                    folder, json_text(entry, "result_of", ""), cause.message));
    json_object_put(stamp);
    free(folder);
    return ok;
}

bool adapters_require_results(const Job *job, Error *error) {
    json_object *saved = json_member(job->plan.manifest, "saved_adapters", json_type_object);
    FOR_EACH (source, job->sources) {
        const char *name = source_adapter(source);
        json_object *entry = name ? json_member(saved, name, json_type_object) : NULL;
        if (json_text(entry, "result_of", NULL) && !require_result(job, entry, source, error))
            return false;
    }
    return true;
}
