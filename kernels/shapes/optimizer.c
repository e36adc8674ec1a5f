// Checks of the optimizer and of loss scaling.
#include "kernels/moments.h"
#include "kernels/shapes/rules.h"

const char *check_sum_squares(const sum_squares_args *args) {
    REQUIRE(args->x.dtype == DTYPE_F32, "x must be f32");
    REQUIRE(is(args->total, DTYPE_F32, 1, 1), "total must be f32 [1, 1]");
    return NULL;
}

const char *check_adamw(const adamw_args *args) {
    Tensor parameter = args->parameter;
    REQUIRE(parameter.dtype == DTYPE_F32 && alike(args->gradient, parameter) &&
                alike(args->mean, parameter) && alike(args->variance, parameter),
            "parameter, gradient, mean and variance must be f32, of one shape");
    REQUIRE(is(args->norm_squared, DTYPE_F32, 1, 1), "norm_squared must be f32 [1, 1]");
    REQUIRE(is(args->schedule, DTYPE_F32, 1, 3), "schedule must be f32 [1, 3]");
    REQUIRE(is_fraction(args->beta1) && is_fraction(args->beta2), "betas must be at least 0 and below 1");
    REQUIRE(is_size(args->eps) && is_size(args->weight_decay) && is_size(args->clip),
            "eps, weight_decay and clip must be finite and not negative");
    return NULL;
}

const char *check_adamw_8bit(const adamw_8bit_args *args) {
    int64_t count = args->parameter.rows * args->parameter.columns;
    REQUIRE(is_list(args->mean_codes, DTYPE_U8, count) && alike(args->variance_codes, args->mean_codes),
            "the codes must be u8 [1, n]");
    REQUIRE(is_list(args->mean_scales, DTYPE_F32, blocks_of(count, MOMENT_BLOCK)) &&
                alike(args->variance_scales, args->mean_scales),
            "the scales must be f32 [1, ceil(n / 256)]");
    adamw_args common = adamw_8bit_common(args);
    return check_adamw(&common);
}

const char *check_unscale(const unscale_args *args) {
    REQUIRE(args->x.dtype == DTYPE_F32, "x must be f32");
    REQUIRE(is(args->scale, DTYPE_F32, 1, 1), "scale must be f32 [1, 1]");
    return NULL;
}

const char *check_adjust_scale(const adjust_scale_args *args) {
    REQUIRE(is(args->scale, DTYPE_F32, 1, 1) && alike(args->norm_squared, args->scale) &&
                alike(args->streak, args->scale) && alike(args->overflowed, args->scale),
            "every operand must be f32 [1, 1]");
    REQUIRE(args->interval > 0, "interval must be positive");
    return NULL;
}
