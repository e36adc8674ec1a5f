#include "runtime/train/output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <unistd.h>

#include "runtime/base/file.h"
#include "runtime/store/adapters.h"
#include "runtime/store/checkpoints.h"
#include "runtime/store/stack.h"
#include "runtime/store/stamp.h"
#include "runtime/train/gather.h"
#include "runtime/train/overflow.h"

#define LOCK_FILE "run.lock" // a file open for writing, since NFS shares no other lock between nodes

static const double HARMLESS_RATE = 1e-3; // AdamW moves each weight by about the rate

typedef bool PathAction(const Job *job, const char *path, Error *error);

static bool for_each_adapter(const Job *job, PathAction *action, Error *error) {
    json_object_object_foreach (job->settings.adapters, name, files) {
        (void)files;
        if (!action(job, in_output(job, "%s", name).text, error))
            return false;
    }
    return !stack_is_planned(job) || action(job, in_output(job, STACK_FOLDER).text, error);
}

// Every path that a run writes, but for run.json and the lock.
static bool for_each_result(const Job *job, PathAction *action, Error *error) {
    return for_each_adapter(job, action, error) &&
           action(job, in_output(job, CHECKPOINTS_FOLDER).text, error) &&
           action(job, in_output(job, METRICS_FILE).text, error) &&
           action(job, in_output(job, EVENTS_FOLDER).text, error) &&
           (!job->settings.rewards || (action(job, in_output(job, SAMPLES_FILE).text, error) &&
                                       action(job, in_output(job, EVAL_SAMPLES_FILE).text, error)));
}

static bool require_absent(const Job *job, const char *path, Error *error) {
    (void)job;
    return access(path, F_OK) != 0 ||
           FAIL(
               error,
               "%s: it exists and is not this run's; choose another folder with --output, or replace it with "
               "--restart",
               path);
}

static bool require_whole(const Job *job, const char *path, Error *error) {
    (void)job;
    if (!folder_exists(path))
        return FAIL(
            error,
            "%s: the run finished, but this result is gone; put it back, or train again with --restart",
            path);
    Error damage;
    return adapter_check_files(path, &damage) || FAIL(error,
                                                      "%s; the run finished, but this result is damaged, so "
                                                      "put it back, or train again with --restart",
                                                      damage.message);
}

static bool require_no_input(const Job *job, const char *path, Error *error) {
    FOR_EACH (source, job->sources)
        if (!path_is_outside(source->store.origin, path))
            return FAIL(error,
                        "%s: the run reads this, and would replace it; choose another folder with --output",
                        source->store.origin);
    return true;
}

// Some cluster file systems have no locks; only a lock that is held stops us.
static bool hold_lock(const Output *output, Error *error) {
    return flock(output->lock, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK ||
           FAIL(error, "%s: another qlrun is using this folder", output->job->output);
}

// If one has appeared since we looked, what we saw of the folder no longer holds.
static bool create_lock(Output *output, Error *error) {
    Path path = in_output(output->job, LOCK_FILE);
    output->lock = open(path.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (output->lock >= 0)
        return hold_lock(output, error);
    if (errno == EEXIST && access(path.text, W_OK) == 0)
        return FAIL(error, "%s: another qlrun took this folder while this one was loading",
                    output->job->output);
    return FAIL(error, "%s: %s", path.text, strerror(errno));
}

static bool write_claim(Output *output, Error *error) {
    const ssize_t bytes = sizeof output->claim;
    return (getrandom(&output->claim, bytes, 0) == bytes &&
            pwrite(output->lock, &output->claim, bytes, 0) == bytes && fsync(output->lock) == 0) ||
           FAIL(error, "%s: %s", in_output(output->job, LOCK_FILE).text, strerror(errno));
}

// NFS shows what other nodes have written only to a new descriptor.
bool output_require_claim(const Output *output, Error *error) {
    int descriptor = output->taken ? open(in_output(output->job, LOCK_FILE).text, O_RDONLY | O_CLOEXEC) : -1;
    if (descriptor < 0)
        return true;
    uint64_t claim = 0;
    bool lost = read(descriptor, &claim, sizeof claim) >= 0 && claim != output->claim;
    close(descriptor);
    return !lost || FAIL(error, "%s: another qlrun has taken this folder", output->job->output);
}

static bool read_run_state(Output *output, const char *path, Error *error) {
    const Job *job = output->job;
    json_object *state = NULL;
    bool ok = json_read_object(path, &state, error),
         ours = ok && stamp_require_recipe(job, state, path, error);
    bool extends = ok && !ours && output->start == START_EXTEND && stamp_allows_extension(job, state);
    output->finished = ours && json_flag(state, "finished", false);
    output->extended = extends || json_flag(state, "extended", false);
    ok = ours || (extends && (!json_flag(state, "finished", false) || checkpoints_count(job) > 0 ||
                              FAIL(error,
                                   "%s: no checkpoint is left to extend the run from; restore its last one, "
                                   "or start a recipe `from` its adapter",
                                   job->output)));
    json_object_put(state);
    return ok;
}

// A checkpoint may have been copied here without its best.
static bool check_best(Output *output, Error *error) {
    Ranking *ranking = &output->tally.ranking;
    int64_t step = ranking->best.step;
    Path folder = checkpoint_folder(output->job, step);
    if (step == 0 || step == output->step)
        return true;
    if (folder_exists(folder.text))
        return checkpoint_require_best(output->job, step, error);
    notify("qlrun", "warning: %s was the best and is gone, so the result will be a later step's",
           folder.text);
    *ranking = (Ranking){.closing = ranking->closing};
    return true;
}

static bool choose_checkpoint(Output *output, Error *error) {
    const Job *job = output->job;
    return checkpoints_choose(job, output->extended, &output->step, error) &&
           (output->step == 0 ||
            (checkpoint_read_tally(job, output->step, &output->tally, error) && check_best(output, error)));
}

static bool inspect_folder(Output *output, Error *error) {
    const Job *job = output->job;
    output->lock = open(in_output(job, LOCK_FILE).text, O_RDWR | O_CLOEXEC);
    if (output->lock >= 0 && !hold_lock(output, error))
        return false;
    if (output->start == START_AFRESH)
        return true;
    Path path = in_output(job, RUN_FILE);
    if (file_exists(path.text))
        return read_run_state(output, path.text, error) &&
               (output->finished ? for_each_adapter(job, require_whole, error)
                                 : choose_checkpoint(output, error));
    if (output->start == START_EXTEND)
        return FAIL(error, "%s: there is no run here to extend; name its folder with --output", job->output);
    return choose_checkpoint(output,
                             error) && // a checkpoint that was copied here alone also says whose it is
           (output->step > 0 ? for_each_adapter : for_each_result)(job, require_absent, error);
}

bool output_inspect(Output *output, const Job *job, Start start, Cluster *cluster, Error *error) {
    *output = (Output){
        .job = job, .start = start, .lock = -1, .saver = {.snapshot.job = job, .history = &output->history}};
    return cluster_all(cluster, job->rank > 0 || inspect_folder(output, error), error) &&
           cluster_broadcast(cluster, &output->finished, sizeof output->finished, 0, error) &&
           cluster_broadcast(cluster, &output->step, sizeof output->step, 0, error) &&
           cluster_broadcast(cluster, &output->tally, sizeof output->tally, 0, error);
}

bool output_is_trained(const Output *output) {
    const Settings *settings = &output->job->settings;
    return output->step == settings->steps || ranking_ends_run(&output->tally.ranking, settings);
}

bool output_needs_preparing(const Output *output, const Engine *engine) {
    return !output_is_trained(output) && output->tally.prepared_batches < engine_batches_to_prepare(engine);
}

static Score result_of(const Output *output) {
    return ranking_choose(&output->tally.ranking, &output->job->settings, output->step);
}

static bool require_weights(const Output *output, Error *error) {
    const Job *job = output->job;
    return output->step == 0 || checkpoint_require_weights(job, output->step, error);
}

bool output_check_inputs(Output *output, Error *error) {
    const Job *job = output->job;
    return job->rank > 0 || (for_each_result(job, require_no_input, error) && require_weights(output, error));
}

static bool write_run_state(const Output *output, bool finished, Error *error) {
    const Job *job = output->job;
    Path draft = in_output(job, DRAFT_FOLDER "/" RUN_FILE);
    if (!draft_folder_begin(job, error))
        return false;
    json_object *state = json_object_new_object();
    json_object_object_add(state, "finished", json_object_new_boolean(finished));
    if (output->extended)
        json_object_object_add(state, "extended", json_object_new_boolean(true));
    if (finished && !isnan(result_of(output).value))
        json_object_object_add(state, "best", score_to_json(result_of(output)));
    stamp_add_recipe(job, state);
    return stamp_write(job, state, draft.text, error) &&
           result_publish(draft.text, in_output(job, RUN_FILE).text, error) &&
           draft_folder_remove(job, error);
}

// Clears up what a failure or a kill has left half made or half removed.
static bool recover(const Job *job, Error *error) {
    return draft_folder_remove(job, error) && checkpoints_recover(job, error) && adapters_recover(job, error);
}

// Finished adapters stay until their successors are whole. Without its stamp, no run resumes from what is
// left.
static bool discard_run(const Job *job, Error *error) {
    Path path = in_output(job, RUN_FILE);
    json_object *stamp = NULL;
    bool stamped =
        json_read_object(path.text, &stamp, &(Error){0}) && json_text(stamp, "learning_fingerprint", NULL);
    json_object_put(stamp);
    return (stamped || !path_is_taken(path.text)
                ? tree_remove(path.text, error)
                : set_aside(path.text, in_output(job, RUN_FILE KEPT).text, NOT_OURS, error)) &&
           history_discard(job, stamped, error) && checkpoints_discard(job, error);
}

static bool take_folder(Output *output, Error *error) {
    const Job *job = output->job;
    output->taken = require_weights(output, error) && folder_create(job->output, error) &&
                    (output->lock >= 0 || create_lock(output, error)) && write_claim(output, error);
    return output->taken && recover(job, error) &&
           (output->start != START_AFRESH || discard_run(job, error)) &&
           write_run_state(output, false, error) && checkpoints_set_aside_after(job, output->step, error) &&
           history_open(&output->history, job, output->step, error);
}

bool output_begin(Output *output, Engine *engine, Error *error) {
    bool restores = output->step > 0 && !output_needs_preparing(output, engine);
    engine->packer.skipped_steps = output->tally.skipped_steps;
    return cluster_all(&engine->cluster, !restores || state_restore(engine, output->step, false, error),
                       error) &&
           cluster_all(&engine->cluster, output->job->rank > 0 || take_folder(output, error), error);
}

bool output_save_checkpoint(Output *output, Engine *engine, bool wait, Error *error) {
    Saver *saver = &output->saver;
    bool ok =
        output->job->rank > 0 || (output_require_claim(output, error) &&
                                  saver_start(saver, engine, output->step, &output->tally.ranking, error) &&
                                  (!wait || saver_wait(saver, engine, error)));
    return ok && gather_finish(engine, error);
}

static bool finish_stack(const Job *job, Error *error) {
    if (stack_refusal(job))
        notify("qlrun", "no " STACK_FOLDER " folder is written: %s", stack_refusal(job));
    return !stack_is_planned(job) || (stack_write(job, in_output(job, DRAFT_FOLDER).text, error) &&
                                      adapter_publish(job, STACK_FOLDER, error));
}

// The snapshot is the last step's until then.
static bool take_best(Output *output, Error *error) {
    const Job *job = output->job;
    const Settings *settings = &job->settings;
    Score best = result_of(output);
    if (output->step < settings->steps)
        notify("qlrun", "train.patience has run out, so the run ends after step %" PRId64 " of %" PRId64,
               output->step, settings->steps);
    if (!isnan(best.value))
        notify("qlrun", "the result is step %" PRId64 "'s, whose eval_%s of %.4f was the best", best.step,
               settings->best, best.value);
    return best.step == output->step ||
           (checkpoint_require_best(job, best.step, error) &&
            snapshot_read_adapters(&output->saver.snapshot, checkpoint_folder(job, best.step).text, error));
}

static bool write_results(Output *output, Engine *engine, Error *error) {
    const Job *job = output->job;
    Snapshot *snapshot = &output->saver.snapshot;
    if (!saver_wait(&output->saver, engine, error) || !output_require_claim(output, error) ||
        !take_best(output, error))
        return false;
    json_object_object_foreach (job->settings.adapters, name, files) {
        (void)files;
        if (!snapshot_write_adapter(snapshot, name, in_output(job, DRAFT_FOLDER).text, error) ||
            !adapter_publish(job, name, error) || !gather_show_progress(engine, error))
            return false;
    }
    return finish_stack(job, error) && checkpoints_keep_newest(job, error) &&
           (!output->extended || history_end_samples(job, output->step, error)) &&
           history_sync(&output->history, error) && write_run_state(output, true, error);
}

// A step's loss comes before its update. So unless an evaluation has tried the last one, or it was too small
// to matter, that step runs again. The snapshot is taken by then, so the devices' weights may change.
static bool try_last_update(Engine *engine, int64_t step, Error *error) {
    const Job *job = engine->job;
    Outcome outcome;
    if (tokens_count(job->tokens, SPLIT_EVAL) > 0 ||
        settings_learning_rate(&job->settings, step - engine->packer.skipped_steps) <= HARMLESS_RATE)
        return true;
    if (!engine_step(engine, step, &outcome, error))
        return false;
    double loss = metrics_value(&outcome.metrics, "loss");
    return cluster_all(&engine->cluster,
                       isfinite(loss) || FAIL(error, "after the last update the loss is not finite" DIVERGED),
                       error);
}

bool output_finish(Output *output, Engine *engine, Error *error) {
    judge_close(&engine->rollout.judge); // so that trying the last update asks for no rewards
    return output_save_checkpoint(output, engine, false, error) &&
           try_last_update(engine, output->step, error) &&
           (output->job->rank > 0 || write_results(output, engine, error)) && gather_finish(engine, error);
}

void output_close(Output *output) {
    saver_close(&output->saver);
    history_close(&output->history);
    bool ours = output->taken && output_require_claim(output, &(Error){0});
    if (ours || (output->finished && output->lock >= 0)) // it may have been killed as it finished
        recover(output->job, &(Error){0});
    if (ours)
        (void)!ftruncate(output->lock, 0); // so that equal runs leave equal folders
    if (output->lock >= 0)
        close(output->lock);
    *output = (Output){.lock = -1};
}
