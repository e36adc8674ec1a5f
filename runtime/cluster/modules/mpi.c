// The Transport table for CPU ranks, over MPI.
#include "runtime/cluster/transport.h"

#include <limits.h>
#include <mpi.h>
#include <stdlib.h>
#include <unistd.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#include "kernels/cpu/scalar.h"

enum { EAGER_POLLS = 200, PAUSE_US = 50, INBOX_FLOATS = 1 << 18 };
static const char OUT_OF_MEMORY[] = "the system has no memory left";
static const char TOO_LARGE[] = "MPI cannot send 2 GiB or more at once";

struct Subgroup {
    MPI_Comm handle;
    Subgroup *next;
};

static Subgroup *subgroups;
static _Alignas(64) char mailbox[MAILBOX_BYTES];

static const char *failure_of(int code) {
    static char message[MPI_MAX_ERROR_STRING];
    int length;
    return code == MPI_SUCCESS                                       ? NULL
           : MPI_Error_string(code, message, &length) == MPI_SUCCESS ? message
                                                                     : "MPI failed";
}

static const char *add_subgroup(MPI_Comm handle, Subgroup **result) {
    *result = malloc(sizeof **result);
    if (!*result)
        return OUT_OF_MEMORY;
    **result = (Subgroup){handle, subgroups};
    subgroups = *result;
    return failure_of(MPI_Comm_set_errhandler(handle, MPI_ERRORS_RETURN));
}

static const char *open_world(const TransportId *id, int rank, int ranks, Subgroup **world, char **memory) {
    (void)id;
#ifdef __SANITIZE_ADDRESS__
    __lsan_do_leak_check(); // now and not at the exit, because Open MPI leaks
#endif
    int level, found_rank = -1, found_ranks = 0;
    const char *failure = failure_of(MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &level));
    failure = failure ? failure : failure_of(MPI_Comm_rank(MPI_COMM_WORLD, &found_rank));
    failure = failure ? failure : failure_of(MPI_Comm_size(MPI_COMM_WORLD, &found_ranks));
    if (!failure && (found_rank != rank || found_ranks != ranks))
        return "MPI does not see the other ranks; start CPU ranks with mpirun, or with srun --mpi=pmix";
    *memory = mailbox;
    return failure ? failure : add_subgroup(MPI_COMM_WORLD, world);
}

static const char *split(Subgroup *world, int subgroup, int member, Subgroup **result) {
    MPI_Comm handle;
    *result = NULL;
    int code = MPI_Comm_split(world->handle, subgroup < 0 ? MPI_UNDEFINED : subgroup, member, &handle);
    return code != MPI_SUCCESS || subgroup < 0 ? failure_of(code) : add_subgroup(handle, result);
}

static void close_world(void) {
    for (Subgroup *next; subgroups; subgroups = next) {
        next = subgroups->next;
        if (subgroups->handle != MPI_COMM_WORLD)
            MPI_Comm_free(&subgroups->handle);
        free(subgroups);
    }
    MPI_Finalize();
}

// MPI's own waits spin, which takes the cores from the ranks that are being waited for.
static const char *await(int code, MPI_Request *requests, int count) {
    int done = 0;
    for (int64_t polls = 0; code == MPI_SUCCESS && !done; polls++) {
        if (polls > EAGER_POLLS)
            usleep(PAUSE_US);
        code = MPI_Testall(count, requests, &done, MPI_STATUSES_IGNORE);
    }
    return failure_of(code);
}

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not know that MPI_Testall ends a request
static const char *all_reduce(Subgroup *subgroup, float *x, int64_t count, void *stream) {
    (void)stream;
    MPI_Request request;
    if (count > INT_MAX)
        return TOO_LARGE;
    return await(MPI_Iallreduce(MPI_IN_PLACE, x, (int)count, MPI_FLOAT, MPI_SUM, subgroup->handle, &request),
                 &request, 1);
}

static const char *all_gather(Subgroup *subgroup, const void *x, void *out, int64_t bytes, void *stream) {
    (void)stream;
    MPI_Request request;
    if (bytes > INT_MAX)
        return TOO_LARGE;
    return await(
        MPI_Iallgather(x, (int)bytes, MPI_BYTE, out, (int)bytes, MPI_BYTE, subgroup->handle, &request),
        &request, 1);
}

static const char *broadcast(Subgroup *subgroup, void *x, int64_t bytes, int root, void *stream) {
    (void)stream;
    MPI_Request request;
    if (bytes > INT_MAX)
        return TOO_LARGE;
    return await(MPI_Ibcast(x, (int)bytes, MPI_BYTE, root, subgroup->handle, &request), &request, 1);
}

static const char *exchange(const Post *posts, size_t count, void *stream) {
    (void)stream;
    MPI_Request requests[count + 1];
    int code = MPI_SUCCESS;
    for (size_t i = 0; i < count && code == MPI_SUCCESS; i++) {
        Post post = posts[i];
        if (post.bytes > INT_MAX)
            return TOO_LARGE;
        MPI_Comm handle = post.subgroup->handle;
        code = post.sending
                   ? MPI_Isend(post.data, (int)post.bytes, MPI_BYTE, post.peer, 0, handle, &requests[i])
                   : MPI_Irecv(post.data, (int)post.bytes, MPI_BYTE, post.peer, 0, handle, &requests[i]);
    }
    return await(code, requests, (int)count);
}

static float widened(const void *x, int64_t at, Dtype dtype) {
    const uint16_t *halves = x;
    return dtype == DTYPE_F32    ? ((const float *)x)[at]
           : dtype == DTYPE_BF16 ? bf16_widen(halves[at])
                                 : f16_widen(halves[at]);
}

static void add_members(const void *parts, int members, int64_t count, Dtype dtype, void *out) {
    for (int64_t i = 0; i < count; i++) {
        float sum = 0;
        for (int member = 0; member < members; member++)
            sum += widened(parts, member * count + i, dtype);
        if (dtype == DTYPE_F32)
            ((float *)out)[i] = sum;
        else
            ((uint16_t *)out)[i] = dtype == DTYPE_BF16 ? bf16_narrow(sum) : f16_narrow(sum);
    }
}

// MPI's own has no 16-bit floats, and promises no order.
static const char *reduce_scatter(Subgroup *subgroup, const void *x, void *out, int64_t count, Dtype dtype,
                                  void *stream) {
    static float inbox[INBOX_FLOATS];
    int members = 1;
    const char *failure = failure_of(MPI_Comm_size(subgroup->handle, &members));
    int64_t size = dtype_bytes(dtype), most = INBOX_FLOATS / members;
    for (int64_t done = 0; done < count && !failure; done += most) {
        int64_t length = count - done < most ? count - done : most;
        Post posts[2 * members], *post = posts;
        for (int peer = 0; peer < members; peer++) {
            *post++ = (Post){subgroup, (char *)inbox + peer * length * size, length * size, peer, false};
            *post++ = (Post){subgroup, (char *)x + (peer * count + done) * size, length * size, peer, true};
        }
        failure = exchange(posts, post - posts, stream);
        add_members(inbox, members, length, dtype, (char *)out + done * size);
    }
    return failure;
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

const Transport qlc_transport = {
    TRANSPORT_VERSION, NULL,       open_world,     split,     close_world,
    all_reduce,        all_gather, reduce_scatter, broadcast, exchange,
};
