// Runs attention on the first GPU at the sizes of real training, for its benchmark and its large tests.
// Any failure of the device ends the process.
#ifndef QLC_TESTS_ATTENTION_RIG_H
#define QLC_TESTS_ATTENTION_RIG_H

#include "kernels/backend.h"

typedef struct {
    const Backend *backend;
    Device *device;
    char *memory, *pinned;
    int64_t memory_bytes, used_bytes;
} Rig;

// Segment lengths are spread from `shortest` to `longest`.
typedef struct {
    int rows, shortest, longest;
    int head_size, query_heads, key_heads;
    Dtype dtype;
    int window;
    double cap, rate;
    bool pairs;     // every third segment is the parent of the next two
    int keys_only;  // this many of each segment's first rows have no query, as on one of several ranks
    int64_t stride; // of q, k, v and their gradients, which all share one buffer; 0 for no gaps
} Workload;

void rig_must(const char *failure);
Rig rig_open(const Backend *backend, int64_t memory_bytes, int64_t pinned_bytes);
Tensor rig_take(Rig *rig, Dtype dtype, int64_t rows, int64_t columns);
void rig_launch(const Rig *rig, Op op, Arguments args);

// Draws q, k, v and dout, and leaves a copy of the segments at the start of the pinned memory.
attention_backward_args rig_operands(Rig *rig, const Workload *workload);

#endif
