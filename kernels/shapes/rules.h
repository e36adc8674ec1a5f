// The types, shapes and attributes that each op accepts. Kernels trust what passes, so this is all that keeps
// a damaged plan from reaching outside its operands. A check reads no data, and gives the broken rule or
// NULL.
#ifndef QLC_KERNELS_SHAPES_RULES_H
#define QLC_KERNELS_SHAPES_RULES_H

#include <math.h>

#include "kernels/ops.h"

#define OP(name, ...) const char *check_##name(const name##_args *args);
#define RUNTIME_OP OP
#include "kernels/ops.def"
#undef OP
#undef RUNTIME_OP

#define REQUIRE(condition, rule)                                                                             \
    do {                                                                                                     \
        if (!(condition))                                                                                    \
            return rule;                                                                                     \
    } while (0)

// Far above any memory, and low enough that sums and small multiples of sizes cannot overflow.
static const int64_t MAX_ELEMENTS = (int64_t)1 << 46;

static const char HEAD_SIZE_RULE[] =
    "head_size must be a multiple of 8, at most 512, that divides the columns";

static inline bool present(Tensor t) {
    return t.columns != 0;
}

static inline bool is_float(Tensor t) {
    return dtype_is_float(t.dtype);
}

static inline bool is(Tensor t, Dtype dtype, int64_t rows, int64_t columns) {
    return t.dtype == dtype && t.rows == rows && t.columns == columns;
}

static inline bool same_shape(Tensor a, Tensor b) {
    return a.rows == b.rows && a.columns == b.columns;
}

static inline bool alike(Tensor a, Tensor b) {
    return a.dtype == b.dtype && same_shape(a, b);
}

static inline bool absent_or_alike(Tensor optional, Tensor model) {
    return !present(optional) || alike(optional, model);
}

// [1, count], or no rows for a count of zero.
static inline bool is_list(Tensor t, Dtype dtype, int64_t count) {
    return t.dtype == dtype && t.rows <= 1 && t.rows * t.columns == count;
}

static inline bool is_flag(int64_t value) {
    return value == 0 || value == 1;
}

static inline bool is_fraction(double value) {
    return value >= 0 && value < 1;
}

static inline bool is_size(double value) {
    return value >= 0 && isfinite(value);
}

static inline int64_t blocks_of(int64_t count, int64_t block) {
    return (count + block - 1) / block;
}

static inline const char *elementwise(Tensor a, Tensor b, Tensor out) {
    REQUIRE(is_float(out) && alike(a, out) && alike(b, out),
            "operands must have one shape and one float type");
    return NULL;
}

static inline const char *dropped(Tensor x, Tensor keys, double rate) {
    REQUIRE(is_fraction(rate), "rate must be at least 0 and below 1");
    REQUIRE(is(keys, DTYPE_I32, x.rows, 2), "keys must be i32 [rows, 2]");
    return NULL;
}

static inline bool splits_into_heads(Tensor t, int64_t head_size) {
    return head_size > 0 && head_size <= MAX_HEAD_SIZE && head_size % 8 == 0 && t.columns % head_size == 0;
}

// Checks the parts of parts.h, and adds up their rows.
const char *check_parts(const Tensor *operands, int64_t columns, int64_t *rows);

#endif
