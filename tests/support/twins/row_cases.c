// The cases of the ops that move, scale and sum rows and columns.
#include "tests/support/twins/families.h"

static const Shape ROWS[] = {{0, 8, 5},     {4, 8, 0},    {1, 1, 1},     {9, 7, 30},
                             {70, 256, 11}, {6, 2051, 9}, {300, 72, 700}};
static const Shape COLUMNS[] = {{0, 1, 3}, {4, 1, 0}, {1, 1, 1}, {9, 1, 30}, {700, 1, 5}, {5000, 1, 600}};

// Ascends from -1 to about `end` by uneven steps, so that some values repeat and some are missing.
static void ascend(const Tensor *t, int64_t end) {
    for (int64_t row = 0; row < t->rows; row++)
        *integer_at(t, row) = (row - row % 7 % 3) * (end + 2) / t->rows - 1;
}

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

static const Family FAMILIES[OP_COUNT] = {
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
};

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

void cases_add_rows(Cases *cases, Op op) {
    cases_add_family(cases, &FAMILIES[op]);
    if (op == OP_gather_rows || op == OP_put_rows)
        add_integer_rows(cases);
}
