// The cases of the ops of generation.
#include <math.h>
#include <string.h>

#include "kernels/cpu/span.h"
#include "kernels/generation/linear.h"
#include "kernels/generation/runs.h"
#include "tests/support/twins/cases.h"

static const Tensor ABSENT = {0};

static Placement placement_of(int turn) {
    return (Placement[]){PADDED, PACKED, RAGGED, PACKED, ONE_RAGGED, PADDED, PACKED}[turn % 7];
}

// ---- decode_linear

typedef struct {
    int64_t rows, inputs, outputs[MAX_PARTS], rank;
    bool gpu_only;
} Layer;

// The larger ones reach each tile of tokens, split and not, and more than one window of scales.
static const Layer LAYERS[] = {
    {0, 64, {8}, 8, false},
    {1, 64, {3}, 8, false},
    {130, 64, {24}, 8, false},
    {3, 320, {72, 8, 16}, 16, false},
    {1, 4416, {520, 128, 128}, 16, true},
    {8, 576, {264, 264}, 8, true},
    {13, 2304, {300}, 24, true},
    {31, 1088, {256, 40}, 72, true},
    {64, 2112, {384, 64, 64}, 16, true},
    {100, 192, {1000}, 136, true},
    {270, 2176, {272, 128}, 16, true},
    {5, 128, {40000}, 16, true},
};

// An option's bits: a norm, a gate, and then the rest by turns.
static Arguments linear_of(const Layer *layer, Dtype type, int option, int turn) {
    Tensor x = shaped(type, layer->rows, layer->inputs);
    Arguments args = {.decode_linear = {.x = x,
                                        .norm = option == 1 ? shaped(type, 1, x.columns) : ABSENT,
                                        .up = option == 2 ? x : ABSENT,
                                        .fp4 = turn % 5 == 1,
                                        .alpha = 0.0625,
                                        .eps = 1e-5,
                                        .plus_one = turn % 2,
                                        .function = turn % ACTIVATION_COUNT}};
    int64_t outputs = cases_set_parts(&args, layer->outputs, layer->inputs, turn % 4 != 3);
    int64_t parts = weight_parts(args.operands);
    decode_linear_args *op = &args.decode_linear;
    op->out = shaped(turn % 7 < 2 ? DTYPE_F32 : type, x.rows, outputs);
    op->bias = turn % 3 == 1 ? shaped(type, 1, outputs) : ABSENT;
    op->addend = turn % 2 ? op->out : ABSENT;
    if (turn % 5 != 3)
        op->a = shaped(type, parts * layer->rank, x.columns), op->b = shaped(type, outputs, layer->rank);
    return args;
}

static Case linear_case(int index, Dtype type, int option, int turn) {
    return (Case){.args = linear_of(&LAYERS[index], type, option, turn), .gpu_only = LAYERS[index].gpu_only};
}

// ---- decode_attention

typedef struct {
    int64_t rows, key_heads, group, head_size, rotated;
    int32_t longest; // of a run
    bool gpu_only;
} Scene;

static const Scene SCENES[] = {
    {0, 1, 1, 8, 8, 4, false},      {3, 1, 2, 8, 4, 150, false},    {9, 2, 3, 24, 20, 20, false},
    {1, 8, 4, 128, 128, 600, true}, {70, 4, 4, 128, 128, 70, true}, {37, 3, 3, 64, 64, 50, true},
    {300, 4, 1, 64, 32, 9, true},   {7, 1, 20, 80, 32, 200, true},  {10, 2, 8, 256, 64, 150, true},
    {6, 2, 4, 512, 512, 100, true}, {9, 1, 7, 320, 320, 40, true},
};

// Three sequences in a row share a prompt. Some have none, one is idle, and one leaves the cache.
static void write_runs(const Tensor *table, int32_t longest) {
    for (int32_t row = 0; row < table->rows; row++) {
        int32_t leader = row - row % 3;
        Runs runs = {2 * leader * longest, leader % 4 == 2 ? 0 : longest - leader * 5 % longest,
                     row == 8 ? INT32_MAX : (2 * row + 1) * longest,
                     row == 4   ? 0
                     : row == 1 ? 1
                                : longest - row * 7 % longest};
        memcpy(element_at(table, row, 0), &runs, sizeof runs);
    }
}

static void prepare_attention(const Case *source, const Arguments *placed) {
    const Tensor *table = &placed->decode_attention.table;
    write_runs(&placed->decode_attention.runs, ((const Scene *)source->detail)->longest);
    for (int64_t row = 0, n = table->columns / 2; row < table->rows; row++)
        for (float *angle = f32_row(table, row); angle < f32_row(table, row) + n; angle++)
            angle[n] = sinf(*angle), *angle = cosf(*angle);
}

static Case attention_case(int index, Dtype type, int option, int turn) {
    const Scene *scene = &SCENES[index];
    int64_t rows = scene->rows, heads = scene->key_heads * scene->group;
    Tensor q = shaped(type, rows, heads * scene->head_size);
    Tensor cache = shaped(type, 2 * rows * scene->longest, scene->key_heads * scene->head_size);
    Tensor fresh = option == 1 ? ABSENT : shaped(type, rows, cache.columns);
    return (Case){.args.decode_attention = {q, fresh, fresh,
                                            turn % 4 == 1 ? ABSENT : shaped(DTYPE_F32, rows, scene->rotated),
                                            shaped(DTYPE_I32, rows, RUN_COLUMNS), cache, cache, q,
                                            turn % 5 == 1 ? ABSENT : shaped(DTYPE_F32, rows, heads),
                                            .head_size = scene->head_size,
                                            .scale = 1 / sqrt((double)scene->head_size),
                                            .window = option == 2 ? scene->longest * 3 / 4 : 0,
                                            .cap = turn % 4 == 2 ? 2 : 0},
                  .gpu_only = scene->gpu_only,
                  .prepare = prepare_attention,
                  .detail = scene};
}

// ---- sample

typedef struct {
    int64_t rows, tokens;
    bool gpu_only;
} Head;

static const Head HEADS[] = {{0, 8, false},   {2, 1, false},    {6, 1031, false},
                             {12, 37, false}, {9, 50257, true}, {150, 8200, true}};
enum { HISTORY_RUN = 10 };

// Rows 2 and 3 are not finite, and every other one is full of ties.
static void prepare_sample(const Case *source, const Arguments *placed) {
    const sample_args *op = &placed->sample;
    int64_t tokens = ((const Head *)source->detail)->tokens;
    for (int64_t row = 0; row < op->logits.rows; row++)
        for (Span span = {row, 0, 1}; span.column < tokens; span.column++) {
            float logit;
            span_load(&op->logits, span, &logit);
            logit = row % 2 ? roundf(logit) : 2 * logit;
            logit = span.column != tokens / 2 ? logit : row == 2 ? NAN : row == 3 ? -INFINITY : logit;
            span_write(&op->logits, span, &logit);
        }
    write_runs(&op->runs, HISTORY_RUN);
    for (int64_t row = 0; row < op->history.rows; row++) {
        int32_t *token = element_at(&op->history, row, 0);
        *token = (int32_t)((uint32_t)*token % (tokens + 2)) - 1;
    }
}

static Case sample_case(int index, Dtype type, int option, int turn) {
    int64_t rows = HEADS[index].rows;
    bool penalized = turn % 4 != 1;
    return (Case){.args.sample = {shaped(type, rows, HEADS[index].tokens), shaped(DTYPE_I32, rows, 2),
                                  penalized ? shaped(DTYPE_I32, 2 * rows * HISTORY_RUN, 1) : ABSENT,
                                  penalized ? shaped(DTYPE_I32, rows, RUN_COLUMNS) : ABSENT,
                                  shaped(DTYPE_I32, rows, 1), shaped(DTYPE_F32, rows, 1),
                                  .cap = turn % 3 ? 0 : 6, .penalty = 1.7,
                                  .temperature = option == 0 ? 0
                                                 : turn % 2  ? 1
                                                             : 0.7,
                                  .top_k = (int64_t[]){0, 0, 5, 0, 20, 0}[option],
                                  .top_p = (double[]){1, 1, 1, 0.61, 0.77, 0}[option]},
                  .gpu_only = HEADS[index].gpu_only,
                  .prepare = prepare_sample,
                  .detail = &HEADS[index]};
}

static const struct {
    Case (*build)(int index, Dtype type, int option, int turn);
    int count, options;
} FAMILIES[OP_COUNT] = {
    [OP_decode_linear] = {linear_case, COUNT_OF(LAYERS), 3},
    [OP_decode_attention] = {attention_case, COUNT_OF(SCENES), 3},
    [OP_sample] = {sample_case, COUNT_OF(HEADS), 6},
};

void cases_add_generation(Cases *cases, Op op) {
    for (int index = 0; index < FAMILIES[op].count; index++)
        for (Dtype type = 0; dtype_is_float(type); type++)
            for (int option = 0; option < FAMILIES[op].options; option++) {
                int turn = (int)cases->count + index + (int)type;
                Case built = FAMILIES[op].build(index, type, option, turn);
                built.placement = placement_of(turn);
                built.in_place = turn % 4 == 1;
                cases_add(cases, built);
            }
}
