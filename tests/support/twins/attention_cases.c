// Attention's cases: batches of segments, each tried with some heads, a window, a cap and dropout.
#include <math.h>
#include <string.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"
#include "tests/support/twins/cases.h"

// A segment, less the starts that follow from the lengths. A batch ends with a piece of zeros.
typedef struct {
    int32_t queries, keys, parent;
} Piece;

#define PLAIN(length)                                                                                        \
    { length, length, -1 }
#define CHILD(length, parent)                                                                                \
    { length, length, parent }
#define SHORT_RUN PLAIN(3), PLAIN(1), PLAIN(17), PLAIN(2), PLAIN(8), PLAIN(5), PLAIN(1), PLAIN(11), PLAIN(6)

static const Piece EMPTY[] = {{0}};
static const Piece ONE_TOKEN[] = {PLAIN(1), {0}};
static const Piece EDGES[] = {PLAIN(1),   PLAIN(63),  PLAIN(64),  PLAIN(65),
                              PLAIN(127), PLAIN(128), PLAIN(129), {0}};
static const Piece MEDIUM[] = {PLAIN(300), {0}};
static const Piece LONG[] = {PLAIN(700), PLAIN(5), {0}};
static const Piece MANY_SHORT[] = {SHORT_RUN, SHORT_RUN, SHORT_RUN, SHORT_RUN, SHORT_RUN,
                                   SHORT_RUN, SHORT_RUN, SHORT_RUN, {0}};
static const Piece PAIRS[] = {PLAIN(130),  CHILD(70, 0), CHILD(129, 0), PLAIN(9),    PLAIN(1), CHILD(1, 4),
                              CHILD(3, 4), PLAIN(64),    CHILD(64, 7),  CHILD(5, 7), {0}};
// Five levels, with siblings after deeper branches, and then a tree that is a chain.
static const Piece TREES[] = {PLAIN(140),   CHILD(17, 0), CHILD(129, 1), CHILD(1, 2),  CHILD(40, 3),
                              CHILD(3, 3),  CHILD(64, 2), CHILD(9, 1),   CHILD(70, 0), CHILD(2, 8),
                              CHILD(33, 0), PLAIN(5),     CHILD(16, 11), CHILD(7, 12), {0}};
// Fewer queries than keys, as with a cache; the last three share a prompt.
static const Piece CACHED[] = {{1, 200, -1}, {65, 129, -1}, {7, 8, -1}, {3, 140, -1},
                               {1, 70, 3},   {66, 66, 3},   {0}};
// A rank's own queries among the keys of all ranks: some pieces have no queries, and some no keys either.
static const Piece DIVIDED[] = {{50, 100, -1}, {51, 151, 0}, {0, 150, 1},   {0, 0, 2},
                                {1, 2, 3},     {0, 0, 4},    {70, 70, 2},   {9, 300, 6},
                                {0, 131, 7},   {0, 1, -1},   {130, 131, 9}, {0}};

static const Piece SLOTS[] = {{1, 21, -1}, {1, 300, -1}, {70, 90, -1}, {1, 149, -1}, {0}};

typedef struct {
    const Piece *pieces;
    int64_t head_size, query_heads, key_heads, window;
    double sharpness; // above 1, a few keys take nearly all the weight
    double cap, rate;
} Scene;

static const Scene SCENES[] = {
    {EMPTY, 64, 2, 1, 0, 1, 0, 0},       {ONE_TOKEN, 64, 1, 1, 0, 1, 0, 0},
    {EDGES, 16, 4, 2, 0, 1, 0, 0},       {EDGES, 64, 3, 1, 0, 1, 0, 0},
    {EDGES, 80, 2, 2, 0, 1, 0, 0},       {EDGES, 96, 2, 1, 0, 1, 0, 0},
    {EDGES, 128, 4, 2, 0, 1, 0, 0},      {EDGES, 256, 2, 1, 0, 1, 0, 0},
    {EDGES, 64, 2, 1, 1, 1, 0, 0},       {EDGES, 128, 1, 1, 64, 1, 0, 0},
    {MEDIUM, 128, 2, 1, 0, 8, 0, 0},     {MEDIUM, 256, 1, 1, 129, 1, 0, 0},
    {LONG, 64, 2, 1, 0, 1, 0, 0},        {LONG, 128, 1, 1, 0, 1, 0, 0},
    {LONG, 128, 2, 1, 200, 1, 0, 0},     {MANY_SHORT, 8, 2, 2, 0, 1, 0, 0},
    {MANY_SHORT, 64, 9, 3, 0, 1, 0, 0},  {MANY_SHORT, 128, 8, 1, 4, 1, 0, 0},
    {PAIRS, 64, 4, 2, 0, 1, 0, 0},       {PAIRS, 128, 2, 1, 0, 1, 0, 0},
    {PAIRS, 96, 1, 1, 100, 1, 0, 0},     {PAIRS, 128, 2, 2, 33, 1, 0, 0},
    {PAIRS, 256, 1, 1, 0, 1, 0, 0},      {CACHED, 64, 4, 1, 0, 1, 0, 0},
    {CACHED, 128, 2, 2, 0, 1, 0, 0},     {CACHED, 128, 2, 1, 50, 1, 0, 0},
    {EDGES, 80, 1, 1, 70, 1, 0, 0},      {EDGES, 256, 2, 1, 100, 4, 50, 0},
    {EDGES, 64, 2, 2, 0, 1, 0, 0.1},     {MEDIUM, 128, 2, 1, 0, 8, 3, 0},
    {PAIRS, 64, 4, 2, 0, 1, 0, 0.5},     {PAIRS, 96, 2, 1, 37, 2, 2, 0.25},
    {MEDIUM, 256, 1, 1, 0, 1, 1, 0.1},   {CACHED, 128, 2, 1, 50, 1, 5, 0.3},
    {EDGES, 512, 2, 1, 0, 1, 0, 0},      {PAIRS, 512, 4, 2, 100, 4, 0, 0},
    {CACHED, 512, 1, 1, 0, 1, 0, 0},     {MEDIUM, 328, 2, 1, 0, 2, 3, 0.2},
    {LONG, 200, 4, 2, 300, 1, 0, 0},     {MANY_SHORT, 256, 4, 1, 0, 1, 0, 0},
    {CACHED, 256, 2, 1, 0, 1, 0, 0},     {LONG, 512, 2, 2, 0, 1, 0, 0},
    {PAIRS, 392, 2, 1, 0, 1, 0, 0},      {TREES, 16, 2, 1, 0, 1, 0, 0},
    {TREES, 64, 4, 2, 0, 1, 0, 0},       {TREES, 128, 2, 1, 0, 1, 0, 0},
    {TREES, 128, 2, 2, 150, 1, 0, 0},    {TREES, 24, 1, 1, 45, 2, 3, 0.25},
    {TREES, 256, 2, 1, 0, 1, 0, 0},      {TREES, 512, 2, 1, 200, 1, 0, 0},
    {DIVIDED, 64, 4, 2, 0, 1, 0, 0},     {DIVIDED, 128, 2, 1, 0, 1, 0, 0},
    {DIVIDED, 24, 2, 1, 90, 2, 3, 0.25}, {DIVIDED, 256, 2, 1, 140, 1, 0, 0},
    {DIVIDED, 512, 1, 1, 0, 1, 0, 0},
};

static void write_segments(const Piece *pieces, const Tensor *segments) {
    Segment segment = {0};
    for (int64_t row = 0; row < segments->rows; row++) {
        segment = (Segment){segment.query_start + segment.query_length, pieces[row].queries,
                            segment.key_start + segment.key_length, pieces[row].keys, pieces[row].parent};
        memcpy(element_at(segments, row, 0), &segment, sizeof segment);
    }
}

static void prepare_forward(const Case *source, const Arguments *placed) {
    write_segments(source->detail, &placed->attention.segments);
}

// If all queries are equal, a row of dk and its rounding error are multiples of that query. The tolerance
// goes by the row's size, so no element of the query may stand out.
static void level_query(const Tensor *q) {
    for (int64_t column = 0; column < q->columns; column++) {
        float value;
        span_load(q, (Span){0, column, 1}, &value);
        value = copysignf(1, value);
        span_write(q, (Span){0, column, 1}, &value);
    }
}

static void prepare_backward(const Case *source, const Arguments *placed) {
    const attention_backward_args *args = &placed->attention_backward;
    if (source->placement == FIRST_REPEATED && args->q.rows > 0)
        level_query(&args->q);
    write_segments(source->detail, &args->segments);
    attention_args forward = attention_forward_of(args);
    cpu_attention(&forward);
}

// Each sequence leaves the first and the last of its rows unused, as the slots of a cache do.
static void prepare_slots(const Case *source, const Arguments *placed) {
    const Tensor *segments = &placed->attention.segments;
    prepare_forward(source, placed);
    for (int64_t row = 0; row < segments->rows; row++) {
        Segment *segment = element_at(segments, row, 0);
        segment->key_start += 3;
        segment->key_length -= 20;
    }
}

static Case scene_case(Op op, const Scene *scene, Dtype type, bool sliced) {
    int64_t count = 0, queries = 0, keys = 0, size = scene->head_size;
    for (; scene->pieces[count].keys || scene->pieces[count].parent; count++) {
        queries += scene->pieces[count].queries;
        keys += scene->pieces[count].keys;
    }
    Tensor q = shaped(type, queries, scene->query_heads * size),
           k = shaped(type, keys, scene->key_heads * size);
    Tensor segments = shaped(DTYPE_I32, count, SEGMENT_COLUMNS),
           lse = shaped(DTYPE_F32, queries, scene->query_heads);
    double scale = scene->sharpness / sqrt((double)size);
    Case built = {
        .beside = sliced ? 1 << 1 | 1 << 2 : 0, .prepare = prepare_forward, .detail = scene->pieces};
    Tensor dropout_keys = scene->rate > 0 ? shaped(DTYPE_I32, queries, 2) : (Tensor){0};
    attention_backward_args backward = {q,
                                        k,
                                        k,
                                        segments,
                                        q,
                                        lse,
                                        q,
                                        q,
                                        k,
                                        k,
                                        dropout_keys,
                                        .head_size = size,
                                        scale,
                                        scene->window,
                                        scene->cap,
                                        scene->rate,
                                        0x123456789AB + size};
    if (op == OP_attention) {
        built.args.attention = attention_forward_of(&backward);
        return built;
    }
    built.args.attention_backward = backward;
    built.beside |= built.beside << op_operand_named(op, "dq");
    built.prepare = prepare_backward;
    return built;
}

void cases_add_attention(Cases *cases, Op op) {
    for (size_t i = 0; i < COUNT_OF(SCENES); i++) {
        Case sliced = scene_case(op, &SCENES[i], DTYPE_BF16, true);
        Case packed = scene_case(op, &SCENES[i], DTYPE_F16, false);
        Case varied = scene_case(op, &SCENES[i], DTYPE_BF16, false);
        sliced.gpu_only = i % 6 != 0;
        packed.gpu_only = i % 6 != 2;
        varied.gpu_only = i % 6 != 4;
        cases_add(cases, sliced);
        cases_add(cases, packed);
        cases_add_varied(cases, varied);
        cases_add_varied(cases, scene_case(op, &SCENES[i], DTYPE_F32, i % 2));
    }
    for (Dtype type = 0; op == OP_attention && dtype_is_float(type); type++) {
        Case slotted = scene_case(op, &(Scene){SLOTS, 64, 4, 2, 0, 1, 0, 0}, type, false);
        slotted.prepare = prepare_slots;
        cases_add(cases, slotted);
    }
}
