#include "runtime/train/engine.h"

#include "runtime/base/clock.h"

static const double GIB = 1 << 30;

static ExitStatus check_device(const Engine *engine, Error *error) {
    const Machine *machine = &engine->machine;
    int least = engine->job->settings.least_capability;
    int64_t used_bytes, free_bytes, arena_bytes = engine->job->plan.program.arena_bytes[SPACE_DEVICE];
    if (machine->info.capability < least) {
        error_set(error, "the plan needs compute capability %d.%d, which %s lacks", least / 10, least % 10,
                  machine->info.name);
        return EXIT_FAILED;
    }
    if (!succeeded(machine->backend->measure(machine->device, &used_bytes, &free_bytes), error))
        return EXIT_FAILED;
    if (arena_bytes <= free_bytes)
        return EXIT_DONE;
    error_set(
        error,
        "the plan needs %.2f GiB on %s, where %.2f GiB are free; stop what else is using it, or compile "
        "with a lower hardware.memory",
        (double)arena_bytes / GIB, machine->info.name, (double)free_bytes / GIB);
    return EXIT_DOES_NOT_FIT;
}

ExitStatus engine_start(Engine *engine, const Job *job, Error *error) {
    const Program *program = &job->plan.program;
    engine->job = job;
    if (!machine_open(&engine->machine, job->settings.gpu, error))
        return EXIT_FAILED;
    ExitStatus status = check_device(engine, error);
    if (status != EXIT_DONE)
        return status;
    Metrics unused;
    bool ok = packer_open(&engine->packer, job->tokens, &job->settings, program->capacity, error) &&
              machine_allocate(&engine->machine, program, error) &&
              interpreter_open(&engine->interpreter, program, &engine->machine, &job->sources, error) &&
              interpreter_run(&engine->interpreter, ROUTINE_LOAD, &engine->packer.batch, &unused, error);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

void engine_stop(Engine *engine) {
    interpreter_close(&engine->interpreter);
    packer_close(&engine->packer);
    machine_close(&engine->machine);
}

static bool run_prepared(Engine *engine, Routine routine, double started_s, Outcome *outcome, Error *error) {
    bool ok = interpreter_run(&engine->interpreter, routine, &engine->packer.batch, &outcome->metrics, error);
    outcome->tokens = engine->packer.token_count;
    outcome->seconds = clock_seconds() - started_s;
    return ok;
}

bool engine_step(Engine *engine, int64_t step, Outcome *outcome, Error *error) {
    double started_s = clock_seconds();
    packer_prepare_step(&engine->packer, step);
    return run_prepared(engine, ROUTINE_STEP, started_s, outcome, error);
}

bool engine_evaluate(Engine *engine, Outcome *outcome, Error *error) {
    double started_s = clock_seconds();
    packer_prepare_evaluation(&engine->packer);
    return run_prepared(engine, ROUTINE_EVALUATE, started_s, outcome, error);
}
