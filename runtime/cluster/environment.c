#include "runtime/cluster/environment.h"

#include <errno.h>
#include <netinet/in.h>
#include <omp.h>
#include <string.h>
#include <unistd.h>

#include "runtime/base/clock.h"
#include "runtime/base/hash.h"

// Below the ports that Linux hands out by itself.
enum { FIRST_JOB_PORT = 20000, JOB_PORTS = 10000 };

static const char RANK_VARIABLE[] = "QLC_RANK", GPUS_VARIABLE[] = "CUDA_VISIBLE_DEVICES";

typedef struct {
    const char *name, *rank, *job_ranks, *local, *node_ranks;
} Launcher;

// Slurm is last, since it often starts the others. A batch script has its rank but not the step's size.
enum { TORCHRUN, MPIRUN, SRUN };
static const Launcher LAUNCHERS[] = {
    [TORCHRUN] = {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    [MPIRUN] = {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                "OMPI_COMM_WORLD_LOCAL_SIZE"},
    [SRUN] = {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"},
};

const char *variable_text(const char *name) {
    const char *text = getenv(name);
    return text ? text : "";
}

void variable_set(const char *name, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = text_format_list(format, arguments);
    va_end(arguments);
    setenv(name, text, 1);
    free(text);
}

// The number that it starts with, or -1.
static int32_t variable_number(const char *name) {
    const char *text = variable_text(name);
    char *end;
    long number = strtol(text, &end, 10);
    return end > text && number >= 0 && number <= INT32_MAX ? (int32_t)number : -1;
}

Assignment environment_assignment(int32_t plan_ranks) {
    for (const Launcher *launcher = LAUNCHERS; launcher < LAUNCHERS + COUNT_OF(LAUNCHERS); launcher++) {
        int32_t rank = variable_number(launcher->rank), job_ranks = variable_number(launcher->job_ranks);
        int32_t local = variable_number(launcher->local), node_ranks = variable_number(launcher->node_ranks);
        if (rank >= 0 && rank < job_ranks && job_ranks > 1 && local >= 0)
            return (Assignment){launcher->name, rank, 1, job_ranks, local, MAX(node_ranks, 1)};
    }
    return (Assignment){NULL, 0, plan_ranks, plan_ranks, 0, plan_ranks};
}

bool environment_under_mpirun(void) {
    return variable_number(LAUNCHERS[MPIRUN].job_ranks) > 0;
}

int32_t environment_own_rank(void) {
    return variable_number(getenv(RANK_VARIABLE) ? RANK_VARIABLE : LAUNCHERS[MPIRUN].rank);
}

// Another launcher may already have bound this process to its share of the cores.
static void share_cores(const Assignment *assignment) {
    int allowed = omp_get_num_procs(), cores = assignment->launcher ? sysconf(_SC_NPROCESSORS_ONLN) : allowed;
    if (!getenv("OMP_NUM_THREADS"))
        variable_set("OMP_NUM_THREADS", "%d", MAX(1, MIN(allowed, cores / assignment->node_ranks)));
}

static bool is_free(int port) {
    struct sockaddr_in address = {
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    bool bound = probe >= 0 && bind(probe, (struct sockaddr *)&address, sizeof address) == 0;
    if (probe >= 0)
        close(probe);
    return bound;
}

// Not one that Linux chooses: it may give that to another socket before NCCL has bound it.
static bool meet_on_a_free_port(Error *error) {
    double seeds[] = {getpid(), clock_seconds()};
    uint64_t first = hash_bytes(seeds, sizeof seeds, 0) % JOB_PORTS;
    for (uint64_t i = first; i < first + JOB_PORTS; i++) {
        int port = FIRST_JOB_PORT + (int)(i % JOB_PORTS);
        if (is_free(port)) {
            variable_set("NCCL_COMM_ID", "127.0.0.1:%d", port);
            return true;
        }
    }
    return FAIL(error, "there is no port on which the ranks can meet: %s", strerror(errno));
}

// The first name of a Slurm host list: "a[07-09,12]b,c" gives "a07b".
static char *first_host(const char *list) {
    char *host = text_copy(list), *end = host;
    for (; *list && *list != ','; list++) {
        if (*list == '[') {
            end = mempcpy(end, list + 1, strcspn(list + 1, "-,]"));
            list += strcspn(list, "]") - 1;
        } else if (*list != ']') {
            *end++ = *list;
        }
    }
    *end = '\0';
    return host;
}

// Every rank computes the same one, and two jobs on a node are unlikely to.
static int job_port(void) {
    char *job = text_format("%s.%s.%s", variable_text("SLURM_JOB_ID"), variable_text("SLURM_STEP_ID"),
                            variable_text("PMIX_NAMESPACE"));
    uint64_t hash = hash_bytes(job, strlen(job), 0);
    free(job);
    return FIRST_JOB_PORT + (int)(hash % JOB_PORTS);
}

static bool choose_meeting_place(const Assignment *assignment, Error *error) {
    if (getenv("NCCL_COMM_ID"))
        return true;
    if (!assignment->launcher)
        return meet_on_a_free_port(error);
    const char *master = getenv("MASTER_ADDR");
    int32_t store_port = variable_number("MASTER_PORT"); // which torchrun itself listens on
    if (master && store_port > 0) {
        variable_set("NCCL_COMM_ID", strchr(master, ':') ? "[%s]:%d" : "%s:%d", master, store_port + 1);
    } else if (assignment->node_ranks == assignment->job_ranks) {
        variable_set("NCCL_COMM_ID", "127.0.0.1:%d", job_port());
    } else if (assignment->launcher == LAUNCHERS[SRUN].name) {
        char *host = first_host(variable_text("SLURM_STEP_NODELIST"));
        variable_set("NCCL_COMM_ID", "%s:%d", host, job_port());
        free(host);
    } else {
        return FAIL(error, "%s does not say where rank 0 runs; give every rank NCCL_COMM_ID=HOST:PORT",
                    assignment->launcher);
    }
    return true;
}

static int32_t count_gpus(const char *list) {
    int32_t count = *list != '\0';
    while ((list = strchr(list, ',')))
        count++, list++;
    return count;
}

// Another launcher that shows a rank just one GPU has chosen for it.
static int32_t gpu_number(const Assignment *assignment, int32_t index, bool rehearsing) {
    bool bound = assignment->launcher && count_gpus(variable_text(GPUS_VARIABLE)) == 1;
    return rehearsing || bound ? 0 : assignment->first_local + index;
}

static bool check_gpus(const Assignment *assignment, bool rehearsing, Error *error) {
    const char *list = getenv(GPUS_VARIABLE);
    return !list || gpu_number(assignment, assignment->count - 1, rehearsing) < count_gpus(list) ||
           FAIL(error,
                "this node runs %d ranks, and %s=%s shows too few GPUs; give each rank its own, or run them "
                "all on one with --rehearse",
                assignment->node_ranks, GPUS_VARIABLE, list);
}

bool environment_prepare(const Assignment *assignment, bool gpu, bool rehearsing, Error *error) {
    share_cores(assignment);
    return !gpu || (check_gpus(assignment, rehearsing, error) && choose_meeting_place(assignment, error));
}

static void show_only_gpu(int32_t number) {
    const char *list = getenv(GPUS_VARIABLE);
    if (!list) {
        variable_set(GPUS_VARIABLE, "%d", number);
        return;
    }
    while (number-- > 0)
        list += strcspn(list, ",") + 1;
    variable_set(GPUS_VARIABLE, "%.*s", (int)strcspn(list, ","), list);
}

void environment_enter_rank(const Assignment *assignment, int32_t index, bool gpu, bool rehearsing) {
    int32_t rank = assignment->first_rank + index;
    variable_set(RANK_VARIABLE, "%d", rank);
    if (gpu)
        show_only_gpu(gpu_number(assignment, index, rehearsing));
    if (gpu && rehearsing) { // NCCL lets ranks share a GPU only if they seem to be on different hosts
        variable_set("NCCL_HOSTID", "rehearsal-%d", rank);
        setenv("NCCL_SOCKET_IFNAME", "lo", 1);
        setenv("NCCL_IB_DISABLE", "1", 1);
    }
}
