// The cases that every backend's kernels are tried on.
#ifndef QLC_TESTS_TWINS_CASES_H
#define QLC_TESTS_TWINS_CASES_H

#include "kernels/ops.h"
#include "runtime/base/memory.h"

typedef enum {
    PACKED,         // aligned, with no gaps between rows
    PADDED,         // gaps between rows, each of which is aligned to 64 bytes
    RAGGED,         // odd strides, starting one element past alignment
    ONE_RAGGED,     // one operand ragged and the rest packed
    FIRST_REPEATED, // the first float input has stride 0
    LAST_REPEATED,
    PLACEMENT_COUNT,
} Placement;

typedef struct Case {
    Op op;
    Arguments args; // shapes, types and attributes; placing the case gives the strides and data
    Placement placement;
    bool in_place;   // every output that may take an input's place does
    bool gapless;    // the op accepts only strides equal to the columns
    bool gpu_only;   // slow, and reaches no CPU code that other cases miss
    unsigned beside; // bit i: operand i is the next columns of the buffer that holds operand i - 1
    int number;      // among the op's cases; seeds the inputs
    // Inputs start as random bits or, if float, bell-shaped with variance 1. This changes those that may not.
    void (*prepare)(const struct Case *, const Arguments *placed);
    const void *detail; // for prepare
} Case;

typedef LIST(Case) Cases;

Cases cases_of(Op op);
void cases_add(Cases *cases, Case added);
void cases_add_varied(Cases *cases, Case added); // in the next of the placements, which take turns
void cases_add_attention(Cases *cases, Op op);

// Shapes the parts of parts.h, of which a list of MAX_PARTS gives the rows or 0. Gives the rows of all.
int64_t cases_set_parts(Arguments *args, const int64_t *rows, int64_t columns, bool double_quantized);

// Each of these adds none for an op of another subject.
void cases_add_elementwise(Cases *cases, Op op);
void cases_add_rows(Cases *cases, Op op);
void cases_add_quantized(Cases *cases, Op op);
void cases_add_matmuls(Cases *cases, Op op);
void cases_add_dense(Cases *cases, Op op);
void cases_add_norms(Cases *cases, Op op);
void cases_add_head(Cases *cases, Op op);
void cases_add_optimizer(Cases *cases, Op op);
void cases_add_narrow(Cases *cases, Op op);
void cases_add_fp8(Cases *cases, Op op);
void cases_add_generation(Cases *cases, Op op);
void cases_add_recurrent(Cases *cases, Op op);
void cases_add_experts(Cases *cases, Op op);

static inline Tensor shaped(Dtype dtype, int64_t rows, int64_t columns) {
    return (Tensor){NULL, rows, columns, columns, dtype};
}

#endif
