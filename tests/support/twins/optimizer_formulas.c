// AdamW, and the scaling of the loss.
#include "kernels/moments.h"
#include "tests/support/twins/formula_helpers.h"

FORMULA(sum_squares) {
    v->total.values[0] += dot(v->x.values, v->x.values, elements(v->x));
}

FORMULA(adamw) {
    double norm = sqrt(v->norm_squared.values[0]), rate = v->schedule.values[0];
    double clipping = v->clip > 0 ? fmin(1, v->clip / (norm + 1e-6)) : 1;
    EACH_ELEMENT (i, v->parameter) {
        double gradient = clipping * v->gradient.values[i], *mean = &v->mean.values[i],
               *variance = &v->variance.values[i];
        v->gradient.values[i] = 0;
        if (!isfinite(norm))
            continue;
        *mean = v->beta1 * *mean + (1 - v->beta1) * gradient;
        *variance = v->beta2 * *variance + (1 - v->beta2) * gradient * gradient;
        double update = *mean / v->schedule.values[1] / (sqrt(*variance / v->schedule.values[2]) + v->eps);
        v->parameter.values[i] -= rate * (update + v->weight_decay * v->parameter.values[i]);
    }
}

static Matrix dequantized(Matrix codes, Matrix scales, float level(int)) {
    Matrix values = {allocate(elements(codes), sizeof(double)), codes.rows, codes.columns, DTYPE_F32};
    EACH_ELEMENT (i, codes)
        values.values[i] = level((int)codes.values[i]) * scales.values[i / MOMENT_BLOCK];
    return values;
}

static void encode(Matrix values, Matrix codes, Matrix scales, float level(int)) {
    EACH_ELEMENT (i, scales)
        scales.values[i] = 0;
    EACH_ELEMENT (i, values)
        scales.values[i / MOMENT_BLOCK] = fmax(scales.values[i / MOMENT_BLOCK], fabs(values.values[i]));
    EACH_ELEMENT (i, values) {
        int code = nearest_level(level, 256, (float)values.values[i], scales.values[i / MOMENT_BLOCK]);
        codes.values[i] = code - (level(code) == 0 && values.values[i] < 0);
    }
}

FORMULA(adamw_8bit) {
    if (!isfinite(v->norm_squared.values[0]))
        return;
    Matrix mean = dequantized(v->mean_codes, v->mean_scales, scale_level);
    Matrix variance = dequantized(v->variance_codes, v->variance_scales, variance_level);
    formula_adamw(&(adamw_values){v->parameter, v->gradient, mean, variance, v->norm_squared, v->schedule,
                                  v->beta1, v->beta2, v->eps, v->weight_decay, v->clip});
    encode(mean, v->mean_codes, v->mean_scales, scale_level);
    encode(variance, v->variance_codes, v->variance_scales, variance_level);
    free(mean.values);
    free(variance.values);
}

ELEMENTWISE(unscale, x, v->x.values[i] / v->scale.values[0])

FORMULA(adjust_scale) {
    double *scale = v->scale.values, *streak = v->streak.values;
    *v->overflowed.values = !isfinite(*v->norm_squared.values);
    if (*v->overflowed.values) {
        *scale /= 2;
        *streak = 0;
    } else if (++*streak == (double)v->interval) {
        *scale *= *scale < 0x1p127 ? 2 : 1;
        *streak = 0;
    }
}
