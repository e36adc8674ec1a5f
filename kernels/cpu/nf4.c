// NF4 and FP4 quantization and its inverse, by the rules of kernels/nf4.h. Threads take whole blocks or
// groups to quantize, and spans of the output to dequantize.
#include "kernels/nf4.h"

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/nf4_reader.h"

VECTORIZED static void quantize_block(const quantize_nf4_args *args, Levels levels, int64_t block) {
    int64_t first = block * NF4_BLOCK, count = smaller(NF4_BLOCK, args->x.rows * args->x.columns - first);
    float values[NF4_BLOCK] = {0};
    span_load(&args->x, (Span){0, first, count}, values); // x has no gaps, so it reads as one long row
    float scale = largest_magnitude(values, NF4_BLOCK), normalizer = nf4_normalizer(scale);
    f32_row(&args->scales, 0)[block] = scale;

    int nibbles[NF4_BLOCK];
    if (levels == LEVELS_FP4)
        for (int i = 0; i < NF4_BLOCK; i++)
            nibbles[i] = fp4_encode(values[i], normalizer);
    else
        for (int i = 0; i < NF4_BLOCK; i++)
            nibbles[i] = nf4_encode(values[i], normalizer);
    uint8_t *codes = element_at(&args->codes, 0, first / 2);
    for (int64_t i = 0; i < (count + 1) / 2; i++)
        codes[i] = nibbles[2 * i] << 4 | nibbles[2 * i + 1];
}

static void quantize(const quantize_nf4_args *args, Levels levels) {
    int64_t blocks = args->scales.rows * args->scales.columns;
#pragma omp parallel for schedule(static) if (worth_threads(&args->x))
    for (int64_t block = 0; block < blocks; block++)
        quantize_block(args, levels, block);
}

void cpu_quantize_nf4(const quantize_nf4_args *args) {
    quantize(args, LEVELS_NF4);
}

void cpu_quantize_fp4(const quantize_fp4_args *args) {
    quantize(&(quantize_nf4_args){args->x, args->codes, args->scales}, LEVELS_FP4);
}

static float quantize_group(const float *scales, int64_t count, float offset, uint8_t *codes) {
    float centered[NF4_GROUP];
    for (int64_t i = 0; i < count; i++)
        centered[i] = scales[i] - offset;
    float group_scale = largest_magnitude(centered, count), normalizer = nf4_normalizer(group_scale);
    for (int64_t i = 0; i < count; i++)
        codes[i] = scale_encode(centered[i], normalizer);
    return group_scale;
}

void cpu_quantize_scales(const quantize_scales_args *args) {
    int64_t blocks = args->x.rows * args->x.columns;
    const float *scales = args->x.data;
    float offset = blocks ? (float)(span_sum(scales, blocks) / (double)blocks) : 0;
    *f32_row(&args->offset, 0) = offset;
#pragma omp parallel for schedule(static) if (worth_threads(&args->x))
    for (int64_t first = 0; first < blocks; first += NF4_GROUP)
        f32_row(&args->group_scales, 0)[first / NF4_GROUP] = quantize_group(
            scales + first, smaller(NF4_GROUP, blocks - first), offset, element_at(&args->scales, 0, first));
}

static float block_scale(const dequantize_nf4_args *args, int64_t block) {
    if (args->scales.dtype == DTYPE_F32)
        return f32_row(&args->scales, 0)[block];
    const uint8_t *codes = args->scales.data;
    return scale_decode(codes[block], f32_row(&args->group_scales, 0)[block / NF4_GROUP],
                        *f32_row(&args->offset, 0));
}

static float factor_of(const dequantize_nf4_args *args, float value) {
    if (args->round_factors)
        span_round(args->out.dtype, &value, 1);
    return value;
}

// Dequantizes `count` elements of one block, from element `first` of the flattened matrix.
static void dequantize_part(const Nf4Reader *reader, int64_t first, int64_t count, float *out) {
    const uint8_t *codes = (const uint8_t *)reader->args->codes.data + first / 2;
    float scale = factor_of(reader->args, block_scale(reader->args, first / NF4_BLOCK));
    if (count == NF4_BLOCK) {
#pragma GCC unroll 32
        for (int i = 0; i < NF4_BLOCK / 2; i++)
            ((LevelPair *)out)[i] = reader->pairs[codes[i]] * scale;
        return;
    }
    for (int64_t i = 0, nibble = first % 2; i < count; i++, nibble++)
        out[i] = reader->pairs[codes[nibble / 2]][nibble % 2] * scale;
}

void nf4_reader_init(Nf4Reader *reader, const dequantize_nf4_args *args, Levels levels) {
    reader->args = args;
    for (int byte = 0; byte < 256; byte++)
        reader->pairs[byte] = (LevelPair){factor_of(args, four_bit_level(levels, byte >> 4)),
                                          factor_of(args, four_bit_level(levels, byte & 15))};
}

void nf4_read_span(const Nf4Reader *reader, Span span, float *out) {
    int64_t first = span.row * reader->args->out.columns + span.column;
    for (int64_t done = 0, count; done < span.count; done += count) {
        count = smaller(NF4_BLOCK - (first + done) % NF4_BLOCK, span.count - done);
        dequantize_part(reader, first + done, count, out + done);
    }
}

static SPAN_RULE(dequantize_span) {
    nf4_read_span(context, span, out[0]);
}

static void dequantize(const dequantize_nf4_args *args, Levels levels) {
    Nf4Reader reader;
    nf4_reader_init(&reader, args, levels);
    span_map((SpanOperands){.out = {&args->out}}, dequantize_span, &reader);
}

void cpu_dequantize_nf4(const dequantize_nf4_args *args) {
    dequantize(args, LEVELS_NF4);
}

void cpu_dequantize_fp4(const dequantize_fp4_args *args) {
    dequantize(&(dequantize_nf4_args){args->codes, args->scales, args->group_scales, args->offset, args->out,
                                      args->round_factors},
               LEVELS_FP4);
}
