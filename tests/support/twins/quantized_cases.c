// The cases of quantized weights. FP4's ops have the operands of NF4's, and so their cases.
#include "kernels/fp8.h"
#include "kernels/nf4.h"
#include "tests/support/twins/families.h"

static const Shape SCALE_LISTS[] = {{1, 0, 0},   {1, 1, 0},    {1, 255, 0},   {1, 256, 0},
                                    {1, 257, 0}, {1, 5000, 0}, {1, 600001, 0}};

// The second block is all zeros.
PREPARER(prepare_quantize) {
    const Tensor *x = &placed->quantize_nf4.x;
    for (int64_t i = NF4_BLOCK; i < MIN(2 * NF4_BLOCK, x->rows * x->columns); i++)
        set_float(x, 0, i, 0);
}

BUILDER(quantize_nf4) {
    int64_t count = shape.rows * shape.columns;
    return (Case){.args.quantize_nf4 = {matrix(type, shape), list(DTYPE_U8, divide_up(count, 2)),
                                        list(DTYPE_F32, divide_up(count, NF4_BLOCK))},
                  .gapless = true,
                  .prepare = prepare_quantize};
}

BUILDER(quantize_scales) {
    int64_t blocks = shape.columns;
    return (Case){.args.quantize_scales = {list(type, blocks), list(DTYPE_U8, blocks),
                                           list(type, divide_up(blocks, NF4_GROUP)), list(type, 1)},
                  .prepare = prepare_total};
}

BUILDER(dequantize_nf4) {
    int64_t count = shape.rows * shape.columns, blocks = divide_up(count, NF4_BLOCK);
    Tensor codes = list(DTYPE_U8, divide_up(count, 2)),
           group_scales = list(DTYPE_F32, divide_up(blocks, NF4_GROUP));
    if (option % 2)
        return (Case){
            .args.dequantize_nf4 = {codes, list(DTYPE_F32, blocks), .out = matrix(type, shape), option / 2}};
    return (Case){.args.dequantize_nf4 = {codes, list(DTYPE_U8, blocks), group_scales, list(DTYPE_F32, 1),
                                          matrix(type, shape), option / 2}};
}

// The second row is all zeros.
PREPARER(prepare_quantize_rows) {
    const Tensor *x = &placed->quantize_int8.x;
    for (int64_t column = 0; x->rows > 1 && column < x->columns; column++)
        set_float(x, 1, column, 0);
}

BUILDER(quantize_int8) {
    return (Case){.args.quantize_int8 = {matrix(type, shape), list(DTYPE_U8, shape.rows * shape.columns),
                                         list(DTYPE_F32, shape.rows)},
                  .prepare = prepare_quantize_rows};
}

BUILDER(dequantize_int8) {
    return (Case){.args.dequantize_int8 = {list(DTYPE_U8, shape.rows * shape.columns),
                                           list(DTYPE_F32, shape.rows), matrix(type, shape)}};
}

// Results are compared as numbers, so no code may be a NaN.
PREPARER(prepare_dequantize_fp8) {
    const Tensor *codes = &placed->dequantize_fp8.codes;
    for (int64_t i = 0; i < codes->rows * codes->columns; i++) {
        uint8_t *code = element_at(codes, 0, i);
        *code -= (*code & ~FP8_SIGN) == FP8_NAN;
    }
}

BUILDER(dequantize_fp8) {
    const Shape blocks[] = {{128, 128, 0}, {2, 5, 0}, {shape.rows + 1, shape.columns, 0}},
                block = blocks[option];
    Tensor scales =
        shaped(DTYPE_F32, divide_up(shape.rows, block.rows), divide_up(shape.columns, block.columns));
    return (Case){.args.dequantize_fp8 = {list(DTYPE_U8, shape.rows * shape.columns), scales,
                                          matrix(type, shape), block.rows, block.columns},
                  .prepare = prepare_dequantize_fp8};
}

static const Family FAMILIES[OP_COUNT] = {
    [OP_quantize_nf4] = ANY_FLOAT(quantize_nf4, WEIGHTS, 1),
    [OP_quantize_scales] = ONLY_F32(quantize_scales, SCALE_LISTS, 1),
    [OP_dequantize_nf4] = ANY_FLOAT(dequantize_nf4, WEIGHTS, 4),
    [OP_quantize_fp4] = ANY_FLOAT(quantize_nf4, WEIGHTS, 1),
    [OP_dequantize_fp4] = ANY_FLOAT(dequantize_nf4, WEIGHTS, 4),
    [OP_quantize_int8] = ANY_FLOAT(quantize_int8, WEIGHTS, 1),
    [OP_dequantize_int8] = ANY_FLOAT(dequantize_int8, WEIGHTS, 1),
    [OP_dequantize_fp8] = ANY_FLOAT(dequantize_fp8, WEIGHTS, 3),
};

void cases_add_quantized(Cases *cases, Op op) {
    cases_add_family(cases, &FAMILIES[op]);
}
