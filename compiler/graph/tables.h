// What the builder knows about a model, kept beside its instructions so that no pass has to guess it.
// Entry 0 of the parameters stands for none.
#ifndef QLC_GRAPH_TABLES_H
#define QLC_GRAPH_TABLES_H

#include "runtime/format/program.h"

typedef LIST(int32_t) Indices;
typedef LIST(View) Views;

// In the order in which trained parameters lie in memory.
typedef enum {
    PARAMETER_LORA_A,
    PARAMETER_LORA_B,
    PARAMETER_MAGNITUDE,
    PARAMETER_NORM,
    PARAMETER_HEAD,
    PARAMETER_EMBEDDING,
    PARAMETER_LINEAR,
    PARAMETER_BIAS,
    PARAMETER_OTHER,
    PARAMETER_ROLES
} ParameterRole;

extern const char *const PARAMETER_ROLE_NAMES[PARAMETER_ROLES + 1]; // the last is NULL

// Where its first values come from.
typedef enum {
    ORIGIN_FILES,
    ORIGIN_TRANSPOSED, // the model's files hold its transpose, or each expert's
    ORIGIN_NORMAL,     // seeded, with `number` as the deviation
    ORIGIN_CONSTANT,   // `number`
    ORIGIN_NEW,        // as ORIGIN_NORMAL, but by the recipe's seed, since training starts from it
    ORIGIN_PASS,       // the pass that made it emits them
    ORIGIN_REPLACED,   // another has taken its place, or none is needed
} Origin;

typedef enum { FORMAT_NF4, FORMAT_FP4, FORMAT_INT8, FORMAT_FP8, FORMAT_MXFP4, FORMAT_KINDS } QuantFormat;

typedef struct {
    QuantFormat format;
    int64_t block_rows, block_columns; // that share one of FP8's scales; 0 if all do
    bool double_quant;
    bool stored;           // the model's files hold it so already
    bool dequantized_once; // as it is loaded, and not before each matmul
} Quantization;

enum { QUANTIZED_PARTS = 4 };

typedef union {
    struct {
        View codes, scales;
        View group_scales, offset; // absent without double quantization
    };
    View parts[QUANTIZED_PARTS];
} Storage;

enum { MAX_PIECES = 2 };

// The tensors that files hold a matrix as. If they are named with a `*`, that stands for each expert's number
// in turn, and they divide its rows equally.
typedef struct {
    const char *names[MAX_PIECES];
    int32_t count;
} Pieces;

// One of the models in a graph.
typedef struct {
    const char *source; // of its loads
    const char *prefix; // that its modules' and parameters' names have in the graph, but not in its files
    Dtype stored;       // of weights on their way to being quantized
} Checkpoint;

typedef struct {
    const char *name, *module;
    ParameterRole role;
    int32_t region; // that declared it
    Checkpoint checkpoint;
    Origin origin;
    double number;
    View value;      // persistent, and perhaps padded with zeros; only a shape if `storage` has codes
    View exact;      // the shape that files hold
    int32_t experts; // of a stack, which has a block of rows for each; otherwise 0
    Pieces pieces;   // none if the files know it by its own name
    int32_t first_expert, stored_experts; // if it stands for only some of a stack's
    bool quantized;
    Quantization quantization;
    Storage storage;
    bool edited;         // on loading, after its origin has given it
    bool trained;        // then `value` is f32
    bool shared;         // with another stage of a pipeline
    int64_t run;         // of an adapter of experts that ranks divide: as in its Binding
    int64_t state_bytes; // of its gradient and its optimizer's moments
} Parameter;

// The columns of a linear layer's result that one module gives.
typedef struct {
    const char *module;
    int32_t weight, bias; // parameters; without a weight it is the adapters' sum alone
    int64_t first, outputs;
} Projection;

// scale * B A, for one projection.
typedef struct {
    int32_t a, b; // parameters
    int32_t projection;
    double scale, dropout;
    int64_t site; // of its dropout
} LowRank;

typedef struct {
    LIST(Projection) projections;
    LIST(LowRank) adapters;
} Linear;

typedef enum {
    REGION_STEP, // what serves the step as a whole: feeds, messages, metrics and the update
    REGION_INPUT,
    REGION_LAYER,
    REGION_OUTPUT, // between the last layer and the head
    REGION_HEAD,
    REGION_LOSS,
    REGION_KINDS
} RegionKind;

enum { STEP_REGION = 0 }; // the others follow in the order of the forward pass

// A stretch of the forward pass, with its copies in other blocks, its gradient, and the loading of its
// parameters. Each view spans the columns of one buffer that are read.
typedef struct {
    RegionKind kind;
    int32_t layer;
    Indices parameters; // that it reads, or declares though nothing reads them
    Views inputs;       // that it reads from earlier regions
    Views outputs;      // that later regions read from it
    Views saved;        // that it writes and the backward pass reads, in the order written
    Views weights;      // large, frozen and its alone, so they could be kept off the device
} Region;

// A forward result that an instruction of the backward pass can write again.
typedef struct {
    View original, again;
} Restored;

static inline bool indices_hold(const Indices *indices, int32_t wanted) {
    FOR_EACH (index, *indices)
        if (*index == wanted)
            return true;
    return false;
}

// The one that is in the same buffer, or NULL.
static inline View *views_find(const Views *views, View wanted) {
    FOR_EACH (view, *views)
        if (view->buffer == wanted.buffer)
            return view;
    return NULL;
}

#endif
