// Brings saved tensors to rank 0, which alone writes. It asks for one at a time, and the others serve.
#ifndef QLC_TRAIN_GATHER_H
#define QLC_TRAIN_GATHER_H

#include "runtime/train/engine.h"

// The tensor and the gaps between its rows, as one row.
static inline Tensor with_gaps(Tensor tensor) {
    int64_t elements = (tensor.rows - 1) * tensor.stride + tensor.columns;
    return (Tensor){tensor.data, 1, elements, elements, tensor.dtype};
}

// On rank 0: hands over a share of one of the job's saved tensors, gaps included, a piece at a time.
bool gather_tensor(Engine *engine, const Saved *saved, int32_t member, PieceReceiver *receive, void *context,
                   Error *error);

// On rank 0: asks for nothing, but restarts every rank's time-out.
bool gather_show_progress(Engine *engine, Error *error);

// Every rank calls it. The others serve until rank 0 does, once it has gathered all that it wants.
bool gather_finish(Engine *engine, Error *error);

#endif
