// One token's part in the `divergence` op, shared by the CPU and GPU kernels.
#ifndef QLC_KERNELS_DIVERGENCE_H
#define QLC_KERNELS_DIVERGENCE_H

#include <float.h>
#include <math.h>

#include "kernels/random.h"

// The divergence is p_weight * KL(p, m) + q_weight * KL(q, m), where m = p_share * p + q_share * q.
typedef struct {
    float p_weight, q_weight, p_share, q_share;
} Mixture;

static inline Mixture mixture_of(double beta) {
    float p = (float)beta, q = (float)(1 - beta);
    Mixture between = {p, q, p, q}, at_an_end = {q, p, p, q};
    return beta == 0 || beta == 1 ? at_an_end : between;
}

typedef struct {
    float p, q, log_p, log_q;
} Chances;

// Where m underflows, so do the probabilities that multiply its logarithm.
PORTABLE float log_mixed(Mixture mixture, Chances token) {
    if (mixture.p_share == 0 || mixture.q_share == 0)
        return mixture.p_share == 0 ? token.log_q : token.log_p;
    return logf(fmaxf(mixture.p_share * token.p + mixture.q_share * token.q, FLT_MIN));
}

// In the token's logit under q, given q_to_m = KL(q, m).
PORTABLE float divergence_slope(Mixture mixture, Chances token, float q_to_m) {
    return mixture.q_weight == 0
               ? token.q - token.p
               : mixture.q_weight * token.q * (token.log_q - log_mixed(mixture, token) - q_to_m);
}

#endif
