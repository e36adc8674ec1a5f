// When each buffer holds something, in instruction numbers.
#ifndef QLC_PASSES_LIVES_H
#define QLC_PASSES_LIVES_H

#include "runtime/format/program.h"

// Both ends are included. A temporary never outlives one pass through the loop, unless it has several
// slots, and then it takes all of the loop.
typedef struct {
    int32_t buffer;
    int64_t first, last, bytes, offset_bytes;
} Life;

// A life for each buffer, by number, with no offset yet; the caller frees them. A buffer that another
// stream uses lives on until the compute stream has waited for that use.
Life *find_lives(const Program *program);

// The most bytes that are live at once, in all and by use: no placement can take less.
int64_t measure_peak(const Program *program, Space space, int64_t bytes_by_use[USE_KINDS]);
int64_t measure_peak_of(const Program *program, const Life *lives, Space space);

// How far each instruction is below that peak, in bytes; the caller frees them.
int64_t *measure_room(const Program *program, const Life *lives, Space space);

#endif
