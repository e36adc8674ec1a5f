// Attention, on blocks of queries against blocks of keys, through sgemm and in fp32.
//
// Forward, a thread takes one head of a query block and keeps a running softmax over its key blocks.
// Backward, with p = exp(scale * q k^T - lse) and ds = p * (dout v^T - rowsum(dout * out)), it takes either a
// query block, for dq = scale * ds k, or a key block, for dk = scale * ds^T q and dv = p^T dout. That
// computes p twice, but no two threads add to one element. Dropout scales dout v^T and the p of dv, and a cap
// scales ds by its slope.
#include <math.h>
#include <string.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tile.h"
#include "kernels/random.h"
#include "kernels/recurrent/sequences.h"

enum { BLOCK = TILE_SHORT };

// Neighbouring rows of q or of k, and the number of the first among its segment's keys.
typedef struct {
    int64_t row, count, number;
} Rows;

typedef struct {
    int64_t first, count;
} Range;

// In depth-first order, a parent is the segment before or one of its ancestors.
static bool parent_is_sound(const Tensor *segments, int64_t index, int64_t parent) {
    int64_t open = index - 1;
    while (open >= 0 && open != parent)
        open = segment_numbered(segments, open).parent;
    return open == parent;
}

bool segments_are_sound(const Tensor *segments, int64_t query_rows, int64_t key_rows, Leeway leeway) {
    bool may_skip_keys = leeway & SKIPPED_KEYS;
    int32_t least_queries = leeway & NO_QUERIES ? 0 : 1;
    int64_t queries = 0, keys = 0;
    for (int64_t index = 0; index < segments->rows; index++) {
        Segment segment = segment_numbered(segments, index);
        keys = may_skip_keys ? larger(keys, segment.key_start) : keys;
        if (segment.query_start != queries || segment.key_start != keys ||
            segment.query_length < least_queries || segment.query_length > segment.key_length ||
            !parent_is_sound(segments, index, segment.parent))
            return false;
        queries += segment.query_length;
        keys += segment.key_length;
    }
    return queries == query_rows && (may_skip_keys ? keys <= key_rows : keys == key_rows);
}

static Rows own_keys(const Tensor *segments, int64_t index) {
    Segment segment = segment_numbered(segments, index);
    Rows keys = {segment.key_start, segment.key_length, 0};
    while (segment.parent >= 0) {
        segment = segment_numbered(segments, segment.parent);
        keys.number += segment.key_length;
    }
    return keys;
}

static Rows own_queries(const Tensor *segments, int64_t index) {
    Segment segment = segment_numbered(segments, index);
    Rows keys = own_keys(segments, index);
    return (Rows){segment.query_start, segment.query_length, keys.number + keys.count - segment.query_length};
}

static Rows block_of(Rows rows, int64_t skipped) {
    return (Rows){rows.row + skipped, smaller(BLOCK, rows.count - skipped), rows.number + skipped};
}

// The keys of a block that any of `count` queries sees, the first of which has this number.
static Range visible_keys(Rows keys, int64_t number, int64_t count, int64_t window) {
    int64_t first = window ? smaller(larger(0, number - window + 1 - keys.number), keys.count) : 0;
    int64_t end = smaller(keys.count, number + count - keys.number);
    return (Range){first, larger(0, end - first)};
}

// The queries that see any of these keys.
static Range seeing_queries(Rows queries, Rows keys, int64_t window) {
    int64_t first = larger(0, keys.number - queries.number);
    int64_t end = window ? keys.number + keys.count - 1 + window - queries.number : queries.count;
    return (Range){first, larger(0, smaller(end, queries.count) - first)};
}

// The range from the start of its first block, unless it is empty.
static Range in_blocks(Range range) {
    int64_t before = range.count ? range.first % BLOCK : 0;
    return (Range){range.first - before, range.count + before};
}

// Walks the blocks of a segment's keys, its root's first, that a block of its queries sees.
typedef struct {
    const Tensor *segments;
    int64_t segment, window;
    Rows part, queries; // the first is an ancestor's keys, or the segment's own
    Range left;         // of the part
} KeyWalk;

static KeyWalk key_walk(const Tensor *segments, int64_t index, Rows queries, int64_t window) {
    return (KeyWalk){segments, index, window, .queries = queries};
}

static bool next_part(KeyWalk *walk) {
    int64_t number = walk->part.number + walk->part.count;
    Segment segment = segment_numbered(walk->segments, walk->segment);
    int64_t first = own_keys(walk->segments, walk->segment).number;
    for (; first > number; first -= segment.key_length)
        segment = segment_numbered(walk->segments, segment.parent);
    walk->part = (Rows){segment.key_start, segment.key_length, first};
    walk->left = in_blocks(visible_keys(walk->part, walk->queries.number, walk->queries.count, walk->window));
    return first == number;
}

static bool next_keys(KeyWalk *walk, Rows *keys) {
    while (walk->left.count <= 0)
        if (!next_part(walk))
            return false;
    *keys = block_of(walk->part, walk->left.first);
    walk->left = (Range){walk->left.first + BLOCK, walk->left.count - BLOCK};
    return true;
}

static Tensor head_part(const Tensor *t, Rows rows, int64_t head, int64_t head_size) {
    return tensor_part(t, rows.row, head * head_size, rows.count, head_size);
}

// Turns a row of scores into exp(score - shift) where visible and 0 elsewhere, and gives its sum.
static double weigh(float *scores, int64_t count, Range visible, float shift) {
    int64_t end = visible.first + visible.count;
    memset(scores, 0, visible.first * sizeof *scores);
    memset(scores + end, 0, (count - end) * sizeof *scores);
    return span_exp(scores + visible.first, visible.count, shift, 1, scores + visible.first);
}

static void cap_scores(float *scores, int64_t count, float cap) {
    for (int64_t j = 0; cap > 0 && j < count; j++)
        scores[j] = cap * tanhf(scores[j] / cap);
}

// Applies dropout to what one head of one query has for each of a block's keys.
static void drop(const attention_args *args, int64_t query, int64_t head, Rows keys, float *values) {
    if (args->rate == 0)
        return;
    const int32_t *key = i32_row(&args->keys, query);
    uint32_t threshold = dropout_threshold(args->rate);
    float factor = (float)(1 / (1 - args->rate));
    RandomBlock bits;
    for (int64_t j = 0; j < keys.count; j++) {
        int64_t number = keys.number + j;
        if (j == 0 || number % 8 == 0)
            bits = attention_dropout_block(args->site, key[0], key[1], head, number / 8);
        values[j] *= dropout_keeps(&bits, (int)(number % 8), threshold) ? factor : 0;
    }
}

// ---- Forward

// What a query has gathered so far is a sum of values weighted by exp(score - largest).
typedef struct {
    float largest;
    double total;
} RunningSoftmax;

static void absorb_scores(RunningSoftmax *softmax, float *scores, int64_t count, Range visible,
                          float *gathered, int64_t head_size) {
    float largest = span_max(scores + visible.first, visible.count, softmax->largest);
    if (largest > softmax->largest) {
        float fade = expf(softmax->largest - largest);
        span_scale(gathered, head_size, fade, gathered);
        *softmax = (RunningSoftmax){largest, softmax->total * fade};
    }
    softmax->total += weigh(scores, count, visible, largest);
}

static void attend(const attention_args *args, int64_t segment, Rows queries, int64_t head) {
    TileBuffer q_buffer, key_buffer, score_buffer, out_buffer;
    int64_t size = args->head_size, key_head = head / (args->q.columns / args->k.columns);
    Tensor q = tile_read(head_part(&args->q, queries, head, size), &q_buffer);
    Tensor out = tile_zeros(queries.count, size, &out_buffer);
    RunningSoftmax softmax[BLOCK];
    for (int i = 0; i < BLOCK; i++)
        softmax[i] = (RunningSoftmax){-INFINITY, 0};

    KeyWalk walk = key_walk(&args->segments, segment, queries, args->window);
    for (Rows keys; next_keys(&walk, &keys);) {
        Tensor scores = tile_over(queries.count, keys.count, &score_buffer);
        Tensor k = tile_read(head_part(&args->k, keys, key_head, size), &key_buffer);
        tile_matmul((float)args->scale, q, PLAIN, k, TRANSPOSED, 0, scores);
        for (int64_t i = 0; i < queries.count; i++) {
            float *row = f32_row(&scores, i);
            cap_scores(row, keys.count, (float)args->cap);
            absorb_scores(&softmax[i], row, keys.count,
                          visible_keys(keys, queries.number + i, 1, args->window), f32_row(&out, i), size);
            drop(args, queries.row + i, head, keys, row);
        }
        Tensor v = tile_read(head_part(&args->v, keys, key_head, size), &key_buffer);
        tile_matmul(1, scores, PLAIN, v, PLAIN, 1, out);
    }

    for (int64_t i = 0; i < queries.count; i++) {
        span_scale(f32_row(&out, i), size, (float)(1 / softmax[i].total), f32_row(&out, i));
        f32_row(&args->lse, queries.row + i)[head] = (float)(softmax[i].largest + log(softmax[i].total));
    }
    tile_write(head_part(&args->out, queries, head, size), &out);
}

void cpu_attention(const attention_args *args) {
#pragma omp parallel
    for (int64_t segment = 0; segment < args->segments.rows; segment++) {
        Rows queries = own_queries(&args->segments, segment);
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int64_t head = 0; head < args->lse.columns; head++)
            for (int64_t skipped = 0; skipped < queries.count; skipped += BLOCK)
                attend(args, segment, block_of(queries, skipped), head);
    }
}

// ---- Backward

typedef struct {
    Rows rows;
    int64_t head;
    Tensor q, dout;
    float lse[BLOCK], dout_dot_out[BLOCK];
    TileBuffer q_buffer, dout_buffer;
} QueryBlock;

typedef struct {
    Rows rows;
    Tensor k, v;
    TileBuffer k_buffer, v_buffer;
} KeyBlock;

typedef struct {
    Tensor p, ds; // p after dropout
    TileBuffer p_buffer, ds_buffer;
} Scores;

static void read_queries(const attention_backward_args *args, Rows rows, int64_t head, QueryBlock *block) {
    int64_t size = args->head_size;
    block->rows = rows;
    block->head = head;
    block->q = tile_read(head_part(&args->q, rows, head, size), &block->q_buffer);
    block->dout = tile_read(head_part(&args->dout, rows, head, size), &block->dout_buffer);
    for (int64_t i = 0; i < rows.count; i++) {
        float buffer[MAX_HEAD_SIZE];
        const float *out = span_read(&args->out, (Span){rows.row + i, head * size, size}, buffer);
        block->dout_dot_out[i] = (float)span_dot(f32_row(&block->dout, i), out, size);
        block->lse[i] = f32_row(&args->lse, rows.row + i)[head];
    }
}

static void read_keys(const attention_backward_args *args, Rows rows, int64_t key_head, KeyBlock *block) {
    block->rows = rows;
    block->k = tile_read(head_part(&args->k, rows, key_head, args->head_size), &block->k_buffer);
    block->v = tile_read(head_part(&args->v, rows, key_head, args->head_size), &block->v_buffer);
}

VECTORIZED static void score(const attention_backward_args *args, const QueryBlock *queries,
                             const KeyBlock *keys, Scores *scores) {
    int64_t rows = queries->rows.count, columns = keys->rows.count;
    scores->p = tile_over(rows, columns, &scores->p_buffer);
    scores->ds = tile_over(rows, columns, &scores->ds_buffer);
    tile_matmul((float)args->scale, queries->q, PLAIN, keys->k, TRANSPOSED, 0, scores->p);
    tile_matmul(1, queries->dout, PLAIN, keys->v, TRANSPOSED, 0, scores->ds);
    attention_args forward = attention_forward_of(args);
    float cap = (float)args->cap, inverse_cap = cap > 0 ? 1 / cap : 0;
    for (int64_t i = 0; i < rows; i++) {
        float *p = f32_row(&scores->p, i), *ds = f32_row(&scores->ds, i), shift = queries->dout_dot_out[i];
        cap_scores(p, columns, cap);
        drop(&forward, queries->rows.row + i, queries->head, keys->rows, ds);
        for (int64_t j = 0; j < columns; j++)
            ds[j] = (ds[j] - shift) * (1 - (p[j] * inverse_cap) * (p[j] * inverse_cap));
        weigh(p, columns, visible_keys(keys->rows, queries->rows.number + i, 1, args->window),
              queries->lse[i]);
        for (int64_t j = 0; j < columns; j++)
            ds[j] *= p[j];
        drop(&forward, queries->rows.row + i, queries->head, keys->rows, p);
    }
}

static void differentiate_queries(const attention_backward_args *args, int64_t segment, Rows rows,
                                  int64_t head) {
    QueryBlock queries;
    KeyBlock keys;
    Scores scores;
    TileBuffer dq_buffer;
    Tensor dq = tile_zeros(rows.count, args->head_size, &dq_buffer);
    read_queries(args, rows, head, &queries);
    KeyWalk walk = key_walk(&args->segments, segment, rows, args->window);
    for (Rows key_rows; next_keys(&walk, &key_rows);) {
        read_keys(args, key_rows, head / (args->q.columns / args->k.columns), &keys);
        score(args, &queries, &keys, &scores);
        tile_matmul((float)args->scale, scores.ds, PLAIN, keys.k, PLAIN, 1, dq);
    }
    tile_write(head_part(&args->dq, rows, head, args->head_size), &dq);
}

// Adds to dk and dv what one head of one segment's queries contributes.
static void add_readers(const attention_backward_args *args, Rows readers, int64_t head, const KeyBlock *keys,
                        Tensor dk, Tensor dv) {
    QueryBlock queries;
    Scores scores;
    Range seeing = in_blocks(seeing_queries(readers, keys->rows, args->window));
    for (int64_t skipped = seeing.first; skipped < seeing.first + seeing.count; skipped += BLOCK) {
        Rows rows = block_of(readers, skipped);
        read_queries(args, rows, head, &queries);
        score(args, &queries, keys, &scores);
        tile_matmul((float)args->scale, scores.ds, TRANSPOSED, queries.q, PLAIN, 1, dk);
        tile_matmul(1, scores.p, TRANSPOSED, queries.dout, PLAIN, 1, dv);
    }
}

static void differentiate_keys(const attention_backward_args *args, int64_t segment, Rows rows,
                               int64_t key_head) {
    KeyBlock keys;
    TileBuffer dk_buffer, dv_buffer;
    int64_t size = args->head_size, sharing = args->q.columns / args->k.columns, reader = segment;
    Tensor dk = tile_zeros(rows.count, size, &dk_buffer), dv = tile_zeros(rows.count, size, &dv_buffer);
    read_keys(args, rows, key_head, &keys);
    do {
        for (int64_t head = key_head * sharing; head < (key_head + 1) * sharing; head++)
            add_readers(args, own_queries(&args->segments, reader), head, &keys, dk, dv);
        reader++;
    } while (reader < args->segments.rows && segment_numbered(&args->segments, reader).parent >= segment);
    tile_write(head_part(&args->dk, rows, key_head, size), &dk);
    tile_write(head_part(&args->dv, rows, key_head, size), &dv);
}

void cpu_attention_backward(const attention_backward_args *args) {
    int64_t key_heads = args->k.columns / args->head_size;
#pragma omp parallel
    for (int64_t segment = 0; segment < args->segments.rows; segment++) {
        Rows keys = own_keys(&args->segments, segment), queries = own_queries(&args->segments, segment);
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int64_t skipped = 0; skipped < keys.count; skipped += BLOCK)
            for (int64_t head = 0; head < key_heads; head++)
                differentiate_keys(args, segment, block_of(keys, skipped), head);
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (int64_t head = 0; head < args->lse.columns; head++)
            for (int64_t skipped = 0; skipped < queries.count; skipped += BLOCK)
                differentiate_queries(args, segment, block_of(queries, skipped), head);
    }
}
