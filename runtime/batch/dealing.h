// Deals a batch's examples to the replicas, and each replica's into micro-batches. It reads only their sizes
// and how many first tokens they have in common, so the planner can run it too.
#ifndef QLC_BATCH_DEALING_H
#define QLC_BATCH_DEALING_H

#include "runtime/format/example.h"

// A shared run is a segment, and each segment costs the queries below it a part-empty step of attention. For
// examples of 1,024 tokens, that takes about as long as this many tokens take in the whole layer.
enum { LEAST_SHARED_TOKENS = 16 };

typedef struct {
    uint32_t example; // within its split or list
    ExampleSize size;
    const int32_t *root; // the ids of its first segment, for placements_sort_by_root
    int32_t shared;      // first tokens that the placement before it computes for both
    int32_t replica, micro_batch, order;
} Placement;

typedef struct {
    int64_t counts[PACKING_COUNTS];
} Bin;

// Placements that share tokens, and so go into one micro-batch.
typedef struct {
    Bin bin;
    Placement *first;
} Bundle;

typedef struct {
    int32_t shared, replica;
} Neighbour;

typedef struct {
    LIST(Placement) placements;
    int64_t micro_batches;      // of each replica; some may be empty
    LIST(Neighbour) neighbours; // the placements in the order in which they came; the rest is scratch too
    LIST(int32_t) forks;
    LIST(Bundle) bundles;
    LIST(Bin) bins;
} Dealer;

void dealer_begin(Dealer *dealer, size_t count); // empties it, and makes room for as many placements
void dealer_free(Dealer *dealer);

// Brings those that begin alike together, each before any that continues it, and sets their `shared`.
void placements_sort_by_root(Placement *placements, size_t count);

// Leaves the placements in order of replica and micro-batch, with what each really shares there.
void dealer_deal(Dealer *dealer, const int64_t capacity[PACKING_COUNTS], int32_t replicas);

// What a placement adds to a micro-batch. It may take fewer segments.
Bin placement_load(const Placement *placement);
bool bin_has_room(Bin bin, Bin more, const int64_t capacity[PACKING_COUNTS]);

#endif
