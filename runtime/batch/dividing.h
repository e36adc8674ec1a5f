// Divides a micro-batch's rows among the ranks of a context, so that each has as many and, under causal
// attention, as many scores. docs/internals/context.md explains the scheme.
#ifndef QLC_BATCH_DIVIDING_H
#define QLC_BATCH_DIVIDING_H

#include "runtime/batch/inputs.h"

typedef struct {
    int32_t rows;    // that the part has been given so far
    int32_t ends[2]; // of its two pieces of the segment at hand, as rows of the whole
    int32_t lengths[2];
} Portion;

typedef struct {
    int32_t part, parts;
    RowOrder *order;   // the inputs own it,
    Segment *segments; // and these
    Portion *portions; // by part
} Divider;

// What a whole micro-batch may hold, if each of so many parts is to fit the program.
void dividing_capacity(const Program *program, int32_t parts, bool shares_prefixes,
                       int64_t whole[PACKING_COUNTS]);

// Adds its feeds to the inputs. It fails unless the program was made for so many parts, and is freed either
// way.
bool divider_open(Divider *divider, Inputs *inputs, const Program *program, Error *error);
void divider_free(Divider *divider);

// Leaves the part's own tokens and targets in the inputs. Segments and examples stay whole.
void divider_divide(Divider *divider, Inputs *inputs);

#endif
