// NF4, FP4 and their double-quantized scales, one value at a time, shared by the CPU and GPU kernels so that
// both give the same bits. The tables are bitsandbytes', to the last bit of each float.
//
// A block's scale is its largest magnitude. The even element of a pair is the high nibble of its byte, and an
// odd count ends in the code of 0. A group of scales, less the offset, is quantized like a block of weights.
#ifndef QLC_KERNELS_NF4_H
#define QLC_KERNELS_NF4_H

#include "kernels/random.h"

enum {
    NF4_BLOCK = 64,
    NF4_GROUP = 256,
    NF4_LEVELS = 16,
    NF4_ZERO_CODE = 7,
    FP4_SIGN = 8,
    SCALE_ZERO_CODE = 127
};

typedef enum { LEVELS_NF4, LEVELS_FP4 } Levels;

PORTABLE float nf4_level(int code) {
    static const float levels[NF4_LEVELS] = {-1.0f,
                                             -0.6961928009986877f,
                                             -0.5250730514526367f,
                                             -0.39491748809814453f,
                                             -0.28444138169288635f,
                                             -0.18477343022823334f,
                                             -0.09105003625154495f,
                                             0.0f,
                                             0.07958029955625534f,
                                             0.16093020141124725f,
                                             0.24611230194568634f,
                                             0.33791524171829224f,
                                             0.44070982933044434f,
                                             0.5626170039176941f,
                                             0.7229568362236023f,
                                             1.0f};
    return levels[code];
}

// Not the E2M1 of the OCP formats: the smallest step is an eighth of that one's, and the order differs.
PORTABLE float fp4_level(int code) {
    static const float magnitudes[FP4_SIGN] = {0,         0.0625f / 12, 8.0f / 12, 1,
                                               4.0f / 12, 6.0f / 12,    2.0f / 12, 3.0f / 12};
    return code < FP4_SIGN ? magnitudes[code] : -magnitudes[code - FP4_SIGN];
}

PORTABLE float four_bit_level(Levels levels, int code) {
    return levels == LEVELS_FP4 ? fp4_level(code) : nf4_level(code);
}

// The signed 8-bit map ascends, and mirrors about SCALE_ZERO_CODE except that it has 1 and lacks -1.
PORTABLE float scale_level(int code) {
    static const float magnitudes[256 - SCALE_ZERO_CODE] = {
        0.0f,         5.5000004e-7f, 3.2500002e-6f, 7.75e-6f,      2.1249998e-5f, 4.375e-5f,    6.625e-5f,
        8.875e-5f,    1.5625001e-4f, 2.6875004e-4f, 3.8125002e-4f, 4.9375003e-4f, 6.062501e-4f, 7.1875006e-4f,
        8.3125e-4f,   9.437501e-4f,  0.0012812499f, 0.00184375f,   0.00240625f,   0.00296875f,  0.0035312497f,
        0.00409375f,  0.0046562497f, 0.0052187503f, 0.00578125f,   0.00634375f,   0.00690625f,  0.00746875f,
        0.00803125f,  0.00859375f,   0.009156249f,  0.00971875f,   0.01140625f,   0.01421875f,  0.01703125f,
        0.019843752f, 0.02265625f,   0.02546875f,   0.028281251f,  0.03109375f,   0.03390625f,  0.036718752f,
        0.03953125f,  0.042343747f,  0.04515625f,   0.04796875f,   0.05078125f,   0.05359375f,  0.05640625f,
        0.059218753f, 0.06203125f,   0.06484375f,   0.067656256f,  0.070468746f,  0.07328125f,  0.07609375f,
        0.07890625f,  0.08171876f,   0.08453125f,   0.08734375f,   0.09015625f,   0.092968754f, 0.09578126f,
        0.09859375f,  0.107031256f,  0.12109375f,   0.13515624f,   0.14921875f,   0.16328125f,  0.17734376f,
        0.19140625f,  0.20546874f,   0.21953125f,   0.23359375f,   0.24765624f,   0.26171875f,  0.27578127f,
        0.28984374f,  0.30390626f,   0.31796873f,   0.33203125f,   0.34609374f,   0.36015624f,  0.37421876f,
        0.38828123f,  0.40234375f,   0.41640624f,   0.43046874f,   0.44453126f,   0.45859373f,  0.47265625f,
        0.4867187f,   0.50078124f,   0.5148437f,    0.5289062f,    0.54296875f,   0.5570313f,   0.5710938f,
        0.58515626f,  0.5992187f,    0.61328125f,   0.6273438f,    0.6414063f,    0.65546876f,  0.6695312f,
        0.68359375f,  0.6976563f,    0.7117188f,    0.72578126f,   0.7398437f,    0.75390625f,  0.7679688f,
        0.78203124f,  0.79609376f,   0.8101562f,    0.82421875f,   0.8382813f,    0.85234374f,  0.86640626f,
        0.8804687f,   0.89453125f,   0.9085938f,    0.92265624f,   0.93671876f,   0.9507812f,   0.96484375f,
        0.9789063f,   0.99296874f,   1.0f};
    return code < SCALE_ZERO_CODE ? -magnitudes[SCALE_ZERO_CODE - code] : magnitudes[code - SCALE_ZERO_CODE];
}

// What the values of a block or group are multiplied by before encoding. It is finite for a block of zeros.
PORTABLE float nf4_normalizer(float largest_magnitude) {
    return 1.0f / (largest_magnitude > 1e-38f ? largest_magnitude : 1e-38f);
}

// The nearest level to value * normalizer; a tie goes down.
PORTABLE int nf4_encode(float value, float normalizer) {
    float unit = value * normalizer;
    int code = 0;
#ifndef __CUDACC__ // nvcc unrolls this unasked
#pragma GCC unroll 16
#endif
    for (int i = 1; i < NF4_LEVELS; i++)
        code += unit > (nf4_level(i - 1) + nf4_level(i)) * 0.5f;
    return code;
}

// A sign, and the nearest magnitude; a tie goes toward zero.
PORTABLE int fp4_encode(float value, float normalizer) {
    static const int ascending[FP4_SIGN] = {0, 1, 6, 7, 4, 5, 2, 3};
    float unit = value * normalizer, size = unit < 0 ? -unit : unit;
    int rank = 0;
    for (int i = 1; i < FP4_SIGN; i++)
        rank += size > (fp4_level(ascending[i - 1]) + fp4_level(ascending[i])) * 0.5f;
    return ascending[rank] + (unit < 0 ? FP4_SIGN : 0);
}

// NF4's rule for an ascending map of 256 levels.
PORTABLE int nearest_code(float level(int), float unit) {
    int code = 0;
    for (int step = 128; step > 0; step /= 2)
        if (unit > (level(code + step - 1) + level(code + step)) * 0.5f)
            code += step;
    return code;
}

// `centered` is a scale less the offset.
PORTABLE int scale_encode(float centered, float normalizer) {
    return nearest_code(scale_level, centered * normalizer);
}

// Rounds twice, as bitsandbytes does: a fused multiply-add would change the last bit.
PORTABLE float scale_from_level(float level, float group_scale, float offset) {
#ifdef __CUDA_ARCH__
    return __fadd_rn(__fmul_rn(level, group_scale), offset);
#else
    float centered = level * group_scale;
    return centered + offset;
#endif
}

PORTABLE float scale_decode(int code, float group_scale, float offset) {
    return scale_from_level(scale_level(code), group_scale, offset);
}

#endif
