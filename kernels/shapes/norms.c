// Checks of the norms.
#include "kernels/shapes/rules.h"

const char *check_rmsnorm(const rmsnorm_args *args) {
    Tensor x = args->x, weight = args->weight, out = args->out;
    bool mixed = !args->centered && is_float(out) && (x.dtype == DTYPE_F32) != (out.dtype == DTYPE_F32);
    bool by_heads = !args->centered && !mixed && splits_into_heads(x, weight.columns);
    REQUIRE(is_float(x) && same_shape(x, out) && (x.dtype == out.dtype || mixed),
            "x and out must have one shape and one float type or, unless centered, be 16-bit and f32");
    REQUIRE(is(weight, x.dtype == DTYPE_F32 ? out.dtype : x.dtype, 1, by_heads ? weight.columns : x.columns),
            "weight must have the narrower type, and be [1, columns] or, unless centered or mixed, "
            "[1, head size]");
    REQUIRE(absent_or_alike(args->shift, out), "shift must have out's shape and type");
    REQUIRE(is_size(args->eps), "eps must be finite and not negative");
    REQUIRE(is_flag(args->centered) && is_flag(args->plus_one), "centered and plus_one must be 0 or 1");
    return NULL;
}

const char *check_rmsnorm_backward(const rmsnorm_backward_args *args) {
    REQUIRE(alike(args->dx, args->x) && absent_or_alike(args->addend, args->x),
            "dx and addend must have x's shape and type");
    REQUIRE(absent_or_alike(args->out, args->dy), "out must have dy's shape and type");
    rmsnorm_args forward = rmsnorm_forward_of(args);
    forward.out = args->dy;
    return check_rmsnorm(&forward);
}
