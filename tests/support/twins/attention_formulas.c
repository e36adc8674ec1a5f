// Attention, with its rotations and the exchange of its heads.
#include "tests/support/twins/formula_helpers.h"

FORMULA(rope_table) {
    int64_t count = v->table.columns / 2;
    EACH_CELL (row, column, v->table) {
        bool is_long = v->lengths.columns && v->lengths.values[row] > (double)v->long_above;
        double frequency = v->frequencies->values[is_long * count + column % count];
        double angle = (float)v->positions.values[row] * (float)frequency;
        double periods = v->growth_period ? floor(v->positions.values[row] / (double)v->growth_period) : 0;
        double scale = v->scale * (1 + v->growth * log1p(periods));
        AT(v->table, row, column) = scale * (column < count ? cos(angle) : sin(angle));
    }
}

FORMULA(rope) {
    int64_t count = v->table.columns / 2;
    EACH_CELL (row, column, v->x) {
        int64_t j = column % v->head_size;
        double *out = &AT(v->out, row, column), *x = &AT(v->x, row, column);
        *out = *x;
        if (j < 2 * count) {
            double sine = AT(v->table, row, count + j % count) * (v->inverse ? -1 : 1);
            *out = *x * AT(v->table, row, j % count) + (j < count ? -x[count] : x[-count]) * sine;
        }
    }
}

FORMULA(split_heads) {
    EACH_CELL (row, column, v->x) {
        int64_t piece = column / v->head_size;
        AT(piece % 2 ? v->second : v->first, row, piece / 2 * v->head_size + column % v->head_size) =
            AT(v->x, row, column);
    }
}

FORMULA(join_heads) {
    EACH_CELL (row, column, v->out) {
        int64_t piece = column / v->head_size;
        AT(v->out, row, column) =
            AT(piece % 2 ? v->second : v->first, row, piece / 2 * v->head_size + column % v->head_size);
    }
}

Segment segment_of(Matrix segments, int64_t index) {
    const double *row = &AT(segments, index, 0);
    return (Segment){(int32_t)row[0], (int32_t)row[1], (int32_t)row[2], (int32_t)row[3], (int32_t)row[4]};
}

typedef struct {
    int64_t row, number;
} Key;

// Lists the keys that a row of q sees, and gives their count.
static int64_t visible_keys(Matrix segments, int64_t query, int64_t window, Key *keys) {
    Segment own = segment_of(segments, 0);
    for (int64_t index = 1; query >= own.query_start + own.query_length; index++)
        own = segment_of(segments, index);
    int64_t inherited = 0, count = 0;
    for (Segment part = own; part.parent >= 0; inherited += part.key_length)
        part = segment_of(segments, part.parent);
    int64_t number = inherited + own.key_length - (own.query_start + own.query_length - query);
    for (int64_t j = number; j >= 0 && (window == 0 || j > number - window); j--) {
        for (; j < inherited; inherited -= own.key_length)
            own = segment_of(segments, own.parent);
        keys[count++] = (Key){own.key_start + j - inherited, j};
    }
    return count;
}

static double kept_share(Matrix keys, double rate, int64_t site, int64_t query, int64_t head, Key key) {
    if (rate == 0)
        return 1;
    RandomBlock block = attention_dropout_block(site, (int32_t)AT(keys, query, 0),
                                                (int32_t)AT(keys, query, 1), head, key.number / 8);
    return dropout_keeps(&block, (int)(key.number % 8), dropout_threshold(rate)) / (1 - rate);
}

FORMULA(attention) {
    Key *keys = allocate(v->k.rows + 1, sizeof *keys);
    int64_t size = v->head_size;
    EACH_CELL (query, head, v->lse) {
        int64_t count = visible_keys(v->segments, query, v->window, keys);
        int64_t key_column = head / (v->q.columns / v->k.columns) * size;
        double total = 0, *out = &AT(v->out, query, head * size);
        for (int64_t j = 0; j < count; j++) {
            double product = dot(&AT(v->q, query, head * size), &AT(v->k, keys[j].row, key_column), size);
            double weight = exp(capped(v->scale * product, v->cap));
            double kept = kept_share(v->keys, v->rate, v->site, query, head, keys[j]);
            add_scaled(out, kept * weight, &AT(v->v, keys[j].row, key_column), size);
            total += weight;
        }
        for (int64_t i = 0; i < size; i++)
            out[i] /= total;
        AT(v->lse, query, head) = log(total);
    }
    free(keys);
}

FORMULA(attention_backward) {
    Key *keys = allocate(v->k.rows + 1, sizeof *keys);
    int64_t size = v->head_size;
    EACH_CELL (query, head, v->lse) {
        int64_t count = visible_keys(v->segments, query, v->window, keys);
        int64_t key_column = head / (v->q.columns / v->k.columns) * size;
        const double *q = &AT(v->q, query, head * size), *dout = &AT(v->dout, query, head * size);
        double mean_dp = dot(dout, &AT(v->out, query, head * size), size);
        for (int64_t j = 0; j < count; j++) {
            int64_t row = keys[j].row;
            const double *k = &AT(v->k, row, key_column);
            double score = v->scale * dot(q, k, size);
            double p = exp(capped(score, v->cap) - AT(v->lse, query, head));
            double kept = kept_share(v->keys, v->rate, v->site, query, head, keys[j]);
            double ds = p * (kept * dot(dout, &AT(v->v, row, key_column), size) - mean_dp);
            ds /= v->cap > 0 ? pow(cosh(score / v->cap), 2) : 1;
            add_scaled(&AT(v->dq, query, head * size), v->scale * ds, k, size);
            add_scaled(&AT(v->dk, row, key_column), v->scale * ds, q, size);
            add_scaled(&AT(v->dv, row, key_column), kept * p, dout, size);
        }
    }
    free(keys);
}
