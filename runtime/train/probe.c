// Each kind of collective runs on each of its groups, in all subgroups at once as in a step: at the plan's
// largest size, at the least for its fixed cost, and at one that is large enough to show the link's rate.
#include "runtime/train/probe.h"

#include <math.h>
#include <string.h>

#include "runtime/base/clock.h"
#include "runtime/base/file.h"
#include "runtime/cluster/collectives.h"

enum { RATE_BYTES = 16 << 20, TIMED_BYTES = 128 << 20, LEAST_REPEATS = 3, MOST_REPEATS = 50 };

typedef struct {
    Op op; // a send stands for all that a rank exchanges with its peers
    const Group *group;
    Dtype dtype;
    int64_t bytes; // of its largest operand
    double own_s, least_s, bytes_per_s;
} Trial;

typedef LIST(Trial) Trials;

static void note(Trials *trials, Trial found) {
    FOR_EACH (trial, *trials)
        if (trial->op == found.op && trial->group == found.group) {
            *trial = found.bytes > trial->bytes ? found : *trial;
            return;
        }
    LIST_PUSH(*trials, found);
}

// They come from all programs, so every rank lists the same.
static Trials list_trials(const Plan *plan) {
    Trials trials = {0};
    FOR_EACH (program, plan->programs)
        FOR_EACH (instruction, program->instructions) {
            Op op = instruction->op == OP_all_sum ? OP_all_reduce : instruction->op;
            const char *group = instruction_group(instruction);
            if (!group || op == OP_share || op == OP_load || op == OP_receive ||
                !block_runs_at(program, instruction->block, TRIGGER_STEP))
                continue;
            FOR_EACH_OPERAND (view, role, instruction) {
                Tensor tensor = view_bind(program, *view, program->capacity, NULL);
                note(&trials, (Trial){op, layout_group(&plan->layout, group), tensor.dtype,
                                      .bytes = tensor_bytes(tensor)});
            }
        }
    return trials;
}

// What each member sends, as a share of the operand.
static double traffic_of(const Trial *trial) {
    double others = 1 - 1.0 / trial->group->size;
    return trial->op == OP_send ? 1 : trial->op == OP_all_reduce ? 2 * others : others;
}

// How many network links carry it at once, as the planner counts them; 0 if it stays within nodes.
static int32_t links_abreast(const Layout *layout, const Trial *trial) {
    const Seat *seats = trial->group->seats;
    int32_t in_first_node = 0, ranks = (int32_t)layout->ranks.count, nodes[ranks];
    bool leaves = false;
    memset(nodes, 0, sizeof nodes);
    for (int32_t rank = 0; rank < ranks; rank++) {
        int32_t subgroup = seats[rank].subgroup, node = 1 + rank / layout->per_node;
        if (subgroup == NO_SUBGROUP)
            continue;
        leaves |= nodes[subgroup] && nodes[subgroup] != node;
        nodes[subgroup] = node;
        in_first_node += subgroup == 0 && node == 1;
    }
    return !leaves ? 0 : trial->op == OP_send ? 1 : MAX(in_first_node, 1);
}

typedef struct {
    Cluster *cluster;
    const Program *program;
    char *memory;
} Prober;

static Tensor operand_of(const Trial *trial, int64_t bytes) {
    int64_t columns = MAX(1, bytes / trial->group->size / dtype_bytes(trial->dtype));
    return (Tensor){NULL, trial->group->size, columns, columns, trial->dtype};
}

static bool issue(const Prober *prober, const Trial *trial, int64_t bytes, Error *error) {
    Cluster *cluster = prober->cluster;
    Tensor x = operand_of(trial, bytes);
    Arguments args = {0};
    if (trial->group->seats[cluster->rank].subgroup == NO_SUBGROUP)
        return true;
    pulse_beat(cluster->pulse);
    if (trial->op == OP_send) {
        collectives_post_peers(cluster, prober->program, trial->group->name, prober->memory, tensor_bytes(x));
        return collectives_issue(cluster, STREAM_COLLECTIVE, OP_exchange, &args, error);
    }
    for (int i = 0; i < OPS[trial->op].operand_count; i++) {
        args.operands[i] = x;
        args.operands[i].data = prober->memory + i * tensor_bytes(x);
    }
    op_attributes(trial->op, &args)[op_attribute_named(trial->op, "group")].text = trial->group->name;
    return collectives_issue(cluster, STREAM_COLLECTIVE, trial->op, &args, error);
}

// The slowest rank's mean, after one call to warm up.
static bool time_calls(const Prober *prober, const Trial *trial, int64_t bytes, double *seconds,
                       Error *error) {
    Cluster *cluster = prober->cluster;
    int64_t repeats = MAX(LEAST_REPEATS, MIN(MOST_REPEATS, TIMED_BYTES / MAX(bytes, 1)));
    bool ok = issue(prober, trial, bytes, error) && cluster_all(cluster, true, error);
    double started_s = clock_seconds(), all_s[cluster_size(cluster)];
    for (int64_t i = 0; ok && i < repeats; i++)
        ok = issue(prober, trial, bytes, error);
    if (!ok || !cluster_complete(cluster, NULL, error))
        return false;
    *seconds = (clock_seconds() - started_s) / (double)repeats;
    if (!cluster_gather(cluster, seconds, all_s, sizeof *seconds, error))
        return false;
    for (int32_t rank = 0; rank < cluster_size(cluster); rank++)
        *seconds = fmax(*seconds, all_s[rank]);
    return true;
}

static bool run_trial(const Prober *prober, Trial *trial, Error *error) {
    bool ok = time_calls(prober, trial, 0, &trial->least_s, error) &&
              time_calls(prober, trial, trial->bytes, &trial->own_s, error);
    double large_s = trial->own_s;
    ok = ok && (trial->bytes >= RATE_BYTES || time_calls(prober, trial, RATE_BYTES, &large_s, error));
    // On a busy machine the fixed cost may seem to be all of it.
    trial->bytes_per_s = traffic_of(trial) * (double)MAX(trial->bytes, RATE_BYTES) /
                         fmax(large_s - trial->least_s, large_s / 2);
    return ok;
}

static bool allocate_zeros(Prober *prober, const Trials *trials, Error *error) {
    Cluster *cluster = prober->cluster;
    Machine *machine = cluster->machine;
    int64_t bytes = 0;
    FOR_EACH (trial, *trials) {
        if (trial->op == OP_send)
            collectives_post_peers(cluster, prober->program, trial->group->name, cluster->mailbox, 1);
        int64_t operands = MAX(OPS[trial->op].operand_count, (int64_t)cluster->posts.count);
        bytes = MAX(bytes, operands * MAX(trial->bytes, RATE_BYTES));
        cluster->posts.count = 0;
    }
    void *memory = NULL;
    if (!succeeded(machine->backend->allocate(machine->device, SPACE_DEVICE, bytes, &memory), error))
        return FAIL_AT(error, "allocating the probe's messages");
    prober->memory = memory;
    Arguments zeros = {.fill = {.out = {memory, 1, bytes, bytes, DTYPE_U8}}};
    return cluster_complete(
        cluster, machine->backend->launch(machine->device, STREAM_COMPUTE, OP_fill, &zeros), error);
}

static void print_trials(const Layout *layout, const Trials *trials, json_object *device) {
    printf("%-15s %-16s %5s  %-13s %9s %12s %13s %7s\n", "collective", "group", "ranks", "links", "MiB",
           "measured ms", "predicted ms", "GB/s");
    FOR_EACH (trial, *trials) {
        int32_t abreast = links_abreast(layout, trial);
        double rate = fmin(json_number(device, "peer_bytes_per_s", NAN),
                           abreast ? abreast * json_number(device, "network_bytes_per_s", NAN) : INFINITY);
        double predicted_s =
            json_number(device, "message_s", 0) + traffic_of(trial) * (double)trial->bytes / rate;
        char *line = text_format("%-15s %-16s %5d  %-13s %9.2f %12.3f %13.3f %7.2f\n", OPS[trial->op].name,
                                 trial->group->name, trial->group->size,
                                 abreast ? "between nodes" : "in a node", (double)trial->bytes / 0x1p20,
                                 trial->own_s * 1e3, predicted_s * 1e3, trial->bytes_per_s / 1e9);
        print_inert(stdout, line, strlen(line));
        free(line);
    }
    fflush(stdout);
}

static void set_figure(json_object *entry, const char *field, double value) {
    char text[32];
    snprintf(text, sizeof text, "%.3g", value);
    json_object_object_add(entry, field, json_new_number(strtod(text, NULL)));
}

// The rate that would move the plan's messages on such links in the time that they take.
static void set_rate(json_object *entry, const Layout *layout, const Trials *trials, bool between_nodes) {
    double bytes = 0, seconds = 0;
    FOR_EACH (trial, *trials) {
        int32_t abreast = links_abreast(layout, trial);
        double sent = (abreast > 0) == between_nodes ? traffic_of(trial) * (double)trial->bytes : 0;
        bytes += sent / MAX(abreast, 1);
        seconds += sent / trial->bytes_per_s;
    }
    if (bytes > 0)
        set_figure(entry, between_nodes ? "network_gb_per_s" : "peer_gb_per_s", bytes / seconds / 1e9);
}

// An earlier file may be the user's own, or be what a recipe names.
static char *unused_path(const char *folder) {
    char *path = path_join(folder, "catalogue.json");
    for (int number = 2; path_is_taken(path); number++) {
        free(path);
        path = text_format("%s/catalogue-%d.json", folder, number);
    }
    return path;
}

// It keeps what the recipe's own catalogue said of the card, since it takes that file's place.
static bool write_catalogue(const Job *job, const Trials *trials, json_object *device, Error *error) {
    json_object *catalogue = json_object_new_object(),
                *given = json_member(device, "given", json_type_object);
    json_object *entry = given ? json_object_get(given) : json_object_new_object();
    json_object_object_add(catalogue, json_text(device, "name", ""), entry);
    set_rate(entry, &job->plan.layout, trials, false);
    set_rate(entry, &job->plan.layout, trials, true);
    double least_s = 0;
    FOR_EACH (trial, *trials)
        least_s += trial->least_s;
    set_figure(entry, "message_us", least_s / (double)trials->count * 1e6);
    char *path = unused_path(job->output), *text = text_format("%s\n", json_print(catalogue, true));
    bool ok = folder_create(job->output, error) && file_write(path, text, strlen(text), error);
    if (ok)
        notify("qlrun", "wrote %s; name it as hardware.catalogue, and compile again", path);
    free(path);
    free(text);
    json_object_put(catalogue);
    return ok;
}

static bool report(const Job *job, const Trials *trials, bool rehearsing, Error *error) {
    json_object *device = json_member(job->plan.manifest, "device", json_type_object);
    print_trials(&job->plan.layout, trials, device);
    if (!rehearsing || !job->settings.gpu)
        return write_catalogue(job, trials, device, error);
    notify("qlrun", "the ranks shared one GPU, so these are no real links, and no catalogue is written");
    return true;
}

bool probe_run(Cluster *cluster, const Job *job, bool rehearsing, Error *error) {
    Trials trials = list_trials(&job->plan);
    Prober prober = {cluster, job->program, NULL};
    bool ok = (trials.count || FAIL(error, "the plan has one rank, and so no collectives to time")) &&
              collectives_connect(cluster, &job->plan, error) &&
              cluster_all(cluster, allocate_zeros(&prober, &trials, error), error);
    FOR_EACH (trial, trials)
        ok = ok && run_trial(&prober, trial, error);
    ok = ok && cluster_all(cluster, job->rank > 0 || report(job, &trials, rehearsing, error), error);
    free(trials.items);
    return ok;
}
