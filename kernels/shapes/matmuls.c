// Checks of the matmuls and of dropout.
#include "kernels/matmul_gated.h"
#include "kernels/shapes/rules.h"

const char *check_matmul(const matmul_args *args) {
    Tensor a = args->a, b = args->b, out = args->out;
    REQUIRE(is_flag(args->transpose_a) && is_flag(args->transpose_b), "transpose flags must be 0 or 1");
    REQUIRE(is_float(a) && a.dtype == b.dtype, "a and b must have one float type");
    REQUIRE(out.dtype == a.dtype || out.dtype == DTYPE_F32, "out must have a's type or be f32");
    REQUIRE((args->transpose_a ? a.rows : a.columns) == (args->transpose_b ? b.columns : b.rows),
            "a and b must have the same inner dimension");
    REQUIRE(out.rows == (args->transpose_a ? a.columns : a.rows) &&
                out.columns == (args->transpose_b ? b.rows : b.columns),
            "out must have the matmul's shape");
    REQUIRE(absent_or_alike(args->addend, out), "addend must have out's shape and type");
    return NULL;
}

const char *check_matmul_gated(const matmul_gated_args *args) {
    REQUIRE(is(args->x, args->a.dtype, args->out.rows, 2 * args->out.columns),
            "x must be twice as wide as out, and of a's type");
    REQUIRE(present(args->next) == present(args->narrow), "next and narrow come together");
    matmul_args matmul = bare_matmul_of(args);
    gated_narrow_args gate = gate_after(args);
    gated_args bare = bare_gate_of(&gate);
    const char *broken = check_matmul(&matmul);
    return broken ? broken : present(args->next) ? check_gated_narrow(&gate) : check_gated(&bare);
}

const char *check_dropout(const dropout_args *args) {
    REQUIRE(absent_or_alike(args->addend, args->x), "addend must have x's shape and type");
    const char *broken = dropped(args->x, args->keys, args->rate);
    return broken ? broken : elementwise(args->x, args->x, args->out);
}

// `wide` is x or dx, `narrow` is out or dy, and `weight` is w or dw.
static const char *masked_matmul(Tensor wide, Tensor keys, Tensor weight, Tensor narrow, double rate,
                                 const Numbers *sites) {
    REQUIRE(sites && sites->count >= 1 && sites->count <= MAX_DROPOUT_SITES, "there must be 1 to 3 sites");
    for (int64_t i = 0; i < sites->count; i++)
        REQUIRE(sites->values[i] >= 0 && sites->values[i] <= 0x1p53 &&
                    sites->values[i] == floor(sites->values[i]),
                "a site must be a whole number from 0 to 2^53");
    REQUIRE(weight.rows > 0 && weight.rows % sites->count == 0 && weight.columns == wide.columns,
            "the weight must be [sites * rank, columns]");
    REQUIRE(is_float(wide) && is(narrow, wide.dtype, wide.rows, weight.rows),
            "out or dy must be [rows, sites * rank], of the float type of x or dx");
    return dropped(wide, keys, rate);
}

const char *check_dropout_matmul(const dropout_matmul_args *args) {
    REQUIRE(args->w.dtype == args->x.dtype, "w must have x's type");
    return masked_matmul(args->x, args->keys, args->w, args->out, args->rate, args->sites);
}

const char *check_dropout_matmul_dx(const dropout_matmul_dx_args *args) {
    REQUIRE(args->w.dtype == args->dy.dtype, "w must have dy's type");
    return masked_matmul(args->dx, args->keys, args->w, args->dy, args->rate, args->sites);
}

const char *check_dropout_matmul_dw(const dropout_matmul_dw_args *args) {
    REQUIRE(args->dw.dtype == DTYPE_F32, "dw must be f32");
    return masked_matmul(args->x, args->keys, args->dw, args->dy, args->rate, args->sites);
}
