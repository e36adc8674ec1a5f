#include "tests/support/twins/values.h"

#include <math.h>
#include <string.h>

#include "runtime/base/memory.h"

typedef struct {
    int fraction_bits, bias;
} Format;

static const Format FORMATS[] = {[DTYPE_BF16] = {7, 127}, [DTYPE_F16] = {10, 15}};

static double decode_half(Format format, int bits) {
    int exponent = (bits & 0x7FFF) >> format.fraction_bits, one = 1 << format.fraction_bits,
        fraction = bits % one;
    double magnitude =
        ldexp(exponent ? one + fraction : fraction, MAX(exponent, 1) - format.bias - format.fraction_bits);
    if (exponent == 2 * format.bias + 1)
        magnitude = fraction ? NAN : INFINITY;
    return bits & 0x8000 ? -magnitude : magnitude;
}

static double value_at(Tensor t, int64_t index) {
    static double halves[DTYPE_F16 + 1][1 << 16];
    switch (t.dtype) {
    case DTYPE_F32:
        return ((const float *)t.data)[index];
    case DTYPE_I32:
        return ((const int32_t *)t.data)[index];
    case DTYPE_U8:
        return ((const uint8_t *)t.data)[index];
    default: {
        uint16_t bits = ((const uint16_t *)t.data)[index];
        if (halves[t.dtype][bits] == 0)
            halves[t.dtype][bits] = decode_half(FORMATS[t.dtype], bits);
        return halves[t.dtype][bits];
    }
    }
}

static Matrix zeros_like(Tensor t) {
    return (Matrix){allocate(t.rows * t.columns + 1, sizeof(double)), t.rows, t.columns, t.dtype};
}

Matrix matrix_of(Tensor t) {
    Matrix matrix = zeros_like(t);
    for (int64_t row = 0; row < t.rows; row++)
        for (int64_t column = 0; column < t.columns; column++)
            AT(matrix, row, column) = value_at(t, row * t.stride + column);
    return matrix;
}

Values values_of(Op op, const Arguments *args, Side side) {
    const OpInfo *info = &OPS[op];
    Values values = {0};
    for (int i = 0; i < info->operand_count; i++) {
        OperandInfo operand = info->operands[i];
        if (side == INPUTS ? operand.read : operand.written)
            values.operands[i] = matrix_of(args->operands[i]);
        else if (operand.written)
            values.operands[i] = zeros_like(args->operands[i]);
        else
            values.operands[i].dtype = args->operands[i].dtype;
    }
    memcpy((char *)&values + info->operand_count * sizeof(Matrix), op_attributes(op, (Arguments *)args),
           info->attribute_count * sizeof(Attribute));
    return values;
}

void values_free(Op op, Values *values) {
    for (int i = 0; i < OPS[op].operand_count; i++)
        free(values->operands[i].values);
}

double rounded(Dtype dtype, double value) {
    if (!dtype_is_float(dtype))
        return value;
    value = (float)value;
    if (dtype == DTYPE_F32 || value == 0 || !isfinite(value))
        return value;
    Format format = FORMATS[dtype];
    int exponent = ilogb(value);
    double spacing = ldexp(1, MAX(exponent, 1 - format.bias) - format.fraction_bits);
    value = rint(value / spacing) * spacing;
    return exponent >= format.bias && ilogb(value) > format.bias ? value * INFINITY : value;
}

// An element may be off by
//     steps * step * |expected| + inner_steps * step * size + noise * (|expected| + max(size, 1)),
// where step is the largest relative spacing of the output's 16-bit type (0 for f32), and size is the root
// mean square of the expected row or of the whole output, whichever is larger. The 1 is the size of the
// inputs, whose errors remain when a result cancels. With all three at zero, and for integers, results must
// be equal.
typedef struct {
    double noise, steps, inner_steps;
    double moved_codes; // the share of a u8 output that may be off by one
    bool same_zeros;
} Tolerance;

// Two fp32 results a hair apart can round to neighbouring 16-bit values, so any noise costs one step.
static Tolerance tolerance_of(Op op, const Values *values) {
    if (op == OP_matmul_fp8 && values->matmul_fp8.fast) // 0.14% of a row's size at one standard deviation
        return (Tolerance){.noise = 1e-5, .steps = 1, .inner_steps = 1.25};
    switch (op) {
    case OP_scale:
    case OP_add:
    case OP_mul:
    case OP_div:
    case OP_scale_rows:
    case OP_unscale:
    case OP_scale_columns:
    case OP_rope: // a few fp32 roundings, fused or not
        return (Tolerance){.noise = 5e-7, .steps = 1};
    case OP_dropout: // multiplying by the reciprocal or dividing; the mask is exact
        return (Tolerance){.noise = 2e-7, .steps = 1, .same_zeros = true};
    case OP_activation:
    case OP_activation_backward:
    case OP_curve:
    case OP_rope_table:
    case OP_logprob:
    case OP_sample:
    case OP_route:
    case OP_route_backward:
    case OP_expert_gate:
    case OP_add_sinks:
    case OP_convolution:
    case OP_convolution_backward:
    case OP_adamw: // exp, sine and square root are good to a few units in the last place
        return (Tolerance){.noise = 2e-6, .steps = 1};
    case OP_gated:
    case OP_gated_backward: // likewise, and a step of bf16 can move an FP8 code
        return (Tolerance){.noise = 2e-6, .steps = 1, .moved_codes = 1e-3};
    case OP_adamw_8bit: // likewise, which can move a moment across the tie between two levels
        return (Tolerance){.noise = 2e-6, .moved_codes = 1e-3};
    case OP_divergence: // differences of logarithms of up to 30, where fp32's steps are 2e-6
        return (Tolerance){.noise = 1e-5, .steps = 1};
    case OP_scatter_rows:
    case OP_add_rows:
    case OP_combine:
    case OP_expert_gate_backward:
    case OP_sum_columns:
    case OP_row_norms:
    case OP_group_sum:
    case OP_sum:
    case OP_sum_squares: // fp32 sums in any order
        return (Tolerance){.noise = 5e-6, .steps = 1};
    case OP_rmsnorm:
    case OP_rmsnorm_backward: // an fp32 sum, and n is rounded before out is
        return (Tolerance){.noise = 2e-6, .steps = 2};
    case OP_rmsnorm_narrow:
    case OP_rmsnorm_narrow_backward: // both as rmsnorm and as the gates
        return (Tolerance){.noise = 1e-5, .steps = 2, .inner_steps = 1};
    case OP_rope_narrow_backward:
    case OP_matmul_gated:
    case OP_gated_narrow:
    case OP_gated_narrow_backward: // a result may round the other way, which moves the sums that it is in
        return (Tolerance){.noise = 1e-5, .steps = 1, .inner_steps = 1, .moved_codes = 1e-3};
    case OP_matmul:
    case OP_matmul_nf4:
    case OP_narrow_backward:
    case OP_grouped_matmul:
    case OP_grouped_outer:
    case OP_dropout_matmul:
    case OP_dropout_matmul_dx:
    case OP_dropout_matmul_dw: // a thousand fp32 additions, which tensor cores truncate; TF32 would not pass
        return (Tolerance){.noise = 1e-5, .steps = 1};
    case OP_matmul_fp8: // FP8 tensor cores cut each term at 2^-13 of their largest, in sums of about a
                        // hundred
        return (Tolerance){.noise = 1e-5, .steps = 1, .inner_steps = 0.25};
    case OP_decode_linear:
        // y may be a step away, and each split rounds its own term of narrow. A column can be twice the size
        // of its row.
        return (Tolerance){.noise = 1e-5, .steps = 1, .inner_steps = 2.5};
    case OP_decode_attention:
    case OP_attention:
    case OP_attention_backward:
        // exp magnifies the error of a score. Tensor cores take p and ds rounded to 16 bits, which moves a
        // sum by about 0.2 steps of its size at one standard deviation, and a head can be twice the size of
        // its row.
        return (Tolerance){.noise = 3e-5, .steps = 1, .inner_steps = 3};
    case OP_delta_rule:
    case OP_delta_rule_backward:
        // As attention, but a result has passed through five matmuls or more, each with rounded factors.
        return (Tolerance){.noise = 3e-5, .steps = 2, .inner_steps = 8};
    default: // ops that move, draw or quantize values
        return (Tolerance){0};
    }
}

static double root_mean_square(const double *values, int64_t count) {
    double squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += values[i] * values[i];
    return count ? sqrt(squares / (double)count) : 0;
}

// What an output's error is measured by: steps of a type, and the size of each run of so many columns.
typedef struct {
    Dtype dtype;
    int64_t run;
} Yardstick;

// The delta rule's f32 state is a sum of products of its inputs' type. The gradient of a head of q or k, and
// its error, grow as that head gets shorter, whatever the rest of the row does.
static Yardstick yardstick_of(Op op, const Values *values, int operand) {
    Matrix output = values->operands[operand];
    if (op == OP_decode_linear)
        return (Yardstick){values->decode_linear.x.dtype, output.columns};
    if (op == OP_delta_rule)
        return (Yardstick){values->delta_rule.out.dtype, output.columns};
    if (op == OP_gated_narrow_backward && output.dtype == DTYPE_F32) {
        Dtype gate = values->gated_narrow_backward.dx.dtype;
        return (Yardstick){gate == DTYPE_U8 ? DTYPE_BF16 : gate, output.columns};
    }
    if (op == OP_rmsnorm_narrow_backward)
        return (Yardstick){values->rmsnorm_narrow_backward.dx.dtype, output.columns};
    if (op == OP_rope_narrow_backward)
        return (Yardstick){values->rope_narrow_backward.dy.dtype, output.columns};
    bool by_heads = op == OP_delta_rule_backward && operand == op_operand_named(op, "dqkv");
    return (Yardstick){output.dtype, by_heads ? values->delta_rule_backward.key_size : output.columns};
}

static char *matrix_mismatch(const char *name, Matrix found, Matrix expected, Tolerance tolerance,
                             Yardstick yardstick) {
    bool half = yardstick.dtype == DTYPE_BF16 || yardstick.dtype == DTYPE_F16;
    double step = half ? ldexp(1, -FORMATS[yardstick.dtype].fraction_bits) : 0;
    double whole_size = root_mean_square(expected.values, elements(expected)), worst_excess = 0,
           worst_allowed = 0;
    int64_t wrong = 0, first = 0, worst = 0;
    for (int64_t row = 0; row < found.rows; row++) {
        double row_size = fmax(whole_size, root_mean_square(&AT(expected, row, 0), found.columns)),
               shared = 0;
        for (int64_t column = 0, i = row * found.columns; column < found.columns; column++, i++) {
            if (column % yardstick.run == 0) {
                double size = fmax(row_size, root_mean_square(&expected.values[i],
                                                              MIN(yardstick.run, found.columns - column)));
                shared = tolerance.inner_steps * step * size + tolerance.noise * fmax(size, 1);
            }
            double error = fabs(found.values[i] - expected.values[i]);
            double allowed = shared + (tolerance.steps * step + tolerance.noise) * fabs(expected.values[i]);
            if (tolerance.same_zeros && (found.values[i] == 0 || expected.values[i] == 0))
                allowed = 0;
            if (error <= allowed && isfinite(error))
                continue;
            first = wrong++ ? first : i;
            double excess = isfinite(error) ? error - allowed : INFINITY;
            if (excess > worst_excess)
                worst = i, worst_excess = excess, worst_allowed = allowed;
        }
    }
    if (!wrong || (found.dtype == DTYPE_U8 && worst_excess <= 1 &&
                   wrong <= ceil(tolerance.moved_codes * elements(found))))
        return NULL;
    return text_format(
        "%s: %ld of %ld wrong, first at [%ld, %ld]; worst at [%ld, %ld] is %.9g, not %.9g +- %.3g", name,
        wrong, elements(found), first / found.columns, first % found.columns, worst / found.columns,
        worst % found.columns, found.values[worst], expected.values[worst], worst_allowed);
}

char *values_mismatch(Op op, const Values *found, const Values *expected) {
    Bytes report = {0};
    for (int i = 0; i < OPS[op].operand_count; i++) {
        OperandInfo operand = OPS[op].operands[i];
        char *mismatch = operand.written
                             ? matrix_mismatch(operand.name, found->operands[i], expected->operands[i],
                                               tolerance_of(op, found), yardstick_of(op, found, i))
                             : NULL;
        if (mismatch)
            bytes_format(&report, "%s%s", report.count ? "\n    " : "", mismatch);
        free(mismatch);
    }
    return report.items;
}
