// The passes that turn a model's forward graph into a placed program. lower.c lists them in order.
#ifndef QLC_PASSES_PASSES_H
#define QLC_PASSES_PASSES_H

#include "compiler/graph/graph.h"

typedef struct {
    const char *module;
    int64_t rank;
    double scale;
    const char *path; // in PEFT's keys
    Pieces pieces;    // the paths that a saved adapter has instead, each with a share of the rank
} AdapterTarget;

typedef struct {
    const char *module;
    bool fixed; // never trained
    bool added; // to a saved adapter whose files lack it
} WholeModule;

typedef struct {
    const char *name;
    bool saved; // loaded from a PEFT folder, and not made anew
    bool trainable, dora;
    double dropout;
    LIST(AdapterTarget) targets;
    LIST(WholeModule) whole;           // of which it holds a copy
    Indices embedding_rows, head_rows; // the tokens whose rows it holds; a tied table has only the first
} Adapter;

extern const char *const FORMAT_NAMES[FORMAT_KINDS];

// How a module's weight is kept.
typedef struct {
    const char *module;
    Quantization quantization;
} Quantized;

typedef struct {
    double lr_factor, weight_decay;
    int64_t moment_bits;
} OptimizerGroup;

// The part that one program plays among many ranks. A group is NULL where its subgroups would have one
// member.
typedef struct {
    int32_t stage, stages;
    int32_t first_layer, end_layer;
    const char *replicas_group; // the ranks of this stage
    const char *stages_group;   // a rank of each stage
    const char *ends_group;     // a rank of the first stage and one of the last
    int32_t contexts, experts;  // how many ranks divide a micro-batch's tokens, and a layer's experts
    const char *contexts_group, *experts_group;
    const char *expert_replicas_group; // the ranks of this stage that hold the same experts
} Role;

// How the sampling routine draws, if there is one: see the op `sample`.
typedef struct {
    bool wanted;
    bool scores; // the host reads all of the head's outputs, and not the drawn token's log-probability
    double temperature, top_p, repetition_penalty;
    int64_t top_k;
} Sampling;

// What is learned, by which ranks, and whether to fuse: all that comes before the search for choices.
typedef struct {
    LIST(Quantized) quantized;
    LIST(Adapter) adapters;
    int64_t vocabulary; // with added tokens
    double beta1, beta2, eps, clip;
    LIST(OptimizerGroup) groups;
    int32_t group_of[PARAMETER_ROLES];
    bool evaluate, fuse;
    bool fp8;                // for the layers' matmuls with frozen weights
    bool few_targets;        // enough rows predict nothing to repay gathering the others early
    bool dropout;            // false switches all of it off
    int64_t examples;        // of both splits
    int64_t sampled_targets; // the most in a batch
    bool forward_only;       // nothing is trained, and there is no step
    bool merge; // nor a forward pass: the program computes the weights with the adapters merged in
    const char *merged_stack; // or only this module's, an expert at a time
    Sampling sampling;
    Role role;
} Learning;

// What decides whether a matmul reads 4-bit weights as they are stored.
typedef struct {
    int64_t rows, idle_rows; // of a usual launch; with no rows, none does
    bool always;             // even where that is slower
} CodeReading;

// How it runs. These change results by rounding at most.
typedef struct {
    int64_t capacity[PACKING_COUNTS];
    int64_t head_rows, mlp_rows;   // of a chunk
    int64_t most_staged_bytes;     // of a matmul's weights, above which it runs in halves
    Indices recomputed, offloaded; // buffers of the derived graph; the backward pass finds the others kept
    CodeReading code_reading;
    Indices keeping_inputs;  // layers that save what restore_inputs would write again
    Indices keeping_weights; // layers whose weights are dequantized once, on loading
    Indices streamed;        // layers whose weights stay on the host
    Indices sharded;         // layers whose weights are divided between
    int64_t shards;          // this many ranks, a subgroup of
    const char *shards_group;
    bool host_embeddings, host_optimizer, decode_ahead;
    bool unpacked; // what follows from the weights alone is computed on loading; forward only
    int64_t places, cache_rows,
        prefill_tokens;        // of the sampling routine; the first and last are within the capacity
    const char *merged_tensor; // the one that a program which merges is to compute
    bool gpu;
    int64_t staging_bytes, workspace_bytes;
} Choices;

// With `dumps`, each pass's result is verified and appended there. A trial is for the planner: it neither
// verifies nor places, and gives each arena its lower bound.
typedef struct {
    Bytes *dumps;
    bool trial;
} Inspection;

// The two halves of the pipeline. The first runs once; the second runs on a copy for each set of choices.
bool derive_step(Graph *graph, const Learning *learning, Inspection inspection, Error *error);
bool lower_step(Graph *graph, const Choices *choices, Inspection inspection, Error *error);
bool place_step(Graph *graph, const Choices *choices, Inspection inspection,
                Error *error); // finishes a trial

// Only a graph that a model or loss made wrongly fails a pass, through `error`.
typedef struct {
    Graph *graph;
    const Uses *uses;
    const Learning *learning; // in the first half
    const Choices *choices;   // in the second
    Error *error;
    bool failed;
    bool idle; // set by a pass that leaves `uses` true and nothing to merge, to spare the commit
} Pass;

typedef void PassFunction(Pass *pass);

// derive/
PassFunction quantize, replace_modules, load_weights, replace_rows, adapt, pack_adapters, merge_adapters,
    isolate_tensor;
PassFunction remove_dropout, add_reference, add_rewinding, add_survey, add_evaluation, drop_training;
PassFunction differentiate, add_update, scale_loss, fold_head;
// fuse/ and expand/
PassFunction fuse_gates, join_linears, fuse_addends, share_weights, fuse_ropes, restore_inputs, keep_inputs,
    narrow_saved;
PassFunction skip_rows, fuse_narrow, fuse_encoding, end_with_gates, fuse_rotation;
PassFunction expand_decoding, expand, unpack_weights, hoist_constants;
// sampling/
PassFunction widen_stream, match_weights, add_sampling, add_caches, size_sampling;
// parallel/
PassFunction divide_tokens, divide_experts, partition, add_reductions, add_exchanges, bundle_weights,
    shard_weights, overlap_reductions, queue_collectives, add_slots;
// memory/
PassFunction resize, recompute, chunk_rows, use_host_memory, rotate_in_place, reuse_inputs, add_scratch,
    decode_ahead, place, widen_scratch;
PassFunction keep_weights, fuse_dequantizing, halve_weights, batch_pads, schedule, compact;

// Whether the loss wants the reference of sampled targets, which no routine before step 1 could meet.
static inline bool reference_runs_each_step(const Graph *graph) {
    return graph->references.count && graph->references.items->count == COUNT_TARGETS;
}

// More would hide little more of the gradients' sums, and each costs a launch and its latency.
enum { GRADIENT_BUCKETS = 8 };

// By buffer, whether it depends on a trained parameter in the forward block. The caller frees the table.
bool *find_dependents(const Graph *graph);

// The gradient in its logits that a head's op has been asked to write, or NULL.
View *slope_of(Instruction *instruction);

// Whether it could run on some of the rows alone, or has none that follow a count.
bool works_by_rows(const Instruction *instruction);

// These two ops have the same fields.
static inline bool dequantizes_four_bits(const Instruction *instruction) {
    return instruction->op == OP_dequantize_nf4 || instruction->op == OP_dequantize_fp4;
}

// Whether it makes part of one matmul's weights from what loading left, and so could be done then.
bool dequantizes_for_matmul(const Graph *graph, const Instruction *instruction);

// What reading its codes adds to a matmul's time, in rows. Negative unless fuse_dequantizing would have it do
// so.
double fused_dequantizing_rows(const Graph *graph, const Instruction *instruction, CodeReading reading);

// Emits it, unless the instruction emitted last can be extended to do its work too.
void emit_coalesced(Graph *graph, Instruction instruction);
#define COALESCE(graph, name, ...)                                                                           \
    emit_coalesced(graph, (Instruction){.op = OP_##name, .name = {__VA_ARGS__}})

// One message between stages, at the site, unless there are no values. A receive fills them.
void emit_send(Graph *graph, const Views *values, const Role *role, int64_t peer);
void emit_receive(Graph *graph, const Views *values, const Role *role, int64_t peer);

// Has each of a group's members read a slice of the tensor from the files, and gather it in `whole`, one row.
void load_in_slices(Graph *graph, Instruction *load, View whole, int64_t members, const char *group);

int32_t backward_lag(const Program *program);

// Emits a copy of `original` at the site, its temporaries renamed through `copies`: a table by buffer, in
// which 0 is no copy yet. An output gets a new buffer on first sight, and an input without one is shared.
void emit_clone(Graph *graph, const Instruction *original, int32_t *copies);
void emit_without_dropout(Graph *graph, const Instruction *original, int32_t block, int32_t *copies);

// Clones the forward block into another, without dropout or metrics, and gives the copies for the caller to
// free. `schedule` drops those that nothing comes to read.
int32_t *emit_forward_values(Graph *graph, int32_t block);

#define MERGED_FILE "model.safetensors" // of the bindings that merge_adapters makes

// The buffers of a layer's large weights, wherever they lie by now. The caller frees the list.
Views layer_weights(const Graph *graph, int32_t layer);

#endif
