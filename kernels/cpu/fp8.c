// The FP8 ops, by the rules of kernels/fp8.h. They round as a GPU does, and are no faster than bf16.
#include "kernels/cpu/fp8.h"

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/nf4_reader.h"
#include "kernels/cpu/scalar.h"
#include "kernels/cpu/tile.h"
#include "kernels/fp8.h"

static float element_of(const Tensor *x, bool transpose, int64_t row, int64_t column) {
    return bf16_widen(*(uint16_t *)(transpose ? element_at(x, column, row) : element_at(x, row, column)));
}

static float row_largest(const Tensor *x, bool transpose, int64_t row, float largest) {
    for (int64_t column = 0; column < (transpose ? x->rows : x->columns); column++) {
        float size = fabsf(element_of(x, transpose, row, column));
        largest = size > largest ? size : largest;
    }
    return largest;
}

void cpu_raise_largest(const raise_largest_args *args) {
    float *largest = f32_row(&args->largest, 0);
#pragma omp parallel for schedule(static) if (worth_threads(&args->x))
    for (int64_t row = 0; row < args->largest.rows * args->largest.columns; row++)
        largest[row] = row_largest(&args->x, args->transpose, row, largest[row]);
}

VECTORIZED static void encode_values(const uint16_t *x, int64_t count, float scale, uint8_t *codes) {
    for (int64_t i = 0; i < count; i++)
        codes[i] = fp8_encode(bf16_widen(x[i]) * fp8_normalizer(scale));
}

void quantize_pair_fp8(const Tensor *left, const Tensor *right, const Tensor *codes, const Tensor *scales) {
    if (!codes->columns)
        return;
#pragma omp parallel for schedule(static) if (worth_threads(left))
    for (int64_t row = 0; row < left->rows; row++) {
        float scale = fp8_scale(row_largest(left, false, row, row_largest(right, false, row, 0)));
        *f32_row(scales, row) = scale;
        encode_values(element_at(left, row, 0), left->columns, scale, element_at(codes, row, 0));
        if (right->columns)
            encode_values(element_at(right, row, 0), right->columns, scale,
                          element_at(codes, row, left->columns));
    }
}

static void quantize_row(const quantize_fp8_args *args, int64_t row) {
    const uint16_t *x = element_at(&args->x, row, 0);
    uint8_t *codes = element_at(&args->codes, row, 0);
    int64_t plain = args->x.columns - args->split;
    float scale = *f32_row(&args->scales, row) = fp8_scale(row_largest(&args->x, false, row, 0));
    encode_values(x, plain, scale, codes + (args->leading ? FP8_SPLIT_COLUMNS * args->split : 0));
    for (int64_t i = 0; i < args->split; i++)
        fp8_split(bf16_widen(x[plain + i]) * fp8_normalizer(scale), FP8_LEFT,
                  codes + (args->leading ? 0 : plain) + i * FP8_SPLIT_COLUMNS);
}

void cpu_quantize_fp8(const quantize_fp8_args *args) {
#pragma omp parallel for schedule(static) if (worth_threads(&args->x))
    for (int64_t row = 0; row < args->x.rows; row++)
        quantize_row(args, row);
}

void cpu_complete_fp8(const complete_fp8_args *args) {
    cpu_quantize_fp8(&(quantize_fp8_args){args->x, args->codes, args->scales, args->split, args->leading});
}

void cpu_merge_fp8(const merge_fp8_args *args) {
#pragma omp parallel for schedule(static) if (worth_threads(&args->codes))
    for (int64_t row = 0; row < args->x.rows; row++) {
        const float *old = f32_row(&args->block_scales, row);
        uint8_t *codes = element_at(&args->codes, row, 0);
        float scale =
            span_max(old, args->block_scales.columns, fp8_scale(row_largest(&args->x, false, row, 0)));
        float normalizer = fp8_normalizer(*f32_row(&args->scales, row) = scale);
        for (int64_t i = 0; i < args->x.columns; i++, codes += FP8_SPLIT_COLUMNS)
            fp8_split(element_of(&args->x, false, row, i) * normalizer, FP8_LEFT, codes);
        for (int64_t i = 0; i < args->block_scales.columns * FP8_BLOCK; i++)
            codes[i] = fp8_encode(fp8_decode(codes[i]) * (old[i / FP8_BLOCK] * normalizer));
    }
}

void cpu_split_fp8(const split_fp8_args *args) {
    int64_t columns = args->codes.columns / FP8_SPLIT_COLUMNS;
    for (int64_t row = 0; row < args->scales.rows * args->scales.columns; row++) {
        float least = f32_row(&args->largest, 0)[row];
        float scale = fp8_scale(columns ? row_largest(&args->x, args->transpose, row, least) : least);
        f32_row(&args->scales, 0)[row] = scale;
        for (int64_t column = 0; column < columns; column++)
            fp8_split(element_of(&args->x, args->transpose, row, column) * fp8_normalizer(scale), FP8_RIGHT,
                      element_at(&args->codes, row, column * FP8_SPLIT_COLUMNS));
    }
}

// `values` are a span of the matrix before it is transposed.
VECTORIZED static void encode_span(const float *values, Span span, const float *scales, const Tensor *out,
                                   bool transpose) {
    uint8_t *codes =
        transpose ? element_at(out, span.column, span.row) : element_at(out, span.row, span.column);
    int64_t stride = out->stride;
    if (transpose)
        for (int64_t i = 0; i < span.count; i++)
            codes[i * stride] = fp8_encode(values[i] * fp8_normalizer(scales[span.column + i]));
    else
        for (int64_t i = 0; i < span.count; i++)
            codes[i] = fp8_encode(values[i] * fp8_normalizer(scales[span.row]));
}

void cpu_encode_fp8(const encode_fp8_args *args) {
#pragma omp parallel for schedule(static) if (worth_threads(&args->x))
    for (int64_t number = 0; number < span_count(&args->x); number++) {
        float buffer[SPAN];
        Span span = span_numbered(&args->x, number);
        encode_span(span_read(&args->x, span, buffer), span, args->scales.data, &args->out, args->transpose);
    }
}

void cpu_nf4_to_fp8(const nf4_to_fp8_args *args) {
    dequantize_nf4_args source = nf4_source_of(args);
    Nf4Reader reader;
    nf4_reader_init(&reader, &source, args->fp4 ? LEVELS_FP4 : LEVELS_NF4);
#pragma omp parallel for schedule(static) if (worth_threads(&args->out))
    for (int64_t number = 0; number < span_count(&source.out); number++) {
        float values[SPAN];
        Span span = span_numbered(&source.out, number);
        nf4_read_span(&reader, span, values);
        encode_span(values, span, args->row_scales.data, &args->out, args->transpose);
    }
}

VECTORIZED static Tensor decode_tile(const Tensor *codes, int64_t first_row, int64_t first_column,
                                     TileBuffer *buffer) {
    Tensor part = tensor_part(codes, first_row, first_column, TILE_SHORT, TILE_LONG);
    Tensor tile = tile_over(part.rows, part.columns, buffer);
    for (int64_t row = 0; row < part.rows; row++) {
        const uint8_t *from = element_at(&part, row, 0);
        float *to = f32_row(&tile, row);
        for (int64_t column = 0; column < part.columns; column++)
            to[column] = fp8_decode(from[column]);
    }
    return tile;
}

static void multiply_tile(const matmul_fp8_args *args, int64_t first_row, int64_t first_column) {
    TileBuffer a_buffer, b_buffer, sum_buffer;
    Tensor out = tensor_part(&args->out, first_row, first_column, TILE_SHORT, TILE_SHORT);
    Tensor sum = tile_zeros(out.rows, out.columns, &sum_buffer);
    for (int64_t inner = 0; inner < args->a.columns; inner += TILE_LONG)
        tile_matmul((float)args->alpha, decode_tile(&args->a, first_row, inner, &a_buffer), PLAIN,
                    decode_tile(&args->b, first_column, inner, &b_buffer), TRANSPOSED, 1, sum);
    const float *b_scales = f32_row(&args->b_scales, 0) + first_column;
    for (int64_t row = 0; row < out.rows; row++) {
        float addends[TILE_SHORT] = {0}, *sums = f32_row(&sum, row);
        if (args->addend.columns)
            span_load(&args->addend, (Span){first_row + row, first_column, out.columns}, addends);
        float a_scale = *f32_row(&args->a_scales, first_row + row);
        for (int64_t column = 0; column < out.columns; column++)
            sums[column] = sums[column] * a_scale * b_scales[column] + addends[column];
    }
    tile_write(out, &sum);
}

void cpu_matmul_fp8(const matmul_fp8_args *args) {
#pragma omp parallel for collapse(2) schedule(static)
    for (int64_t row = 0; row < args->out.rows; row += TILE_SHORT)
        for (int64_t column = 0; column < args->out.columns; column += TILE_SHORT)
            multiply_tile(args, row, column);
}

VECTORIZED static SPAN_RULE(dequantize_span) {
    const dequantize_fp8_args *args = context;
    const uint8_t *codes = element_at(&args->codes, 0, span.row * args->out.columns + span.column);
    const float *scales = f32_row(&args->scales, span.row / args->block_rows);
    for (int64_t i = 0; i < span.count;) {
        int64_t block = (span.column + i) / args->block_columns;
        int64_t end = smaller(span.count, (block + 1) * args->block_columns - span.column);
        for (float scale = scales[block]; i < end; i++)
            out[0][i] = fp8_decode(codes[i]) * scale;
    }
}

void cpu_dequantize_fp8(const dequantize_fp8_args *args) {
    span_map((SpanOperands){.out = {&args->out}}, dequantize_span, args);
}
