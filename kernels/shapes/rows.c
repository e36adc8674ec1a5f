// Checks of the ops that move, scale and sum rows and columns.
#include "kernels/shapes/rules.h"

const char *check_gather_rows(const gather_rows_args *args) {
    REQUIRE((is_float(args->table) && is_float(args->out)) ||
                (args->table.dtype == DTYPE_I32 && args->out.dtype == DTYPE_I32),
            "table and out must be float, or both i32");
    REQUIRE(args->table.columns == args->out.columns, "table and out must be equally wide");
    REQUIRE(is(args->indices, DTYPE_I32, args->out.rows, 1), "indices must be i32 [out's rows, 1]");
    REQUIRE(absent_or_alike(args->inverse, args->indices), "inverse must have the shape and type of indices");
    return NULL;
}

const char *check_scatter_rows(const scatter_rows_args *args) {
    REQUIRE(is_float(args->x) && args->x.dtype == args->out.dtype, "x and out must have one float type");
    REQUIRE(args->x.columns == args->out.columns, "x and out must be equally wide");
    REQUIRE(is(args->indices, DTYPE_I32, args->x.rows, 1), "indices must be i32 [x's rows, 1]");
    return NULL;
}

const char *check_put_rows(const put_rows_args *args) {
    REQUIRE(args->x.dtype != DTYPE_U8 && args->x.dtype == args->table.dtype,
            "x and table must have one float type, or be i32");
    REQUIRE(args->x.columns == args->table.columns, "x and table must be equally wide");
    REQUIRE(is(args->indices, DTYPE_I32, args->x.rows, 1), "indices must be i32 [x's rows, 1]");
    return NULL;
}

const char *check_add_rows(const add_rows_args *args) {
    REQUIRE(is_float(args->x) && is(args->table, DTYPE_F32, args->table.rows, args->x.columns),
            "x must be float, and table f32 and as wide");
    REQUIRE(is(args->indices, DTYPE_I32, args->x.rows, 1), "indices must be i32 [x's rows, 1]");
    return NULL;
}

static const char *by_columns(Tensor x, Tensor row, Tensor divisors) {
    REQUIRE(is_float(x) && is(row, DTYPE_F32, 1, x.columns) && absent_or_alike(divisors, row),
            "x must be float, and factors, divisors and total f32 [1, x's columns]");
    return NULL;
}

const char *check_scale_columns(const scale_columns_args *args) {
    REQUIRE(alike(args->x, args->out), "x and out must have one shape and type");
    return by_columns(args->x, args->factors, args->divisors);
}

const char *check_sum_columns(const sum_columns_args *args) {
    REQUIRE(absent_or_alike(args->weights, args->x), "weights must have x's shape and type");
    return by_columns(args->x, args->total, args->divisors);
}

static const char *dealt(Tensor whole, Tensor parts, int64_t blocks) {
    REQUIRE(is_float(whole) && whole.dtype == parts.dtype, "x and out must have one float type");
    REQUIRE(blocks >= 1 && parts.rows % blocks == 0 && parts.rows / blocks == whole.rows,
            "each block must have the rows of the whole");
    REQUIRE((whole.columns - 1) / blocks < parts.columns, "the blocks must have room for every column");
    return NULL;
}

const char *check_deal_columns(const deal_columns_args *args) {
    return dealt(args->x, args->out, args->blocks);
}

const char *check_collect_columns(const collect_columns_args *args) {
    return dealt(args->out, args->x, args->blocks);
}

const char *check_row_norms(const row_norms_args *args) {
    REQUIRE(is_float(args->x) && is_list(args->out, DTYPE_F32, args->x.rows),
            "x must be float, and out f32 [1, x's rows]");
    return NULL;
}

const char *check_scale_rows(const scale_rows_args *args) {
    REQUIRE(is(args->factors, DTYPE_F32, args->x.rows, 1), "factors must be f32 [x's rows, 1]");
    return elementwise(args->x, args->x, args->out);
}

static const char *grouped(Tensor values, Tensor examples, Tensor groups, Tensor sums) {
    REQUIRE(is(values, DTYPE_F32, values.rows, 1) && is(sums, DTYPE_F32, sums.rows, 1),
            "x and out must be f32 [n, 1]");
    REQUIRE(is(examples, DTYPE_I32, values.rows, 1) && alike(groups, examples),
            "examples and groups must be i32 [n, 1], with a row for each ungrouped value");
    return NULL;
}

const char *check_group_sum(const group_sum_args *args) {
    return grouped(args->x, args->examples, args->groups, args->out);
}

const char *check_group_spread(const group_spread_args *args) {
    return grouped(args->out, args->examples, args->groups, args->x);
}

const char *check_sum(const sum_args *args) {
    REQUIRE(args->x.dtype == DTYPE_F32, "x must be f32");
    REQUIRE(is(args->out, DTYPE_F32, 1, 1), "out must be f32 [1, 1]");
    return NULL;
}
