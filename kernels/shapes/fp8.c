// Checks of the FP8 ops.
#include "kernels/fp8.h"
#include "kernels/shapes/rules.h"

const char *check_dequantize_fp8(const dequantize_fp8_args *args) {
    Tensor out = args->out;
    int64_t rows = args->block_rows, columns = args->block_columns;
    REQUIRE(is_float(out), "out must be float");
    REQUIRE(is_list(args->codes, DTYPE_U8, out.rows * out.columns), "codes must be u8 [1, n]");
    REQUIRE(rows >= 1 && rows <= INT32_MAX && columns >= 1 && columns <= INT32_MAX,
            "a block's sides must be from 1 to 2^31 - 1");
    REQUIRE(is(args->scales, DTYPE_F32, blocks_of(out.rows, rows), blocks_of(out.columns, columns)),
            "scales must be f32, with one for each block");
    return NULL;
}

const char *check_quantize_fp8(const quantize_fp8_args *args) {
    Tensor x = args->x;
    REQUIRE(x.dtype == DTYPE_BF16, "x must be bf16");
    REQUIRE(is_flag(args->leading), "leading must be 0 or 1");
    REQUIRE(args->split >= 0 && args->split <= x.columns, "split must count columns of x");
    REQUIRE(is(args->codes, DTYPE_U8, x.rows, x.columns + (FP8_SPLIT_COLUMNS - 1) * args->split),
            "codes must be u8, with four columns for each split one");
    REQUIRE(is(args->scales, DTYPE_F32, x.rows, 1), "scales must be f32 [rows, 1]");
    return NULL;
}

const char *check_complete_fp8(const complete_fp8_args *args) {
    return check_quantize_fp8(
        &(quantize_fp8_args){args->x, args->codes, args->scales, args->split, args->leading});
}

const char *check_merge_fp8(const merge_fp8_args *args) {
    Tensor x = args->x, blocks = args->block_scales;
    REQUIRE(x.dtype == DTYPE_BF16, "x must be bf16");
    REQUIRE(blocks.dtype == DTYPE_F32 && blocks.rows == x.rows && is(args->scales, DTYPE_F32, x.rows, 1),
            "block_scales must be f32 [rows, blocks], and scales f32 [rows, 1]");
    REQUIRE(is(args->codes, DTYPE_U8, x.rows, FP8_SPLIT_COLUMNS * x.columns + FP8_BLOCK * blocks.columns),
            "codes must be u8, with four columns for each of x's and then the blocks");
    return NULL;
}

static const char *listed_by_rows(Tensor x, int64_t transpose, Tensor list) {
    REQUIRE(is_flag(transpose), "transpose must be 0 or 1");
    REQUIRE(x.dtype == DTYPE_BF16, "x must be bf16");
    REQUIRE(is_list(list, DTYPE_F32, transpose ? x.columns : x.rows), "there must be an f32 for each row");
    return NULL;
}

static const char *encoded(Tensor x, int64_t transpose, Tensor scales, Tensor codes, int64_t bytes) {
    REQUIRE(is(codes, DTYPE_U8, transpose ? x.columns : x.rows, bytes * (transpose ? x.rows : x.columns)),
            "the codes must be u8, and fit x");
    return listed_by_rows(x, transpose, scales);
}

const char *check_raise_largest(const raise_largest_args *args) {
    return listed_by_rows(args->x, args->transpose, args->largest);
}

const char *check_split_fp8(const split_fp8_args *args) {
    REQUIRE(args->scales.dtype == DTYPE_F32 && args->scales.rows <= 1 && alike(args->largest, args->scales),
            "largest and scales must be f32 [1, rows]");
    REQUIRE(present(args->x) == present(args->codes), "x and codes must come together");
    return present(args->x) ? encoded(args->x, args->transpose, args->scales, args->codes, FP8_SPLIT_COLUMNS)
                            : NULL;
}

const char *check_encode_fp8(const encode_fp8_args *args) {
    return encoded(args->x, args->transpose, args->scales, args->out, 1);
}

const char *check_nf4_to_fp8(const nf4_to_fp8_args *args) {
    REQUIRE(is_flag(args->fp4) && is_flag(args->transpose), "fp4 and transpose must be 0 or 1");
    REQUIRE(args->out.dtype == DTYPE_U8, "out must be u8");
    REQUIRE(is_list(args->row_scales, DTYPE_F32, args->out.rows), "row_scales must be f32 [1, rows]");
    dequantize_nf4_args source = nf4_source_of(args);
    return check_dequantize_nf4(&source);
}

const char *check_matmul_fp8(const matmul_fp8_args *args) {
    Tensor a = args->a, b = args->b;
    REQUIRE(is_flag(args->fast), "fast must be 0 or 1");
    REQUIRE(a.dtype == DTYPE_U8 && b.dtype == DTYPE_U8 && a.columns == b.columns,
            "a and b must be u8, and equally wide");
    REQUIRE(is(args->a_scales, DTYPE_F32, a.rows, 1), "a_scales must be f32 [rows, 1]");
    REQUIRE(is_list(args->b_scales, DTYPE_F32, b.rows), "b_scales must be f32 [1, rows]");
    REQUIRE(is(args->out, DTYPE_BF16, a.rows, b.rows), "out must be bf16, with the matmul's shape");
    REQUIRE(absent_or_alike(args->addend, args->out), "addend must have out's shape and type");
    return NULL;
}
