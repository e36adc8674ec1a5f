// Starts the ranks that this process is responsible for, each as another qlrun, and watches them to their
// end.
#ifndef QLC_CLUSTER_LAUNCH_H
#define QLC_CLUSTER_LAUNCH_H

#include "runtime/format/layout.h"

typedef struct {
    char **arguments; // qlrun's own, which the ranks get too
    bool gpu, rehearsing;
    int64_t timeout_s;
} Launch;

// Gives the job's status. A failure that rank 0 has already reported leaves the message empty.
ExitStatus launch_ranks(const Launch *launch, const Layout *layout, Error *error);

// For a plan of one rank. It is no error, since each process may have been given a plan of its own.
void launch_warn_of_copies(void);

#endif
