// The table of cases. An op has a builder, a list of shapes and a number of options; its cases are every
// shape in every float type with every option, packed and in other placements.
#include "tests/support/twins/cases.h"

#include <math.h>
#include <string.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"
#include "kernels/fp8.h"
#include "kernels/moments.h"

typedef struct {
    int64_t rows, columns;
    int64_t depth; // an inner dimension, a rank, a head size or another operand's rows
} Shape;

// A shape this large is there to fill a GPU's grid more than once, which one case of it does.
enum { LARGE_ELEMENTS = 1 << 19 };

#define BUILDER(name)                                                                                        \
    static Case name##_case(__attribute__((unused)) Dtype type, Shape shape,                                 \
                            __attribute__((unused)) int option)
#define PREPARER(name) static void name(__attribute__((unused)) const Case *source, const Arguments *placed)

static const Tensor ABSENT = {0};

static Tensor matrix(Dtype type, Shape shape) {
    return shaped(type, shape.rows, shape.columns);
}

static Tensor list(Dtype type, int64_t count) {
    return count ? shaped(type, 1, count) : shaped(type, 0, 1);
}

static Dtype float_after(Dtype type, int steps) {
    return (Dtype)((type + steps) % (DTYPE_F16 + 1));
}

static void set_float(const Tensor *t, int64_t row, int64_t column, float value) {
    span_write(t, (Span){row, column, 1}, &value);
}

static int32_t *integer_at(const Tensor *t, int64_t row) {
    return element_at(t, row, 0);
}

// Turns a column of random bits into integers from `first` up to, but not including, `end`.
static void confine(const Tensor *t, int64_t first, int64_t end) {
    for (int64_t row = 0; row < t->rows; row++)
        *integer_at(t, row) = first + (uint32_t)*integer_at(t, row) % (end - first);
}

// Ascends from -1 to about `end` by uneven steps, so that some values repeat and some are missing.
static void ascend(const Tensor *t, int64_t end) {
    for (int64_t row = 0; row < t->rows; row++)
        *integer_at(t, row) = (row - row % 7 % 3) * (end + 2) / t->rows - 1;
}

static void make_positive(const Tensor *t) {
    for (int64_t row = 0; row < t->rows; row++)
        for (int64_t column = 0; column < t->columns; column++) {
            float value;
            span_load(t, (Span){row, column, 1}, &value);
            set_float(t, row, column, fabsf(value) + 0.25f);
        }
}

// ---- Elementwise

static const Shape ELEMENTWISE[] = {{0, 8, 0},    {1, 1, 0},    {3, 7, 0},    {37, 1, 0},
                                    {3, 1031, 0}, {67, 256, 0}, {5, 4104, 0}, {1100, 2056, 0}};

// Where a careless exp overflows, and both zeros.
PREPARER(plant_extremes) {
    static const float extremes[] = {0.0f, -0.0f, 12, -12, 100, -100};
    const Tensor *x = &placed->operands[0];
    for (size_t i = 0; x->rows > 0 && x->columns > 1000 && i < COUNT_OF(extremes); i++)
        set_float(x, x->rows - 1, (int64_t)i, extremes[i]);
}

PREPARER(prepare_div) {
    make_positive(&placed->div.b);
}

BUILDER(fill) {
    return (Case){.args.fill = {matrix(option ? type : DTYPE_U8, shape), option ? -1.3 : 127}};
}

BUILDER(random) {
    return (Case){.args.random = {matrix(type, shape), 0x123456789ABCDEF + shape.rows, option, 0.02}};
}

BUILDER(copy) {
    return (Case){.args.copy = {matrix(type, shape), matrix(float_after(type, option), shape)}};
}

BUILDER(pad) {
    int64_t row = option * 2, column = option == 1 ? 3 : option * 8;
    Tensor out = shaped(float_after(type, option), shape.rows + 2 * row, shape.columns + 2 * column);
    return (Case){.args.pad = {matrix(type, shape), out, row, column}};
}

BUILDER(scale) {
    return (Case){.args.scale = {matrix(type, shape), matrix(type, shape), -0.37}};
}

BUILDER(binary) {
    return (Case){.args.add = {matrix(type, shape), matrix(type, shape), matrix(type, shape)}};
}

BUILDER(div) {
    Case built = binary_case(type, shape, option);
    built.prepare = prepare_div;
    return built;
}

BUILDER(activation) {
    Tensor x = matrix(type, shape);
    return (Case){.args.activation = {x, x, option}, .prepare = plant_extremes};
}

BUILDER(activation_backward) {
    Tensor x = matrix(type, shape);
    return (Case){.args.activation_backward = {x, x, x, option & 2 ? ABSENT : x, option % 2},
                  .prepare = plant_extremes};
}

BUILDER(gated) {
    Tensor x = matrix(type, shape);
    return (Case){.args.gated = {x, x, x, .function = option % 2},
                  .beside = option & 2 ? 1 << 1 : 0,
                  .prepare = plant_extremes};
}

BUILDER(gated_backward) {
    Tensor x = matrix(type, shape);
    return (Case){.args.gated_backward = {x, x, x, x, x, option & 2 ? ABSENT : x, .function = option % 2},
                  .beside = option % 3 ? 0 : 1 << 1 | 1 << 4,
                  .prepare = plant_extremes};
}

// ---- Rows

static const Shape ROWS[] = {{0, 8, 5},     {4, 8, 0},    {1, 1, 1},     {9, 7, 30},
                             {70, 256, 11}, {6, 2051, 9}, {300, 72, 700}};
static const Shape COLUMNS[] = {{0, 1, 3}, {4, 1, 0}, {1, 1, 1}, {9, 1, 30}, {700, 1, 5}, {5000, 1, 600}};

PREPARER(prepare_gather) {
    confine(&placed->gather_rows.indices, -1, placed->gather_rows.table.rows + 1);
}

PREPARER(prepare_scatter) {
    ascend(&placed->scatter_rows.indices, placed->scatter_rows.out.rows);
}

PREPARER(prepare_group_sum) {
    confine(&placed->group_sum.examples, -1, placed->group_sum.out.rows + 1);
    confine(&placed->group_sum.groups, 0, 3);
}

PREPARER(prepare_group_spread) {
    ascend(&placed->group_spread.examples, placed->group_spread.x.rows);
    confine(&placed->group_spread.groups, 0, 3);
}

static Tensor indices(Shape shape) {
    return shaped(DTYPE_I32, shape.rows, 1);
}

BUILDER(gather_rows) {
    return (Case){.args.gather_rows = {shaped(type, shape.depth, shape.columns), indices(shape),
                                       .out = matrix(float_after(type, option), shape)},
                  .prepare = prepare_gather};
}

BUILDER(scatter_rows) {
    return (Case){
        .args.scatter_rows = {matrix(type, shape), indices(shape), shaped(type, shape.depth, shape.columns)},
        .prepare = prepare_scatter};
}

// Every other row, from beyond the table's end to before its start.
PREPARER(prepare_put) {
    const put_rows_args *args = &placed->put_rows;
    for (int64_t row = 0; row < args->indices.rows; row++)
        *(int32_t *)element_at(&args->indices, row, 0) = (int32_t)(args->table.rows + 1 - 2 * row);
}

BUILDER(put_rows) {
    return (Case){
        .args.put_rows = {matrix(type, shape), indices(shape), shaped(type, shape.depth, shape.columns)},
        .prepare = prepare_put};
}

PREPARER(prepare_add_rows) {
    confine(&placed->add_rows.indices, -1, placed->add_rows.table.rows + 1);
}

BUILDER(add_rows) {
    return (Case){
        .args.add_rows = {matrix(type, shape), indices(shape), shaped(DTYPE_F32, shape.depth, shape.columns)},
        .prepare = prepare_add_rows};
}

PREPARER(prepare_divisors) {
    make_positive(&placed->operands[2]);
}

BUILDER(scale_columns) {
    Tensor x = matrix(type, shape), row = list(DTYPE_F32, shape.columns);
    return (Case){.args.scale_columns = {x, row, option ? ABSENT : row, x}, .prepare = prepare_divisors};
}

BUILDER(sum_columns) {
    Tensor x = matrix(type, shape), row = list(DTYPE_F32, shape.columns);
    return (Case){.args.sum_columns = {x, option & 1 ? ABSENT : x, option & 2 ? ABSENT : row, row},
                  .prepare = prepare_divisors};
}

// With the last option, a whole block is past the last column.
BUILDER(deal_columns) {
    int64_t blocks = option + 2, width = divide_up(shape.columns, MIN(blocks, 3));
    Tensor out = shaped(type, blocks * shape.rows, width);
    return (Case){.args.deal_columns = {matrix(type, shape), out, blocks}};
}

BUILDER(collect_columns) {
    deal_columns_args dealt = deal_columns_case(type, shape, option).args.deal_columns;
    return (Case){.args.collect_columns = {dealt.out, dealt.x, dealt.blocks}};
}

BUILDER(row_norms) {
    return (Case){.args.row_norms = {matrix(type, shape), list(DTYPE_F32, shape.rows)}};
}

BUILDER(scale_rows) {
    return (Case){
        .args.scale_rows = {matrix(type, shape), shaped(DTYPE_F32, shape.rows, 1), matrix(type, shape)}};
}

BUILDER(group_sum) {
    return (Case){.args.group_sum = {matrix(type, shape), indices(shape), indices(shape),
                                     shaped(type, shape.depth, 1), option},
                  .prepare = prepare_group_sum};
}

BUILDER(group_spread) {
    return (Case){.args.group_spread = {shaped(type, shape.depth, 1), indices(shape), indices(shape),
                                        matrix(type, shape), option},
                  .prepare = prepare_group_spread};
}

// Certainty, and nearly so, among log-probabilities. Their huge slopes would hide errors in the other rows.
PREPARER(prepare_curve) {
    const Tensor *x = &placed->curve.x;
    make_positive(x);
    for (int64_t row = 0; row < x->rows; row++)
        for (int64_t column = 0; column < x->columns; column++)
            f32_row(x, row)[column] = x->columns == 1 ? -powf(0.3f, (float)(row % 36)) * (float)(row < 36)
                                                      : -fabsf(f32_row(x, row)[column]);
}

BUILDER(curve) {
    int function = option / 2;
    return (Case){.args.curve = {matrix(type, shape), matrix(type, shape), function, option % 2},
                  .prepare =
                      function == CURVE_LOG_ODDS || function == CURVE_EXP ? prepare_curve : plant_extremes};
}

// Without cancellation, the error of a sum can be judged against the sum.
PREPARER(prepare_total) {
    make_positive(&placed->operands[0]);
}

BUILDER(total) {
    return (Case){.args.sum = {matrix(type, shape), shaped(type, 1, 1)}, .prepare = prepare_total};
}

// ---- Quantized weights. FP4's ops have the operands of NF4's, and so their cases.

static const Shape WEIGHTS[] = {{0, 64, 0},   {1, 1, 0},    {3, 7, 0},     {1, 64, 0},     {7, 72, 0},
                                {5, 1031, 0}, {33, 576, 0}, {130, 328, 0}, {1100, 2048, 0}};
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
    if (option)
        return (Case){.args.dequantize_nf4 = {codes, list(DTYPE_F32, blocks), .out = matrix(type, shape)}};
    return (Case){.args.dequantize_nf4 = {codes, list(DTYPE_U8, blocks), group_scales, list(DTYPE_F32, 1),
                                          matrix(type, shape)}};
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

// ---- Matmuls and dropout

static const Shape MATMULS[] = {{0, 8, 16},      {5, 8, 0},      {1, 1, 1},
                                {3, 7, 5},       {67, 33, 259},  {136, 16, 264},
                                {16, 136, 1032}, {136, 200, 16}, {1032, 520, 264}};
static const Shape DROPOUT_MATMULS[] = {{0, 64, 8},    {1, 1, 1},      {9, 27, 3},      {70, 264, 4},
                                        {33, 576, 8},  {130, 320, 16}, {65, 259, 16},   {257, 128, 32},
                                        {67, 200, 64}, {20, 72, 72},   {1100, 1032, 16}};

BUILDER(matmul) {
    bool transpose_a = option & 1, transpose_b = option & 2;
    // An operand may have no rows, but never no columns.
    if (shape.rows == 0)
        transpose_a = false;
    if (shape.depth == 0)
        transpose_a = true, transpose_b = false;
    Tensor a = transpose_a ? shaped(type, shape.depth, shape.rows) : shaped(type, shape.rows, shape.depth);
    Tensor b =
        transpose_b ? shaped(type, shape.columns, shape.depth) : shaped(type, shape.depth, shape.columns);
    Tensor out = matrix(option & 8 ? DTYPE_F32 : type, shape);
    return (Case){.args.matmul = {a, b, option & 4 ? out : ABSENT, out, ABSENT, transpose_a, transpose_b,
                                  option % 3 ? 1 : -0.3}};
}

static Tensor keys(Shape shape) {
    return shaped(DTYPE_I32, shape.rows, 2);
}

static const double RATES[] = {0.1, 0.5, 0};
static const double SITE_VALUES[] = {7, 0x1p52 + 3, 0};
static const Numbers SITES[MAX_DROPOUT_SITES] = {{3, SITE_VALUES}, {2, SITE_VALUES + 1}, {1, SITE_VALUES}};

BUILDER(dropout) {
    return (Case){.args.dropout = {matrix(type, shape), keys(shape), matrix(type, shape),
                                   option == 1 ? matrix(type, shape) : ABSENT, RATES[option],
                                   option ? 5 : 0x7123456789ABCDEF}};
}

static Tensor low_rank(Dtype type, Shape shape, int option) {
    return shaped(type, shape.rows, SITES[option].count * shape.depth);
}

static Tensor weight(Dtype type, Shape shape, int option) {
    return shaped(type, SITES[option].count * shape.depth, shape.columns);
}

BUILDER(dropout_matmul) {
    return (Case){.args.dropout_matmul = {matrix(type, shape), keys(shape), weight(type, shape, option),
                                          low_rank(type, shape, option), ABSENT, RATES[option % 2],
                                          &SITES[option], option ? 1 : 1.7}};
}

BUILDER(dropout_matmul_dx) {
    return (Case){.args.dropout_matmul_dx = {low_rank(type, shape, option), keys(shape),
                                             weight(type, shape, option), matrix(type, shape),
                                             RATES[option % 2], &SITES[option]}};
}

BUILDER(dropout_matmul_dw) {
    return (Case){.args.dropout_matmul_dw = {matrix(type, shape), keys(shape), low_rank(type, shape, option),
                                             weight(DTYPE_F32, shape, option), ABSENT, RATES[option % 2],
                                             &SITES[option]}};
}

// ---- Norms, RoPE, the head and the optimizer

static const Shape NORMS[] = {{0, 8, 0},     {1, 1, 0},      {3, 7, 0},      {37, 128, 0},
                              {30, 576, 0},  {3, 1031, 0},   {5, 4096, 0},   {2, 8200, 0},
                              {1, 20000, 0}, {2200, 264, 0}, {3, 24, 8},     {7, 240, 80},
                              {9, 640, 128}, {3, 512, 256},  {9, 1024, 512}, {5, 984, 328}};
static const Shape HEADS[] = {{0, 64, 64},  {1, 8, 8},      {7, 48, 16},   {70, 576, 64},  {9, 240, 80},
                              {5, 192, 96}, {9, 1280, 128}, {3, 512, 256}, {3, 1024, 512}, {1100, 1024, 128}};
static const Shape LOGITS[] = {{0, 8, 0},    {2, 1, 0},    {9, 7, 0},     {70, 264, 0},
                               {9, 1031, 0}, {3, 8200, 0}, {2, 20011, 0}, {5, 128256, 0}};

// The options take turns at the plain norm, LayerNorm and 1 + weight. A depth is a head size.
BUILDER(rmsnorm) {
    Tensor x = matrix(type, shape), weight = list(type, shape.depth ? shape.depth : shape.columns);
    int kind = option % 3;
    // With one column, a small eps leaves a gradient that is all cancellation.
    double eps = shape.rows % 2 && shape.columns > 1 ? 1e-5 : 0.3;
    return (Case){.args.rmsnorm = {x, weight, x, kind ? x : ABSENT, eps, kind == 1 && !shape.depth,
                                   kind == 2 || (kind && shape.depth)}};
}

BUILDER(rmsnorm_backward) {
    rmsnorm_args norm = rmsnorm_case(type, shape, option).args.rmsnorm;
    Tensor x = norm.x;
    return (Case){.args.rmsnorm_backward = {x, norm.weight, x, option & 1 ? ABSENT : x, x,
                                            option / 2 == 1 ? ABSENT : x, norm.shift, norm.eps, norm.centered,
                                            norm.plus_one}};
}

PREPARER(prepare_rope_table) {
    confine(&placed->rope_table.positions, 0, 131072);
    confine(&placed->rope_table.lengths, 4095, 4099);
}

BUILDER(rope_table) {
    static double values[MAX_HEAD_SIZE];
    static Numbers frequencies[MAX_HEAD_SIZE + 1];
    int64_t count = option == 2 ? shape.depth : shape.depth / 2;
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = pow(0.87, (double)i);
    frequencies[count] = (Numbers){count, values};
    return (Case){.args.rope_table = {indices(shape), shaped(type, shape.rows, shape.depth),
                                      option == 2 ? indices(shape) : ABSENT, &frequencies[count],
                                      option ? 1.19 : 1, 4096, 0.1, option == 1 ? 8192 : 0},
                  .prepare = prepare_rope_table};
}

BUILDER(rope) {
    Tensor x = matrix(type, shape),
           table = shaped(DTYPE_F32, shape.rows, option & 2 ? shape.depth * 3 / 4 : shape.depth);
    return (Case){.args.rope = {x, table, x, shape.depth, option & 1}};
}

// As spread as a trained model's.
static void spread(Tensor logits) {
    logits.rows = logits.stride ? logits.rows : MIN(logits.rows, 1);
    logits.stride = MAX(logits.stride, logits.columns);
    cpu_scale(&(scale_args){logits, logits, 3});
}

// One logit far above the rest, and tokens at and beyond both ends.
PREPARER(prepare_logprob) {
    const logprob_args *args = &placed->logprob;
    int64_t rows = args->logits.rows, columns = args->logits.columns, edges[] = {columns - 1, columns, 0, -1};
    spread(args->logits);
    confine(&args->tokens, 0, columns);
    for (int64_t row = 1; row < rows && row <= (int64_t)COUNT_OF(edges); row++)
        *integer_at(&args->tokens, row) = (int32_t)edges[row - 1];
    if (rows > 2)
        set_float(&args->logits, rows - 1, columns / 2, 100);
}

BUILDER(logprob) {
    Tensor logits = matrix(type, shape), out = shaped(DTYPE_F32, shape.rows, 1);
    Tensor hit = option == 0 ? ABSENT : out, described = option == 2 ? ABSENT : hit;
    return (Case){.args.logprob = {logits, indices(shape), out, option == 1 ? ABSENT : logits, described,
                                   described, hit, option == 2 || option == 5 ? 8 : 0, option == 3 ? 2 : 0,
                                   option > 3 ? 0.75 : 0},
                  .prepare = prepare_logprob};
}

// In the last row each side is sure of another token, so that probabilities underflow.
PREPARER(prepare_divergence) {
    const divergence_args *args = &placed->divergence;
    int64_t last = args->logits.rows - 1;
    spread(args->logits);
    spread(args->reference);
    if (last < 2)
        return;
    set_float(&args->logits, last, 0, 120);
    set_float(&args->reference, last, args->reference.columns / 2, 120);
}

BUILDER(divergence) {
    static const divergence_args OPTIONS[] = {
        {.beta = 0, .reference_cap = 8},
        {.beta = 0.5},
        {.beta = 1, .cap = 8},
        {.beta = 0.1, .cap = 8, .reference_cap = 5, .slope_exponent = 2},
        {.beta = 1}};
    const int64_t widths[] = {shape.columns + 9, shape.columns, shape.columns, divide_up(shape.columns, 3),
                              shape.columns};
    divergence_args args = OPTIONS[option];
    args.logits = matrix(type, shape);
    args.reference = shaped(type, shape.rows, widths[option]);
    args.out = shaped(DTYPE_F32, shape.rows, 1);
    args.slope = option == 4 ? ABSENT : args.logits;
    return (Case){.args.divergence = args, .prepare = prepare_divergence};
}

typedef struct {
    float norm_squared;
    double clip;
} Clipping;

static const Clipping CLIPPINGS[] = {{9, 1}, {0.25f, 1}, {9, 0}, {INFINITY, 1}, {NAN, 0}};

// The learning rate is large, so that the update is not lost beside the parameter.
static void prepare_step(const Case *source, const Tensor *norm_squared, const Tensor *schedule) {
    set_float(norm_squared, 0, 0, ((const Clipping *)source->detail)->norm_squared);
    span_write(schedule, (Span){0, 0, 3}, (const float[]){0.3f, 1 - 0.9f * 0.9f, 1 - 0.95f * 0.95f});
}

PREPARER(prepare_adamw) {
    make_positive(&placed->adamw.variance);
    prepare_step(source, &placed->adamw.norm_squared, &placed->adamw.schedule);
}

BUILDER(adamw) {
    Tensor x = matrix(type, shape);
    return (Case){.args.adamw = {x, x, x, x, list(type, 1), list(type, 3), 0.9, 0.95, 1e-2,
                                 option == 1 ? 0 : 0.1, CLIPPINGS[option].clip},
                  .prepare = prepare_adamw,
                  .detail = &CLIPPINGS[option]};
}

PREPARER(prepare_adamw_8bit) {
    make_positive(&placed->adamw_8bit.mean_scales);
    make_positive(&placed->adamw_8bit.variance_scales);
    prepare_step(source, &placed->adamw_8bit.norm_squared, &placed->adamw_8bit.schedule);
}

BUILDER(adamw_8bit) {
    int64_t count = shape.rows * shape.columns;
    Tensor x = matrix(type, shape), codes = list(DTYPE_U8, count),
           scales = list(type, divide_up(count, MOMENT_BLOCK));
    return (Case){.args.adamw_8bit = {x, x, codes, codes, scales, scales, list(type, 1), list(type, 3), 0.9,
                                      0.95, 1e-2, 0.1, CLIPPINGS[option].clip},
                  .prepare = prepare_adamw_8bit,
                  .detail = &CLIPPINGS[option]};
}

BUILDER(unscale) {
    return (Case){.args.unscale = {matrix(type, shape), list(type, 1)}};
}

static const Shape SCALAR[] = {{1, 1, 0}};

// The squared norm, the scale and the streak, of which 3 earn a doubling.
static const float SCALER_STATES[][3] = {
    {9, 1024, 0}, {9, 1024, 2}, {9, 0x1p127f, 2}, {INFINITY, 1024, 2}, {NAN, 1, 1}};

PREPARER(prepare_adjust_scale) {
    for (int i = 0; i < 3; i++)
        set_float(&placed->operands[i], 0, 0, ((const float *)source->detail)[i]);
}

BUILDER(adjust_scale) {
    Tensor one = matrix(type, shape);
    return (Case){.args.adjust_scale = {one, one, one, one, 3},
                  .prepare = prepare_adjust_scale,
                  .detail = SCALER_STATES[option]};
}

// ---- The table

typedef struct {
    Case (*build)(Dtype type, Shape shape, int option);
    const Shape *shapes;
    size_t shape_count;
    int options;
    Dtype last_type;
} Family;

#define ANY_FLOAT(builder, shapes, options)                                                                  \
    { builder##_case, shapes, COUNT_OF(shapes), options, DTYPE_F16 }
#define ONLY_F32(builder, shapes, options)                                                                   \
    { builder##_case, shapes, COUNT_OF(shapes), options, DTYPE_F32 }

static const Family FAMILIES[OP_COUNT] = {
    [OP_fill] = ANY_FLOAT(fill, ELEMENTWISE, 2),
    [OP_random] = ANY_FLOAT(random, ELEMENTWISE, 2),
    [OP_copy] = ANY_FLOAT(copy, ELEMENTWISE, 3),
    [OP_pad] = ANY_FLOAT(pad, ELEMENTWISE, 3),
    [OP_scale] = ANY_FLOAT(scale, ELEMENTWISE, 1),
    [OP_add] = ANY_FLOAT(binary, ELEMENTWISE, 1),
    [OP_mul] = ANY_FLOAT(binary, ELEMENTWISE, 1),
    [OP_div] = ANY_FLOAT(div, ELEMENTWISE, 1),
    [OP_activation] = ANY_FLOAT(activation, ELEMENTWISE, ACTIVATION_COUNT),
    [OP_activation_backward] = ANY_FLOAT(activation_backward, ELEMENTWISE, 4),
    [OP_gated] = ANY_FLOAT(gated, ELEMENTWISE, 4),
    [OP_gated_backward] = ANY_FLOAT(gated_backward, ELEMENTWISE, 4),
    [OP_gather_rows] = ANY_FLOAT(gather_rows, ROWS, 3),
    [OP_scatter_rows] = ANY_FLOAT(scatter_rows, ROWS, 1),
    [OP_put_rows] = ANY_FLOAT(put_rows, ROWS, 1),
    [OP_add_rows] = ANY_FLOAT(add_rows, ROWS, 1),
    [OP_scale_columns] = ANY_FLOAT(scale_columns, ELEMENTWISE, 2),
    [OP_sum_columns] = ANY_FLOAT(sum_columns, ROWS, 4),
    [OP_deal_columns] = ANY_FLOAT(deal_columns, ROWS, 3),
    [OP_collect_columns] = ANY_FLOAT(collect_columns, ROWS, 3),
    [OP_row_norms] = ANY_FLOAT(row_norms, ELEMENTWISE, 1),
    [OP_scale_rows] = ANY_FLOAT(scale_rows, ELEMENTWISE, 1),
    [OP_group_sum] = ONLY_F32(group_sum, COLUMNS, 2),
    [OP_group_spread] = ONLY_F32(group_spread, COLUMNS, 2),
    [OP_curve] = ONLY_F32(curve, ELEMENTWISE, 2 * CURVE_COUNT),
    [OP_sum] = ONLY_F32(total, ELEMENTWISE, 1),
    [OP_quantize_nf4] = ANY_FLOAT(quantize_nf4, WEIGHTS, 1),
    [OP_quantize_scales] = ONLY_F32(quantize_scales, SCALE_LISTS, 1),
    [OP_dequantize_nf4] = ANY_FLOAT(dequantize_nf4, WEIGHTS, 2),
    [OP_quantize_fp4] = ANY_FLOAT(quantize_nf4, WEIGHTS, 1),
    [OP_dequantize_fp4] = ANY_FLOAT(dequantize_nf4, WEIGHTS, 2),
    [OP_quantize_int8] = ANY_FLOAT(quantize_int8, WEIGHTS, 1),
    [OP_dequantize_int8] = ANY_FLOAT(dequantize_int8, WEIGHTS, 1),
    [OP_dequantize_fp8] = ANY_FLOAT(dequantize_fp8, WEIGHTS, 3),
    [OP_matmul] = ANY_FLOAT(matmul, MATMULS, 16),
    [OP_dropout] = ANY_FLOAT(dropout, ELEMENTWISE, COUNT_OF(RATES)),
    [OP_dropout_matmul] = ANY_FLOAT(dropout_matmul, DROPOUT_MATMULS, COUNT_OF(SITES)),
    [OP_dropout_matmul_dx] = ANY_FLOAT(dropout_matmul_dx, DROPOUT_MATMULS, COUNT_OF(SITES)),
    [OP_dropout_matmul_dw] = ANY_FLOAT(dropout_matmul_dw, DROPOUT_MATMULS, COUNT_OF(SITES)),
    [OP_rmsnorm] = ANY_FLOAT(rmsnorm, NORMS, 3),
    [OP_rmsnorm_backward] = ANY_FLOAT(rmsnorm_backward, NORMS, 6),
    [OP_rope_table] = ONLY_F32(rope_table, HEADS, 3),
    [OP_rope] = ANY_FLOAT(rope, HEADS, 4),
    [OP_logprob] = ANY_FLOAT(logprob, LOGITS, 6),
    [OP_divergence] = ANY_FLOAT(divergence, LOGITS, 5),
    [OP_sum_squares] = ONLY_F32(total, ELEMENTWISE, 1),
    [OP_adamw] = ONLY_F32(adamw, ELEMENTWISE, COUNT_OF(CLIPPINGS)),
    [OP_adamw_8bit] = ONLY_F32(adamw_8bit, WEIGHTS, COUNT_OF(CLIPPINGS)),
    [OP_unscale] = ONLY_F32(unscale, ELEMENTWISE, 1),
    [OP_adjust_scale] = ONLY_F32(adjust_scale, SCALAR, COUNT_OF(SCALER_STATES)),
};

static const struct {
    Placement placement;
    bool in_place;
} VARIANTS[] = {{PACKED, true},      {RAGGED, false}, {PADDED, true},        {FIRST_REPEATED, false},
                {ONE_RAGGED, false}, {RAGGED, true},  {LAST_REPEATED, false}};

void cases_add(Cases *cases, Case added) {
    added.number = (int)cases->count;
    LIST_PUSH(*cases, added);
}

void cases_add_varied(Cases *cases, Case added) {
    size_t turn = 0;
    FOR_EACH (earlier, *cases)
        turn += earlier->placement != PACKED || earlier->in_place;
    added.placement = VARIANTS[turn % COUNT_OF(VARIANTS)].placement;
    added.in_place = VARIANTS[turn % COUNT_OF(VARIANTS)].in_place;
    cases_add(cases, added);
}

static void add_shape(Cases *cases, const Family *family, Shape shape) {
    if (shape.rows * shape.columns >= LARGE_ELEMENTS) {
        Case large = family->build(MIN(DTYPE_BF16, family->last_type), shape, 0);
        large.gpu_only = true;
        cases_add(cases, large);
        return;
    }
    for (Dtype type = DTYPE_F32; type <= family->last_type; type++)
        for (int option = 0; option < family->options; option++) {
            Case built = family->build(type, shape, option);
            cases_add(cases, built);
            for (int i = 0; i < divide_up(COUNT_OF(VARIANTS), family->options); i++)
                cases_add_varied(cases, built);
        }
}

// An f16 norm with either x, dx and addend in f32, or out, shift and dy.
static Case widened_norm(Op op, Case norm, bool wide_x) {
    for (int i = 0; i < OPS[op].operand_count; i++) {
        const char *name = OPS[op].operands[i].name;
        bool goes_with_x = strcmp(name, "x") == 0 || strcmp(name, "dx") == 0 || strcmp(name, "addend") == 0;
        if (strcmp(name, "weight") != 0 && goes_with_x == wide_x)
            norm.args.operands[i].dtype = DTYPE_F32;
    }
    return norm;
}

static void add_mixed_norms(Cases *cases, Op op) {
    for (size_t i = 0, count = cases->count; i < count; i++) {
        Case norm = cases->items[i];
        rmsnorm_args forward =
            op == OP_rmsnorm ? norm.args.rmsnorm : rmsnorm_forward_of(&norm.args.rmsnorm_backward);
        if (forward.x.dtype != DTYPE_F16 || forward.centered || forward.weight.columns != forward.x.columns)
            continue;
        cases_add(cases, widened_norm(op, norm, true));
        cases_add(cases, widened_norm(op, norm, false));
    }
}

// Each f32 case of gather_rows or put_rows again, in i32.
static void add_integer_rows(Cases *cases) {
    for (size_t i = 0, count = cases->count; i < count; i++) {
        Case moved = cases->items[i];
        Tensor *operands = moved.args.operands;
        if (operands[0].dtype != DTYPE_F32 || operands[2].dtype != DTYPE_F32)
            continue;
        operands[0].dtype = operands[2].dtype = DTYPE_I32;
        cases_add(cases, moved);
    }
}

Cases cases_of(Op op) {
    Cases cases = {0};
    if (op == OP_attention || op == OP_attention_backward)
        cases_add_attention(&cases, op);
    for (size_t i = 0; i < FAMILIES[op].shape_count; i++)
        add_shape(&cases, &FAMILIES[op], FAMILIES[op].shapes[i]);
    if (op == OP_rmsnorm || op == OP_rmsnorm_backward)
        add_mixed_norms(&cases, op);
    if (op == OP_gather_rows || op == OP_put_rows)
        add_integer_rows(&cases);
    cases_add_narrow(&cases, op);
    cases_add_fp8(&cases, op);
    cases_add_generation(&cases, op);
    cases_add_recurrent(&cases, op);
    cases_add_experts(&cases, op);
    FOR_EACH (added, cases)
        added->op = op;
    return cases;
}
