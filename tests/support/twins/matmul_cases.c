// The cases of matmuls and dropout.
#include "kernels/parts.h"
#include "tests/support/twins/families.h"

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

int64_t cases_set_parts(Arguments *args, const int64_t *rows, int64_t columns, bool double_quantized) {
    int64_t total = 0;
    for (int64_t part = 0; part < MAX_PARTS && rows[part]; total += rows[part++]) {
        Tensor *own = &args->operands[FIRST_PART_OPERAND + part * PART_OPERANDS];
        int64_t blocks = rows[part] * columns / NF4_BLOCK;
        own[0] = shaped(DTYPE_U8, 1, blocks * NF4_BLOCK / 2);
        own[1] = shaped(double_quantized ? DTYPE_U8 : DTYPE_F32, 1, blocks);
        if (double_quantized)
            own[2] = shaped(DTYPE_F32, 1, divide_up(blocks, NF4_GROUP)), own[3] = shaped(DTYPE_F32, 1, 1);
    }
    return total;
}

typedef struct {
    int64_t rows, parts[MAX_PARTS], columns, narrow;
    bool gpu_only;
} Stored;

// The larger ones reach Hopper's kernel: its edges, parts that end inside a tile, and several jobs for a
// block.
static const Stored STORED[] = {
    {0, {64}, 64, 8, false},
    {3, {64, 128, 64}, 128, 67, false},
    {1, {512}, 512, 0, true},
    {300, {576, 64, 128}, 704, 24, true},
    {130, {448, 192}, 576, 136, true},
    {1290, {3392}, 512, 16, true},
    {1290, {320, 192}, 3392, 64, true},
};

static Case stored_case(const Stored *stored, Dtype type, bool transpose, int turn) {
    Case built = {.args.matmul_nf4 = {.transpose = transpose, .fp4 = turn % 5 == 1},
                  .placement = (Placement[]){PACKED, PADDED, PACKED, ONE_RAGGED, PADDED}[turn / 2 % 5],
                  .in_place = turn % 4 == 1,
                  .gpu_only = stored->gpu_only};
    matmul_nf4_args *op = &built.args.matmul_nf4;
    int64_t rows = cases_set_parts(&built.args, stored->parts, stored->columns, turn % 7 < 5);
    op->a = shaped(type, stored->rows, (transpose ? stored->columns : rows) + stored->narrow);
    op->out = shaped(type, stored->rows, transpose ? rows : stored->columns);
    if (stored->narrow)
        op->factor =
            transpose ? shaped(type, rows, stored->narrow) : shaped(type, stored->narrow, stored->columns);
    op->addend = turn % 3 ? op->out : ABSENT;
    if (turn % 6 == 2 && !built.in_place)
        built.placement = LAST_REPEATED;
    return built;
}

static void add_stored(Cases *cases) {
    for (size_t index = 0; index < COUNT_OF(STORED); index++)
        for (Dtype type = 0; dtype_is_float(type); type++)
            for (int transpose = 0; transpose < 2; transpose++)
                cases_add(cases, stored_case(&STORED[index], type, transpose, (int)(cases->count + index)));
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

static const Family FAMILIES[OP_COUNT] = {
    [OP_matmul] = ANY_FLOAT(matmul, MATMULS, 16),
    [OP_dropout] = ANY_FLOAT(dropout, ELEMENTWISE, COUNT_OF(RATES)),
    [OP_dropout_matmul] = ANY_FLOAT(dropout_matmul, DROPOUT_MATMULS, COUNT_OF(SITES)),
    [OP_dropout_matmul_dx] = ANY_FLOAT(dropout_matmul_dx, DROPOUT_MATMULS, COUNT_OF(SITES)),
    [OP_dropout_matmul_dw] = ANY_FLOAT(dropout_matmul_dw, DROPOUT_MATMULS, COUNT_OF(SITES)),
};

void cases_add_matmuls(Cases *cases, Op op) {
    if (op == OP_matmul_nf4)
        add_stored(cases);
    cases_add_family(cases, &FAMILIES[op]);
}
