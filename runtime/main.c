// qlrun: executes a plan.
#include <getopt.h>
#include <inttypes.h>
#include <string.h>

#include "runtime/base/signals.h"
#include "runtime/base/version.h"
#include "runtime/cluster/launch.h"
#include "runtime/store/adapters.h"
#include "runtime/store/kept_plan.h"
#include "runtime/train/loading.h"
#include "runtime/train/loop.h"
#include "runtime/train/preflight.h"
#include "runtime/train/probe.h"
#include "runtime/train/profiling.h"

static const char PROGRAM[] = "qlrun";

enum { DEFAULT_TIMEOUT_S = 300 };

static const char USAGE[] =
    "usage: qlrun PLAN [FLAGS]\n\n"
    "Trains, resuming from the output's last checkpoint. Starts a plan's ranks on one node,\n"
    "and takes its rank from srun, mpirun or torchrun on many.\n\n"
    "  --output DIR        write here instead of the recipe's output\n"
    "  --model DIR         read the model's weights from here\n"
    "  --teacher DIR       read a distillation's teacher from here\n"
    "  --tokens FILE       read the prepared tokens from here instead of PLAN.tokens\n"
    "  --adapter NAME=DIR  read a saved adapter from here\n"
    "  --stop-after STEP   save and exit with status 75 after this step\n"
    "  --extend            go on from the output's last state, under a plan of another length\n"
    "  --restart           discard the output's run; its adapter stays until the new one is whole\n"
    "  --check             verify the plan and its files, with no GPU, and exit\n"
    "  --rehearse          run all ranks on one GPU of any kind, whatever its driver takes\n"
    "  --timeout SECONDS   end the job if a rank or a reward's program stalls this long (300)\n"
    "  --reward NAME=COMMAND  run this shell command for that reward\n"
    "  --profile           time each op of one step, write trace.json, and exit\n"
    "  --probe             time the plan's collectives, write catalogue.json, and exit\n"
    "  --version           name the release\n"
    "  -h, --help          show this\n";

typedef struct {
    Locations locations;
    Judging judging;
    int64_t stop_after;
    bool extend, restart, check, rehearse, profile, probe;
    const char *answer; // to --help or --version
} Options;

static bool parse_count(const char *text, const char *rule, int64_t *count, Error *error) {
    char *end;
    *count = strtoll(text, &end, 10);
    return (*count > 0 && !*end) || FAIL(error, "%s from 1 up, not '%s'", rule, text);
}

static bool take_flag(int flag, const char *word, Options *options, Error *error) {
    switch (flag) {
    case 'o':
        options->locations.output = optarg;
        return *optarg || FAIL(error, "--output needs a folder");
    case 'm':
        options->locations.model = optarg;
        return true;
    case 'd':
        options->locations.teacher = optarg;
        return true;
    case 't':
        options->locations.tokens = optarg;
        return true;
    case 'a':
        LIST_PUSH(options->locations.adapters, optarg);
        return strchr(optarg, '=') || FAIL(error, "--adapter takes NAME=DIR, not '%s'", optarg);
    case 'j':
        LIST_PUSH(options->judging.programs, optarg);
        return (strchr(optarg, '=') && strchr(optarg, '=')[1]) ||
               FAIL(error, "--reward takes NAME=COMMAND, not '%s'", optarg);
    case 's':
        return parse_count(optarg, "--stop-after takes a step", &options->stop_after, error);
    case 'w':
        return parse_count(optarg, "--timeout takes whole seconds", &options->judging.timeout_s, error);
    case 'x':
        return options->extend = true;
    case 'r':
        return options->restart = true;
    case 'c':
        return options->check = true;
    case 'e':
        return options->rehearse = true;
    case 'p':
        return options->profile = true;
    case 'b':
        return options->probe = true;
    case 'h':
        return (options->answer = USAGE);
    case 'v':
        return (options->answer = "qlrun " QLC_VERSION "\n");
    case ':':
        return FAIL(error, "%s needs a value", word);
    default:
        if (optopt && !strchr(word, '=')) // inside a group such as -xy, `word` is still the one before
            return FAIL(error, "unknown flag -%c; --help lists the flags", optopt);
        return FAIL(error, "unknown flag %s; --help lists the flags", word);
    }
}

static bool parse_options(int argc, char **argv, Options *options, Error *error) {
    static const struct option FLAGS[] = {
        {"output", required_argument, NULL, 'o'},
        {"model", required_argument, NULL, 'm'},
        {"teacher", required_argument, NULL, 'd'},
        {"tokens", required_argument, NULL, 't'},
        {"adapter", required_argument, NULL, 'a'},
        {"reward", required_argument, NULL, 'j'},
        {"stop-after", required_argument, NULL, 's'},
        {"timeout", required_argument, NULL, 'w'},
        {"extend", no_argument, NULL, 'x'},
        {"restart", no_argument, NULL, 'r'},
        {"check", no_argument, NULL, 'c'},
        {"rehearse", no_argument, NULL, 'e'},
        {"profile", no_argument, NULL, 'p'},
        {"probe", no_argument, NULL, 'b'},
        {"version", no_argument, NULL, 'v'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    bool ok = true;
    for (int flag; (flag = getopt_long(argc, argv, ":h", FLAGS, NULL)) != -1;)
        ok = ok && take_flag(flag, argv[optind - 1], options, error);
    options->locations.plan = argv[optind]; // even after a mistake, since it may be a draft to withdraw
    if (!ok)
        return false;
    if (options->extend && options->restart)
        return FAIL(error, "--extend keeps the output's run and --restart discards it, so give one of them");
    if (options->probe && (options->check || options->profile))
        return FAIL(error, "--probe goes with neither --check nor --profile");
    return options->answer || optind == argc - 1 || FAIL(error, "usage: qlrun PLAN; --help says more");
}

static bool open_inputs(Cluster *cluster, Job *job, const Options *options, Error *error) {
    return cluster_all(cluster,
                       job_open_inputs(job, &options->locations, error) &&
                           adapters_require_results(job, error),
                       error) &&
           cluster_same(cluster, sources_sample(&job->sources),
                        "its model or saved adapters are not rank 0's", error);
}

static ExitStatus start(Engine *engine, Job *job, const Options *options, Error *error) {
    ExitStatus status = loading_run(engine, job, options->rehearse, error);
    if (status == EXIT_DONE && !cluster_all(&engine->cluster, adapters_require_results(job, error), error))
        return EXIT_FAILED;
    if (status == EXIT_DONE && job->rank == 0 && job->settings.random_weights)
        notify(PROGRAM, "the weights are random: this run rehearses the job, and its adapter is of no use");
    return status;
}

static ExitStatus train(Engine *engine, Job *job, Output *output, const Options *options, Error *error) {
    if (output->finished)
        return EXIT_DONE;
    bool trained = output_is_trained(output);
    if (!trained && output->step >= options->stop_after)
        return EXIT_RESUMABLE;
    Cluster *cluster = &engine->cluster;
    if (!trained && !cluster_all(cluster, judge_check_programs(job, &options->judging, error), error))
        return EXIT_USAGE;
    if (!cluster_all(cluster, job->rank > 0 || preflight_disk(job, output->step, error), error) ||
        !open_inputs(cluster, job, options, error) ||
        !cluster_all(cluster, output_check_inputs(output, error), error) ||
        (!trained && !judge_open(&engine->rollout.judge, job, &options->judging, cluster, error)))
        return EXIT_FAILED;
    if (job->rank == 0)
        loading_announce(job);
    ExitStatus status = start(engine, job, options, error);
    if (status != EXIT_DONE)
        return status;
    if (!output_begin(output, engine, error) ||
        !cluster_all(cluster, job->rank > 0 || kept_plan_publish(job, options->locations.plan, error), error))
        return EXIT_FAILED;
    if (output->step && job->rank == 0)
        notify(PROGRAM, "resuming after step %" PRId64, output->step);
    if (trained)
        return output_finish(output, engine, error) ? EXIT_DONE : EXIT_FAILED;
    return loop_run(engine, output, options->stop_after, error);
}

static ExitStatus train_in_output(Engine *engine, Job *job, const Options *options, Error *error) {
    Output output;
    Start start = options->restart ? START_AFRESH : options->extend ? START_EXTEND : START_RESUME;
    bool usable = output_inspect(&output, job, start, &engine->cluster, error);
    ExitStatus status = usable ? train(engine, job, &output, options, error) : EXIT_FAILED;
    if (job->rank == 0 && status == EXIT_DONE)
        notify(PROGRAM, "%s%s; the results are in %s", output.finished ? "already finished" : "finished",
               job->settings.random_weights ? ", with random weights" : "", job->output);
    else if (job->rank == 0 && status == EXIT_RESUMABLE)
        notify(PROGRAM, "stopped after step %" PRId64 " of %" PRId64 "; run it again to resume", output.step,
               job->settings.steps);
    output_close(&output);
    return status;
}

static bool trains(const Options *options) {
    return !options->check && !options->profile && !options->probe;
}

static ExitStatus run(Engine *engine, Job *job, const Options *options, Error *error) {
    if (trains(options))
        return train_in_output(engine, job, options, error);
    if (options->probe)
        return probe_run(&engine->cluster, job, options->rehearse, error) ? EXIT_DONE : EXIT_FAILED;
    if (!open_inputs(&engine->cluster, job, options, error))
        return EXIT_FAILED;
    if (options->check) {
        notify(PROGRAM, "%s and its files are sound", options->locations.plan);
        return EXIT_DONE;
    }
    ExitStatus status = start(engine, job, options, error);
    return status == EXIT_DONE && !profiling_run(engine, error) ? EXIT_FAILED : status;
}

static bool is_failure(ExitStatus status) {
    return status != EXIT_DONE && status != EXIT_RESUMABLE;
}

// A rank's status reaches its launcher through the board: any but 0 would make mpirun kill the others.
static ExitStatus run_as_rank(Engine *engine, Job *job, const Options *options, Error *error) {
    int32_t rank;
    Pulse *pulse = board_join(&rank, error);
    if (!pulse)
        return EXIT_FAILED;
    signals_stop_gently();
    bool joined = job_open(job, &options->locations, error) && job_take_rank(job, rank, error) &&
                  engine_join(engine, job, pulse, error);
    ExitStatus status = joined ? run(engine, job, options, error) : EXIT_FAILED;
    if (is_failure(status) && !engine->cluster.failed_together)
        pulse_fail(pulse, status, error);
    if (is_failure(status) && rank == 0)
        error_print(PROGRAM, error->message);
    engine_stop(engine);
    pulse_finish(pulse, status);
    return EXIT_DONE;
}

static ExitStatus run_or_launch(Engine *engine, Job *job, const Options *options, char **argv, Error *error) {
    if (board_exists())
        return run_as_rank(engine, job, options, error);
    if (trains(options))
        signals_stop_at_once();
    if (!job_open(job, &options->locations, error))
        return EXIT_FAILED;
    if (job->plan.layout.ranks.count == 1 && !options->check)
        launch_warn_of_copies();
    if (job->plan.layout.ranks.count == 1 || options->check)
        return run(engine, job, options, error);
    Launch launch = {argv, job->settings.gpu, options->rehearse, options->judging.timeout_s};
    return launch_ranks(&launch, &job->plan.layout, error);
}

int main(int argc, char **argv) {
    Options options = {.stop_after = INT64_MAX,
                       .judging = {&options.locations, .timeout_s = DEFAULT_TIMEOUT_S}};
    Job job = {0};
    Engine engine = {0};
    Error error;
    signals_survive_file_limit();
    ExitStatus status = parse_options(argc, argv, &options, &error) ? EXIT_DONE : EXIT_USAGE;
    if (status == EXIT_DONE && options.answer)
        fputs(options.answer, stdout);
    else if (status == EXIT_DONE)
        status = run_or_launch(&engine, &job, &options, argv, &error);
    if (is_failure(status) && *error.message)
        error_print(PROGRAM, error.message);
    if (!board_exists()) // a rank leaves it to its launcher
        kept_plan_withdraw(options.locations.plan);
    engine_stop(&engine);
    job_close(&job);
    free(options.locations.adapters.items);
    free(options.judging.programs.items);
    return status;
}
