// Checks of the ops that write and read quantized weights.
#include "kernels/experts.h"
#include "kernels/nf4.h"
#include "kernels/parts.h"
#include "kernels/shapes/rules.h"

static const char *quantized(Tensor matrix, Tensor codes, Tensor scales, Dtype scale_dtype) {
    int64_t count = matrix.rows * matrix.columns;
    REQUIRE(is_float(matrix), "the matrix must be float");
    REQUIRE(is_list(codes, DTYPE_U8, blocks_of(count, 2)), "codes must be u8 [1, ceil(n / 2)]");
    REQUIRE(is_list(scales, scale_dtype, blocks_of(count, NF4_BLOCK)),
            "scales must be [1, ceil(n / 64)]: u8 with group_scales, and f32 without");
    return NULL;
}

static const char *double_quantized(Tensor scales, Tensor group_scales, Tensor offset) {
    REQUIRE(is_list(group_scales, DTYPE_F32, blocks_of(scales.rows * scales.columns, NF4_GROUP)),
            "group_scales must be f32 [1, ceil(blocks / 256)]");
    REQUIRE(is(offset, DTYPE_F32, 1, 1), "offset must be f32 [1, 1]");
    return NULL;
}

const char *check_quantize_nf4(const quantize_nf4_args *args) {
    REQUIRE(args->x.rows <= 1 || args->x.stride == args->x.columns, "x must have no gaps between rows");
    return quantized(args->x, args->codes, args->scales, DTYPE_F32);
}

const char *check_quantize_scales(const quantize_scales_args *args) {
    int64_t blocks = args->x.rows * args->x.columns;
    REQUIRE(is_list(args->x, DTYPE_F32, blocks), "x must be f32 [1, blocks]");
    REQUIRE(is_list(args->scales, DTYPE_U8, blocks), "scales must be u8 [1, blocks]");
    return double_quantized(args->scales, args->group_scales, args->offset);
}

const char *check_dequantize_nf4(const dequantize_nf4_args *args) {
    bool twice = present(args->group_scales);
    REQUIRE(twice == present(args->offset), "group_scales and offset must come together");
    REQUIRE(is_flag(args->round_factors), "round_factors must be 0 or 1");
    const char *broken = quantized(args->out, args->codes, args->scales, twice ? DTYPE_U8 : DTYPE_F32);
    return broken || !twice ? broken : double_quantized(args->scales, args->group_scales, args->offset);
}

const char *check_parts(const Tensor *operands, int64_t columns, int64_t *rows) {
    bool twice = present(weight_part(operands, 0, columns).offset);
    for (int index = 0; index < MAX_PARTS; index++) {
        dequantize_nf4_args part = weight_part(operands, index, columns);
        if (index >= weight_parts(operands)) {
            REQUIRE(!present(part.scales) && !present(part.group_scales) && !present(part.offset),
                    "a part needs its codes");
            continue;
        }
        REQUIRE(present(part.codes) && part.out.rows > 0 && present(part.offset) == twice,
                "parts must come in order, and all or none be double-quantized");
        const char *broken = check_dequantize_nf4(&part);
        if (broken)
            return broken;
        *rows += part.out.rows;
    }
    return NULL;
}

const char *check_matmul_nf4(const matmul_nf4_args *args) {
    Tensor a = args->a, out = args->out;
    REQUIRE(is_flag(args->transpose) && is_flag(args->fp4), "transpose and fp4 must be 0 or 1");
    REQUIRE(is_float(a) && is(out, a.dtype, a.rows, out.columns), "out must have a's rows and float type");
    REQUIRE(a.rows <= MAX_NF4_ROWS && a.columns <= MAX_NF4_SIDE && out.columns <= MAX_NF4_SIDE,
            "a may have 2^24 rows, and a and out 2^18 columns");
    REQUIRE(absent_or_alike(args->addend, out), "addend must have out's shape and type");
    int64_t wide = nf4_wide_columns(args), narrow = a.columns - wide, rows = 0;
    REQUIRE(wide > 0 && wide % NF4_BLOCK == 0 && out.columns % NF4_BLOCK == 0,
            "W's sides must be multiples of 64");
    REQUIRE(!present(args->factor) || (args->transpose ? is(args->factor, a.dtype, out.columns, narrow)
                                                       : is(args->factor, a.dtype, narrow, out.columns)),
            "factor must have a's type, and a side for out's columns");
    const char *broken = check_parts(&args->a, args->transpose ? wide : out.columns, &rows);
    if (broken)
        return broken;
    for (int index = 0; index < MAX_PARTS; index++)
        REQUIRE(nf4_part(args, index).out.rows % NF4_BLOCK == 0, "a part's rows must be a multiple of 64");
    REQUIRE(rows == (args->transpose ? out.columns : wide), "the parts must have W's rows");
    return NULL;
}

const char *check_quantize_fp4(const quantize_fp4_args *args) {
    return check_quantize_nf4(&(quantize_nf4_args){args->x, args->codes, args->scales});
}

const char *check_dequantize_fp4(const dequantize_fp4_args *args) {
    return check_dequantize_nf4(&(dequantize_nf4_args){args->codes, args->scales, args->group_scales,
                                                       args->offset, args->out, args->round_factors});
}

static const char *quantized_by_rows(Tensor matrix, Tensor codes, Tensor scales) {
    REQUIRE(is_float(matrix), "the matrix must be float");
    REQUIRE(is_list(codes, DTYPE_U8, matrix.rows * matrix.columns), "codes must be u8 [1, n]");
    REQUIRE(is_list(scales, DTYPE_F32, matrix.rows), "scales must be f32 [1, rows]");
    return NULL;
}

const char *check_quantize_int8(const quantize_int8_args *args) {
    return quantized_by_rows(args->x, args->codes, args->scales);
}

const char *check_dequantize_int8(const dequantize_int8_args *args) {
    return quantized_by_rows(args->out, args->codes, args->scales);
}

const char *check_dequantize_mxfp4(const dequantize_mxfp4_args *args) {
    int64_t count = args->out.rows * args->out.columns;
    REQUIRE(is_float(args->out) && args->out.columns % MXFP4_BLOCK == 0,
            "out must be float rows of whole blocks");
    REQUIRE(is_list(args->codes, DTYPE_U8, count / 2) && is_list(args->scales, DTYPE_U8, count / MXFP4_BLOCK),
            "codes must be u8 [1, n / 2], and scales u8 [1, n / 32]");
    return NULL;
}
