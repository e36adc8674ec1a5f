// Another program that reads lines and writes lines. Neither side can block the other with a full pipe.
// It has a process group of its own, which is killed when it is stopped, or when this process ends in any
// way.
#ifndef QLC_BASE_CHILD_H
#define QLC_BASE_CHILD_H

#include <sys/types.h>

#include "runtime/base/error.h"
#include "runtime/base/memory.h"

// Starts zeroed, and is stopped whatever happens.
typedef struct {
    pid_t pid, guard;
    int input, output, lifeline;
    Bytes unsent, unread;
    size_t sent_bytes;
} Child;

// A `shielded` one is deaf to requests to stop, which a scheduler sends to all of a job's processes.
bool child_start(Child *child, char *const command[], bool shielded, Error *error);

// The text goes out while child_read waits.
void child_send(Child *child, const char *text, size_t length);

// Gives the next line with its newline, or an empty one if none comes in that time. It fails, with a message
// that follows the program's name, once that has ended or if the line is longer than `most_bytes`.
bool child_read(Child *child, double seconds, size_t most_bytes, Bytes *line, Error *error);

// Closes its input, and gives it that long to end by itself.
void child_stop(Child *child, double seconds);

#endif
