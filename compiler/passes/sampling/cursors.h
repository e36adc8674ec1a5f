// The parts of FEED_CURSORS, in the site's block.
#ifndef QLC_SAMPLING_CURSORS_H
#define QLC_SAMPLING_CURSORS_H

#include "compiler/passes/passes.h"
#include "runtime/format/sampling.h"

#define CURSOR_VIEW(graph, member)                                                                           \
    view_columns(graph_feed(graph, FEED_CURSORS), offsetof(Cursor, member) / sizeof(int32_t),                \
                 sizeof((Cursor){0}.member) / sizeof(int32_t))

#endif
