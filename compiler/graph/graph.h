// The compiler's graph: a Program being rewritten. Until `reuse_inputs` it is in SSA form, in that each
// part of a buffer that is not persistent has one writer.
//
// A pass reads the instructions through `uses`, edits or removes them where they lie, emits new ones and
// relocates buffers. Nothing moves until graph_commit, so pointers to instructions hold for a whole pass.
#ifndef QLC_GRAPH_GRAPH_H
#define QLC_GRAPH_GRAPH_H

#include "compiler/graph/tables.h"
#include "compiler/graph/uses.h"
#include "runtime/format/feeds.h"

enum {
    BLOCK_LOAD,
    BLOCK_BEGIN,
    BLOCK_FORWARD,
    BLOCK_BACKWARD,
    BLOCK_EVALUATE,
    BLOCK_REWIND, // with BLOCK_RETURN, around a reference block that runs at each step
    BLOCK_REFERENCE,
    BLOCK_RETURN,
    BLOCK_POOL, // what the reference block left on each replica
    BLOCK_SURVEY,
    BLOCK_TALLY, // what the survey block left on each replica
    BLOCK_REPORT,
    BLOCK_UPDATE,
    BLOCK_OPEN, // this and the rest are the calls of runtime/format/sampling.h
    BLOCK_PREFILL,
    BLOCK_FORK,
    BLOCK_DECODE,
    BLOCK_COUNT
};

void free_each(void *const *pointers, size_t count);
#define FREE_ALL(...) free_each((void *[]){__VA_ARGS__}, COUNT_OF(((void *[]){__VA_ARGS__})))

// A dimension of a matmul that is no multiple of this sends it to kernels of half the speed or less.
enum { MATMUL_ALIGNMENT = 8 };

// Starts the name of each total that a routine reports.
#define METRIC_PREFIX "metrics."

// Where emitted instructions go, and what they are said to serve.
typedef struct {
    int32_t block, region;
    const char *module;
    int64_t after; // the instruction that they follow: an index, AT_START or AT_END
} Site;

enum { AT_START = -1, AT_END = INT32_MAX };

typedef struct {
    Instruction instruction;
    int64_t after;
} Emitted;

typedef struct {
    Program program;
    Uses uses;
    Site site;
    LIST(Emitted) emitted;
    LIST(View) homes; // by buffer: the view that it has been relocated to, if any
    bool relocated;   // since the last commit

    LIST(Parameter) parameters;
    LIST(Linear) linears;
    LIST(Region) regions;
    LIST(Restored) restored;
    int32_t embeddings; // the parameter that holds the tokens' embeddings
    int32_t head;       // the linear layer that gives the logits, or -1

    Dtype compute;         // of activations, and of weights as matmuls read them
    Checkpoint checkpoint; // of the model being built, and in the end of the one that is trained
    uint64_t seed;
    bool forward_only;
    View loss;            // absent in all but a pipeline's last stage
    View loss_gradient;   // the 1 that the backward pass starts from
    View norm_squared;    // of the gradient
    Views references;     // each a copy of a value, until `add_reference` makes it the value before step 1
    Views step_sums;      // likewise, until `add_survey` makes it the sum over the step
    Views received, sent; // the values of a pipeline's messages whose gradients come back
    Indices trained;      // parameters, as they lie in memory
    View gradients;       // of them all, laid out as they are
} Graph;

void graph_init(Graph *graph, const int64_t capacity[PACKING_COUNTS], Dtype compute, Dtype stored,
                uint64_t seed);
void graph_copy(Graph *copy, const Graph *committed); // the original keeps the strings, so must outlive it
void graph_free(Graph *graph);

// Merges in what was emitted, drops what was removed, applies relocations and indexes the uses again.
void graph_commit(Graph *graph);

static inline const Buffer *graph_buffer(const Graph *graph, View view) {
    return &graph->program.buffers.items[view.buffer];
}

static inline bool graph_is_temporary(const Graph *graph, View view) {
    return view.buffer && !graph_buffer(graph, view)->persistent;
}

static inline Parameter *graph_parameter(const Graph *graph, int32_t index) {
    return &graph->parameters.items[index];
}

static inline Linear *graph_linear(const Graph *graph, int64_t index) {
    return &graph->linears.items[index];
}

// 0 unless its weight is a stack.
static inline int32_t linear_experts(const Graph *graph, const Linear *linear) {
    return graph_parameter(graph, linear->projections.items->weight)->experts;
}

static inline Region *graph_region(const Graph *graph, const Instruction *instruction) {
    return &graph->regions.items[instruction->region];
}

// The gradient of any part of a trained parameter.
static inline View graph_gradient(const Graph *graph, View trained) {
    trained.buffer = graph->gradients.buffer;
    return trained;
}

void graph_open_region(Graph *graph, RegionKind kind); // and moves the site there

// Each gives the new entry's index. The parameter is the site's region's, and unless it says otherwise, its
// value is not padded. The linear layer has no adapters yet.
int32_t graph_add_parameter(Graph *graph, Parameter parameter);
int32_t graph_add_linear(Graph *graph, Projection projection);

int32_t graph_parameter_in(const Graph *graph, View view); // 0 if its buffer is no parameter's
bool linear_trains(const Graph *graph, const Linear *linear);
int64_t linear_rank(const Graph *graph, const Linear *linear, const LowRank *term); // with its padding
View linear_narrow(Graph *graph, const Linear *linear, View x); // a column for each rank; absent without any

// Whether the value is made before the layers, with no parameter, so that any stage can make it for itself.
bool graph_follows_from_feeds(const Graph *graph, View value);

// Each gives the whole of a new buffer. `shape` supplies the count, rows, first_row and columns.
View graph_temporary(Graph *graph, Dtype dtype, View shape);
View graph_persistent(Graph *graph, Dtype dtype, BufferUse use, View shape);
View graph_temporary_like(Graph *graph, View model);

// Makes room for a matrix at the end of `flat`, a persistent row that is made on first use.
View graph_append(Graph *graph, View *flat, Dtype dtype, BufferUse use, View shape);

// All of the buffer that a view is in, with the view's count.
View graph_whole(const Graph *graph, View view);

static inline View shape_fixed(int64_t rows, int64_t columns) {
    return (View){.rows = rows, .columns = columns};
}

static inline View shape_with_columns(View shape, int64_t columns) {
    shape.columns = columns;
    return shape;
}

View view_rows(View view, int64_t first, int64_t rows);
View view_columns(View view, int64_t first, int64_t columns);

// One row, standing for each of the rows of `shape`.
static inline View view_repeated(View row, View shape) {
    return (View){row.buffer, shape.count, row.offset, shape.rows, row.columns, 0, shape.first_row};
}

// The elements of a matrix without gaps, in so many rows.
static inline View view_reshaped(View view, int64_t rows) {
    view.columns = view.stride = view.rows * view.columns / rows;
    view.rows = rows;
    return view;
}

static inline View view_corner(View view, View shape) {
    return view_columns(view_rows(view, 0, shape.rows), 0, shape.columns);
}

void graph_bind(Graph *graph, const char *name, const char *file, View view);

// A seed that belongs to a name, whatever else is in the graph. It has 48 bits, so a double holds it.
int64_t graph_seed_for(const Graph *graph, const char *name);

// Sets the site to a place in the block, for what serves the step as a whole.
static inline void graph_enter(Graph *graph, int32_t block, int64_t after) {
    graph->site = (Site){block, STEP_REGION, "", after};
}

// Sets the site to the end of the block, for what serves the same as this instruction.
static inline void graph_serve(Graph *graph, int32_t block, const Instruction *instruction) {
    graph->site = (Site){block, instruction->region, instruction->module, AT_END};
}

// Each sets the site to just after, or just before, this instruction.
void graph_follow(Graph *graph, const Instruction *instruction);
void graph_precede(Graph *graph, const Instruction *instruction);
void graph_emit(Graph *graph, Instruction instruction);
#define EMIT(graph, name, ...) graph_emit(graph, (Instruction){.op = OP_##name, .name = {__VA_ARGS__}})

View graph_sum(Graph *graph, View a, View b); // emits their sum, unless `a` is absent

// Changes what an instruction does, but not where it is.
void graph_replace(Instruction *old, Instruction replacement);
#define REPLACE(old, name, ...) graph_replace(old, (Instruction){.op = OP_##name, .name = {__VA_ARGS__}})

static inline void graph_remove(Instruction *instruction) {
    instruction->op = OP_COUNT;
}

// The input in the site's block, fed once however often it is asked for.
View graph_input(Graph *graph, Field feed);

static inline View graph_feed(Graph *graph, Feed feed) {
    return graph_input(graph, FEEDS[feed]);
}

static inline bool block_samples(int32_t block) {
    return block >= BLOCK_OPEN;
}

// The forward block, or a copy of it that another routine loops over.
static inline bool graph_runs_forward(const Graph *graph, int32_t block) {
    return block != BLOCK_BACKWARD && block_loops(&graph->program, block);
}

// Makes the buffer that `whole` covers a part of another: every view of it will become a view of `home`.
void graph_relocate(Graph *graph, View whole, View home);
View graph_resolve(const Graph *graph, View view);    // with the relocations so far applied
bool graph_is_movable(const Graph *graph, View view); // the whole of a temporary that has not been relocated

#endif
