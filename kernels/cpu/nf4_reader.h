// Dequantizes spans of an NF4 or FP4 matrix to fp32.
#ifndef QLC_KERNELS_CPU_NF4_READER_H
#define QLC_KERNELS_CPU_NF4_READER_H

#include "kernels/cpu/span.h"
#include "kernels/nf4.h"

// Two levels, so that one load dequantizes a byte.
typedef float LevelPair __attribute__((vector_size(2 * sizeof(float)), aligned(sizeof(float)), may_alias));

typedef struct {
    const dequantize_nf4_args *args; // of whose `out` only the shape and type count
    LevelPair pairs[256];
} Nf4Reader;

void nf4_reader_init(Nf4Reader *reader, const dequantize_nf4_args *args, Levels levels);
void nf4_read_span(const Nf4Reader *reader, Span span, float *out);

#endif
