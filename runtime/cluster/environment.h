// What srun, mpirun and torchrun tell a process through its environment, and what a rank's must tell CUDA,
// NCCL and OpenMP.
#ifndef QLC_CLUSTER_ENVIRONMENT_H
#define QLC_CLUSTER_ENVIRONMENT_H

#include "runtime/base/error.h"
#include "runtime/base/memory.h"

// The ranks that this process is to start.
typedef struct {
    const char *launcher; // that started this process as one of several; NULL if it starts them all
    int32_t first_rank, count, job_ranks;
    int32_t first_local, node_ranks; // the first one's number on this node, and how many the node has
} Assignment;

Assignment environment_assignment(int32_t plan_ranks);
bool environment_under_mpirun(void); // even as its only process

// Sets what all the assigned ranks share: their threads and, for GPUs, where they meet.
bool environment_prepare(const Assignment *assignment, bool gpu, bool rehearsing, Error *error);

// Between fork and exec, for the `index`th of the assigned ranks.
void environment_enter_rank(const Assignment *assignment, int32_t index, bool gpu, bool rehearsing);

int32_t environment_own_rank(void); // in a rank; -1 if it has none

const char *variable_text(const char *name); // "" if it is not set
void variable_set(const char *name, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
