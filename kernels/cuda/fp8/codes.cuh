// Makes words of FP8 codes, with the instruction for it where the card has one.
#ifndef QLC_KERNELS_CUDA_FP8_CODES_CUH
#define QLC_KERNELS_CUDA_FP8_CODES_CUH

#include "kernels/cuda/grid.cuh"
#include "kernels/fp8.h"

// The codes of value(first) to value(first + 3), in the order of memory.
template <class Value> DEVICE uint32_t fp8_word(int first, Value value) {
    uint32_t word = 0;
#if __CUDA_ARCH__ >= 890
    asm("{\n"
        ".reg .b16 low, high;\n"
        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
        "mov.b32 %0, {low, high};\n"
        "}"
        : "=r"(word)
        : "f"(value(first)), "f"(value(first + 1)), "f"(value(first + 2)), "f"(value(first + 3)));
#else
    UNROLLED for (int i = 0; i < 4; i++) word |= (uint32_t)fp8_encode(value(first + i)) << 8 * i;
#endif
    return word;
}

DEVICE uint2 fp8_pack(const Pack<bf16> &pack, float normalizer) {
    auto value = [&](int i) { return pack[i] * normalizer; };
    return {fp8_word(0, value), fp8_word(4, value)};
}

// Four codes, each times a power of two that is at most 1.
DEVICE uint32_t fp8_scaled_word(uint32_t word, float factor) {
    float values[4];
#if __CUDA_ARCH__ >= 890
    UNROLLED for (int i = 0; i < 4; i += 2) {
        uint32_t halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((uint16_t)(word >> 8 * i)));
        Pack<f16> pair = {{halves}};
        values[i] = pair[0], values[i + 1] = pair[1];
    }
#else
    UNROLLED for (int i = 0; i < 4; i++) values[i] = fp8_decode((uint8_t)(word >> 8 * i));
#endif
    return fp8_word(0, [&](int i) { return values[i] * factor; });
}

// Encodes the pack at `column`, or what lies of it before the column `end`.
DEVICE void store_fp8(const View<uint8_t> &codes, int64_t row, int64_t column, int64_t end,
                      const Pack<bf16> &pack, float normalizer) {
    uint2 words = fp8_pack(pack, normalizer);
    uint8_t *target = &codes.at(row, column);
    if ((uintptr_t)target % PACK == 0 && column + PACK <= end) {
        *(uint2 *)target = words;
        return;
    }
    uint64_t bytes = (uint64_t)words.y << 32 | words.x;
#pragma unroll 1
    for (int i = 0; i < PACK && column + i < end; i++)
        target[i] = (uint8_t)(bytes >> 8 * i);
}

// The largest magnitude in some packs. It never widens them: those floats would stay in registers until the
// packs are encoded, and spill.
class Largest {
  public:
    DEVICE void include(const Pack<bf16> &pack) {
        UNROLLED for (uint32_t word : pack.words) {
            __nv_bfloat162_raw raw;
            memcpy(&raw, &word, sizeof raw);
            pair = __hmax2(pair, __habs2(raw));
        }
    }

    DEVICE float value() const {
        return fmaxf(__low2float(pair), __high2float(pair));
    }

  private:
    __nv_bfloat162 pair = {};
};

#endif
