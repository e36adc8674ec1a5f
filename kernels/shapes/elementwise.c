// Checks of the ops that work element by element.
#include "kernels/pads.h"
#include "kernels/shapes/rules.h"

const char *check_fill(const fill_args *args) {
    bool is_byte = args->value >= 0 && args->value <= UINT8_MAX && args->value == floor(args->value);
    REQUIRE(is_float(args->out) || (args->out.dtype == DTYPE_U8 ? is_byte : args->value == 0),
            "out must be float, u8 for a value that is a byte, or i32 for 0");
    return NULL;
}

const char *check_random(const random_args *args) {
    REQUIRE(is_float(args->out), "out must be float");
    REQUIRE(is_flag(args->normal), "normal must be 0 or 1");
    return NULL;
}

const char *check_copy(const copy_args *args) {
    REQUIRE(is_float(args->x) && is_float(args->out), "x and out must be float");
    REQUIRE(same_shape(args->x, args->out), "x and out must have one shape");
    return NULL;
}

const char *check_pad(const pad_args *args) {
    REQUIRE(is_float(args->x) && is_float(args->out), "x and out must be float");
    REQUIRE(args->row >= 0 && args->row <= args->out.rows - args->x.rows, "x's rows must lie inside out");
    REQUIRE(args->column >= 0 && args->column <= args->out.columns - args->x.columns,
            "x's columns must lie inside out");
    return NULL;
}

const char *check_pads(const pads_args *args) {
    const Numbers *columns = args->columns;
    const Tensor *operands = ((const Arguments *)args)->operands;
    REQUIRE(columns && columns->count >= 1 && columns->count <= MAX_PADS, "there must be 1 to 8 columns");
    for (int64_t i = 0; i < 2 * MAX_PADS; i++)
        REQUIRE(present(operands[i]) == (i / 2 < columns->count), "each column must have an x and an out");
    for (int64_t i = 0; i < columns->count; i++) {
        double column = columns->values[i];
        REQUIRE(column >= 0 && column <= INT32_MAX && column == floor(column),
                "columns must be whole numbers");
        pad_args pad = pad_of(args, i);
        const char *broken = check_pad(&pad);
        if (broken)
            return broken;
    }
    return NULL;
}

static const char *activated(int64_t function, Tensor a, Tensor b, Tensor out) {
    REQUIRE(function >= 0 && function < ACTIVATION_COUNT, "function must be a known activation");
    return elementwise(a, b, out);
}

const char *check_scale(const scale_args *args) {
    return elementwise(args->x, args->x, args->out);
}

const char *check_add(const add_args *args) {
    return elementwise(args->a, args->b, args->out);
}

const char *check_mul(const mul_args *args) {
    return elementwise(args->a, args->b, args->out);
}

const char *check_div(const div_args *args) {
    return elementwise(args->a, args->b, args->out);
}

const char *check_activation(const activation_args *args) {
    return activated(args->function, args->x, args->x, args->out);
}

const char *check_activation_backward(const activation_backward_args *args) {
    REQUIRE(absent_or_alike(args->out, args->x), "out must have x's shape and type");
    return activated(args->function, args->x, args->dy, args->dx);
}

// The optional FP8 form of `count` results like this one, side by side.
static const char *also_in_fp8(Tensor result, int64_t count, Tensor codes, Tensor scales) {
    REQUIRE(present(codes) == present(scales), "codes and scales must come together");
    REQUIRE(!present(codes) ||
                (result.dtype == DTYPE_BF16 && is(codes, DTYPE_U8, result.rows, count * result.columns) &&
                 is(scales, DTYPE_F32, result.rows, 1)),
            "codes must be u8 and fit a bf16 result, and scales f32 [rows, 1]");
    return NULL;
}

const char *check_gated(const gated_args *args) {
    const char *broken = activated(args->function, args->gate, args->up, args->out);
    return broken ? broken : also_in_fp8(args->out, 1, args->codes, args->scales);
}

const char *check_gated_backward(const gated_backward_args *args) {
    REQUIRE(alike(args->dgate, args->dy) && alike(args->dup, args->dy) &&
                absent_or_alike(args->out, args->dy),
            "dgate, dup and out must have dy's shape and type");
    const char *broken = activated(args->function, args->gate, args->up, args->dy);
    return broken ? broken : also_in_fp8(args->dy, 2, args->codes, args->scales);
}

const char *check_curve(const curve_args *args) {
    REQUIRE(args->function >= 0 && args->function < CURVE_COUNT, "function must be a known curve");
    REQUIRE(is_flag(args->derivative), "derivative must be 0 or 1");
    REQUIRE(args->x.dtype == DTYPE_F32 && alike(args->x, args->out), "x and out must be f32, of one shape");
    return NULL;
}
