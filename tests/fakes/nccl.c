// A qlc-nccl.so whose id names a new folder. The world's ranks gather and broadcast through files in it, so
// they get on only if each was given rank 0's id.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/cluster/transport.h"

static TransportId folder;
static int own_rank, rank_count, turn;
static char mailbox[MAILBOX_BYTES];

static const char *make_id(TransportId *id) {
    snprintf(id->bytes, sizeof id->bytes, "ranks-XXXXXX");
    return mkdtemp(id->bytes) ? NULL : "the fake cannot make its folder";
}

static const char *open_world(const TransportId *id, int rank, int ranks, Subgroup **world, char **memory) {
    folder = *id, own_rank = rank, rank_count = ranks;
    *world = (Subgroup *)&folder;
    *memory = mailbox;
    return getenv("NCCL_COMM_ID") ? "NCCL would take its interface from NCCL_COMM_ID" : NULL;
}

static void close_world(void) {}

// A file is whole once it has all the bytes.
static const char *pass(void *data, int64_t bytes, int rank, bool writing) {
    char path[sizeof folder + 32];
    snprintf(path, sizeof path, "%s/%d-%d", folder.bytes, turn, rank);
    for (bool done = false; !done; usleep(done ? 0 : 1000)) {
        FILE *file = fopen(path, writing ? "w" : "r");
        if (!file && writing)
            return "the fake's id names no folder";
        done = file && (writing ? fwrite(data, bytes, 1, file) : fread(data, bytes, 1, file)) == 1;
        if (file)
            fclose(file);
    }
    return NULL;
}

static const char *all_gather(Subgroup *world, const void *x, void *out, int64_t bytes, void *stream) {
    (void)world, (void)stream;
    turn++;
    const char *failure = pass((void *)x, bytes, own_rank, true);
    for (int rank = 0; !failure && rank < rank_count; rank++)
        failure = pass((char *)out + rank * bytes, bytes, rank, false);
    return failure;
}

static const char *broadcast(Subgroup *world, void *x, int64_t bytes, int root, void *stream) {
    (void)world, (void)stream;
    turn++;
    return pass(x, bytes, root, root == own_rank);
}

// Before the first allocation, these only make connections.
static const char *all_reduce(Subgroup *world, float *x, int64_t count, void *stream) {
    (void)world, (void)x, (void)count, (void)stream;
    return NULL;
}

static const char *reduce_scatter(Subgroup *world, const void *x, void *out, int64_t count, Dtype dtype,
                                  void *stream) {
    (void)world, (void)x, (void)out, (void)count, (void)dtype, (void)stream;
    return "the fake sums nothing";
}

static const char *exchange(const Post *posts, size_t count, void *stream) {
    (void)posts, (void)count, (void)stream;
    return NULL;
}

static const char *split(Subgroup *world, int subgroup, int member, Subgroup **result) {
    (void)subgroup, (void)member;
    *result = world;
    return NULL;
}

const Transport qlc_transport = {
    TRANSPORT_VERSION, make_id,    open_world,     split,     close_world,
    all_reduce,        all_gather, reduce_scatter, broadcast, exchange,
};
