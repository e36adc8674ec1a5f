// Checks of the ops that read logits.
#include "kernels/shapes/rules.h"

const char *check_logprob(const logprob_args *args) {
    REQUIRE(is_float(args->logits), "logits must be float");
    REQUIRE(args->slope_exponent >= 0 && args->slope_exponent <= 15, "slope_exponent must be from 0 to 15");
    REQUIRE(is_size(args->cap), "cap must be finite and not negative");
    REQUIRE(is_size(args->temperature), "temperature must be finite and not negative");
    REQUIRE(is(args->tokens, DTYPE_I32, args->logits.rows, 1), "tokens must be i32 [logits' rows, 1]");
    REQUIRE(is(args->out, DTYPE_F32, args->logits.rows, 1), "out must be f32 [logits' rows, 1]");
    REQUIRE(absent_or_alike(args->slope, args->logits), "slope must have the logits' shape and type");
    REQUIRE(present(args->mean) == present(args->entropy) && absent_or_alike(args->mean, args->out) &&
                absent_or_alike(args->entropy, args->out) && absent_or_alike(args->hit, args->out),
            "mean and entropy must come together, and they and hit must have out's shape and type");
    return NULL;
}

const char *check_divergence(const divergence_args *args) {
    REQUIRE(is_float(args->logits) && args->reference.dtype == args->logits.dtype &&
                args->reference.rows == args->logits.rows,
            "logits and reference must have one float type and as many rows");
    REQUIRE(args->beta >= 0 && args->beta <= 1, "beta must be from 0 to 1");
    REQUIRE(args->slope_exponent >= 0 && args->slope_exponent <= 15, "slope_exponent must be from 0 to 15");
    REQUIRE(is_size(args->cap) && is_size(args->reference_cap), "the caps must be finite and not negative");
    REQUIRE(is(args->out, DTYPE_F32, args->logits.rows, 1), "out must be f32 [logits' rows, 1]");
    REQUIRE(absent_or_alike(args->slope, args->logits), "slope must have the logits' shape and type");
    return NULL;
}
