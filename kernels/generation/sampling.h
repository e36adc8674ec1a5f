// The rules of `sample`, one logit at a time, shared by the CPU and GPU kernels.
//
// A draw is the token whose score plus Gumbel noise is largest. That needs no order among the tokens, and
// an error in the logits changes it only if two such sums are that close.
#ifndef QLC_KERNELS_GENERATION_SAMPLING_H
#define QLC_KERNELS_GENERATION_SAMPLING_H

#include <float.h>
#include <math.h>
#include <string.h>

#include "kernels/generation/runs.h"

enum { DRAW_TOKENS = 4, DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS };

// With a history, scratch has a bit for each logit: whether the sequence has that token.
PORTABLE int64_t seen_words(const sample_args *op) {
    return op->history.columns ? (op->logits.columns + 31) / 32 : 0;
}

PORTABLE float adjusted_logit(float logit, float cap, bool seen, float penalty) {
    float capped = cap > 0 ? cap * tanhf(logit / cap) : logit;
    return !seen ? capped : capped < 0 ? capped * penalty : capped / penalty;
}

// A score is this times the adjusted logit less the largest.
PORTABLE float inverse_temperature(const sample_args *op) {
    return op->temperature > 0 ? 1 / fmaxf((float)op->temperature, FLT_MIN) : 1;
}

// Ascends as the floats do, so that a threshold can be found a digit at a time.
PORTABLE uint32_t order_of(float value) {
    uint32_t bits;
    value += 0.0f; // -0 ties with 0
    memcpy(&bits, &value, sizeof bits);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A word for each of the tokens from `first`, a multiple of DRAW_TOKENS, on.
PORTABLE RandomBlock draw_block(const int32_t *key, int64_t first) {
    return philox((uint64_t)(uint32_t)key[1] << 32 | (uint32_t)key[0], (uint32_t)(first / DRAW_TOKENS), 0, 0,
                  0);
}

// Small words give the large noise, so the floats are dense where it counts.
PORTABLE float gumbel_noise(uint32_t word) {
    return -logf(-log1pf(-fminf((float)(word | 1) * 0x1p-32f, 1 - 0x1p-24f)));
}

// Above the noise, and far cheaper: most tokens need no more.
PORTABLE float gumbel_bound(uint32_t word) {
#ifdef __CUDA_ARCH__
    return (float)(__clz((int)(word | 1)) + 1) * 0.6932f;
#else
    return (float)(__builtin_clz(word | 1) + 1) * 0.6932f;
#endif
}

#endif
