// These share only the random generator and the quantizing tables with the kernels. In each, `v` is the op's
// values.
#include "tests/support/twins/formulas.h"

#include <cblas.h>
#include <math.h>

#include "kernels/moments.h"
#include "runtime/base/memory.h"
#include "tests/support/twins/twins.h"

#define FORMULA(name) static void formula_##name(const name##_values *v)
#define EACH_ELEMENT(i, matrix) for (int64_t i = 0; i < elements(matrix); i++)
#define EACH_CELL(row, column, matrix)                                                                       \
    for (int64_t row = 0; row < (matrix).rows; row++)                                                        \
        for (int64_t column = 0; column < (matrix).columns; column++)
#define ELEMENTWISE(name, result, expression)                                                                \
    FORMULA(name) {                                                                                          \
        EACH_ELEMENT (i, v->result)                                                                          \
            v->result.values[i] = expression;                                                                \
    }

static double dot(const double *a, const double *b, int64_t count) {
    return cblas_ddot((int)count, a, 1, b, 1);
}

static void add_scaled(double *sum, double factor, const double *x, int64_t count) {
    cblas_daxpy((int)count, factor, x, 1, sum, 1);
}

// ---- Elementwise

static double activated(int64_t function, double x) {
    if (function == ACTIVATION_SILU)
        return x / (1 + exp(-x));
    if (function == ACTIVATION_SIGMOID)
        return 1 / (1 + exp(-x));
    return 0.5 * x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

static double activation_slope(int64_t function, double x) {
    const double step = 1e-5;
    return (activated(function, x + step) - activated(function, x - step)) / (2 * step);
}

// clang-format off
ELEMENTWISE(fill, out, v->value)
ELEMENTWISE(random, out, (float)v->scale * random_value(v->seed, i, v->normal))
ELEMENTWISE(copy, out, v->x.values[i])
ELEMENTWISE(scale, out, v->factor * v->x.values[i])
ELEMENTWISE(add, out, v->a.values[i] + v->b.values[i])
ELEMENTWISE(mul, out, v->a.values[i] * v->b.values[i])
ELEMENTWISE(div, out, v->a.values[i] / v->b.values[i])
ELEMENTWISE(activation, out, activated(v->function, v->x.values[i]))
ELEMENTWISE(scale_rows, out, v->factors.values[i / v->x.columns] * v->x.values[i])
// clang-format on

FORMULA(pad) {
    EACH_CELL (row, column, v->x)
        AT(v->out, v->row + row, v->column + column) = AT(v->x, row, column);
}

FORMULA(activation_backward) {
    EACH_ELEMENT (i, v->dx)
        v->dx.values[i] = v->dy.values[i] * activation_slope(v->function, v->x.values[i]);
    formula_activation(&(activation_values){v->x, v->out, v->function});
}

FORMULA(quantize_fp8);

static void quantize_side_by_side(Matrix left, Matrix right, Matrix codes, Matrix scales) {
    Matrix both = {allocate(elements(codes) + 1, sizeof(double)), codes.rows, codes.columns, DTYPE_BF16};
    EACH_CELL (row, column, both)
        AT(both, row, column) =
            rounded(DTYPE_BF16,
                    column < left.columns ? AT(left, row, column) : AT(right, row, column - left.columns));
    formula_quantize_fp8(&(quantize_fp8_values){both, codes, scales, 0});
    free(both.values);
}

FORMULA(gated) {
    EACH_ELEMENT (i, v->out)
        v->out.values[i] = activated(v->function, v->gate.values[i]) * v->up.values[i];
    quantize_side_by_side(v->out, v->out, v->codes, v->scales);
}

FORMULA(gated_backward) {
    EACH_ELEMENT (i, v->dy) {
        v->dgate.values[i] =
            v->dy.values[i] * v->up.values[i] * activation_slope(v->function, v->gate.values[i]);
        v->dup.values[i] = v->dy.values[i] * activated(v->function, v->gate.values[i]);
    }
    formula_gated(&(gated_values){v->gate, v->up, v->out, .function = v->function});
    quantize_side_by_side(v->dgate, v->dup, v->codes, v->scales);
}

// ---- Rows

static bool has_row(Matrix matrix, double row) {
    return row >= 0 && row < (double)matrix.rows;
}

FORMULA(gather_rows) {
    EACH_CELL (row, column, v->out)
        if (has_row(v->table, v->indices.values[row]))
            AT(v->out, row, column) = AT(v->table, (int64_t)v->indices.values[row], column);
}

FORMULA(scatter_rows) {
    EACH_CELL (row, column, v->x)
        if (has_row(v->out, v->indices.values[row]))
            AT(v->out, (int64_t)v->indices.values[row], column) += AT(v->x, row, column);
}

FORMULA(put_rows) {
    EACH_CELL (row, column, v->x)
        if (has_row(v->table, v->indices.values[row]))
            AT(v->table, (int64_t)v->indices.values[row], column) = AT(v->x, row, column);
}

FORMULA(add_rows) {
    formula_scatter_rows(&(scatter_rows_values){v->x, v->indices, v->table});
}

static double or_one(Matrix optional, int64_t index) {
    return optional.columns ? optional.values[index] : 1;
}

FORMULA(scale_columns) {
    EACH_CELL (row, column, v->x)
        AT(v->out, row, column) =
            AT(v->x, row, column) * v->factors.values[column] / or_one(v->divisors, column);
}

FORMULA(sum_columns) {
    EACH_ELEMENT (i, v->x)
        v->total.values[i % v->x.columns] +=
            v->x.values[i] * or_one(v->weights, i) / or_one(v->divisors, i % v->x.columns);
}

FORMULA(deal_columns) {
    EACH_CELL (row, column, v->x)
        AT(v->out, column / v->out.columns * v->x.rows + row, column % v->out.columns) =
            AT(v->x, row, column);
}

FORMULA(collect_columns) {
    EACH_CELL (row, column, v->out)
        AT(v->out, row, column) = AT(v->x, column / v->x.columns * v->out.rows + row, column % v->x.columns);
}

FORMULA(row_norms) {
    EACH_ELEMENT (row, v->out)
        v->out.values[row] = sqrt(dot(&AT(v->x, row, 0), &AT(v->x, row, 0), v->x.columns));
}

FORMULA(group_sum) {
    EACH_ELEMENT (i, v->x)
        if (v->groups.values[i] == (double)v->group && has_row(v->out, v->examples.values[i]))
            v->out.values[(int64_t)v->examples.values[i]] += v->x.values[i];
}

FORMULA(group_spread) {
    EACH_ELEMENT (i, v->out)
        if (v->groups.values[i] == (double)v->group && has_row(v->x, v->examples.values[i]))
            v->out.values[i] = v->x.values[(int64_t)v->examples.values[i]];
}

FORMULA(sum) {
    EACH_ELEMENT (i, v->x)
        v->out.values[0] += v->x.values[i];
}

// ---- Preference losses

FORMULA(curve) {
    EACH_ELEMENT (i, v->x) {
        double x = v->x.values[i], complement = fmax(1 - exp(x), 1e-7);
        const double results[CURVE_COUNT][2] = {
            [CURVE_LOG_SIGMOID] = {-log(1 + exp(-x)), 1 / (1 + exp(x))},
            [CURVE_LOG_ODDS] = {x - log(complement), 1 / complement},
            [CURVE_RELU] = {fmax(x, 0), x > 0},
            [CURVE_TANH] = {tanh(x), pow(cosh(x), -2)},
        };
        v->out.values[i] = results[v->function][v->derivative];
    }
}

// ---- Quantized weights, where each format itself is defined in fp32

static int nearest_level(float level(int), int count, float value, double largest) {
    float unit = largest > 0 ? value * (1 / (float)largest) : 0;
    int code = 0;
    while (code + 1 < count && unit > (level(code) + level(code + 1)) / 2)
        code++;
    return code;
}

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
        v->out.values[i] = level(i % 2 ? byte % 16 : byte / 16) * scale;
    }
}

FORMULA(dequantize_nf4) {
    dequantize_blocks(v, nf4_level);
}

FORMULA(dequantize_fp4) {
    dequantize_blocks(&(dequantize_nf4_values){v->codes, v->scales, v->group_scales, v->offset, v->out},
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
            AT(v->codes, row, column) = e4m3_code(value);
        else
            split_into(&AT(v->codes, row, plain + 4 * (column - plain)), value, 1);
    }
}

FORMULA(complete_fp8) {
    formula_quantize_fp8(&(quantize_fp8_values){v->x, v->codes, v->scales, v->split});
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
    dequantize_blocks(&(dequantize_nf4_values){v->codes, v->scales, v->group_scales, v->offset, x},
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

// ---- Matmuls. Those with dropout are written as dropout and matmul.

FORMULA(matmul) {
    int inner = (int)(v->transpose_a ? v->a.rows : v->a.columns);
    int a_row = (int)v->a.columns, b_row = (int)v->b.columns;
    EACH_CELL (row, column, v->out)
        AT(v->out, row, column) =
            v->alpha * cblas_ddot(inner, v->a.values + row * (v->transpose_a ? 1 : a_row),
                                  v->transpose_a ? a_row : 1,
                                  v->b.values + column * (v->transpose_b ? b_row : 1),
                                  v->transpose_b ? 1 : b_row) +
            (v->addend.columns ? AT(v->addend, row, column) : 0);
}

FORMULA(dropout) {
    RandomBlock block = {0};
    EACH_CELL (row, column, v->x) {
        if (column % 8 == 0)
            block = dropout_block(v->site, (int32_t)AT(v->keys, row, 0), (int32_t)AT(v->keys, row, 1),
                                  column / 8);
        bool kept = dropout_keeps(&block, (int)(column % 8), dropout_threshold(v->rate));
        AT(v->out, row, column) = kept ? AT(v->x, row, column) / (1 - v->rate) : 0;
    }
    EACH_ELEMENT (i, v->addend)
        v->out.values[i] += v->addend.values[i];
}

static Matrix zeros_shaped_like(Matrix model) {
    model.values = allocate(elements(model) + 1, sizeof(double));
    return model;
}

FORMULA(dropout_matmul) {
    Matrix dropped = zeros_shaped_like(v->x);
    for (int64_t site = 0, rank = v->w.rows / v->sites->count; site < v->sites->count; site++) {
        formula_dropout(
            &(dropout_values){v->x, v->keys, dropped, .rate = v->rate, (int64_t)v->sites->values[site]});
        for (int64_t row = 0; row < v->x.rows; row++)
            for (int64_t i = site * rank; i < (site + 1) * rank; i++)
                AT(v->out, row, i) = v->alpha * dot(&AT(dropped, row, 0), &AT(v->w, i, 0), v->x.columns);
    }
    free(dropped.values);
}

FORMULA(dropout_matmul_dx) {
    for (int64_t site = 0, rank = v->w.rows / v->sites->count; site < v->sites->count; site++) {
        Matrix term = zeros_shaped_like(v->dx);
        for (int64_t row = 0; row < v->dx.rows; row++)
            for (int64_t i = site * rank; i < (site + 1) * rank; i++)
                add_scaled(&AT(term, row, 0), AT(v->dy, row, i), &AT(v->w, i, 0), v->dx.columns);
        formula_dropout(
            &(dropout_values){term, v->keys, term, .rate = v->rate, (int64_t)v->sites->values[site]});
        formula_add(&(add_values){v->dx, term, v->dx});
        free(term.values);
    }
}

FORMULA(dropout_matmul_dw) {
    Matrix dropped = zeros_shaped_like(v->x);
    for (int64_t site = 0, rank = v->dw.rows / v->sites->count; site < v->sites->count; site++) {
        formula_dropout(
            &(dropout_values){v->x, v->keys, dropped, .rate = v->rate, (int64_t)v->sites->values[site]});
        for (int64_t row = 0; row < v->x.rows; row++)
            for (int64_t i = site * rank; i < (site + 1) * rank; i++)
                add_scaled(&AT(v->dw, i, 0), AT(v->dy, row, i), &AT(dropped, row, 0), v->x.columns);
    }
    free(dropped.values);
}

// ---- Norms

// Of the run of columns from element `first` on that is normalized together.
typedef struct {
    double mean, rms;
} Moments;

static Moments moments_of(const rmsnorm_values *v, int64_t first) {
    double width = (double)v->weight.columns, mean = 0, squares = 0;
    EACH_ELEMENT (i, v->weight)
        mean += v->centered ? v->x.values[first + i] / width : 0;
    EACH_ELEMENT (i, v->weight)
        squares += pow(v->x.values[first + i] - mean, 2);
    return (Moments){mean, sqrt(squares / width + v->eps)};
}

FORMULA(rmsnorm) {
    bool rounds = v->out.dtype != DTYPE_F32 && !v->centered && !v->plus_one;
    for (int64_t first = 0; first < elements(v->out); first += v->weight.columns) {
        Moments run = moments_of(v, first);
        EACH_ELEMENT (i, v->weight) {
            double n = (v->x.values[first + i] - run.mean) / run.rms;
            v->out.values[first + i] =
                (v->weight.values[i] + (double)v->plus_one) * (rounds ? rounded(v->out.dtype, n) : n) +
                (v->shift.columns ? v->shift.values[first + i] : 0);
        }
    }
}

FORMULA(rmsnorm_backward) {
    const rmsnorm_values forward = {v->x, v->weight, v->out, v->shift, v->eps, v->centered, v->plus_one};
    double width = (double)v->weight.columns;
    for (int64_t first = 0; first < elements(v->x); first += v->weight.columns) {
        Moments run = moments_of(&forward, first);
        double *x = &v->x.values[first], *dx = &v->dx.values[first], rms_gradient = 0, mean_gradient = 0;
        EACH_ELEMENT (i, v->weight) {
            dx[i] = v->dy.values[first + i] * (v->weight.values[i] + (double)v->plus_one) / run.rms;
            rms_gradient -= dx[i] * (x[i] - run.mean) / run.rms;
            mean_gradient -= v->centered ? dx[i] : 0;
        }
        EACH_ELEMENT (i, v->weight)
            dx[i] += (rms_gradient * (x[i] - run.mean) / run.rms + mean_gradient) / width +
                     (v->addend.columns ? v->addend.values[first + i] : 0);
    }
    formula_rmsnorm(&forward);
}

// ---- Attention

FORMULA(rope_table) {
    int64_t count = v->table.columns / 2;
    EACH_CELL (row, column, v->table) {
        bool is_long = v->lengths.columns && v->lengths.values[row] > (double)v->long_above;
        double frequency = v->frequencies->values[is_long * count + column % count];
        double angle = (float)v->positions.values[row] * (float)frequency;
        double periods = v->growth_period ? floor(v->positions.values[row] / (double)v->growth_period) : 0;
        double scale = v->scale * (1 + v->growth * log1p(periods));
        AT(v->table, row, column) = scale * (column < count ? cos(angle) : sin(angle));
    }
}

FORMULA(rope) {
    int64_t count = v->table.columns / 2;
    EACH_CELL (row, column, v->x) {
        int64_t j = column % v->head_size;
        double *out = &AT(v->out, row, column), *x = &AT(v->x, row, column);
        *out = *x;
        if (j < 2 * count) {
            double sine = AT(v->table, row, count + j % count) * (v->inverse ? -1 : 1);
            *out = *x * AT(v->table, row, j % count) + (j < count ? -x[count] : x[-count]) * sine;
        }
    }
}

FORMULA(split_heads) {
    EACH_CELL (row, column, v->x) {
        int64_t piece = column / v->head_size;
        AT(piece % 2 ? v->second : v->first, row, piece / 2 * v->head_size + column % v->head_size) =
            AT(v->x, row, column);
    }
}

FORMULA(join_heads) {
    EACH_CELL (row, column, v->out) {
        int64_t piece = column / v->head_size;
        AT(v->out, row, column) =
            AT(piece % 2 ? v->second : v->first, row, piece / 2 * v->head_size + column % v->head_size);
    }
}

Segment segment_of(Matrix segments, int64_t index) {
    const double *row = &AT(segments, index, 0);
    return (Segment){(int32_t)row[0], (int32_t)row[1], (int32_t)row[2], (int32_t)row[3], (int32_t)row[4]};
}

typedef struct {
    int64_t row, number;
} Key;

// Lists the keys that a row of q sees, and gives their count.
static int64_t visible_keys(Matrix segments, int64_t query, int64_t window, Key *keys) {
    Segment own = segment_of(segments, 0);
    for (int64_t index = 1; query >= own.query_start + own.query_length; index++)
        own = segment_of(segments, index);
    int64_t inherited = 0, count = 0;
    for (Segment part = own; part.parent >= 0; inherited += part.key_length)
        part = segment_of(segments, part.parent);
    int64_t number = inherited + own.key_length - (own.query_start + own.query_length - query);
    for (int64_t j = number; j >= 0 && (window == 0 || j > number - window); j--) {
        for (; j < inherited; inherited -= own.key_length)
            own = segment_of(segments, own.parent);
        keys[count++] = (Key){own.key_start + j - inherited, j};
    }
    return count;
}

static double capped(double score, double cap) {
    return cap > 0 ? cap * tanh(score / cap) : score;
}

static double kept_share(Matrix keys, double rate, int64_t site, int64_t query, int64_t head, Key key) {
    if (rate == 0)
        return 1;
    RandomBlock block = attention_dropout_block(site, (int32_t)AT(keys, query, 0),
                                                (int32_t)AT(keys, query, 1), head, key.number / 8);
    return dropout_keeps(&block, (int)(key.number % 8), dropout_threshold(rate)) / (1 - rate);
}

FORMULA(attention) {
    Key *keys = allocate(v->k.rows + 1, sizeof *keys);
    int64_t size = v->head_size;
    EACH_CELL (query, head, v->lse) {
        int64_t count = visible_keys(v->segments, query, v->window, keys);
        int64_t key_column = head / (v->q.columns / v->k.columns) * size;
        double total = 0, *out = &AT(v->out, query, head * size);
        for (int64_t j = 0; j < count; j++) {
            double product = dot(&AT(v->q, query, head * size), &AT(v->k, keys[j].row, key_column), size);
            double weight = exp(capped(v->scale * product, v->cap));
            double kept = kept_share(v->keys, v->rate, v->site, query, head, keys[j]);
            add_scaled(out, kept * weight, &AT(v->v, keys[j].row, key_column), size);
            total += weight;
        }
        for (int64_t i = 0; i < size; i++)
            out[i] /= total;
        AT(v->lse, query, head) = log(total);
    }
    free(keys);
}

FORMULA(attention_backward) {
    Key *keys = allocate(v->k.rows + 1, sizeof *keys);
    int64_t size = v->head_size;
    EACH_CELL (query, head, v->lse) {
        int64_t count = visible_keys(v->segments, query, v->window, keys);
        int64_t key_column = head / (v->q.columns / v->k.columns) * size;
        const double *q = &AT(v->q, query, head * size), *dout = &AT(v->dout, query, head * size);
        double mean_dp = dot(dout, &AT(v->out, query, head * size), size);
        for (int64_t j = 0; j < count; j++) {
            int64_t row = keys[j].row;
            const double *k = &AT(v->k, row, key_column);
            double score = v->scale * dot(q, k, size);
            double p = exp(capped(score, v->cap) - AT(v->lse, query, head));
            double kept = kept_share(v->keys, v->rate, v->site, query, head, keys[j]);
            double ds = p * (kept * dot(dout, &AT(v->v, row, key_column), size) - mean_dp);
            ds /= v->cap > 0 ? pow(cosh(score / v->cap), 2) : 1;
            add_scaled(&AT(v->dq, query, head * size), v->scale * ds, k, size);
            add_scaled(&AT(v->dk, row, key_column), v->scale * ds, q, size);
            add_scaled(&AT(v->dv, row, key_column), kept * p, dout, size);
        }
    }
    free(keys);
}

// ---- Head and optimizer

static double capped_logit(const logprob_values *v, int64_t row, int64_t column) {
    double logit = AT(v->logits, row, column);
    return v->cap > 0 ? v->cap * tanh(logit / v->cap) : logit;
}

static void describe_logits(const logprob_values *v, int64_t row, double total) {
    for (int64_t i = 0; i < v->logits.columns; i++) {
        double logit = capped_logit(v, row, i);
        v->mean.values[row] += logit / (double)v->logits.columns;
        v->entropy.values[row] -= exp(logit) / total * (logit - log(total));
    }
}

FORMULA(logprob) {
    for (int64_t row = 0; row < v->logits.rows; row++) {
        int64_t token = (int64_t)v->tokens.values[row];
        double total = 0;
        for (int64_t i = 0; i < v->logits.columns; i++)
            total += exp(capped_logit(v, row, i));
        double chosen = token >= 0 && token < v->logits.columns ? capped_logit(v, row, token) : 0;
        v->out.values[row] = chosen - log(total);
        if (v->mean.columns)
            describe_logits(v, row, total);
        for (int64_t i = 0; v->hit.columns && i < v->logits.columns; i++)
            v->hit.values[row] = (i == 0 || v->hit.values[row]) && capped_logit(v, row, i) <= chosen;
        for (int64_t i = 0; i < v->slope.columns; i++)
            AT(v->slope, row, i) = exp2((double)v->slope_exponent) *
                                   ((i == token) - exp(capped_logit(v, row, i)) / total) /
                                   (v->cap > 0 ? pow(cosh(AT(v->logits, row, i) / v->cap), 2) : 1);
    }
}

FORMULA(sum_squares) {
    v->total.values[0] += dot(v->x.values, v->x.values, elements(v->x));
}

FORMULA(adamw) {
    double norm = sqrt(v->norm_squared.values[0]), rate = v->schedule.values[0];
    double clipping = v->clip > 0 ? fmin(1, v->clip / (norm + 1e-6)) : 1;
    EACH_ELEMENT (i, v->parameter) {
        double gradient = clipping * v->gradient.values[i], *mean = &v->mean.values[i],
               *variance = &v->variance.values[i];
        v->gradient.values[i] = 0;
        if (!isfinite(norm))
            continue;
        *mean = v->beta1 * *mean + (1 - v->beta1) * gradient;
        *variance = v->beta2 * *variance + (1 - v->beta2) * gradient * gradient;
        double update = *mean / v->schedule.values[1] / (sqrt(*variance / v->schedule.values[2]) + v->eps);
        v->parameter.values[i] -= rate * (update + v->weight_decay * v->parameter.values[i]);
    }
}

static Matrix dequantized(Matrix codes, Matrix scales, float level(int)) {
    Matrix values = {allocate(elements(codes), sizeof(double)), codes.rows, codes.columns, DTYPE_F32};
    EACH_ELEMENT (i, codes)
        values.values[i] = level((int)codes.values[i]) * scales.values[i / MOMENT_BLOCK];
    return values;
}

static void encode(Matrix values, Matrix codes, Matrix scales, float level(int)) {
    EACH_ELEMENT (i, scales)
        scales.values[i] = 0;
    EACH_ELEMENT (i, values)
        scales.values[i / MOMENT_BLOCK] = fmax(scales.values[i / MOMENT_BLOCK], fabs(values.values[i]));
    EACH_ELEMENT (i, values) {
        int code = nearest_level(level, 256, (float)values.values[i], scales.values[i / MOMENT_BLOCK]);
        codes.values[i] = code - (level(code) == 0 && values.values[i] < 0);
    }
}

FORMULA(adamw_8bit) {
    if (!isfinite(v->norm_squared.values[0]))
        return;
    Matrix mean = dequantized(v->mean_codes, v->mean_scales, scale_level);
    Matrix variance = dequantized(v->variance_codes, v->variance_scales, variance_level);
    formula_adamw(&(adamw_values){v->parameter, v->gradient, mean, variance, v->norm_squared, v->schedule,
                                  v->beta1, v->beta2, v->eps, v->weight_decay, v->clip});
    encode(mean, v->mean_codes, v->mean_scales, scale_level);
    encode(variance, v->variance_codes, v->variance_scales, variance_level);
    free(mean.values);
    free(variance.values);
}

ELEMENTWISE(unscale, x, v->x.values[i] / v->scale.values[0])

FORMULA(adjust_scale) {
    double *scale = v->scale.values, *streak = v->streak.values;
    *v->overflowed.values = !isfinite(*v->norm_squared.values);
    if (*v->overflowed.values) {
        *scale /= 2;
        *streak = 0;
    } else if (++*streak == (double)v->interval) {
        *scale *= *scale < 0x1p127 ? 2 : 1;
        *streak = 0;
    }
}

void formula_apply(Op op, const Values *values) {
    switch (op) {
#define OP(name, ...)                                                                                        \
    case OP_##name:                                                                                          \
        formula_##name(&values->name);                                                                       \
        break;
#define RUNTIME_OP(...)
#include "kernels/ops.def"
    default:
        CHECK_THAT(false, "%s has no formula", OPS[op].name);
    }
}

Values formula_reference(Op op, const Arguments *args) {
    Values values = values_of(op, args, INPUTS);
    formula_apply(op, &values);
    for (int i = 0; i < OPS[op].operand_count; i++) {
        Matrix output = values.operands[i];
        if (OPS[op].operands[i].written)
            EACH_ELEMENT (j, output)
                output.values[j] = rounded(output.dtype, output.values[j]);
    }
    return values;
}
