// FP8 (E4M3: three fraction bits, at most 448, no infinity), one value at a time, shared by the CPU and GPU
// kernels so that both give the same bits.
//
// A row's scale is a power of two. It moves no value between two codes unless that value is subnormal, so a
// weight is the same whether it is scaled by rows or by columns, alone or in a block.
//
// A split value is the sum of a high and a low code, which together have bf16's eight significant bits. Each
// factor of a matmul repeats them in four columns, so that the result holds all four partial products.
#ifndef QLC_KERNELS_FP8_H
#define QLC_KERNELS_FP8_H

#include <math.h>
#include <string.h>

#include "kernels/random.h"

enum { FP8_SPLIT_COLUMNS = 4, FP8_BLOCK = 256, FP8_SIGN = 0x80, FP8_NAN = 0x7F };

typedef enum { FP8_LEFT, FP8_RIGHT } Fp8Factor;

PORTABLE uint32_t fp8_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

PORTABLE float fp8_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Brings the largest magnitude to at least 128 and under 256. It is finite for zeros and for infinity.
PORTABLE float fp8_scale(float largest) {
    uint32_t exponent = fp8_float_bits(largest > 0x1p-100f ? largest : 0x1p-100f) >> 23;
    return fp8_bits_float((exponent - 7) << 23);
}

// 1 / scale, for a scale that fp8_scale gave.
PORTABLE float fp8_normalizer(float scale) {
    return fp8_bits_float((254u << 23) - fp8_float_bits(scale));
}

// To the nearest code, ties to even, and no further than 448.
PORTABLE uint8_t fp8_encode(float value) {
    float magnitude = fabsf(value) < 448 ? fabsf(value) : 448;
    uint32_t bits = fp8_float_bits(magnitude), sign = fp8_float_bits(value) >> 24 & FP8_SIGN;
    uint32_t normal = (bits - ((127u - 7) << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20;
    // The floats just above 2^14 are spaced like the subnormals, so the addition does the rounding.
    uint32_t subnormal = fp8_float_bits(magnitude + 0x1p14f) - fp8_float_bits(0x1p14f);
    return (uint8_t)(isnan(value) ? (uint32_t)FP8_NAN : sign | (magnitude < 0x1p-6f ? subnormal : normal));
}

PORTABLE float fp8_decode(uint8_t code) {
    int32_t magnitude = code & ~FP8_SIGN;
    float normal = fp8_bits_float((magnitude << 20) + ((127 - 7) << 23));
    float size = magnitude == FP8_NAN ? NAN : magnitude < 8 ? (float)magnitude * 0x1p-9f : normal;
    return code & FP8_SIGN ? -size : size;
}

// High, low, high, low in the left factor; high, high, low, low in the right one.
PORTABLE void fp8_split(float value, Fp8Factor factor, uint8_t *codes) {
    uint8_t high = fp8_encode(value), low = fp8_encode(value - fp8_decode(high));
    codes[0] = high;
    codes[1] = factor == FP8_LEFT ? low : high;
    codes[2] = factor == FP8_LEFT ? high : low;
    codes[3] = low;
}

#endif
