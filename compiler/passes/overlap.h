// Runs copies, collectives and dequantizing on their own streams, beside a stretch of the compute stream.
//
// The other stream first waits for the compute stream, and the compute stream waits for it later, so the
// lives of its buffers are plain intervals.
#ifndef QLC_PASSES_OVERLAP_H
#define QLC_PASSES_OVERLAP_H

#include "compiler/passes/passes.h"

// Positions are indices of instructions as the pass found them.
typedef struct {
    Graph *graph;
    const Instruction *instructions;
    int64_t next_event;
} Mover;

Mover mover_for(Graph *graph);

// Starts the work after instruction `start`, and has it done before the one after `deadline`.
void overlap(Mover *mover, Stream stream, const Instruction *work, size_t count, int64_t start,
             int64_t deadline);

// The instructions around `position` that have its layer and block.
Range layer_around(const Mover *mover, int64_t position);

// The first instruction after which work for this block may start. Nothing is in flight during a pipeline's
// exchange, where the micro-batch changes and another communicator takes its turn.
int64_t earliest_start(const Mover *mover, int32_t block);

// Points the block's reads of `stored` at a new device buffer. Gives the first reader's position, or -1.
int64_t read_from_copy(Mover *mover, View stored, int32_t block, View *copy);

// A weight that is kept elsewhere, and the instruction that brings it, but for its `out`. One that is no
// transfer gets its `x` from the host first, if it lies there.
typedef struct {
    View weight;
    Instruction fetch;
} Remote;

// Calls `move_away` for each large weight of these layers, and fetches it a layer ahead of every use.
typedef Remote WeightMover(Pass *pass, View weight);
void fetch_layers(Pass *pass, Mover *mover, const Indices *layers, Stream stream, WeightMover *move_away);

#endif
