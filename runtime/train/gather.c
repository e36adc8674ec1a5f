#include "runtime/train/gather.h"

#include <string.h>

enum { NO_MORE = -1, NOTHING_YET = -2 };

static void append_piece(void *context, const void *piece, int64_t bytes) {
    char **end = context;
    *end = mempcpy(*end, piece, bytes);
}

static int32_t holder_of(const Saved *saved, int32_t member) {
    if (!saved->group)
        return saved->rank;
    const Seat *seats = saved->group->seats;
    int32_t rank = 0;
    while (seats[rank].subgroup != seats[saved->rank].subgroup || seats[rank].member != member)
        rank++;
    return rank;
}

// Only the holder's has data.
static Tensor held_span(const Engine *engine, const Saved *saved, int32_t holder) {
    return with_gaps(saved_share(saved, holder == engine->cluster.rank ? engine->machine.arenas : NULL));
}

// A broadcast uses the connections that are already there; sends to rank 0 would take memory for new ones.
static bool pass_round(Engine *engine, const Saved *saved, int32_t holder, PieceReceiver *receive,
                       void *context, Error *error) {
    Tensor span = held_span(engine, saved, holder);
    char *piece = allocate(MAILBOX_BYTES, 1);
    bool ok = true;
    for (int64_t done = 0, total = tensor_bytes(span); ok && done < total; done += MAILBOX_BYTES) {
        int64_t bytes = MIN(total - done, MAILBOX_BYTES);
        char *end = piece;
        if (span.data)
            ok = machine_download(&engine->machine, STREAM_COMPUTE,
                                  (Tensor){(char *)span.data + done, 1, bytes, bytes, DTYPE_U8}, append_piece,
                                  &end, error);
        ok = ok && cluster_broadcast(&engine->cluster, piece, bytes, holder, error);
        if (ok && receive)
            receive(context, piece, bytes);
    }
    free(piece);
    return ok;
}

// The others hear of rank 0's own tensors too, which shows their launchers that the save is getting on.
bool gather_tensor(Engine *engine, const Saved *saved, int32_t member, PieceReceiver *receive, void *context,
                   Error *error) {
    int32_t holder = holder_of(saved, member);
    int64_t request = (saved - engine->job->saved.items) * MAX_RANKS + holder;
    if (!cluster_broadcast(&engine->cluster, &request, sizeof request, 0, error))
        return false;
    return holder == 0 ? machine_download(&engine->machine, STREAM_COMPUTE, held_span(engine, saved, holder),
                                          receive, context, error)
                       : pass_round(engine, saved, holder, receive, context, error);
}

bool gather_show_progress(Engine *engine, Error *error) {
    return cluster_broadcast(&engine->cluster, &(int64_t){NOTHING_YET}, sizeof(int64_t), 0, error);
}

bool gather_finish(Engine *engine, Error *error) {
    for (;;) {
        int64_t request = NO_MORE;
        if (!cluster_broadcast(&engine->cluster, &request, sizeof request, 0, error))
            return false;
        if (request == NO_MORE)
            return true;
        if (request == NOTHING_YET)
            continue;
        const Saved *saved = &engine->job->saved.items[request / MAX_RANKS];
        int32_t holder = (int32_t)(request % MAX_RANKS);
        if (holder > 0 && !pass_round(engine, saved, holder, NULL, NULL, error))
            return false;
    }
}
