// Writes a micro-batch's feeds: examples end to end, with no padding, and a prefix that they share only once.
#ifndef QLC_BATCH_INPUTS_H
#define QLC_BATCH_INPUTS_H

#include "runtime/exec/interpreter.h"
#include "runtime/format/example.h"

// Zeroed, with room for a micro-batch that so many ranks are to divide.
void inputs_allocate(Inputs *inputs, const Program *program, int32_t parts);
void *inputs_add(Inputs *inputs, Field feed, int64_t rows); // its values, whether or not it is new
void inputs_free(Inputs *inputs);

static inline void *inputs_of(const Inputs *inputs, Feed fact) {
    return inputs->feeds.items[fact].values;
}

// The first tokens of the last example's root, which the next one begins with too.
typedef struct {
    int32_t length;
    int32_t segment; // in which that root ends; appending sets it
} Stem;

// The example is a sound tree, and there is room for it. `key` is its first token's for dropout. It fails if
// the example lacks a field that the program reads.
bool inputs_append(Inputs *inputs, const Example *example, int32_t id, uint64_t key, Stem *stem,
                   Error *error);

// Stems leave the targets out of the order of their rows. `scratch` has room for every token and target.
void inputs_sort_targets(Inputs *inputs, int32_t *scratch);

#endif
