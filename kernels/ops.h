// The ops of ops.def as C: their enum, their arguments, and a description of each for generic code.
#ifndef QLC_KERNELS_OPS_H
#define QLC_KERNELS_OPS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { DTYPE_F32, DTYPE_BF16, DTYPE_F16, DTYPE_I32, DTYPE_U8, DTYPE_COUNT } Dtype;

static inline int64_t dtype_bytes(Dtype dtype) {
    return dtype == DTYPE_U8 ? 1 : dtype == DTYPE_BF16 || dtype == DTYPE_F16 ? 2 : 4;
}

static inline bool dtype_is_float(Dtype dtype) {
    return dtype <= DTYPE_F16;
}

extern const char *const DTYPE_NAMES[DTYPE_COUNT];

// A row-major matrix, aligned only to its element. An absent operand has no columns.
typedef struct {
    void *data;
    int64_t rows, columns;
    int64_t stride; // elements from one row to the next
    Dtype dtype;
} Tensor;

typedef struct {
    int64_t count;
    const double *values;
} Numbers;

typedef union {
    int64_t integer;
    double real;
    const char *text;
    const Numbers *numbers;
} Attribute;

typedef enum { ACTIVATION_SILU, ACTIVATION_GELU_TANH, ACTIVATION_SIGMOID, ACTIVATION_COUNT } Activation;

// How grouped_matmul finds the experts' weights.
typedef enum { STACK_FLOATS, STACK_NF4, STACK_FP4, STACK_MXFP4, STACK_FORMATS } StackFormat;

// CURVE_LOG_ODDS is ln(p / (1 - p)) at x = ln p, with 1 - p taken as at least 1e-7.
typedef enum {
    CURVE_LOG_SIGMOID,
    CURVE_LOG_ODDS,
    CURVE_RELU,
    CURVE_TANH,
    CURVE_EXP,
    CURVE_HALF_SQUARE,
    CURVE_COUNT
} CurveFunction;

// A row of attention's `segments`. A segment's keys are its ancestors' and then its own, numbered from 0.
// Its queries line up with the last of them, so query_length <= key_length. The query at number p sees
// key j when j <= p and, if window > 0, j > p - window. Segments cover all query rows and all key rows,
// in order; the forward op alone may skip key rows, which must be finite, as in a cache with room to spare.
// They are trees in depth-first order: a segment's descendants come directly after it. Only attention
// takes a length of 0.
typedef struct {
    int32_t query_start, query_length, key_start, key_length;
    int32_t parent; // a row of `segments`, or -1
} Segment;

enum {
    SEGMENT_COLUMNS = 5,
    MAX_OPERANDS = 21,
    MAX_ATTRIBUTES = 8,
    MAX_DROPOUT_SITES = 3,
    MAX_HEAD_SIZE = 512,  // and a multiple of 8
    MAX_STATE_SIZE = 128, // of the delta rule's keys and values; likewise
    MAX_TAPS = 4,
};

typedef enum {
#define OP(name, ...) OP_##name,
#define RUNTIME_OP OP
#include "kernels/ops.def"
#undef OP
#undef RUNTIME_OP
    OP_COUNT
} Op;

// matmul_args, rmsnorm_args and so on.
#define OPERAND_TYPE Tensor
#define FIELDS_NAME(op) op##_args
#include "kernels/fields.h"

typedef union {
    Tensor operands[MAX_OPERANDS];
#define OP(name, ...) name##_args name;
#define RUNTIME_OP OP
#include "kernels/ops.def"
#undef OP
#undef RUNTIME_OP
} Arguments;

// The launch whose gradients `op` computes.
static inline attention_args attention_forward_of(const attention_backward_args *op) {
    attention_args forward = {op->q,      op->k,    op->v,       op->segments,  op->out,
                              op->lse,    op->keys, op->scratch, op->head_size, op->scale,
                              op->window, op->cap,  op->rate,    op->site};
    return forward;
}

static inline convolution_args convolution_forward_of(const convolution_backward_args *op) {
    convolution_args forward = {op->x,    op->weight, op->segments, op->dy, {NULL, 0, 0, 0, DTYPE_F32},
                                op->silu, 0};
    return forward;
}

static inline delta_rule_args delta_rule_forward_of(const delta_rule_backward_args *op) {
    delta_rule_args forward = {op->qkv,
                               op->a,
                               op->b,
                               op->log_rates,
                               op->biases,
                               op->segments,
                               op->dout,
                               {NULL, 0, 0, 0, DTYPE_F32},
                               op->scratch,
                               op->key_size,
                               op->scale,
                               op->eps,
                               0};
    return forward;
}

static inline rmsnorm_args rmsnorm_forward_of(const rmsnorm_backward_args *op) {
    rmsnorm_args forward = {op->x, op->weight, op->out, op->shift, op->eps, op->centered, op->plus_one};
    return forward;
}

// The launch that would dequantize the same matrix. Its `out` is only a shape.
static inline dequantize_nf4_args nf4_source_of(const nf4_to_fp8_args *op) {
    int64_t rows = op->transpose ? op->out.columns : op->out.rows;
    int64_t columns = op->transpose ? op->out.rows : op->out.columns;
    dequantize_nf4_args source = {
        op->codes, op->scales, op->group_scales, op->offset, {NULL, rows, columns, columns, DTYPE_F32}, 0};
    return source;
}

typedef struct {
    const char *name;
    bool read, written, optional, scratch;
    const char *over; // the input whose place this output may take, or NULL
} OperandInfo;

typedef enum { ATTRIBUTE_INT, ATTRIBUTE_REAL, ATTRIBUTE_TEXT, ATTRIBUTE_NUMBERS } AttributeKind;

typedef struct {
    const char *name;
    AttributeKind kind;
} AttributeInfo;

typedef enum {
    // Of the operands whose rows follow a count, each row of a result depends only on that row of the inputs.
    // Any other operand is shared by all rows, or is a total that they add into.
    BY_ROWS = 1,
    WIDEST = 2,         // its operands are where a layer, or the head, is widest
    STAGES_WEIGHTS = 4, // it writes a matmul's weights from their stored form, and reads no activation
    GRAPH_ONLY = 8,     // no plan holds it, and op_named does not find it
    CPU_SCRATCH = 16,   // the CPU's kernel needs its scratch too
    ROUTED = 32,        // it works on rows that are sorted by expert, which are never run in chunks
    SWEEPS = 64,        // it holds narrow matmuls, whose sums a GPU adds up in a second launch
} OpTrait;

typedef struct {
    const char *name, *meaning;
    bool has_kernel;
    int operand_count, attribute_count;
    OperandInfo operands[MAX_OPERANDS + 1];
    AttributeInfo attributes[MAX_ATTRIBUTES + 1];
    unsigned traits;
} OpInfo;

extern const OpInfo OPS[OP_COUNT];

static inline bool op_is(Op op, OpTrait trait) {
    return OPS[op].traits & trait;
}

Op op_named(const char *name);                    // OP_COUNT if there is none
int op_operand_named(Op op, const char *name);    // -1 if there is none
int op_attribute_named(Op op, const char *name);  // -1 if there is none
Attribute *op_attributes(Op op, Arguments *args); // in the order of OPS[op].attributes

// Checks types, shapes, attributes and the least scratch, never data. Gives the broken rule, or NULL.
const char *op_check(Op op, const Arguments *args);

// The scratch below which a kernel cannot run, and above which a GPU's gains nothing.
// Neither shrinks when an operand gains rows. Scratch is u8 [1, n], aligned to 256 bytes.
typedef struct {
    int64_t least_bytes, useful_bytes;
} ScratchNeed;

ScratchNeed op_scratch(Op op, const Arguments *args);

#ifdef __cplusplus
}
#endif
#endif
