// decode_linear on tensor cores: `prepare` makes y and narrow, `multiply` streams the
// weights past them, and `finish` adds up the splits of y's columns, if there are several.
//
// A lane reads a word of codes, which is 8 of each 32 columns, where the tensor cores would give it every
// fourth pair. So `prepare` leaves y with the pairs of each 32 columns transposed, as a 4 x 4 matrix.
#ifndef QLC_KERNELS_CUDA_GENERATION_LINEAR_CUH
#define QLC_KERNELS_CUDA_GENERATION_LINEAR_CUH

#include "kernels/cuda/generation/overlap.cuh"
#include "kernels/cuda/nf4.cuh"
#include "kernels/generation/linear.h"

namespace generation {

// Narrow passes between them as f32 [slices, rows, ranks].
int slices_of(const decode_linear_args &op, const Launch &launch);
const char *prepare(const decode_linear_args &op, const Launch &launch);
const char *multiply(const decode_linear_args &op, const Launch &launch);

// A part's codes, with a row for each row of weights.
inline Tensor codes_of(const decode_linear_args &op, int index) {
    dequantize_nf4_args part = linear_part(&op, index);
    return {part.codes.data, part.out.rows, part.out.columns / 2, part.out.columns / 2, DTYPE_U8};
}

} // namespace generation

#endif
