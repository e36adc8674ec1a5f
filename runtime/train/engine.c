#include "runtime/train/engine.h"

#include "runtime/base/clock.h"
#include "runtime/cluster/collectives.h"
#include "runtime/cluster/environment.h"
#include "runtime/train/overflow.h"
#include "runtime/train/preflight.h"

static bool open_machine(Engine *engine, const Job *job, Error *error) {
    engine->job = job;
    engine->cluster.machine = &engine->machine;
    return engine->machine.device || machine_open(&engine->machine, job->settings.gpu, error);
}

bool engine_join(Engine *engine, const Job *job, Pulse *pulse, Error *error) {
    engine->cluster = (Cluster){.layout = &job->plan.layout, .rank = job->rank, .pulse = pulse};
    if (!open_machine(engine, job, error)) {
        bool unusable[MAX_RANKS] = {0};
        unusable[job->rank] = true;
        environment_offer_other_gpus(unusable, error);
        return FAIL_AT(error, "each rank needs a GPU of its own, unless --rehearse puts them all on one");
    }
    return cluster_open(&engine->cluster, job->settings.gpu, error) &&
           cluster_same(&engine->cluster, job->plan_hash,
                        "its plan is not rank 0's; copy the same plan and tokens to every node", error);
}

ExitStatus engine_start(Engine *engine, const Job *job, bool rehearsing, Error *error) {
    const Program *program = job->program;
    const Layout *layout = &job->plan.layout;
    Cluster *cluster = &engine->cluster;
    const Rank *rank = &layout->ranks.items[job->rank];
    Share share = {rank->replica, layout->replicas, rank->part, layout->parts};
    if (!open_machine(engine, job, error) ||
        !cluster_all(cluster,
                     packer_open(&engine->packer, job->tokens, &job->settings, program, share, error), error))
        return EXIT_FAILED;
    if (!collectives_connect(cluster, &job->plan, error))
        return EXIT_FAILED;
    ExitStatus status = preflight_ranks(job, cluster, rehearsing, error);
    if (status != EXIT_DONE)
        return status;
    bool ok = machine_allocate(&engine->machine, program, error) &&
              interpreter_open(&engine->interpreter, program, cluster, &job->sources, error) &&
              rollout_open(&engine->rollout, &engine->packer, &engine->interpreter, error);
    ok = cluster_all(cluster, ok, error) &&
         interpreter_trigger(&engine->interpreter, TRIGGER_LOAD, &engine->packer.batch, &(Metrics){0}, error);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

void engine_stop(Engine *engine) {
    rollout_close(&engine->rollout);
    interpreter_close(&engine->interpreter);
    packer_close(&engine->packer);
    cluster_close(&engine->cluster);
    machine_close(&engine->machine);
}

int64_t engine_batches_to_prepare(const Engine *engine) {
    bool prepares = false;
    FOR_EACH (program, engine->job->plan.programs)
        prepares |= program_has_trigger(program, TRIGGER_ONCE);
    return prepares ? packer_first_meetings(&engine->packer) : 0;
}

bool engine_prepare(Engine *engine, int32_t routine, Error *error) {
    return interpreter_run(&engine->interpreter, routine, &engine->packer.batch, &(Metrics){0}, error);
}

static bool run_batch(Engine *engine, Selection selection, int64_t step, Outcome *outcome, Error *error) {
    double started_s = clock_seconds();
    Trigger when = selection.split == SPLIT_EVAL ? TRIGGER_EVALUATION : TRIGGER_STEP;
    outcome->metrics.count = 0;
    bool ok =
        (engine->rollout.packer ? rollout_prepare(&engine->rollout, selection, step, error)
                                : packer_prepare(&engine->packer, selection, error)) &&
        interpreter_trigger(&engine->interpreter, when, &engine->packer.batch, &outcome->metrics, error) &&
        judge_add_metrics(&engine->rollout.judge, &outcome->metrics, error);
    outcome->tokens = engine->packer.token_count;
    outcome->seconds = clock_seconds() - started_s;
    return ok;
}

bool engine_step(Engine *engine, int64_t step, Outcome *outcome, Error *error) {
    bool ok = run_batch(engine, packer_begin_step(&engine->packer, step), step, outcome, error);
    outcome->learning_rate =
        settings_learning_rate(&engine->job->settings, step - engine->packer.skipped_steps);
    outcome->skipped_steps = engine->packer.skipped_steps += ok && overflow_happened(&outcome->metrics);
    return ok;
}

// The way in which the parts' losses would add up is the loss's own, so each is an evaluation apart.
static bool evaluate_parts(Engine *engine, Metrics *metrics, Error *error) {
    json_object *parts = engine->job->settings.eval_parts;
    Range range = {0};
    for (size_t i = 0; parts && i < json_object_array_length(parts); i++) {
        json_object *part = json_object_array_get_idx(parts, i);
        Metrics own = {0};
        range = (Range){range.end, range.end + (size_t)json_integer(part, "examples", 0)};
        if (!(engine->rollout.packer ? rollout_prepare_part(&engine->rollout, range, error)
                                     : packer_prepare_part(&engine->packer, range, error)) ||
            !interpreter_trigger(&engine->interpreter, TRIGGER_EVALUATION, &engine->packer.batch, &own,
                                 error) ||
            !metrics_add(metrics, json_text(part, "metric", ""), metrics_value(&own, "loss"), error))
            return false;
    }
    return true;
}

bool engine_evaluate(Engine *engine, int64_t step, Outcome *outcome, Error *error) {
    Selection all = {SPLIT_EVAL, .count = tokens_count(engine->job->tokens, SPLIT_EVAL)};
    return run_batch(engine, all, step, outcome, error) && evaluate_parts(engine, &outcome->metrics, error);
}
