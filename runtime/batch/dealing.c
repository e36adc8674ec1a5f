#include "runtime/batch/dealing.h"

#include <string.h>

// First fit looks only this far back, which keeps a large evaluation split linear.
enum { OPEN_BINS = 64 };

void dealer_begin(Dealer *dealer, size_t count) {
    dealer->placements.count = dealer->neighbours.count = dealer->bundles.count = dealer->bins.count = 0;
    LIST_RESERVE(dealer->placements, count + 1);
    LIST_RESERVE(dealer->neighbours, count + 1);
    LIST_RESERVE(dealer->bundles, count + 1);
    LIST_RESERVE(dealer->bins, count + 1);
    LIST_RESERVE(dealer->forks, count + 1);
}

void dealer_free(Dealer *dealer) {
    free(dealer->placements.items);
    free(dealer->neighbours.items);
    free(dealer->bundles.items);
    free(dealer->bins.items);
    free(dealer->forks.items);
}

static int32_t root_length(const Placement *placement) {
    return placement->size.segments[0].length;
}

static int32_t common_tokens(const Placement *a, const Placement *b) {
    int32_t common = 0, most = MIN(root_length(a), root_length(b));
    while (common < most && a->root[common] == b->root[common])
        common++;
    return common;
}

static int compare(int64_t left, int64_t right) {
    return (left > right) - (left < right);
}

static int by_root(const void *a, const void *b) {
    const Placement *left = a, *right = b;
    int32_t common = common_tokens(left, right);
    int order = common < root_length(left) && common < root_length(right)
                    ? compare(left->root[common], right->root[common])
                    : compare(root_length(left), root_length(right));
    return order ? order : compare(left->example, right->example);
}

void placements_sort_by_root(Placement *placements, size_t count) {
    qsort(placements, count, sizeof(Placement), by_root);
    for (size_t i = 0; i < count; i++)
        placements[i].shared = i ? common_tokens(&placements[i - 1], &placements[i]) : 0;
}

// Branching off may cut a segment in two, unless the placement before has branched at the same token.
Bin placement_load(const Placement *placement) {
    ExampleSize size = placement->size;
    bool cuts = placement->shared > 0 && placement->shared != placement[-1].shared;
    return (Bin){{[COUNT_TOKENS] = size.length - placement->shared,
                  [COUNT_TARGETS] = size.targets,
                  [COUNT_SEGMENTS] = size.segment_count + cuts,
                  [COUNT_EXAMPLES] = 1}};
}

bool bin_has_room(Bin bin, Bin more, const int64_t capacity[PACKING_COUNTS]) {
    for (Count count = COUNT_TOKENS; count < PACKING_COUNTS; count++)
        if (bin.counts[count] + more.counts[count] > capacity[count])
            return false;
    return true;
}

static void bin_add(Bin *bin, Bin more) {
    for (Count count = COUNT_TOKENS; count < PACKING_COUNTS; count++)
        bin->counts[count] += more.counts[count];
}

static int longest_first(const void *a, const void *b) {
    const Placement *left = a, *right = b;
    int order = compare(right->size.length, left->size.length);
    return order ? order : compare(left->example, right->example);
}

static int largest_first(const void *a, const void *b) {
    const Bundle *left = a, *right = b;
    int order = compare(right->bin.counts[COUNT_TOKENS], left->bin.counts[COUNT_TOKENS]);
    return order ? order : compare(left->first->example, right->first->example);
}

static int by_replica(const void *a, const void *b) {
    const Placement *left = a, *right = b;
    int order = compare(left->replica, right->replica);
    return order ? order : compare(left->order, right->order);
}

static int by_micro_batch(const void *a, const void *b) {
    const Placement *left = a, *right = b;
    int order = compare(left->micro_batch, right->micro_batch);
    return order ? order : compare(left->order, right->order);
}

// For each replica, the tokens that this example has in common with the nearest that it holds on one side.
// The first neighbour and the one after the last share nothing, which ends the walk.
static void look_aside(const Neighbour *neighbour, int direction, int32_t *saved, int32_t replicas) {
    memset(saved, 0, replicas * sizeof *saved);
    for (int32_t common = INT32_MAX, unseen = replicas; unseen > 0;) {
        common = MIN(common, neighbour[direction > 0].shared);
        if (common < LEAST_SHARED_TOKENS)
            break;
        neighbour += direction;
        if (neighbour->replica >= 0 && !saved[neighbour->replica]) {
            saved[neighbour->replica] = common;
            unseen--;
        }
    }
}

// Each example, the longest first, goes to the replica that will then have the fewest tokens.
static void balance(Dealer *dealer, int32_t replicas) {
    int64_t tokens[replicas];
    int32_t saved[replicas], later[replicas];
    memset(tokens, 0, sizeof tokens);
    qsort(dealer->placements.items, dealer->placements.count, sizeof(Placement), longest_first);
    FOR_EACH (placement, dealer->placements) {
        Neighbour *own = &dealer->neighbours.items[placement->order];
        look_aside(own, -1, saved, replicas);
        look_aside(own, 1, later, replicas);
        int32_t best = 0;
        for (int32_t replica = 0; replica < replicas; replica++) {
            saved[replica] = MAX(saved[replica], later[replica]);
            best = tokens[replica] - saved[replica] < tokens[best] - saved[best] ? replica : best;
        }
        own->replica = placement->replica = best;
        tokens[best] += placement->size.length - saved[best];
    }
    qsort(dealer->placements.items, dealer->placements.count, sizeof(Placement), by_replica);
}

static int32_t common_between(const Dealer *dealer, int32_t earlier, int32_t later) {
    int32_t common = INT32_MAX;
    for (; later > earlier && common > 0; later--)
        common = MIN(common, dealer->neighbours.items[later].shared);
    return common;
}

// Moves a branch back to the last fork before it, if that is near. Only forks on one side are seen.
static void join_near_forks(Dealer *dealer, Placement *from, const Placement *end, int direction) {
    int32_t *forks = dealer->forks.items, depth = 0;
    forks[0] = 0;
    for (Placement *placement = from; placement != end; placement += direction) {
        while (forks[depth] > placement->shared)
            depth--;
        if (placement->shared - forks[depth] >= LEAST_SHARED_TOKENS)
            forks[++depth] = placement->shared;
        placement->shared = forks[depth];
    }
}

// A tree that outgrows a micro-batch goes on in another bundle, which computes the prefix again.
static void bundle(Dealer *dealer, Placement *first, const Placement *end, const int64_t *capacity) {
    Bundle *last = NULL;
    dealer->bundles.count = 0;
    for (Placement *placement = first; placement < end; placement++) {
        if (!last || !placement->shared || !bin_has_room(last->bin, placement_load(placement), capacity)) {
            placement->shared = 0;
            last = &dealer->bundles.items[dealer->bundles.count++];
            *last = (Bundle){.first = placement};
        }
        bin_add(&last->bin, placement_load(placement));
    }
}

// The first with room takes each bundle, the largest first.
static void fill_bins(Dealer *dealer, const int64_t *capacity) {
    int32_t order = 0;
    dealer->bins.count = 0;
    qsort(dealer->bundles.items, dealer->bundles.count, sizeof(Bundle), largest_first);
    FOR_EACH (bundle, dealer->bundles) {
        size_t chosen = dealer->bins.count - MIN(dealer->bins.count, OPEN_BINS);
        while (chosen < dealer->bins.count &&
               !bin_has_room(dealer->bins.items[chosen], bundle->bin, capacity))
            chosen++;
        if (chosen == dealer->bins.count)
            LIST_PUSH(dealer->bins, (Bin){0});
        bin_add(&dealer->bins.items[chosen], bundle->bin);
        for (int64_t i = 0; i < bundle->bin.counts[COUNT_EXAMPLES]; i++) {
            bundle->first[i].micro_batch = (int32_t)chosen;
            bundle->first[i].order = order++;
        }
    }
}

// Even no examples take one micro-batch.
void dealer_deal(Dealer *dealer, const int64_t capacity[PACKING_COUNTS], int32_t replicas) {
    FOR_EACH (placement, dealer->placements) {
        placement->order = (int32_t)dealer->neighbours.count;
        LIST_PUSH(dealer->neighbours, (Neighbour){placement->shared, -1});
    }
    LIST_PUSH(dealer->neighbours, (Neighbour){0, -1});
    balance(dealer, replicas);
    dealer->micro_batches = 1;
    Placement *all = dealer->placements.items, *end_of_all = all + dealer->placements.count;
    for (Placement *first = all, *end; first < end_of_all; first = end) {
        first->shared = 0;
        for (end = first + 1; end < end_of_all && end->replica == first->replica; end++)
            end->shared = common_between(dealer, end[-1].order, end->order);
        join_near_forks(dealer, first, end, 1);
        join_near_forks(dealer, end - 1, first, -1);
        bundle(dealer, first, end, capacity);
        fill_bins(dealer, capacity);
        qsort(first, end - first, sizeof(Placement), by_micro_batch);
        dealer->micro_batches = MAX(dealer->micro_batches, (int64_t)dealer->bins.count);
    }
}
