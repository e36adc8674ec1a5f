// The cases of the ops that read logits.
#include "kernels/cpu/kernels.h"
#include "tests/support/twins/families.h"

static const Shape LOGITS[] = {{0, 8, 0},    {2, 1, 0},    {9, 7, 0},     {70, 264, 0},
                               {9, 1031, 0}, {3, 8200, 0}, {2, 20011, 0}, {5, 128256, 0}};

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

static const Family FAMILIES[OP_COUNT] = {
    [OP_logprob] = ANY_FLOAT(logprob, LOGITS, 6),
    [OP_divergence] = ANY_FLOAT(divergence, LOGITS, 5),
};

void cases_add_head(Cases *cases, Op op) {
    cases_add_family(cases, &FAMILIES[op]);
}
