// What the runtime asks of a library that joins ranks. qlc-nccl.so and qlc-mpi.so each export this table as
// `qlc_transport`.
//
// A function gives NULL, or a message that lasts until the next call. `stream` is what the backend's
// lend_stream gives: NCCL queues the work on it, and MPI returns when the work is done.
#ifndef QLC_CLUSTER_TRANSPORT_H
#define QLC_CLUSTER_TRANSPORT_H

#include "kernels/ops.h"

enum { TRANSPORT_VERSION = 3, MAILBOX_BYTES = 1 << 20 };

typedef struct Subgroup Subgroup; // a communicator

typedef struct {
    char bytes[128];
} TransportId;

typedef struct {
    Subgroup *subgroup;
    void *data;
    int64_t bytes;
    int peer;
    bool sending;
} Post;

typedef struct {
    int version;
    // Rank 0 calls it, and every rank opens with the result. NULL where the library's launcher joins them.
    const char *(*make_id)(TransportId *id);
    // Once a process. The mailbox is host memory that collectives can reach.
    const char *(*open)(const TransportId *id, int rank, int ranks, Subgroup **world, char **mailbox);
    // Every rank calls it. One whose subgroup is negative gets NULL.
    const char *(*split)(Subgroup *world, int subgroup, int member, Subgroup **result);
    // Every rank calls it, with no work in flight. It releases the subgroups and the mailbox.
    void (*close)(void);

    const char *(*all_reduce)(Subgroup *subgroup, float *x, int64_t count, void *stream);
    const char *(*all_gather)(Subgroup *subgroup, const void *x, void *out, int64_t bytes, void *stream);
    // x has `count` floats for each member.
    const char *(*reduce_scatter)(Subgroup *subgroup, const void *x, void *out, int64_t count, Dtype dtype,
                                  void *stream);
    const char *(*broadcast)(Subgroup *subgroup, void *x, int64_t bytes, int root, void *stream);
    const char *(*exchange)(const Post *posts, size_t count, void *stream);
} Transport;

#endif
