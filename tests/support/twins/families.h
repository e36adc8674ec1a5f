// Cases from a table. An op's family is a builder, a list of shapes and a number of options; its cases are
// every shape in every float type with every option, packed and in other placements.
#ifndef QLC_TESTS_TWINS_FAMILIES_H
#define QLC_TESTS_TWINS_FAMILIES_H

#include <math.h>

#include "kernels/cpu/span.h"
#include "tests/support/twins/cases.h"

typedef struct {
    int64_t rows, columns;
    int64_t depth; // an inner dimension, a rank, a head size or another operand's rows
} Shape;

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

void cases_add_family(Cases *cases, const Family *family);

#define BUILDER(name)                                                                                        \
    static Case name##_case(__attribute__((unused)) Dtype type, Shape shape,                                 \
                            __attribute__((unused)) int option)
#define PREPARER(name) static void name(__attribute__((unused)) const Case *source, const Arguments *placed)

static const Tensor ABSENT = {0};

static const Shape ELEMENTWISE[] = {{0, 8, 0},    {1, 1, 0},    {3, 7, 0},    {37, 1, 0},
                                    {3, 1031, 0}, {67, 256, 0}, {5, 4104, 0}, {1100, 2056, 0}};

static const Shape WEIGHTS[] = {{0, 64, 0},   {1, 1, 0},    {3, 7, 0},     {1, 64, 0},     {7, 72, 0},
                                {5, 1031, 0}, {33, 576, 0}, {130, 328, 0}, {1100, 2048, 0}};

static inline Tensor indices(Shape shape) {
    return shaped(DTYPE_I32, shape.rows, 1);
}

static inline Tensor matrix(Dtype type, Shape shape) {
    return shaped(type, shape.rows, shape.columns);
}

static inline Tensor list(Dtype type, int64_t count) {
    return count ? shaped(type, 1, count) : shaped(type, 0, 1);
}

static inline Dtype float_after(Dtype type, int steps) {
    return (Dtype)((type + steps) % (DTYPE_F16 + 1));
}

static inline void set_float(const Tensor *t, int64_t row, int64_t column, float value) {
    span_write(t, (Span){row, column, 1}, &value);
}

static inline int32_t *integer_at(const Tensor *t, int64_t row) {
    return element_at(t, row, 0);
}

// Turns a column of random bits into integers from `first` up to, but not including, `end`.
static inline void confine(const Tensor *t, int64_t first, int64_t end) {
    for (int64_t row = 0; row < t->rows; row++)
        *integer_at(t, row) = first + (uint32_t)*integer_at(t, row) % (end - first);
}

static inline void make_positive(const Tensor *t) {
    for (int64_t row = 0; row < t->rows; row++)
        for (int64_t column = 0; column < t->columns; column++) {
            float value;
            span_load(t, (Span){row, column, 1}, &value);
            set_float(t, row, column, fabsf(value) + 0.25f);
        }
}

// Without cancellation, the error of a sum can be judged against the sum.
static inline void prepare_total(__attribute__((unused)) const Case *source, const Arguments *placed) {
    make_positive(&placed->operands[0]);
}

#endif
