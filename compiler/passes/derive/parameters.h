// How passes load, read and add parameters.
#ifndef QLC_DERIVE_PARAMETERS_H
#define QLC_DERIVE_PARAMETERS_H

#include "compiler/passes/passes.h"

// Loads one of the model's own. `out` gets its values, unless it stays quantized.
void emit_loading(Graph *graph, const Parameter *weight, View out);

// Loads a stack a few experts at a time, with the values that loading it whole gives.
typedef struct {
    const Parameter *stack;
    int32_t step;   // experts
    Storage shared; // the scales, if double quantization makes them depend on all the experts
} StackReader;

StackReader stack_reader_open(Graph *graph, const Parameter *stack);
View stack_reader_emit(Graph *graph, const StackReader *reader, int32_t first_expert);

// Each gives its values in the compute type, however it is kept. The second copies them only if it must.
void stage_parameter(Graph *graph, const Parameter *parameter, View out);
View emit_dense(Graph *graph, const Parameter *parameter);

// Moves the site to the end of the load block, in its region and module, and gives the old one.
Site enter_load(Graph *graph);

typedef struct {
    ParameterRole role;
    const char *path, *suffix; // PEFT's key is base_model.model.PATH SUFFIX
    View exact, padded;        // shapes; the padding is zeros, whose gradients are too
    bool fixed;                // saved with its adapter, but never trained
    bool in_pieces;            // of a saved adapter, so that the caller loads it
} AdapterTensor;

const AdapterTarget *adapter_target(const Adapter *adapter, const char *module); // or NULL
const char *adapter_key(Graph *graph, const AdapterTensor *tensor);

// Gives the new parameter, loaded at the site if the adapter is a saved one. Any other starts as zeros.
int32_t adapter_store(Graph *graph, const Adapter *adapter, const AdapterTensor *tensor);

// Fills the A or B of an adapter of experts, as PEFT fuses it, from a folder that has keys for each expert.
void load_adapter_pieces(Graph *graph, const Adapter *adapter, const AdapterTarget *target,
                         ParameterRole role, View out);

// From PEFT's fused B, a stack in the compute type.
View emit_b_by_expert(Graph *graph, View b, int64_t experts);

// Names a persistent buffer and fills it with zeros, unless it is absent.
void emit_cleared(Graph *graph, View flat, const char *name);

View emit_linear(Graph *graph, int32_t index, View x, View addend);

// The forward block's instruction that gives the logits, or NULL.
Instruction *find_head(const Graph *graph);

#endif
