// Quantized weights and FP8, where each format itself is defined in fp32.
#include "tests/support/twins/formula_helpers.h"

static int nearest_nf4(float value, double largest) {
    return nearest_level(nf4_level, NF4_LEVELS, value, largest);
}

static const int FP4_ASCENDING[FP4_SIGN] = {0, 1, 6, 7, 4, 5, 2, 3};

static float fp4_magnitude(int rank) {
    return fp4_level(FP4_ASCENDING[rank]);
}

static int nearest_fp4(float value, double largest) {
    return FP4_ASCENDING[nearest_level(fp4_magnitude, FP4_SIGN, fabsf(value), largest)] +
           FP4_SIGN * (value < 0);
}

static void quantize_blocks(const quantize_nf4_values *v, int nearest(float, double)) {
    double *scales = v->scales.values;
    EACH_ELEMENT (i, v->x)
        scales[i / NF4_BLOCK] = fmax(scales[i / NF4_BLOCK], fabs(v->x.values[i]));
    for (int64_t i = 0; i < 2 * elements(v->codes); i++) {
        float value = i < elements(v->x) ? (float)v->x.values[i] : 0;
        v->codes.values[i / 2] += nearest(value, scales[i / NF4_BLOCK]) * (i % 2 ? 1 : 16);
    }
}

FORMULA(quantize_nf4) {
    quantize_blocks(v, nearest_nf4);
}

FORMULA(quantize_fp4) {
    quantize_blocks(&(quantize_nf4_values){v->x, v->codes, v->scales}, nearest_fp4);
}

FORMULA(quantize_scales) {
    double *largest = v->group_scales.values;
    formula_sum(&(sum_values){v->x, v->offset});
    v->offset.values[0] /= (double)MAX(elements(v->x), 1);
    float offset = (float)v->offset.values[0];
    EACH_ELEMENT (i, v->x)
        largest[i / NF4_GROUP] = fmax(largest[i / NF4_GROUP], fabsf((float)v->x.values[i] - offset));
    EACH_ELEMENT (i, v->x)
        v->scales.values[i] =
            nearest_level(scale_level, 256, (float)v->x.values[i] - offset, largest[i / NF4_GROUP]);
}

static void dequantize_blocks(const dequantize_nf4_values *v, float level(int)) {
    EACH_ELEMENT (i, v->out) {
        int byte = (int)v->codes.values[i / 2];
        double scale = v->scales.values[i / NF4_BLOCK];
        if (v->offset.columns) {
            double centered = scale_level((int)scale) * v->group_scales.values[i / NF4_BLOCK / NF4_GROUP];
            scale = rounded(DTYPE_F32, rounded(DTYPE_F32, centered) + v->offset.values[0]);
        }
        Dtype factors = v->round_factors ? v->out.dtype : DTYPE_F32;
        v->out.values[i] = rounded(factors, level(i % 2 ? byte % 16 : byte / 16)) * rounded(factors, scale);
    }
}

FORMULA(dequantize_nf4) {
    dequantize_blocks(v, nf4_level);
}

FORMULA(dequantize_fp4) {
    dequantize_blocks(
        &(dequantize_nf4_values){v->codes, v->scales, v->group_scales, v->offset, v->out, v->round_factors},
        fp4_level);
}

FORMULA(quantize_int8) {
    double *scales = v->scales.values;
    EACH_CELL (row, column, v->x)
        scales[row] = fmax(scales[row], fabs(AT(v->x, row, column)));
    EACH_ELEMENT (i, v->x) {
        float scale = (float)scales[i / v->x.columns];
        float code = scale > 0 ? rintf((float)v->x.values[i] * (1 / scale * 127)) : 0;
        v->codes.values[i] = code < 0 ? code + 256 : code;
    }
}

FORMULA(dequantize_int8) {
    EACH_ELEMENT (i, v->out) {
        double byte = v->codes.values[i], code = byte > 127 ? byte - 256 : byte;
        v->out.values[i] = rounded(DTYPE_F32, code * v->scales.values[i / v->out.columns]) * (1.0f / 127);
    }
}

// ---- FP8

static double e4m3_value(double code) {
    int bits = (int)code, exponent = bits >> 3 & 15, fraction = bits & 7;
    return ldexp(exponent ? 8 + fraction : fraction, MAX(exponent, 1) - 10) * (bits & 128 ? -1 : 1);
}

static double e4m3_code(double value) {
    double size = fmin(fabs(value), 448);
    int exponent = size < 0x1p-6 ? -6 : ilogb(size);
    return (signbit(value) ? 128 : 0) + (exponent + 6) * 8 + rint(ldexp(size, 3 - exponent));
}

static double e4m3_scale(double largest) {
    return ldexp(1, ilogb(fmax(largest, 0x1p-100)) - 7);
}

// Column `low_at` and the last are the low code, and the other two the high one.
static void split_into(double *codes, double value, int low_at) {
    codes[0] = codes[3 - low_at] = e4m3_code(value);
    codes[3] = codes[low_at] = e4m3_code(value - e4m3_value(codes[0]));
}

FORMULA(dequantize_fp8) {
    EACH_CELL (row, column, v->out) {
        double scale = AT(v->scales, row / v->block_rows, column / v->block_columns);
        AT(v->out, row, column) =
            rounded(DTYPE_F32, e4m3_value(v->codes.values[row * v->out.columns + column]) * scale);
    }
}

FORMULA(quantize_fp8) {
    int64_t plain = v->x.columns - v->split;
    double *scales = v->scales.values;
    EACH_CELL (row, column, v->x)
        scales[row] = fmax(scales[row], e4m3_scale(fabs(AT(v->x, row, column))));
    EACH_CELL (row, column, v->x) {
        double value = AT(v->x, row, column) / scales[row];
        if (column < plain)
            AT(v->codes, row, (v->leading ? 4 * v->split : 0) + column) = e4m3_code(value);
        else
            split_into(&AT(v->codes, row, (v->leading ? 0 : plain) + 4 * (column - plain)), value, 1);
    }
}

FORMULA(complete_fp8) {
    formula_quantize_fp8(&(quantize_fp8_values){v->x, v->codes, v->scales, v->split, v->leading});
}

FORMULA(merge_fp8) {
    double *scales = v->scales.values;
    EACH_CELL (row, column, v->x)
        scales[row] = fmax(scales[row], e4m3_scale(fabs(AT(v->x, row, column))));
    EACH_CELL (row, block, v->block_scales)
        scales[row] = fmax(scales[row], AT(v->block_scales, row, block));
    EACH_CELL (row, column, v->x)
        split_into(&AT(v->codes, row, 4 * column), AT(v->x, row, column) / scales[row], 1);
    EACH_CELL (row, block, v->block_scales)
        for (double *first = &AT(v->codes, row, 4 * v->x.columns + 256 * block), *code = first;
             code < first + 256; code++)
            *code = e4m3_code(e4m3_value(*code) * AT(v->block_scales, row, block) / scales[row]);
}

FORMULA(raise_largest) {
    EACH_CELL (row, column, v->x) {
        double *largest = &v->largest.values[v->transpose ? column : row];
        *largest = fmax(*largest, fabs(AT(v->x, row, column)));
    }
}

FORMULA(split_fp8) {
    formula_raise_largest(&(raise_largest_values){v->x, v->largest, v->transpose});
    EACH_ELEMENT (i, v->scales)
        v->scales.values[i] = e4m3_scale(v->largest.values[i]);
    EACH_CELL (row, column, v->x) {
        int64_t down = v->transpose ? column : row, across = v->transpose ? row : column;
        split_into(&AT(v->codes, down, 4 * across), AT(v->x, row, column) / v->scales.values[down], 2);
    }
}

FORMULA(encode_fp8) {
    EACH_CELL (row, column, v->out) {
        double value = v->transpose ? AT(v->x, column, row) : AT(v->x, row, column);
        AT(v->out, row, column) = e4m3_code(rounded(DTYPE_F32, value) / v->scales.values[row]);
    }
}

FORMULA(nf4_to_fp8) {
    Matrix x = {allocate(elements(v->out), sizeof(double)), v->transpose ? v->out.columns : v->out.rows,
                v->transpose ? v->out.rows : v->out.columns, DTYPE_F32};
    dequantize_blocks(&(dequantize_nf4_values){v->codes, v->scales, v->group_scales, v->offset, x, 0},
                      v->fp4 ? fp4_level : nf4_level);
    formula_encode_fp8(&(encode_fp8_values){x, v->row_scales, v->out, v->transpose});
    free(x.values);
}

FORMULA(matmul_fp8) {
    EACH_ELEMENT (i, v->a)
        v->a.values[i] = e4m3_value(v->a.values[i]) * v->a_scales.values[i / v->a.columns];
    EACH_ELEMENT (i, v->b)
        v->b.values[i] = e4m3_value(v->b.values[i]) * v->b_scales.values[i / v->b.columns];
    EACH_CELL (row, column, v->out)
        AT(v->out, row, column) = v->alpha * dot(&AT(v->a, row, 0), &AT(v->b, column, 0), v->a.columns) +
                                  (v->addend.columns ? AT(v->addend, row, column) : 0);
}
