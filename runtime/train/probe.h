// `qlrun --probe`: times a plan's collectives on the ranks that would run it, with no weights or tokens.
#ifndef QLC_TRAIN_PROBE_H
#define QLC_TRAIN_PROBE_H

#include "runtime/cluster/cluster.h"
#include "runtime/exec/job.h"

// Rank 0 prints a table and, unless the ranks share a GPU, writes catalogue.json in the output folder.
bool probe_run(Cluster *cluster, const Job *job, bool rehearsing, Error *error);

#endif
