// Arithmetic on one float, written without calls or branches so that loops over it vectorize.
#ifndef QLC_KERNELS_CPU_SCALAR_H
#define QLC_KERNELS_CPU_SCALAR_H

#include <math.h>
#include <stdint.h>

typedef union {
    float value;
    uint32_t bits;
} FloatBits;

static inline uint32_t bits_of(float value) {
    return (FloatBits){.value = value}.bits;
}

static inline float float_of(uint32_t bits) {
    return (FloatBits){.bits = bits}.value;
}

static inline float bf16_widen(uint16_t half) {
    return float_of((uint32_t)half << 16);
}

// Both narrowings round to nearest, ties to even, and keep a NaN a NaN.
static inline uint16_t bf16_narrow(float value) {
    uint32_t bits = bits_of(value);
    return isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline float f16_widen(uint16_t half) {
    uint32_t magnitude = half & 0x7FFFu, sign = (half & 0x8000u) << 16;
    uint32_t rebias = (magnitude >= 0x7C00 ? 255u - 31 : 127u - 15) << 23;
    uint32_t subnormal = bits_of((float)(int32_t)magnitude * 0x1p-24f);
    return float_of(sign | (magnitude < 0x400 ? subnormal : (magnitude << 13) + rebias));
}

static inline uint16_t f16_narrow(float value) {
    float magnitude = fabsf(value);
    uint32_t bits = bits_of(magnitude), sign = bits_of(value) >> 16 & 0x8000;
    uint32_t normal = (bits - ((127u - 15) << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    // The floats just above 0.5 are spaced like f16's subnormals, so the addition does the rounding.
    uint32_t subnormal = bits_of(magnitude + 0.5f) - bits_of(0.5f);
    uint32_t finite = magnitude < 0x1p-14f ? subnormal : normal;
    return sign | (isnan(value) ? 0x7FFF : magnitude >= 0x1p16f ? 0x7C00 : finite);
}

// exp(x) for x below 88, as 2^n exp(r) with |r| <= ln(2) / 2. It gives 0 below 1e-30, so that what is
// computed from it stays clear of subnormals, which some CPUs take a hundred times longer over.
static inline float exp_flushed(float x) {
    const float rounder = 0x1.8p23f; // adding it leaves the nearest integer in the low bits
    const float ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f; // n * ln2_high is exact
    float shifted = x * (float)M_LOG2E + rounder, n = shifted - rounder;
    float r = x - n * ln2_high - n * ln2_low;
    float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    float series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * tail)));
    float power = float_of((bits_of(shifted) + 127) << 23);
    return x < -69 ? 0 : series * power;
}

#endif
