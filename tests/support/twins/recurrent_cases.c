// The cases of the convolution, the delta rule, and the ops that split and join heads.
#include <math.h>
#include <string.h>

#include "kernels/cpu/span.h"
#include "tests/support/twins/cases.h"

// A batch ends with a piece of no length. One with a `past` continues a slot, and each takes every other
// slot.
typedef struct {
    int32_t length, parent, past;
} Piece;

enum { SLOT_ROWS = 300 };

#define ROOT(length)                                                                                         \
    { length, -1, 0 }

static const Piece EMPTY[] = {{0}};
static const Piece SHORT[] = {ROOT(1), ROOT(2), ROOT(17), ROOT(3), ROOT(4),
                              ROOT(1), ROOT(7), ROOT(6),  ROOT(5), {0}};
static const Piece EDGES[] = {ROOT(63), ROOT(64), ROOT(65), ROOT(1), ROOT(129), {0}};
static const Piece LONG[] = {ROOT(700), ROOT(5), {0}};
static const Piece TREES[] = {ROOT(70),  {66, 0, 0}, {2, 0, 0}, {9, 0, 0}, ROOT(9), ROOT(1),
                              {1, 5, 0}, {3, 5, 0},  ROOT(2),   {5, 8, 0}, {0}};
// Five levels, some shorter than the taps, with siblings after deeper branches.
static const Piece DEEP[] = {ROOT(66),  {1, 0, 0},  {1, 1, 0}, {70, 2, 0}, {3, 3, 0},  {8, 3, 0},  {2, 2, 0},
                             {9, 1, 0}, {17, 0, 0}, {4, 8, 0}, ROOT(2),    {7, 10, 0}, {1, 11, 0}, {0}};
static const Piece CACHED[] = {{1, -1, 200}, {65, -1, 64}, ROOT(2), {1, -1, 1}, {2, -1, 2}, ROOT(70), {0}};

static const Piece DECODED[] = {{1, -1, 200}, ROOT(1), {1, -1, 1}, {1, -1, 2}, {1, -1, 3}, {0}};

static bool is_cached(const Piece *pieces) {
    return pieces == CACHED || pieces == DECODED;
}

typedef struct {
    const Piece *pieces;
    int64_t key_size, value_size, key_heads, heads;
    float log_rate; // added to each head's: at -5 a state outlasts several chunks, and at 2 hardly a token
    bool gpu_only;
} Scene;

static const Scene SCENES[] = {
    {EMPTY, 8, 8, 1, 1, 0, false},       {SHORT, 16, 8, 2, 4, -2, false},   {EDGES, 8, 24, 1, 3, -5, false},
    {TREES, 24, 16, 2, 2, -4, false},    {CACHED, 16, 8, 1, 2, -4, false},  {SHORT, 128, 128, 1, 2, -3, true},
    {EDGES, 128, 128, 2, 4, -5, true},   {EDGES, 128, 128, 1, 2, 1, true},  {LONG, 128, 128, 1, 3, -6, true},
    {TREES, 128, 128, 4, 8, -4, true},   {TREES, 72, 104, 1, 2, -2, true},  {LONG, 64, 64, 2, 2, -3, true},
    {CACHED, 128, 128, 8, 16, -4, true}, {CACHED, 64, 128, 1, 1, -4, true}, {DEEP, 8, 16, 1, 2, -4, false},
    {DEEP, 128, 128, 4, 8, -4, true},    {DEEP, 72, 104, 1, 2, -3, true},   {DECODED, 24, 8, 1, 2, -2, false},
    {DECODED, 128, 128, 2, 4, -2, true},
};

static void write_segments(const Scene *scene, const Tensor *segments) {
    for (int32_t index = 0, row = 0; index < segments->rows; row += scene->pieces[index++].length) {
        Piece piece = scene->pieces[index];
        Segment segment = {row, piece.length, is_cached(scene->pieces) ? 2 * index * SLOT_ROWS : row,
                           piece.length + piece.past, piece.parent};
        memcpy(element_at(segments, index, 0), &segment, sizeof segment);
    }
}

static void prepare_convolution(const Case *source, const Arguments *placed) {
    write_segments(source->detail, &placed->convolution.segments);
}

// Keys that have passed through SiLU overlap, which is what makes a chunk's tokens depend on each other.
static void prepare_delta_rule(const Case *source, const Arguments *placed) {
    const Scene *scene = source->detail;
    const Tensor *qkv = &placed->delta_rule.qkv;
    write_segments(scene, &placed->delta_rule.segments);
    for (int64_t head = 0; head < scene->heads; head++)
        f32_row(&placed->delta_rule.log_rates, 0)[head] += scene->log_rate;
    for (int64_t row = 0; row < qkv->rows; row++)
        for (int64_t column = 0; column < 2 * scene->key_heads * scene->key_size; column++) {
            float value;
            span_load(qkv, (Span){row, column, 1}, &value);
            value /= 1 + expf(-value);
            span_write(qkv, (Span){row, column, 1}, &value);
        }
}

static Case scene_case(Op op, const Scene *scene, Dtype type, int option) {
    int64_t count = 0, rows = 0, values = scene->heads * scene->value_size;
    while (scene->pieces[count].length)
        rows += scene->pieces[count++].length;
    int64_t slots = is_cached(scene->pieces) ? 2 * count : 0,
            columns = 2 * scene->key_heads * scene->key_size + values;
    Tensor segments = shaped(DTYPE_I32, count, SEGMENT_COLUMNS), absent = {0};
    Tensor x = shaped(type, rows, columns - option), weight = shaped(type, x.columns, MAX_TAPS - option);
    Tensor qkv = shaped(type, rows, columns), out = shaped(type, rows, values),
           gate = shaped(type, rows, scene->heads);
    Tensor by_head = shaped(DTYPE_F32, 1, scene->heads);
    Case built = {.gpu_only = scene->gpu_only, .detail = scene, .prepare = prepare_convolution};
    if (op == OP_convolution)
        built.args.convolution = (convolution_args){
            x,       weight,   segments, x, slots ? shaped(type, slots * (MAX_TAPS - 1), x.columns) : absent,
            !option, SLOT_ROWS};
    else if (op == OP_convolution_backward)
        built.args.convolution_backward = (convolution_backward_args){x, weight, segments, x, x, !option};
    else if (op == OP_delta_rule)
        built.args.delta_rule =
            (delta_rule_args){qkv,      gate,
                              gate,     by_head,
                              by_head,  segments,
                              out,      slots ? shaped(DTYPE_F32, slots, scene->key_size * values) : absent,
                              absent,   scene->key_size,
                              0.5,      1e-6,
                              SLOT_ROWS};
    else
        built.args.delta_rule_backward =
            (delta_rule_backward_args){qkv, gate, gate, by_head, by_head,         segments, out,
                                       qkv, gate, gate, absent,  scene->key_size, 0.5,      1e-6};
    if (op == OP_delta_rule || op == OP_delta_rule_backward)
        built.prepare = prepare_delta_rule;
    return built;
}

static void add_heads(Cases *cases, Op op, Dtype type, int64_t rows, int64_t heads, int64_t size) {
    Tensor whole = shaped(type, rows, 2 * heads * size), part = shaped(type, rows, heads * size);
    Case built = {.args.split_heads = {whole, part, part, size}};
    if (op == OP_join_heads)
        built.args.join_heads = (join_heads_args){part, part, whole, size};
    cases_add(cases, built);
    cases_add_varied(cases, built);
}

void cases_add_recurrent(Cases *cases, Op op) {
    bool backward = op == OP_convolution_backward || op == OP_delta_rule_backward;
    for (Dtype type = 0; dtype_is_float(type); type++) {
        if (op == OP_split_heads || op == OP_join_heads) {
            add_heads(cases, op, type, 0, 1, 8);
            add_heads(cases, op, type, 5, 3, 24);
            add_heads(cases, op, type, 37, 2, 256);
        }
        for (size_t i = 0; (backward || op == OP_convolution || op == OP_delta_rule) && i < COUNT_OF(SCENES);
             i++) {
            if (backward && is_cached(SCENES[i].pieces))
                continue;
            cases_add(cases, scene_case(op, &SCENES[i], type, 0));
            Case varied = scene_case(op, &SCENES[i], type, (int)(i + type) % 3);
            varied.placement = (Placement[]){PADDED, RAGGED, ONE_RAGGED}[(i + type) % 3];
            cases_add(cases, varied);
        }
    }
}
