// A plan's ranks: which program each runs, which examples it takes, and the groups that collectives name.
#ifndef QLC_FORMAT_LAYOUT_H
#define QLC_FORMAT_LAYOUT_H

#include "runtime/base/json.h"
#include "runtime/base/memory.h"

enum { MAX_RANKS = 4096, NO_SUBGROUP = -1 };

// Every layout has this group, and each rank is the member of its own number.
#define WORLD_GROUP "world"

typedef struct {
    int32_t subgroup, member;
} Seat;

// Disjoint subgroups of one size. A collective joins the ranks of one subgroup.
typedef struct {
    const char *name;
    int32_t size;
    Seat *seats; // by rank
} Group;

typedef struct {
    int32_t program;
    int32_t replica; // the share of each step's examples that it takes
    int32_t part;    // which of the ranks that divide that replica's tokens it is
    int32_t gpu;     // among the visible ones, if one qlrun starts all ranks
} Rank;

typedef struct {
    LIST(Rank) ranks;
    int32_t per_node, replicas, parts;
    LIST(Group) groups; // the world first
} Layout;

// Reads the manifest's `layout`, which keeps the names; without one there is a single rank.
// The caller frees the layout whatever the result.
bool layout_read(json_object *manifest, size_t programs, Layout *layout, Error *error);
void layout_free(Layout *layout);

const Group *layout_group(const Layout *layout, const char *name); // NULL if there is none

#endif
