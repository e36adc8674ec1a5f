#include "runtime/train/loading.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "runtime/base/clock.h"

enum { TERMINAL_INTERVAL_S = 1, FILE_INTERVAL_S = 5 };

// A thread of its own shows it, since pinning the host's memory is one long call.
typedef struct {
    const Machine *machine;
    int64_t total_bytes;
    sem_t done;
} Progress;

void loading_announce(const Job *job) {
    char *line = text_format("loading the model; the output is %s\n", job->output);
    print_inert(stderr, line, strlen(line));
    free(line);
}

static int64_t bytes_to_load(const Program *program) {
    int64_t bytes = 0;
    FOR_EACH (instruction, program->instructions)
        if (instruction->op == OP_load) {
            View out = instruction->load.out;
            bytes += out.rows * out.columns * dtype_bytes(program->buffers.items[out.buffer].dtype);
        }
    return bytes;
}

static bool is_done_within(Progress *progress, int seconds) {
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += seconds;
    return TEMP_FAILURE_RETRY(sem_clockwait(&progress->done, CLOCK_MONOTONIC, &deadline)) == 0;
}

// On a terminal the cursor goes back to the start of the line, so that a warning can take its place.
static void *show_progress(void *context) {
    Progress *progress = context;
    bool terminal = isatty(STDERR_FILENO), shown = false;
    double started_s = clock_seconds();
    while (!is_done_within(progress, terminal ? TERMINAL_INTERVAL_S : FILE_INTERVAL_S)) {
        char read[64] = "";
        if (progress->total_bytes > 0)
            snprintf(read, sizeof read, "  %.1f of %.1f GiB read",
                     (double)progress->machine->loaded_bytes / 0x1p30,
                     (double)progress->total_bytes / 0x1p30);
        fprintf(stderr, "loading  %.0f s%s%s", clock_seconds() - started_s, read,
                terminal ? "\033[K\r" : "\n");
        shown = true;
    }
    if (terminal && shown)
        fputs("\033[K", stderr);
    return NULL;
}

static ExitStatus start_with_progress(Engine *engine, const Job *job, bool rehearsing, Error *error) {
    Progress progress = {.machine = &engine->machine, .total_bytes = bytes_to_load(job->program)};
    pthread_t thread;
    sem_init(&progress.done, 0, 0);
    bool showing = job->rank == 0 && pthread_create(&thread, NULL, show_progress, &progress) == 0;
    ExitStatus status = engine_start(engine, job, rehearsing, error);
    sem_post(&progress.done);
    if (showing)
        pthread_join(thread, NULL);
    sem_destroy(&progress.done);
    return status;
}

// A stage reads some tensors, a shard a slice of each, and replicas read the same. Slices rise with the
// ranks.
static bool pool_readings(Cluster *cluster, Source *model, Error *error) {
    size_t count = model->loaded.count, bytes = count * sizeof(Reading);
    Reading *theirs = allocate(count, sizeof *theirs), *whole = allocate(count, sizeof *whole);
    bool ok = true, same = true;
    for (int32_t rank = 0; ok && rank < cluster_size(cluster); rank++) {
        ok = cluster_broadcast(cluster, memcpy(theirs, model->readings, bytes), (int64_t)bytes, rank, error);
        for (size_t i = 0; ok && i < count; i++) {
            Reading own = model->readings[i], other = theirs[i];
            if (same && rank < cluster->rank && own.first_bytes == other.first_bytes &&
                own.bytes == other.bytes && digest_value(own.digest) != digest_value(other.digest))
                same = FAIL(error, "its %s is not rank %d's: %s differs", model->name, rank,
                            model->loaded.items[i]->name);
            if (other.first_bytes == whole[i].bytes) {
                whole[i].bytes += other.bytes;
                digest_add(&whole[i].digest, other.digest);
            }
        }
    }
    memcpy(model->readings, whole, bytes);
    free(theirs);
    free(whole);
    return ok && cluster_all(cluster, same, error);
}

ExitStatus loading_run(Engine *engine, const Job *job, bool rehearsing, Error *error) {
    ExitStatus status = start_with_progress(engine, job, rehearsing, error);
    FOR_EACH (source, job->sources)
        if (status == EXIT_DONE && !source_adapter(source) && source->readings &&
            !pool_readings(&engine->cluster, source, error))
            return EXIT_FAILED;
    return status;
}
