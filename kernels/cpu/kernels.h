// The CPU kernel of each op: cpu_matmul and so on. None allocates, and each divides its work
// so that a result does not depend on which thread computed it.
#ifndef QLC_KERNELS_CPU_KERNELS_H
#define QLC_KERNELS_CPU_KERNELS_H

#include "kernels/ops.h"

#define OP(name, ...) void cpu_##name(const name##_args *args);
#define RUNTIME_OP(...)
#include "kernels/ops.def"
#undef OP
#undef RUNTIME_OP

// What attention allows its segments: keys that none of them has, and a segment with no queries.
typedef enum { NO_LEEWAY = 0, SKIPPED_KEYS = 1, NO_QUERIES = 2 } Leeway;

// Segments are data, which op_check does not see. Kernels that read them may run only if this holds.
bool segments_are_sound(const Tensor *segments, int64_t query_rows, int64_t key_rows, Leeway leeway);

#endif
