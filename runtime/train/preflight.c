#include "runtime/train/preflight.h"

#include <math.h>
#include <string.h>
#include <sys/statvfs.h>

#include "runtime/base/file.h"
#include "runtime/cluster/environment.h"
#include "runtime/store/checkpoints.h"

enum { HISTORY_STEP_BYTES = 512 };
static const double SURE_SHARE = 0.98; // of a GPU's free memory, since a desktop's use of it wavers

static double mib(int64_t bytes) {
    return (double)bytes / (1 << 20);
}

static bool check_reserve(const Job *job, const Machine *machine, int64_t driver_bytes, Error *error) {
    const Settings *settings = &job->settings;
    int64_t arena_bytes = job->program->arena_bytes[SPACE_DEVICE];
    int64_t reserve_bytes = settings->total_bytes - arena_bytes;
    if (driver_bytes <= reserve_bytes)
        return true;
    error_set(error,
              "%s %.0f MiB on the %s, above the plan's reserve of %.0f MiB; compile for this card, with "
              "a larger reserve_mib in hardware.catalogue, or run with --rehearse",
              job->plan.layout.ranks.count > 1 ? "CUDA and NCCL take" : "CUDA takes", mib(driver_bytes),
              machine->info.name, mib(reserve_bytes));
    if (arena_bytes + driver_bytes > settings->capacity_bytes)
        return false;
    notify("qlrun", "warning: %s", error->message);
    return true;
}

static bool check_host(const Job *job, const int64_t neighbour_bytes[SPACE_COUNT], Error *error) {
    Machine host = {0};
    int64_t used_bytes = 0, free_bytes = 0;
    bool ok = machine_open(&host, false, error) &&
              succeeded(host.backend->measure(host.device, &used_bytes, &free_bytes), error);
    machine_close(&host);
    int64_t needed_bytes = job->settings.host_bytes + neighbour_bytes[SPACE_PINNED] +
                           (job->settings.gpu ? 0 : neighbour_bytes[SPACE_DEVICE]);
    return ok && (needed_bytes <= used_bytes + free_bytes ||
                  FAIL(error,
                       "the plan needs %.0f MiB of host memory, and %.0f MiB are free; free some, or compile "
                       "with a lower hardware.%s",
                       mib(needed_bytes), mib(used_bytes + free_bytes),
                       job->settings.gpu ? "host_memory" : "memory"));
}

static bool check_gpu_memory(const Job *job, const Machine *machine, int64_t neighbour_bytes, bool rehearsing,
                             Error *error) {
    int64_t used_bytes, free_bytes;
    if (!succeeded(machine->backend->measure(machine->device, &used_bytes, &free_bytes), error))
        return false;
    int64_t needed_bytes =
        MAX(job->settings.total_bytes, used_bytes + job->program->arena_bytes[SPACE_DEVICE]) +
        (rehearsing ? neighbour_bytes : 0);
    if (needed_bytes > used_bytes + free_bytes)
        return FAIL(
            error,
            "the plan needs %.0f MiB on the %s, and %.0f MiB are free; stop what else is using it, name "
            "another in CUDA_VISIBLE_DEVICES, or compile with a lower hardware.memory, as in "
            "hardware = gpus { \"local\", memory = \"%.0fMiB\" }",
            mib(needed_bytes), machine->info.name, mib(used_bytes + free_bytes),
            floor(SURE_SHARE * mib(used_bytes + free_bytes)));
    return rehearsing || check_reserve(job, machine, used_bytes, error);
}

ExitStatus preflight_machine(const Job *job, const Machine *machine,
                             const int64_t neighbour_bytes[SPACE_COUNT], bool rehearsing, Error *error) {
    int least = job->settings.least_capability;
    if (machine->info.capability < least) {
        error_set(error, "the plan needs compute capability %d.%d, which the %s lacks; run it on a newer GPU",
                  least / 10, least % 10, machine->info.name);
        return EXIT_FAILED;
    }
    bool fits = (!job->settings.gpu ||
                 check_gpu_memory(job, machine, neighbour_bytes[SPACE_DEVICE], rehearsing, error)) &&
                check_host(job, neighbour_bytes, error);
    return fits ? EXIT_DONE : EXIT_DOES_NOT_FIT;
}

static bool is_gpu_short(const Job *job, const Machine *machine) {
    int64_t used_bytes, free_bytes;
    return job->settings.gpu && !machine->backend->measure(machine->device, &used_bytes, &free_bytes) &&
           used_bytes + free_bytes < job->settings.total_bytes;
}

ExitStatus preflight_ranks(const Job *job, Cluster *cluster, bool rehearsing, Error *error) {
    int64_t neighbour_bytes[SPACE_COUNT];
    bool is_short = is_gpu_short(job, cluster->machine), are_short[cluster_size(cluster)];
    if (!cluster_sum_neighbours(cluster, job->program->arena_bytes, neighbour_bytes, error) ||
        !cluster_gather(cluster, &is_short, are_short, sizeof is_short, error))
        return EXIT_FAILED;
    ExitStatus own = preflight_machine(job, cluster->machine, neighbour_bytes, rehearsing, error);
    ExitStatus status = cluster_agree(cluster, own, error);
    if (status == EXIT_DOES_NOT_FIT && cluster_size(cluster) > 1)
        environment_offer_other_gpus(are_short, error);
    return status;
}

// A new checkpoint is complete before the oldest goes, and those of an earlier start are on the disk already.
static int64_t checkpoints_to_come(const Job *job, int64_t step) {
    const Settings *settings = &job->settings;
    int64_t present = checkpoints_count(job) + folder_exists(in_output(job, DRAFT_FOLDER).text);
    int64_t most = MAX(settings->keep + (settings->best != NULL) - present + 1, 0);
    bool by_steps = settings->save_every_steps > 0 && settings->save_every_s == 0 && !settings->best;
    return by_steps ? MIN(most, 1 + (settings->steps - step) / settings->save_every_steps) : most;
}

static int64_t bytes_to_write(const Job *job, int64_t step) {
    int64_t checkpoints = MIN(checkpoints_to_come(job, step), job->settings.steps - step);
    double bytes = (double)(job->settings.steps - step) * HISTORY_STEP_BYTES;
    FOR_EACH (saved, job->saved) {
        int64_t copies = checkpoints + (strcmp(saved->binding->file, OPTIMIZER_FILE) != 0);
        bytes += (double)copies * (double)saved_bytes(saved);
    }
    return (int64_t)MIN(bytes, 0x1p62);
}

bool preflight_disk(const Job *job, int64_t step, Error *error) {
    char *folder = path_absolute(job->output);
    while (!folder_exists(folder)) {
        char *parent = path_folder(folder);
        free(folder);
        folder = parent;
    }
    struct statvfs disk;
    bool known = statvfs(folder, &disk) == 0 && disk.f_blocks > 0;
    free(folder);
    int64_t needed_bytes = bytes_to_write(job, step),
            free_bytes = known ? (int64_t)(disk.f_bavail * disk.f_frsize) : 0;
    return !known || needed_bytes <= free_bytes ||
           FAIL(error,
                "%s: the run will write up to %.1f MiB, and its disk has %.1f MiB free; free some, name "
                "another folder with --output, or compile with a lower train.keep",
                job->output, mib(needed_bytes), mib(free_bytes));
}
