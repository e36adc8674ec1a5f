// Carries out the instructions that name a group.
#ifndef QLC_CLUSTER_COLLECTIVES_H
#define QLC_CLUSTER_COLLECTIVES_H

#include "runtime/cluster/cluster.h"
#include "runtime/format/plan.h"

// Opens the groups that the plan's collectives name, and makes every connection that they will use, so that
// the transport's memory can be measured.
bool collectives_connect(Cluster *cluster, const Plan *plan, Error *error);

// This rank's place in its subgroup of that group.
int32_t collectives_member(const Cluster *cluster, const char *group);

// all_reduce, all_gather, reduce_scatter, all_to_all, send, receive or exchange.
bool collectives_issue(Cluster *cluster, Stream stream, Op op, const Arguments *args, Error *error);

#endif
