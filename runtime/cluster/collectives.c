#include "runtime/cluster/collectives.h"

#include <string.h>

static size_t group_number(const Cluster *cluster, const char *name) {
    return layout_group(cluster->layout, name) - cluster->layout->groups.items;
}

int32_t collectives_member(const Cluster *cluster, const char *group) {
    return layout_group(cluster->layout, group)->seats[cluster->rank].member;
}

static Subgroup *subgroup_of(const Cluster *cluster, const char *group) {
    return cluster->subgroups[group_number(cluster, group)];
}

// Both sides know the rows, so both leave out an empty message.
static void post(Cluster *cluster, const char *group, Tensor tensor, int64_t peer, bool sending) {
    if (tensor.rows > 0)
        LIST_PUSH(cluster->posts,
                  (Post){subgroup_of(cluster, group), tensor.data, tensor_bytes(tensor), (int)peer, sending});
}

// A member's elements.
static int64_t share_of(const Cluster *cluster, const char *group, Tensor whole) {
    return whole.rows * whole.columns / layout_group(cluster->layout, group)->size;
}

// It leaves the posts of sends and receives waiting for their own exchange.
static const char *all_to_all(const Cluster *cluster, const all_to_all_args *op, void *stream) {
    int32_t members = layout_group(cluster->layout, op->group)->size;
    int64_t bytes = tensor_bytes(op->x) / members;
    Subgroup *subgroup = subgroup_of(cluster, op->group);
    Post posts[2 * members], *next = posts;
    for (int peer = 0; bytes && peer < members; peer++) {
        *next++ = (Post){subgroup, (char *)op->out.data + peer * bytes, bytes, peer, false};
        *next++ = (Post){subgroup, (char *)op->x.data + peer * bytes, bytes, peer, true};
    }
    return cluster->transport->exchange(posts, next - posts, stream);
}

static const char *communicate(Cluster *cluster, Op op, const Arguments *args, void *stream) {
    const Transport *transport = cluster->transport;
    Tensor x = args->operands[0], out = args->operands[1];
    if (op == OP_all_reduce)
        return transport->all_reduce(subgroup_of(cluster, args->all_reduce.group), x.data, x.rows * x.columns,
                                     stream);
    if (op == OP_all_gather) {
        const char *group = args->all_gather.group;
        return transport->all_gather(subgroup_of(cluster, group), x.data, out.data,
                                     share_of(cluster, group, out) * dtype_bytes(x.dtype), stream);
    }
    if (op == OP_reduce_scatter) {
        const char *group = args->reduce_scatter.group;
        return transport->reduce_scatter(subgroup_of(cluster, group), x.data, out.data,
                                         share_of(cluster, group, x), x.dtype, stream);
    }
    if (op == OP_all_to_all)
        return all_to_all(cluster, &args->all_to_all, stream);
    size_t count = cluster->posts.count;
    cluster->posts.count = 0;
    return transport->exchange(cluster->posts.items, count, stream);
}

bool collectives_issue(Cluster *cluster, Stream stream, Op op, const Arguments *args, Error *error) {
    if (!cluster->transport)
        return FAIL(error, "there is no other rank");
    void *handle;
    switch (op) {
    case OP_send:
        post(cluster, args->send.group, args->send.x, args->send.peer, true);
        return true;
    case OP_receive:
        post(cluster, args->receive.group, args->receive.out, args->receive.peer, false);
        return true;
    default:
        if (!cluster_begin(cluster, stream, &handle, error) ||
            !succeeded(communicate(cluster, op, args, handle), error))
            return false;
        if (!handle) // on a stream, the wait for the others lasts until the device has finished
            pulse_mark(cluster->pulse, RANK_WORKING);
        return true;
    }
}

static bool is_used(const Plan *plan, const Group *group, Op op) {
    FOR_EACH (program, plan->programs)
        FOR_EACH (instruction, program->instructions)
            if (instruction->op == op && strcmp(instruction_group(instruction), group->name) == 0)
                return true;
    return false;
}

static bool seats_alike(const Layout *layout, const Group *a, const Group *b) {
    return memcmp(a->seats, b->seats, layout->ranks.count * sizeof(Seat)) == 0;
}

// A communicator takes memory, so a group of all ranks in order uses the world's.
static bool open_group(Cluster *cluster, const Group *group, Error *error) {
    const Layout *layout = cluster->layout;
    Subgroup **subgroup = &cluster->subgroups[group - layout->groups.items];
    if (seats_alike(layout, group, layout->groups.items)) {
        *subgroup = *cluster->subgroups;
        return true;
    }
    Seat seat = group->seats[cluster->rank];
    pulse_mark(cluster->pulse, RANK_WAITING);
    return cluster_complete(
        cluster, cluster->transport->split(*cluster->subgroups, seat.subgroup, seat.member, subgroup), error);
}

static bool connect_ring(Cluster *cluster, Subgroup *subgroup, Error *error) {
    void *stream;
    float *value = memset(cluster->mailbox, 0, sizeof *value);
    return !subgroup ||
           (cluster_begin(cluster, STREAM_COLLECTIVE, &stream, error) &&
            cluster_complete(cluster, cluster->transport->all_reduce(subgroup, value, 1, stream), error));
}

static void post_once(Cluster *cluster, const char *group, int64_t peer, bool sending, Tensor first) {
    FOR_EACH (earlier, cluster->posts)
        if (earlier->subgroup == subgroup_of(cluster, group) && earlier->peer == peer &&
            earlier->sending == sending)
            return;
    first.data = (char *)first.data + cluster->posts.count * tensor_bytes(first);
    post(cluster, group, first, peer, sending);
}

void collectives_post_peers(Cluster *cluster, const Program *program, const char *group, void *memory,
                            int64_t bytes) {
    Tensor first = {memory, 1, bytes, bytes, DTYPE_U8};
    FOR_EACH (instruction, program->instructions) {
        if (instruction->op == OP_send && strcmp(instruction->send.group, group) == 0)
            post_once(cluster, group, instruction->send.peer, true, first);
        if (instruction->op == OP_receive && strcmp(instruction->receive.group, group) == 0)
            post_once(cluster, group, instruction->receive.peer, false, first);
    }
}

static bool connect_peers(Cluster *cluster, const Program *program, const char *group, Error *error) {
    collectives_post_peers(cluster, program, group, cluster->mailbox, 1);
    return collectives_issue(cluster, STREAM_COLLECTIVE, OP_exchange, &(Arguments){0}, error) &&
           cluster_complete(cluster, NULL, error);
}

static bool connect_all(Cluster *cluster, const Group *group, Error *error) {
    Tensor x = {cluster->mailbox, group->size, 1, 1, DTYPE_U8}, out = x;
    out.data = cluster->mailbox + group->size;
    return !subgroup_of(cluster, group->name) ||
           (collectives_issue(cluster, STREAM_COLLECTIVE, OP_all_to_all,
                              &(Arguments){.all_to_all = {x, out, group->name}}, error) &&
            cluster_complete(cluster, NULL, error));
}

bool collectives_connect(Cluster *cluster, const Plan *plan, Error *error) {
    const Program *program = &plan->programs.items[plan->layout.ranks.items[cluster->rank].program];
    FOR_EACH (group, plan->layout.groups) {
        bool ring = is_used(plan, group, OP_all_reduce) || is_used(plan, group, OP_all_gather) ||
                    is_used(plan, group, OP_reduce_scatter) || is_used(plan, group, OP_all_sum);
        bool all = is_used(plan, group, OP_all_to_all);
        bool peers = is_used(plan, group, OP_send) || is_used(plan, group, OP_receive);
        if (((ring || all || peers) && !open_group(cluster, group, error)) ||
            (all && !connect_all(cluster, group, error)) ||
            (ring && !connect_ring(cluster, subgroup_of(cluster, group->name), error)) ||
            (peers && !connect_peers(cluster, program, group->name, error)))
            return FAIL_AT(error, "connecting the group %s", group->name);
    }
    return true;
}
