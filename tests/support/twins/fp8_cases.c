// The cases of the FP8 ops, whose floats are all bf16.
#include <math.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"
#include "kernels/fp8.h"
#include "kernels/nf4.h"
#include "tests/support/twins/cases.h"

typedef struct {
    int64_t rows, columns;
    int64_t depth; // split columns, or a matmul's inner dimension
    bool gpu_only;
} Shape;

static const Shape ACTIVATIONS[] = {{0, 16, 0, false},    {1, 1, 1, false},     {3, 7, 2, false},
                                    {5, 1031, 0, false},  {37, 272, 16, false}, {3, 4144, 48, false},
                                    {3, 28704, 32, true}, {2, 40016, 16, true}};
static const Shape GATES[] = {
    {0, 8, 0, false}, {3, 7, 0, false}, {9, 264, 0, false}, {3, 14336, 0, true}, {2, 60008, 0, true}};
static const Shape BLOCKS[] = {{0, 1, 8, false}, {3, 2, 3, false}, {9, 5, 16, false}, {3, 300, 264, true}};
static const Shape WEIGHTS[] = {{1, 1, 0, false},   {3, 7, 0, false},    {16, 32, 0, false},
                                {40, 48, 0, false}, {144, 288, 0, true}, {1040, 2080, 0, true}};
static const Shape MATMULS[] = {{0, 16, 16, false},   {1, 16, 32, false},     {3, 7, 5, false},
                                {67, 80, 272, false}, {331, 272, 4288, true}, {512, 512, 1024, true}};

static Tensor floats(int64_t count) {
    return shaped(DTYPE_F32, 1, count);
}

static Tensor oriented(Shape shape, bool transpose) {
    return transpose ? shaped(DTYPE_BF16, shape.columns, shape.rows)
                     : shaped(DTYPE_BF16, shape.rows, shape.columns);
}

static void change_floats(const Tensor *t, float change(float value, int64_t row, int64_t column)) {
    for (int64_t row = 0; row < (t->stride ? t->rows : MIN(t->rows, 1)); row++)
        for (int64_t column = 0; column < t->columns; column++) {
            float value;
            span_load(t, (Span){row, column, 1}, &value);
            value = change(value, row, column);
            span_write(t, (Span){row, column, 1}, &value);
        }
}

// Rows of very different sizes, the second all zeros, with values down among the subnormals.
static float spread(float value, int64_t row, int64_t column) {
    return row == 1 ? 0 : ldexpf(value, (int)(row % 5 * -9 - column % 19));
}

static float magnitude(float value, int64_t row, int64_t column) {
    (void)row;
    return column == 1 ? 0 : fabsf(value);
}

// Small enough that some values pass 448.
static float scale_of(float value, int64_t row, int64_t column) {
    (void)row, (void)column;
    return fp8_scale(fabsf(value) + 0.1f);
}

// Large enough that a matmul's addend does not hide it.
static float matmul_scale(float value, int64_t row, int64_t column) {
    return 2 * scale_of(value, row, column);
}

// Turns random bits into the codes of evenly spread values.
static void make_codes(const Tensor *t) {
    for (int64_t row = 0; row < t->rows; row++)
        for (int64_t column = 0; column < t->columns; column++) {
            uint8_t *code = element_at(t, row, column);
            *code = fp8_encode((float)*code - 127.5f);
        }
}

// Both above and below those of the split columns, and far enough apart to make subnormals.
static float block_scale(float value, int64_t row, int64_t column) {
    return fp8_scale(ldexpf(fabsf(value) + 0.1f, (int)(row % 3 * 2 - column % 5 * 3)));
}

static float grow_odd_rows(float value, int64_t row, int64_t column) {
    (void)column;
    return row % 2 ? 20 * value : value;
}

// In every other row the split columns raise the scale.
static void begin_quantizing(complete_fp8_args args) {
    Tensor split = args.x;
    args.codes.data = element_at(&args.codes, 0, args.leading * FP8_SPLIT_COLUMNS * args.split);
    args.x.columns = args.codes.columns = args.x.columns - args.split;
    split.data = element_at(&split, 0, args.x.columns);
    split.columns = args.split;
    change_floats(&split, grow_odd_rows);
    cpu_quantize_fp8(&(quantize_fp8_args){args.x, args.codes, args.scales, 0, 0});
}

static void prepare(const Case *source, const Arguments *placed) {
    switch (source->op) {
    case OP_quantize_fp8:
        change_floats(&placed->quantize_fp8.x, spread);
        break;
    case OP_complete_fp8:
        begin_quantizing(placed->complete_fp8);
        break;
    case OP_merge_fp8:
        make_codes(&placed->merge_fp8.codes);
        change_floats(&placed->merge_fp8.block_scales, block_scale);
        break;
    case OP_split_fp8:
        change_floats(&placed->split_fp8.largest, magnitude);
        break;
    case OP_encode_fp8:
        change_floats(&placed->encode_fp8.scales, scale_of);
        break;
    case OP_nf4_to_fp8:
        change_floats(&placed->nf4_to_fp8.row_scales, scale_of);
        break;
    case OP_matmul_fp8:
        make_codes(&placed->matmul_fp8.a);
        make_codes(&placed->matmul_fp8.b);
        change_floats(&placed->matmul_fp8.a_scales, matmul_scale);
        change_floats(&placed->matmul_fp8.b_scales, matmul_scale);
        break;
    default:
        break;
    }
}

static nf4_to_fp8_args recoding(Shape shape, bool transpose, bool twice, bool fp4) {
    int64_t count = shape.rows * shape.columns, blocks = divide_up(count, NF4_BLOCK);
    Tensor out = oriented(shape, transpose), absent = {0};
    out.dtype = DTYPE_U8;
    return (nf4_to_fp8_args){shaped(DTYPE_U8, 1, divide_up(count, 2)),
                             shaped(twice ? DTYPE_U8 : DTYPE_F32, 1, blocks),
                             twice ? floats(divide_up(blocks, NF4_GROUP)) : absent,
                             twice ? floats(1) : absent,
                             floats(out.rows),
                             out,
                             fp4,
                             transpose};
}

static Arguments arguments_of(Op op, Shape shape, int option) {
    bool transpose = option & 1;
    Tensor x = oriented(shape, transpose), absent = {0}, by_row = shaped(DTYPE_F32, shape.rows, 1);
    Tensor out = oriented(shape, false), codes = shaped(DTYPE_U8, shape.rows, shape.columns);
    switch (op) {
    case OP_gated:
        return (Arguments){.gated = {out, out, out, codes, by_row, option}};
    case OP_gated_backward:
        codes = shaped(DTYPE_U8, shape.rows, 2 * shape.columns);
        return (Arguments){
            .gated_backward = {out, out, out, out, out, option ? absent : out, codes, by_row, option}};
    case OP_complete_fp8: // whose fields are the same
    case OP_quantize_fp8:
        codes.columns += (FP8_SPLIT_COLUMNS - 1) * shape.depth;
        return (Arguments){
            .quantize_fp8 = {out, shaped(DTYPE_U8, codes.rows, codes.columns), by_row, shape.depth, option}};
    case OP_merge_fp8:
        codes = shaped(DTYPE_U8, shape.rows, FP8_SPLIT_COLUMNS * shape.depth + FP8_BLOCK * shape.columns);
        return (Arguments){.merge_fp8 = {shaped(DTYPE_BF16, shape.rows, shape.depth),
                                         shaped(DTYPE_F32, shape.rows, shape.columns), codes, by_row}};
    case OP_raise_largest:
        return (Arguments){.raise_largest = {x, floats(shape.rows), transpose}};
    case OP_split_fp8:
        codes = shaped(DTYPE_U8, shape.rows, FP8_SPLIT_COLUMNS * shape.columns);
        return (Arguments){.split_fp8 = {floats(shape.rows), option == 2 ? absent : x, floats(shape.rows),
                                         option == 2 ? absent : codes, transpose}};
    case OP_encode_fp8:
        return (Arguments){.encode_fp8 = {x, floats(shape.rows), codes, transpose}};
    case OP_nf4_to_fp8:
        return (Arguments){.nf4_to_fp8 = recoding(shape, transpose, option & 2, option == 1 || option == 2)};
    default:
        return (Arguments){.matmul_fp8 = {shaped(DTYPE_U8, shape.rows, shape.depth), by_row,
                                          shaped(DTYPE_U8, shape.columns, shape.depth), floats(shape.columns),
                                          option ? out : absent, out, absent, option == 1 ? -0.3 : 1,
                                          option == 3}};
    }
}

#define FAMILY(shapes, options)                                                                              \
    { shapes, COUNT_OF(shapes), options }

void cases_add_fp8(Cases *cases, Op op) {
    static const struct {
        const Shape *shapes;
        size_t count;
        int options;
    } FAMILIES[OP_COUNT] = {
        [OP_gated] = FAMILY(GATES, 2),
        [OP_gated_backward] = FAMILY(GATES, 2),
        [OP_complete_fp8] = FAMILY(ACTIVATIONS, 2),
        [OP_quantize_fp8] = FAMILY(ACTIVATIONS, 2),
        [OP_merge_fp8] = FAMILY(BLOCKS, 1),
        [OP_raise_largest] = FAMILY(WEIGHTS, 2),
        [OP_split_fp8] = FAMILY(WEIGHTS, 3),
        [OP_encode_fp8] = FAMILY(WEIGHTS, 2),
        [OP_nf4_to_fp8] = FAMILY(WEIGHTS, 4),
        [OP_matmul_fp8] = FAMILY(MATMULS, 4),
    };
    for (size_t i = 0; i < FAMILIES[op].count; i++)
        for (int option = 0; option < FAMILIES[op].options; option++) {
            Shape shape = FAMILIES[op].shapes[i];
            Case built = {
                .args = arguments_of(op, shape, option), .gpu_only = shape.gpu_only, .prepare = prepare};
            cases_add(cases, built);
            for (int turn = 0; turn < (shape.gpu_only ? 1 : 4); turn++)
                cases_add_varied(cases, built);
            built.placement = LAST_REPEATED; // which makes the addend a bias
            if (op == OP_matmul_fp8 && option == 2)
                cases_add(cases, built);
        }
}
