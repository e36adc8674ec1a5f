// Checks of the ops that hold an adapter's narrow matmuls.
#include "kernels/narrow.h"

#include "kernels/shapes/rules.h"

const char *check_narrow_backward(const narrow_backward_args *args) {
    const Numbers *ends = args->ends;
    Tensor dy = args->dy, b = args->b;
    REQUIRE(ends && ends->count >= 1 && ends->count <= MAX_NARROW_PARTS, "there must be 1 to 4 parts");
    for (int64_t i = 0; i < ends->count; i++)
        REQUIRE(ends->values[i] > (i ? ends->values[i - 1] : 0) && ends->values[i] == floor(ends->values[i]),
                "ends must be ascending whole numbers");
    REQUIRE(ends->values[ends->count - 1] == (double)dy.columns, "the last part must end with dy");
    REQUIRE(is_float(dy) && b.dtype == dy.dtype && b.rows == dy.columns,
            "b must be [dy's columns, rank], of its type");
    REQUIRE(is(args->narrow, dy.dtype, dy.rows, ends->count * b.columns) &&
                alike(args->dnarrow, args->narrow),
            "narrow and dnarrow must be [rows, parts * rank], of dy's type");
    REQUIRE(is(args->db, DTYPE_F32, b.rows, b.columns), "db must be f32, of b's shape");
    return NULL;
}

const char *check_rope_narrow_backward(const rope_narrow_backward_args *args) {
    REQUIRE(args->rotated > 0 && args->rotated <= args->dy.columns, "rotated must be some of dy's columns");
    rope_args rope = bare_rope_of(args);
    narrow_backward_args narrow = narrow_after_rope(args);
    const char *broken = check_rope(&rope);
    return broken ? broken : check_narrow_backward(&narrow);
}

// The optional matmuls of a gradient: those of the linear layer before it, and the next one's da.
static const char *check_gradients(narrow_backward_args before, Tensor dnext, Tensor dy, Tensor da) {
    REQUIRE(present(da)
                ? is(dnext, dy.dtype, dy.rows, da.rows) && is(da, DTYPE_F32, dnext.columns, dy.columns)
                : !present(dnext),
            "dnext [rows, rank] and the f32 da [rank, dy's columns] come together");
    if (present(before.b))
        return check_narrow_backward(&before);
    REQUIRE(!present(before.narrow) && !present(before.dnarrow) && !present(before.db),
            "b, narrow, dnarrow and db come together");
    return NULL;
}

// Gives `result` the float type that it is encoded from, if it is.
static bool decode_blocks(Tensor *result, Tensor scales) {
    if (!present(scales))
        return true;
    bool fits = scales.dtype == DTYPE_F32 && is(*result, DTYPE_U8, scales.rows, FP8_BLOCK * scales.columns);
    result->dtype = DTYPE_BF16;
    return fits;
}

static const char BLOCKS_RULE[] = "with scales, the result must be u8, with 256 columns for each of theirs";

const char *check_gated_narrow(const gated_narrow_args *given) {
    gated_narrow_args floats = *given, *args = &floats;
    REQUIRE(decode_blocks(&args->out, args->scales), BLOCKS_RULE);
    gated_args gate = bare_gate_of(args);
    matmul_args matmul = projecting(args->out, args->a, args->narrow, no_tensor(), args->alpha);
    REQUIRE(args->narrow.dtype == args->out.dtype, "narrow must have out's type");
    const char *broken = check_gated(&gate);
    return broken ? broken : check_matmul(&matmul);
}

const char *check_gated_narrow_backward(const gated_narrow_backward_args *given) {
    gated_narrow_backward_args floats = *given, *args = &floats;
    REQUIRE(decode_blocks(&args->dx, args->scales) && args->scales.columns % 2 == 0, BLOCKS_RULE);
    Tensor dy = args->dy;
    REQUIRE(args->function >= 0 && args->function < ACTIVATION_COUNT, "function must be a known activation");
    REQUIRE(is_float(dy) && is(args->x, dy.dtype, dy.rows, 2 * dy.columns) && alike(args->dx, args->x) &&
                absent_or_alike(args->out, dy),
            "x and dx must be twice as wide as dy and out, and of their float type");
    return check_gradients(narrow_gradient_of(args), args->dnext, dy, args->da);
}

const char *check_rmsnorm_narrow(const rmsnorm_narrow_args *args) {
    rmsnorm_args norm = bare_norm_of(args);
    matmul_args matmul = projecting(args->out, args->a, args->narrow, no_tensor(), args->alpha);
    REQUIRE(args->weight.columns == args->x.columns && alike(args->out, args->x) &&
                args->narrow.dtype == args->x.dtype,
            "weight must be as wide as x, and out and narrow of its type");
    const char *broken = check_rmsnorm(&norm);
    return broken ? broken : check_matmul(&matmul);
}

const char *check_rmsnorm_narrow_backward(const rmsnorm_narrow_backward_args *args) {
    rmsnorm_backward_args norm = bare_norm_gradient_of(args);
    REQUIRE(args->weight.columns == args->x.columns && alike(args->dy, args->x),
            "weight must be as wide as x, and dy of its shape and type");
    const char *broken = check_rmsnorm_backward(&norm);
    return broken ? broken : check_gradients(narrow_after_norm(args), args->dnext, args->dy, args->da);
}
