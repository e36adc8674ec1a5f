// The passes that turn a model's forward graph into a placed program. lower.c lists them in order.
#ifndef QLC_PASSES_PASSES_H
#define QLC_PASSES_PASSES_H

#include "compiler/graph/graph.h"

typedef struct {
    const char *module;
    int64_t rank;
    double scale;
} AdapterTarget;

typedef struct {
    const char *name;
    bool saved; // loaded from a PEFT folder, and not made anew
    bool trainable;
    double dropout;
    LIST(AdapterTarget) targets;
} Adapter;

typedef struct {
    // What is learned.
    LIST(const char *) quantized; // modules
    bool double_quant;
    LIST(Adapter) adapters;
    double beta1, beta2, eps, weight_decay, clip;
    bool evaluate;

    // How: these change results by rounding at most.
    bool gpu, fuse;
    LIST(bool) recompute; // by layer
    int64_t head_rows;    // of a chunk of logits
    int64_t staging_bytes, workspace_bytes;
} Lowering;

// Runs every pass, checking the graph after each. With `dumps`, it appends each pass's result there.
bool lower(Graph *graph, const Lowering *lowering, Bytes *dumps, Error *error);

// Only a graph that a model or loss made wrongly fails a pass, through `error`.
typedef struct {
    Graph *graph;
    const Uses *uses;
    const Lowering *lowering;
    Error *error;
    bool failed;
} Pass;

typedef void PassFunction(Pass *pass);

PassFunction quantize, adapt, add_evaluation, differentiate, add_update, chunk_head;
PassFunction flatten_trained, fuse_gates, fuse_scaling, fuse_dropout, fuse_norms, fold_products,
    stack_products, fuse_ropes, restore_inputs, narrow_saved;
PassFunction recompute, schedule, coalesce, reuse_inputs, add_scratch, compact, place;

// Emits a copy of `original` at the site, its temporaries renamed through `copies`: a table by buffer, in
// which 0 is no copy yet. An output gets a new buffer on first sight, and an input without one is shared.
void emit_clone(Graph *graph, const Instruction *original, int32_t *copies);

// What a product's right-hand operand is made from.
typedef enum { WEIGHT_NONE, WEIGHT_FROZEN, WEIGHT_ADAPTER } WeightKind;

typedef struct {
    WeightKind kind;
    Instruction *staging; // the dequantize or copy that writes the operand; NULL if it is used as stored
    View stored;
} Weight;

Weight weight_of(const Graph *graph, View operand);
int weight_compare(Weight a, Weight b); // frozen before adapters, and each in the model's order

// The most bytes that are live at once, by use: no placement can take less than their sum.
void measure_peak(const Program *program, Space space, int64_t bytes_by_use[USE_KINDS]);

#endif
