// Carries out the instructions that name a group.
#ifndef QLC_CLUSTER_COLLECTIVES_H
#define QLC_CLUSTER_COLLECTIVES_H

#include "runtime/cluster/cluster.h"
#include "runtime/format/plan.h"

// Opens the groups that the plan's collectives name, and makes every connection that they will use, so that
// the transport's memory can be measured.
bool collectives_connect(Cluster *cluster, const Plan *plan, Error *error);

// Posts a message to or from each peer that the program names in the group. They lie end to end in `memory`.
void collectives_post_peers(Cluster *cluster, const Program *program, const char *group, void *memory,
                            int64_t bytes);

// This rank's place in its subgroup of that group.
int32_t collectives_member(const Cluster *cluster, const char *group);

// all_reduce, all_gather, reduce_scatter, all_to_all, send, receive or exchange.
bool collectives_issue(Cluster *cluster, Stream stream, Op op, const Arguments *args, Error *error);

#endif
