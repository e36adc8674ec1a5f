// The distribution of sample's draws, which its formula in tests/support/twins does not show.
#include <math.h>

#include "kernels/cpu/kernels.h"
#include "tests/support/check.h"

enum { TOKENS = 7, DRAWS = 20000 };

static const float SHARES[TOKENS] = {0.05f, 0.4f, 0.1f, 0.25f, 0.1f, 0.07f, 0.03f};

// Keys that merely count must do. A kept token has a share in proportion to SHARES^(1 / temperature).
static void check_draws(sample_args op, const char *kept) {
    static int32_t keys[DRAWS][2], tokens[DRAWS];
    static float logprobs[DRAWS];
    float logits[TOKENS];
    double weights[TOKENS], counts[TOKENS] = {0}, total = 0, chi_squared = 0;
    for (int token = 0; token < TOKENS; token++) {
        logits[token] = logf(SHARES[token]);
        total += weights[token] = kept[token] == 'x' ? pow(SHARES[token], 1 / op.temperature) : 0;
    }
    for (int draw = 0; draw < DRAWS; draw++)
        keys[draw][draw % 2] = draw;
    op.logits = (Tensor){logits, DRAWS, TOKENS, 0, DTYPE_F32};
    op.keys = (Tensor){keys, DRAWS, 2, 2, DTYPE_I32};
    op.tokens = (Tensor){tokens, DRAWS, 1, 1, DTYPE_I32};
    op.logprobs = (Tensor){logprobs, DRAWS, 1, 1, DTYPE_F32};
    cpu_sample(&op);
    for (int draw = 0; draw < DRAWS; draw++)
        counts[tokens[draw]]++;
    for (int token = 0; token < TOKENS; token++) {
        double expected = DRAWS * weights[token] / total;
        CHECK_THAT(expected > 0 || counts[token] == 0, "token %d was drawn", token);
        chi_squared += expected > 0 ? pow(counts[token] - expected, 2) / expected : 0;
    }
    CHECK_THAT(chi_squared < 22.5, "chi squared is %g", chi_squared); // one in 1,000, at 6 degrees of freedom
}

TEST(draws_follow_the_softmax_at_any_temperature) {
    check_draws((sample_args){.temperature = 1, .top_p = 1}, "xxxxxxx");
    check_draws((sample_args){.temperature = 0.6, .top_p = 1}, "xxxxxxx");
}

TEST(top_k_keeps_ties_and_top_p_takes_its_share_of_what_is_left) {
    check_draws((sample_args){.temperature = 1, .top_k = 3, .top_p = 1}, ".xxxx..");
    check_draws((sample_args){.temperature = 1, .top_p = 0.7}, ".xxxx..");
    check_draws((sample_args){.temperature = 1, .top_k = 3, .top_p = 0.7}, ".x.x...");
}
