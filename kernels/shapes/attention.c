// Checks of attention and of the ops around it.
#include "kernels/shapes/rules.h"

const char *check_rope_table(const rope_table_args *args) {
    int64_t lists = present(args->lengths) ? 2 : 1;
    int64_t count = args->frequencies ? args->frequencies->count / lists : 0;
    REQUIRE(count >= 1 && count <= MAX_HEAD_SIZE / 2 && count * lists == args->frequencies->count,
            "there must be 1 to 256 frequencies, and as many again with lengths");
    REQUIRE(is(args->positions, DTYPE_I32, args->table.rows, 1) &&
                absent_or_alike(args->lengths, args->positions),
            "positions and lengths must be i32 [table's rows, 1]");
    REQUIRE(args->table.dtype == DTYPE_F32 && args->table.columns == 2 * count,
            "table must be f32, with two columns for each frequency");
    REQUIRE(args->growth_period >= 0, "growth_period must not be negative");
    return NULL;
}

const char *check_rope(const rope_args *args) {
    Tensor table = args->table;
    REQUIRE(splits_into_heads(args->x, args->head_size), HEAD_SIZE_RULE);
    REQUIRE(is(table, DTYPE_F32, args->x.rows, table.columns) && table.columns % 2 == 0 &&
                table.columns <= args->head_size,
            "table must be f32 [x's rows, 2n], with 2n at most head_size");
    REQUIRE(is_flag(args->inverse), "inverse must be 0 or 1");
    return elementwise(args->x, args->x, args->out);
}

const char *check_attention(const attention_args *args) {
    Tensor q = args->q, k = args->k;
    REQUIRE(is_float(q) && k.dtype == q.dtype, "q and k must have one float type");
    REQUIRE(alike(args->v, k), "v must have k's shape and type");
    REQUIRE(alike(args->out, q), "out must have q's shape and type");
    REQUIRE(splits_into_heads(k, args->head_size), HEAD_SIZE_RULE);
    REQUIRE(q.columns % k.columns == 0, "the query heads must be a multiple of the key heads");
    REQUIRE(q.rows <= k.rows && k.rows <= INT32_MAX, "keys must be no fewer than queries, and below 2^31");
    REQUIRE(is(args->segments, DTYPE_I32, args->segments.rows, SEGMENT_COLUMNS),
            "segments must be i32 [n, 5]");
    REQUIRE(is(args->lse, DTYPE_F32, q.rows, q.columns / args->head_size),
            "lse must be f32 [queries, query heads]");
    REQUIRE(args->window >= 0 && args->window <= INT32_MAX, "window must be at least 0 and below 2^31");
    REQUIRE(is_size(args->cap), "cap must be finite and not negative");
    return args->rate == 0 && !present(args->keys) ? NULL : dropped(q, args->keys, args->rate);
}

const char *check_attention_backward(const attention_backward_args *args) {
    REQUIRE(alike(args->dout, args->q) && alike(args->dq, args->q),
            "dout and dq must have q's shape and type");
    REQUIRE(alike(args->dk, args->k) && alike(args->dv, args->k), "dk and dv must have k's shape and type");
    attention_args forward = attention_forward_of(args);
    return check_attention(&forward);
}

const char *check_add_sinks(const add_sinks_args *args) {
    int64_t heads = args->sinks.columns;
    REQUIRE(is(args->sinks, DTYPE_F32, 1, heads) && is(args->lse, DTYPE_F32, args->x.rows, heads) &&
                alike(args->total_lse, args->lse),
            "sinks must be f32 [1, heads], and lse and total_lse f32 [x's rows, heads]");
    REQUIRE(args->x.columns % (8 * heads) == 0 && args->x.columns / heads <= MAX_HEAD_SIZE,
            "a head's size must be a multiple of 8, up to 512");
    return elementwise(args->x, args->x, args->out);
}

const char *check_split_heads(const split_heads_args *args) {
    REQUIRE(splits_into_heads(args->first, args->head_size), HEAD_SIZE_RULE);
    REQUIRE(is(args->x, args->first.dtype, args->first.rows, 2 * args->first.columns),
            "the whole must be twice as wide as each part");
    return elementwise(args->first, args->first, args->second);
}

const char *check_join_heads(const join_heads_args *args) {
    return check_split_heads(&(split_heads_args){args->out, args->first, args->second, args->head_size});
}
