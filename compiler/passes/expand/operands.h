// A linear layer's parameters as matmuls read them, and the runs of its adapters that one matmul can serve.
#ifndef QLC_EXPAND_OPERANDS_H
#define QLC_EXPAND_OPERANDS_H

#include "compiler/passes/derive/parameters.h"
#include "kernels/narrow.h"

// A region's trained parameters of one role lie together. Each is so small that a launch of its own would
// cost more than its bytes, so a block converts them to the compute type all at once.
typedef struct {
    View stored, copy;
    int32_t block, reader; // where the copy was made
} Cast;

// The largest magnitudes that FP8 scales by, each found once on loading: by linear layer, then direction.
typedef struct {
    View (*largest)[2];
    int64_t *loaded_at; // by region: the last instruction that loads its weights
} Fp8Scales;

typedef struct {
    Graph *graph;
    bool fuse, fp8;
    Cast (*casts)[PARAMETER_ROLES]; // by region
    Fp8Scales scales;
} Expander;

void find_casts(Expander *expander);
View operand_of(Expander *expander, int32_t index); // the parameter in the compute type

// Consecutive adapters of a linear layer, and their columns of `narrow`.
typedef struct {
    const LowRank *items;
    size_t count;
    int64_t first, columns;
} Terms;

typedef enum { ONE_EACH = 1, SAME_SCALE = 2, SAME_MASKS = 4, SAME_BUFFER = 8, STACKED_B = 16 } Likeness;

Terms terms_of(const Graph *graph, const Linear *linear);

// Moves `run` on to the next adapters of `all` that are alike. It starts zeroed.
bool next_run(const Graph *graph, Terms all, Likeness likeness, Terms *run);
#define FOR_EACH_RUN(run, graph, all, likeness) for (Terms run = {0}; next_run(graph, all, likeness, &run);)

static inline const Parameter *a_of(const Graph *graph, const LowRank *term) {
    return graph_parameter(graph, term->a);
}

// Whether one reading of dy can give both the gradient of this B and that of its narrow input.
static inline bool shares_reading(const Parameter *b) {
    return b->trained && b->value.columns <= MAX_SHARED_RANK;
}

static inline View columns_of(View narrow, Terms run) {
    return view_columns(narrow, run.first, run.columns);
}

// The A's of a run, one under the other, from a view of the first.
static inline View stacked(View first, Terms run) {
    return view_rows(first, 0, run.columns);
}

// Both give the A's of a run in the compute type. The second copies them only if it must.
void stage_a(Graph *graph, Terms terms, View out);
View a_operand(Expander *expander, Terms run);

const Numbers *sites_of(Graph *graph, Terms run);

#endif
