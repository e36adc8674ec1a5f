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

// Byte i of the result is the byte of a and b that nibble i of `selector` names, from 0 to 7.
DEVICE uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selector));
    return result;
}

// The 16 scaled levels are rounded once, and looked up in registers, a byte of four weights at a time: shared
// memory has no bandwidth to spare.
template <class T> struct ScaledLevels {
    uint32_t lows[4], highs[4];

    DEVICE ScaledLevels(const float (&levels)[NF4_LEVELS], float scale) {
        UNROLLED for (int half = 0; half < 2; half++) {
            auto table = Pack<T>::rounded(floats_of([&](int i) { return levels[PACK * half + i] * scale; }));
            UNROLLED for (int i = 0; i < 2; i++) {
                lows[2 * half + i] = permute(table.words[2 * i], table.words[2 * i + 1], 0x6420);
                highs[2 * half + i] = permute(table.words[2 * i], table.words[2 * i + 1], 0x7531);
            }
        }
    }

    DEVICE uint4 look_up(uint32_t codes, bool low_first) const {
        uint32_t within = codes & 0x77777777, between, pairs[4];
        asm("lop3.b32 %0, %1, 0x44444444, 0x32103210, 0xEA;" : "=r"(between) : "r"(codes >> 1)); // a & b | c
        UNROLLED for (int half = 0; half < 2; half++, within >>= 16, between >>= 16) {
            auto pick = [&](const uint32_t(&bytes)[4]) {
                return permute(permute(bytes[0], bytes[1], within), permute(bytes[2], bytes[3], within),
                               between);
            };
            uint32_t low = pick(lows), high = pick(highs);
            pairs[2 * half] = permute(low, high, low_first ? 0x5140 : 0x4051);
            pairs[2 * half + 1] = permute(low, high, low_first ? 0x7362 : 0x6273);
        }
        return {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
};

#endif
