// An NF4 or FP4 matrix as kernels read it. Weights are numbered through the flattened matrix.
#ifndef QLC_KERNELS_CUDA_NF4_CUH
#define QLC_KERNELS_CUDA_NF4_CUH

#include "kernels/cuda/values.cuh"
#include "kernels/nf4.h"

// Where weight i of a pack lies in its little-endian word of codes.
DEVICE int code_shift(int i) {
    return (i ^ 1) * 4;
}

struct Quantized {
    const uint8_t *codes;
    const void *scales;
    const float *group_scales, *offset; // null unless double-quantized
    Levels levels;
    Dtype factors; // what levels and scales are rounded to

    Quantized(const dequantize_nf4_args &op, Levels levels)
        : codes((const uint8_t *)op.codes.data), scales(op.scales.data),
          group_scales(op.scales.dtype == DTYPE_U8 ? (const float *)op.group_scales.data : nullptr),
          offset((const float *)op.offset.data), levels(levels),
          factors(op.round_factors ? op.out.dtype : DTYPE_F32) {}

    DEVICE float rounded(float x) const {
        return factors == DTYPE_F32 ? x : factors == DTYPE_BF16 ? (float)(bf16)x : (float)(f16)x;
    }

    template <bool DOUBLE> DEVICE float scale(uint64_t weight) const {
        uint64_t block = weight / NF4_BLOCK;
        if (!DOUBLE)
            return __ldg((const float *)scales + block);
        return scale_decode(__ldg((const uint8_t *)scales + block), __ldg(group_scales + block / NF4_GROUP),
                            __ldg(offset));
    }

    // For shapes that the fast kernels cannot take.
    DEVICE float value(int64_t weight) const {
        int code = (codes[weight / 2] >> code_shift(weight % 2)) % NF4_LEVELS;
        return rounded(four_bit_level(levels, code)) *
               rounded(group_scales ? scale<true>(weight) : scale<false>(weight));
    }
};

#endif
