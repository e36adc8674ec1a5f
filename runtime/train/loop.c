#include "runtime/train/loop.h"

#include <inttypes.h>

#include "runtime/base/clock.h"
#include "runtime/base/signals.h"
#include "runtime/exec/preload.h"
#include "runtime/train/log.h"
#include "runtime/train/overflow.h"

// A shorter run would meet few of the sizes.
enum { PRELOADING_STEPS = 16 };

// In rising order: the most that any rank wants is what all do.
typedef enum { WISH_GO_ON, WISH_SAVE, WISH_STOP } Wish;

static bool agree_on(Engine *engine, Wish *wish, Error *error) {
    Wish wishes[cluster_size(&engine->cluster)];
    *wish = signals_ask_to_stop() ? WISH_STOP : *wish;
    if (!cluster_gather(&engine->cluster, wish, wishes, sizeof *wish, error))
        return false;
    for (size_t rank = 0; rank < COUNT_OF(wishes); rank++)
        *wish = MAX(*wish, wishes[rank]);
    return true;
}

// Every rank has the same metrics, so all fail together.
static bool require_finite(Engine *engine, const Metrics *metrics, int64_t updates, Error *error) {
    return overflow_check_metrics(metrics, updates, error) || cluster_all(&engine->cluster, false, error);
}

static bool train_step(Engine *engine, const Output *output, Log *log, int64_t step, Error *error) {
    const Machine *machine = &engine->machine;
    Outcome outcome;
    int32_t ranks = cluster_size(&engine->cluster);
    int64_t used_bytes, free_bytes, device_bytes[ranks], updates = step - 1 - engine->packer.skipped_steps;
    bool ok = engine_step(engine, step, &outcome, error) &&
              require_finite(engine, &outcome.metrics, updates, error) &&
              succeeded(machine->backend->measure(machine->device, &used_bytes, &free_bytes), error) &&
              cluster_gather(&engine->cluster, &used_bytes, device_bytes, sizeof used_bytes, error) &&
              output_require_claim(output, error) &&
              log_step(log, step, &outcome, device_bytes, ranks, error);
    return ok || FAIL_AT(error, "step %" PRId64, step);
}

// As in transformers, the weights before step 1 do not compete. Rank 0's value decides for all.
static bool rank_step(Engine *engine, Output *output, const Metrics *metrics, Error *error) {
    const Settings *settings = &engine->job->settings;
    if (!settings->best || output->step == 0)
        return true;
    Score score = {output->step, metrics_value(metrics, settings->best)};
    if (!cluster_broadcast(&engine->cluster, &score, sizeof score, 0, error))
        return false;
    ranking_add(&output->tally.ranking, settings, score);
    return true;
}

static bool evaluate_if_due(Engine *engine, Output *output, Log *log, int64_t step, Error *error) {
    const Settings *settings = &engine->job->settings;
    bool due = step == 0 || step == settings->steps || is_multiple(step, settings->eval_every_steps);
    if (!due || tokens_count(engine->job->tokens, SPLIT_EVAL) == 0)
        return true;
    Outcome outcome;
    bool ok = engine_evaluate(engine, step, &outcome, error) &&
              require_finite(engine, &outcome.metrics, step - engine->packer.skipped_steps, error) &&
              output_require_claim(output, error) && log_evaluation(log, step, &outcome, error) &&
              rank_step(engine, output, &outcome.metrics, error);
    return ok || FAIL_AT(error, "the evaluation at step %" PRId64, step);
}

// Nothing is saved before the next step, so a run that is stopped here prepares again. The ranks agree only
// within a loop, since a routine without one may belong to some of them alone.
static ExitStatus prepare(Engine *engine, Log *log, int32_t routine, Error *error) {
    if (!routine_loops(engine->job->program, routine))
        return engine_prepare(engine, routine, error) ? EXIT_DONE : EXIT_FAILED;
    int64_t batches = packer_first_meetings(&engine->packer);
    for (int64_t batch = 1; batch <= batches; batch++) {
        if (!packer_prepare_first_meeting(&engine->packer, batch, error) ||
            !engine_prepare(engine, routine, error))
            return EXIT_FAILED;
        log_preparation(log, batch, batches);
        Wish wish = WISH_GO_ON;
        if (!agree_on(engine, &wish, error))
            return EXIT_FAILED;
        if (wish == WISH_STOP)
            return EXIT_RESUMABLE;
    }
    return EXIT_DONE;
}

// Only rank 0's clock and flags count.
static Wish scheduled_wish(const Output *output, int64_t stop_after, double unsaved_s) {
    const Settings *settings = &output->job->settings;
    int64_t step = output->step;
    if (output->job->rank > 0)
        return WISH_GO_ON;
    if (step >= stop_after)
        return WISH_STOP;
    bool overdue = settings->save_every_s > 0 && unsaved_s >= settings->save_every_s;
    bool is_best = step == output->tally.ranking.best.step;
    return overdue || is_best || is_multiple(step, settings->save_every_steps) ? WISH_SAVE : WISH_GO_ON;
}

// After a failure. If only the judge failed, the weights are still those of `whole_step`, which is saved. A
// request to stop may be what ended a reward's program.
static ExitStatus leave(Engine *engine, Output *output, int64_t whole_step, int64_t saved_step,
                        Error *error) {
    if (!engine->rollout.unjudged)
        return EXIT_FAILED;
    Wish wish = WISH_GO_ON;
    Error cause = *error;
    output->step = whole_step;
    if (!agree_on(engine, &wish, error) ||
        (whole_step > saved_step && !output_save_checkpoint(output, engine, true, error)))
        return EXIT_FAILED;
    *error = cause;
    return wish == WISH_STOP ? EXIT_RESUMABLE : EXIT_FAILED;
}

static ExitStatus run_steps(Engine *engine, Output *output, Log *log, int64_t stop_after, Error *error) {
    if (MIN(engine->job->settings.steps, stop_after) - output->step >= PRELOADING_STEPS)
        preload_kernels(&engine->interpreter);
    double saved_at_s = clock_seconds();
    int64_t saved_step = output->step;
    if (output->step == 0 && !evaluate_if_due(engine, output, log, 0, error))
        return leave(engine, output, 0, 0, error);
    for (;;) {
        int64_t step = ++output->step;
        if (!train_step(engine, output, log, step, error))
            return leave(engine, output, step - 1, saved_step, error);
        if (!saver_confirm(&output->saver, error) || !evaluate_if_due(engine, output, log, step, error))
            return leave(engine, output, saved_step, saved_step,
                         error); // no checkpoint may lack its evaluation
        if (output_is_trained(output))
            return output_finish(output, engine, error) ? EXIT_DONE : EXIT_FAILED;
        Wish wish = scheduled_wish(output, stop_after, clock_seconds() - saved_at_s);
        if (!agree_on(engine, &wish, error))
            return EXIT_FAILED;
        if (wish >= WISH_SAVE) {
            if (!output_save_checkpoint(output, engine, wish == WISH_STOP, error))
                return EXIT_FAILED;
            saved_at_s = clock_seconds();
            saved_step = step;
        }
        if (wish == WISH_STOP)
            return EXIT_RESUMABLE;
    }
}

// An extended run may meet examples that the shorter one never prepared.
static ExitStatus prepare_all(Engine *engine, const Output *output, Log *log, Error *error) {
    const Program *program = engine->job->program;
    ExitStatus status = EXIT_DONE;
    FOR_EACH (routine, program->routines)
        if (routine->when == TRIGGER_ONCE && status == EXIT_DONE)
            status = prepare(engine, log, (int32_t)(routine - program->routines.items), error);
    if (status != EXIT_DONE || output->step == 0)
        return status;
    bool restored = state_restore(engine, output->step, true, error);
    return cluster_all(&engine->cluster, restored, error) ? EXIT_DONE : EXIT_FAILED;
}

ExitStatus loop_run(Engine *engine, Output *output, int64_t stop_after, Error *error) {
    signals_stop_gently();
    if (engine->cluster.pulse)
        engine->cluster.pulse->training = true;
    Log log = log_start(&engine->job->settings, output->taken ? &output->history : NULL);
    ExitStatus status =
        output_needs_preparing(output, engine) ? prepare_all(engine, output, &log, error) : EXIT_DONE;
    if (status == EXIT_DONE)
        status = run_steps(engine, output, &log, stop_after, error);
    log_end_line(&log);
    return status;
}
