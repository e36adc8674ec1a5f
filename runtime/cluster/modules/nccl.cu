// The Transport table for GPU ranks, over NCCL.
#include "runtime/cluster/transport.h"

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

struct Subgroup {
    ncclComm_t handle;
    Subgroup *next;
};

static Subgroup *subgroups;
static void *mailbox;

// The environment overrides each. They bound NCCL's memory, and let one small collective make
// every connection that a large one will use.
static const char *const DEFAULTS[][2] = {
    {"NCCL_ALGO", "Ring"},
    {"NCCL_NVLS_ENABLE", "0"},
    {"NCCL_MAX_CTAS", "8"},
    {"NCCL_MAX_P2P_NCHANNELS", "8"},
};

static const char *failure_of(ncclResult_t result) {
    static char message[1024];
    if (result == ncclSuccess)
        return nullptr;
    snprintf(message, sizeof message, "NCCL: %s: %s", ncclGetErrorString(result), ncclGetLastError(nullptr));
    return message;
}

static const char *add_subgroup(ncclComm_t handle, Subgroup **result) {
    *result = (Subgroup *)malloc(sizeof(Subgroup));
    if (!*result)
        return "out of host memory";
    **result = {handle, subgroups};
    subgroups = *result;
    return nullptr;
}

static void set_defaults() {
    for (const auto &setting : DEFAULTS)
        setenv(setting[0], setting[1], 0);
}

static_assert(sizeof(TransportId) == sizeof(ncclUniqueId));

static const char *make_id(TransportId *id) {
    set_defaults();
    return failure_of(ncclGetUniqueId((ncclUniqueId *)id));
}

static const char *open_world(const TransportId *id, int rank, int ranks, Subgroup **world, char **memory) {
    set_defaults();
    if (cudaError_t code = cudaHostAlloc(&mailbox, MAILBOX_BYTES, cudaHostAllocDefault))
        return cudaGetErrorString(code);
    *memory = (char *)mailbox;
    ncclComm_t handle = nullptr;
    const char *failure = failure_of(ncclCommInitRank(&handle, ranks, *(const ncclUniqueId *)id, rank));
    return failure ? failure : add_subgroup(handle, world);
}

static const char *split(Subgroup *world, int subgroup, int member, Subgroup **result) {
    ncclComm_t handle;
    *result = nullptr;
    const char *failure = failure_of(
        ncclCommSplit(world->handle, subgroup < 0 ? NCCL_SPLIT_NOCOLOR : subgroup, member, &handle, nullptr));
    return failure || subgroup < 0 ? failure : add_subgroup(handle, result);
}

// Failures are ignored: the run is over.
static void close_world() {
    while (Subgroup *subgroup = subgroups) {
        subgroups = subgroup->next;
        ncclCommDestroy(subgroup->handle);
        free(subgroup);
    }
    cudaFreeHost(mailbox);
}

static const char *all_reduce(Subgroup *subgroup, float *x, int64_t count, void *stream) {
    return failure_of(
        ncclAllReduce(x, x, count, ncclFloat32, ncclSum, subgroup->handle, (cudaStream_t)stream));
}

static const char *all_gather(Subgroup *subgroup, const void *x, void *out, int64_t bytes, void *stream) {
    return failure_of(ncclAllGather(x, out, bytes, ncclUint8, subgroup->handle, (cudaStream_t)stream));
}

// A ring adds in the order of its members, and rounds to the type after each.
static const char *reduce_scatter(Subgroup *subgroup, const void *x, void *out, int64_t count, Dtype dtype,
                                  void *stream) {
    ncclDataType_t type = dtype == DTYPE_BF16 ? ncclBfloat16 : dtype == DTYPE_F16 ? ncclFloat16 : ncclFloat32;
    return failure_of(
        ncclReduceScatter(x, out, count, type, ncclSum, subgroup->handle, (cudaStream_t)stream));
}

static const char *broadcast(Subgroup *subgroup, void *x, int64_t bytes, int root, void *stream) {
    return failure_of(ncclBroadcast(x, x, bytes, ncclUint8, root, subgroup->handle, (cudaStream_t)stream));
}

static const char *exchange(const Post *posts, size_t count, void *stream) {
    ncclResult_t result = ncclGroupStart();
    for (size_t i = 0; i < count && result == ncclSuccess; i++) {
        Post post = posts[i];
        ncclComm_t handle = post.subgroup->handle;
        result = post.sending
                     ? ncclSend(post.data, post.bytes, ncclUint8, post.peer, handle, (cudaStream_t)stream)
                     : ncclRecv(post.data, post.bytes, ncclUint8, post.peer, handle, (cudaStream_t)stream);
    }
    ncclResult_t launched = ncclGroupEnd();
    return failure_of(result == ncclSuccess ? launched : result);
}

extern "C" __attribute__((visibility("default"))) const Transport qlc_transport = {
    TRANSPORT_VERSION, make_id,    open_world,     split,     close_world,
    all_reduce,        all_gather, reduce_scatter, broadcast, exchange,
};
