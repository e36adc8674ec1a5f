// A GPU chooses and loads a kernel when it first meets a size, which stalls that step and takes a little
// memory. Packed micro-batches would go on meeting new sizes for dozens of steps.
#ifndef QLC_EXEC_PRELOAD_H
#define QLC_EXEC_PRELOAD_H

#include "runtime/exec/interpreter.h"

// Shows the device each kind of launch of a micro-batch, at sizes from its capacity down. Nothing runs.
void preload_kernels(const Interpreter *interpreter);

#endif
