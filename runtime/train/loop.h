// The step loop: trains, evaluates and saves until the run is complete or is asked to stop.
#ifndef QLC_TRAIN_LOOP_H
#define QLC_TRAIN_LOOP_H

#include "runtime/train/output.h"

// Continues from output->step. After step `stop_after`, or a signal, it saves and gives EXIT_RESUMABLE.
ExitStatus loop_run(Engine *engine, Output *output, int64_t stop_after, Error *error);

#endif
