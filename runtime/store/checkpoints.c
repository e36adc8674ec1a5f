#include "runtime/store/checkpoints.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "runtime/base/file.h"
#include "runtime/format/checksums.h"
#include "runtime/store/adapters.h"
#include "runtime/store/stamp.h"

#define STEP_FOLDER CHECKPOINTS_FOLDER "/step-%" PRId64
#define STATE_FILE "state.json"
#define GOING ".going-" // starts the name, in the output folder, of a checkpoint that is being removed

typedef LIST(int64_t) Steps;

static int newest_first(const void *a, const void *b) {
    int64_t first = *(const int64_t *)a, second = *(const int64_t *)b;
    return (first < second) - (first > second);
}

static Steps list_steps_through(const Job *job, int64_t last) {
    Steps steps = {0};
    Names names = names_in(in_output(job, CHECKPOINTS_FOLDER).text, "step-");
    FOR_EACH (name, names) {
        char *end, *digits = *name + strlen("step-");
        int64_t step = strtoll(digits, &end, 10);
        if (*digits >= '1' && step <= last && !*end)
            LIST_PUSH(steps, step);
    }
    names_free(&names);
    if (steps.count)
        qsort(steps.items, steps.count, sizeof *steps.items, newest_first);
    return steps;
}

static Steps list_steps(const Job *job) {
    return list_steps_through(job, job->settings.steps);
}

Path checkpoint_folder(const Job *job, int64_t step) {
    return in_output(job, STEP_FOLDER, step);
}

int64_t checkpoints_count(const Job *job) {
    Steps steps = list_steps_through(job, INT64_MAX);
    free(steps.items);
    return (int64_t)steps.count;
}

static bool read_state(const Job *job, int64_t step, json_object **state, Error *error) {
    Path path = in_output(job, STEP_FOLDER "/" STATE_FILE, step);
    return json_read_object(path.text, state, error) &&
           (json_integer(*state, "step", 0) == step ||
            FAIL(error, "%s: it is not of the step that its folder is named after", path.text)) &&
           (json_integer(*state, "skipped_steps", -1) >= 0 ||
            FAIL(error, "%s: it holds no count of skipped_steps", path.text));
}

static bool is_sound(const Job *job, int64_t step, Error *damage) {
    json_object *state = NULL;
    bool sound = checksums_verify(checkpoint_folder(job, step).text, STATE_FILE, damage) &&
                 read_state(job, step, &state, damage);
    json_object_put(state);
    return sound;
}

// Damage can change a fingerprint too, so only a sound checkpoint counts as another recipe's. One of ours
// vouches for the older ones that its own plan took as equivalent, or may have extended.
static bool require_none_foreign(const Job *job, const Steps *steps, bool extended, Error *error) {
    json_object *vouched = json_object_new_array();
    bool ok = true;
    FOR_EACH (step, *steps) {
        json_object *state = NULL;
        Error damage;
        ok = ok && (!read_state(job, *step, &state, &damage) || stamp_has_fingerprint(state, NULL, vouched) ||
                    (extended && stamp_allows_extension(job, state)) ||
                    stamp_require_recipe(job, state, checkpoint_folder(job, *step).text, error) ||
                    !is_sound(job, *step, &damage));
        extended |= stamp_has_fingerprint(state, job->settings.fingerprint, NULL);
        json_object *equivalents = json_member(state, "equivalents", json_type_array);
        for (size_t i = 0; equivalents && i < json_object_array_length(equivalents); i++)
            json_object_array_add(vouched, json_object_get(json_object_array_get_idx(equivalents, i)));
        json_object_put(state);
    }
    json_object_put(vouched);
    return ok;
}

static bool choose_among(const Job *job, const Steps *steps, int64_t *chosen, Error *error) {
    FOR_EACH (step, *steps) {
        Error damage;
        if (is_sound(job, *step, &damage)) {
            *chosen = *step;
            break;
        }
        if (step == &steps->items[steps->count - 1])
            return FAIL(error,
                        "%s; no sound checkpoint is left, so restore one, or train from the start with "
                        "--restart",
                        damage.message);
        notify("qlrun", "warning: %s; this checkpoint is damaged, so the one before is tried",
               damage.message);
    }
    return true;
}

static bool require_none_beyond(const Job *job, const Steps *steps, Error *error) {
    return !steps->count || steps->items[0] <= job->settings.steps ||
           FAIL(error,
                "%s: the run is past this plan's %" PRId64
                " steps; give it more, or choose another folder with "
                "--output",
                checkpoint_folder(job, steps->items[0]).text, job->settings.steps);
}

bool checkpoints_choose(const Job *job, bool extended, int64_t *step, Error *error) {
    Steps steps = list_steps_through(job, extended ? INT64_MAX : job->settings.steps);
    *step = 0;
    bool ok = require_none_beyond(job, &steps, error) && require_none_foreign(job, &steps, extended, error) &&
              choose_among(job, &steps, step, error);
    free(steps.items);
    return ok;
}

bool checkpoints_set_aside_after(const Job *job, int64_t step, Error *error) {
    Steps steps = list_steps(job);
    bool ok = true;
    for (size_t i = 0; ok && i < steps.count && steps.items[i] > step; i++)
        ok = set_aside(checkpoint_folder(job, steps.items[i]).text,
                       in_output(job, STEP_FOLDER ".damaged", steps.items[i]).text, NULL, error);
    free(steps.items);
    return ok;
}

// The checksums say which files are ours, so they go last. Whatever cannot be unlinked is kept.
static void unlink_own_files(const char *folder) {
    Checksums checksums = {0};
    checksums_read(folder, &checksums, &(Error){0});
    FOR_EACH (line, checksums) {
        Path path = path_in(folder, line->file);
        char *inner = path_folder(path.text);
        if (!path_is_outside(inner, folder) && strstr(line->file, "/" ADAPTER_TENSORS_FILE))
            adapter_unlink(inner);
        else if (!path_is_outside(inner, folder))
            unlink(path.text);
        free(inner);
    }
    if (checksums.count)
        unlink(path_in(folder, CHECKSUMS_FILE).text);
    free(checksums.items);
}

static bool clear_out(const Job *job, const char *folder, const char *name, Error *error) {
    if (!path_is_link(folder))
        unlink_own_files(folder);
    return rmdir(folder) == 0 || set_aside(folder, in_output(job, CHECKPOINTS_FOLDER "/%s" KEPT, name).text,
                                           "qlrun did not write what is left there", error);
}

// The run may fall back on any of the `kept` newest, and then needs the step that was best by that time.
static bool is_spared(const Job *job, const Steps *steps, size_t kept, int64_t step) {
    bool spared = false;
    for (size_t i = 0; job->settings.best && i < kept; i++) {
        Tally tally;
        spared |= !checkpoint_read_tally(job, steps->items[i], &tally, &(Error){0}) ||
                  tally.ranking.best.step == step;
    }
    return spared;
}

static bool remove_steps(const Job *job, int64_t last, size_t kept, Error *error) {
    Steps steps = list_steps_through(job, last);
    bool ok = true;
    for (size_t i = kept; ok && i < steps.count; i++) {
        if (is_spared(job, &steps, kept, steps.items[i]))
            continue;
        Path path = checkpoint_folder(job, steps.items[i]);
        const char *name = strrchr(path.text, '/') + 1;
        Path going = in_output(job, GOING "%s", name);
        // On a full disk even a rename can fail, and removing must still work.
        ok = clear_out(job, rename(path.text, going.text) == 0 ? going.text : path.text, name, error);
    }
    free(steps.items);
    return ok;
}

bool checkpoints_keep_newest(const Job *job, Error *error) {
    return remove_steps(job, job->settings.steps, job->settings.keep, error);
}

bool checkpoints_discard(const Job *job, Error *error) {
    return remove_steps(job, INT64_MAX, 0, error);
}

bool checkpoints_recover(const Job *job, Error *error) {
    Names names = names_in(job->output, GOING);
    bool ok = true;
    FOR_EACH (name, names)
        ok = ok && clear_out(job, path_in(job->output, *name).text, *name + strlen(GOING), error);
    names_free(&names);
    return ok;
}

bool checkpoint_require_weights(const Job *job, int64_t step, Error *error) {
    json_object *state = NULL;
    Error cause;
    bool ok =
        read_state(job, step, &state, error) &&
        ((stamp_check_sample(state, sources_sample(&job->sources), &cause) &&
          stamp_check_digests(state, &job->sources, &cause)) ||
         FAIL(error, "%s: %s; name the folder of those with --model%s, or discard the run with --restart",
              checkpoint_folder(job, step).text, cause.message,
              sources_named(&job->sources, TEACHER_SOURCE) ? " or --teacher" : ""));
    json_object_put(state);
    return ok;
}

bool checkpoint_read_tally(const Job *job, int64_t step, Tally *tally, Error *error) {
    json_object *state = NULL;
    bool ok = read_state(job, step, &state, error);
    *tally = (Tally){json_integer(state, "skipped_steps", 0),
                     json_integer(state, "prepared_batches", INT64_MAX), ranking_read(state)};
    json_object_put(state);
    return ok;
}

bool checkpoint_require_best(const Job *job, int64_t step, Error *error) {
    Error damage;
    return is_sound(job, step, &damage) ||
           FAIL(error,
                "%s; the best step's checkpoint is damaged, so restore it, or move it away to do without it",
                damage.message);
}

static bool write_state(const Snapshot *snapshot, Error *error) {
    const Tally *tally = &snapshot->tally;
    json_object *state = json_object_new_object();
    json_object_object_add(state, "step", json_object_new_int64(snapshot->step));
    json_object_object_add(state, "skipped_steps", json_object_new_int64(tally->skipped_steps));
    json_object_object_add(state, "prepared_batches", json_object_new_int64(tally->prepared_batches));
    ranking_write(&tally->ranking, state);
    return stamp_write(snapshot->job, state, in_output(snapshot->job, DRAFT_FOLDER "/" STATE_FILE).text,
                       error);
}

bool checkpoint_write(Snapshot *snapshot, Error *error) {
    const Job *job = snapshot->job;
    if (folder_exists(checkpoint_folder(job, snapshot->step).text))
        return true;
    Path draft = in_output(job, DRAFT_FOLDER);
    FileNames files = snapshot_files(job);
    LIST_PUSH(files, STATE_FILE);
    bool ok = draft_folder_begin(job, error) && snapshot_write(snapshot, draft.text, error) &&
              write_state(snapshot, error) && checksums_write(draft.text, files.items, files.count, error) &&
              result_publish(draft.text, checkpoint_folder(job, snapshot->step).text, error);
    free(files.items);
    return ok;
}
