// The cases of the optimizer and the loss scaler.
#include "kernels/moments.h"
#include "tests/support/twins/families.h"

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

static const Family FAMILIES[OP_COUNT] = {
    [OP_adamw] = ONLY_F32(adamw, ELEMENTWISE, COUNT_OF(CLIPPINGS)),
    [OP_adamw_8bit] = ONLY_F32(adamw_8bit, WEIGHTS, COUNT_OF(CLIPPINGS)),
    [OP_unscale] = ONLY_F32(unscale, ELEMENTWISE, 1),
    [OP_adjust_scale] = ONLY_F32(adjust_scale, SCALAR, COUNT_OF(SCALER_STATES)),
};

void cases_add_optimizer(Cases *cases, Op op) {
    cases_add_family(cases, &FAMILIES[op]);
}
