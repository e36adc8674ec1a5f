// Checks of the ops of generation.
#include "kernels/generation/linear.h"
#include "kernels/generation/runs.h"
#include "kernels/shapes/rules.h"

enum { MAX_SIDE = 1 << 20 }; // keeps the sizes of scratch, and the kernels' 32-bit indices, from overflowing

const char *check_decode_linear(const decode_linear_args *args) {
    Tensor x = args->x, out = args->out, b = args->b;
    REQUIRE(is_float(x) && x.columns % NF4_BLOCK == 0 && x.columns <= MAX_SIDE && x.rows <= MAX_SIDE,
            "x must be float, with a multiple of 64 columns and no side above 2^20");
    REQUIRE(!present(args->norm) || (is(args->norm, x.dtype, 1, x.columns) && !present(args->up)),
            "norm must be one row of x, and come without up");
    REQUIRE(absent_or_alike(args->up, x), "up must have x's shape and type");
    REQUIRE(is_flag(args->fp4) && is_flag(args->plus_one), "fp4 and plus_one must be 0 or 1");
    REQUIRE(is_size(args->eps), "eps must be finite and not negative");
    REQUIRE(args->function >= 0 && args->function < ACTIVATION_COUNT, "function must be a known activation");
    REQUIRE(present(args->a) == present(b), "a and b must come together");
    REQUIRE(!present(b) ||
                (is(b, x.dtype, out.columns, b.columns) && b.columns % RANK_MULTIPLE == 0 &&
                 b.columns <= MAX_SIDE && is(args->a, x.dtype, linear_parts(args) * b.columns, x.columns)),
            "b must be [out's columns, rank] and a [parts * rank, x's columns], for a multiple of 8");
    REQUIRE(!present(args->bias) || is(args->bias, x.dtype, 1, out.columns), "bias must be one row of out");
    REQUIRE(out.dtype == x.dtype || out.dtype == DTYPE_F32, "out must have x's type or be f32");
    REQUIRE(absent_or_alike(args->addend, out), "addend must have out's shape and type");
    int64_t outputs = 0;
    const char *broken = check_parts(&args->x, x.columns, &outputs);
    if (broken)
        return broken;
    REQUIRE(is(out, out.dtype, x.rows, outputs) && outputs <= MAX_SIDE,
            "out must have x's rows, and a column for each row of the parts, up to 2^20");
    return NULL;
}

const char *check_decode_attention(const decode_attention_args *args) {
    Tensor q = args->q, cache = args->k_cache, table = args->table;
    REQUIRE(is_float(q) && alike(args->out, q) && q.rows <= MAX_SIDE && q.columns <= MAX_SIDE,
            "q and out must have one shape and one float type, and no side above 2^20");
    REQUIRE(cache.dtype == q.dtype && alike(args->v_cache, cache) && cache.rows <= INT32_MAX / 2,
            "the caches must have q's type and one shape, with fewer than 2^30 rows");
    REQUIRE(splits_into_heads(cache, args->head_size), HEAD_SIZE_RULE);
    REQUIRE(q.columns % cache.columns == 0, "the query heads must be a multiple of the key heads");
    REQUIRE(present(args->k) == present(args->v) && absent_or_alike(args->v, args->k) &&
                (!present(args->k) || is(args->k, q.dtype, q.rows, cache.columns)),
            "k and v must come together, with a row of the caches for each query");
    REQUIRE(!present(table) || (is(table, DTYPE_F32, q.rows, table.columns) && table.columns % 2 == 0 &&
                                table.columns <= args->head_size),
            "table must be f32 [queries, 2n], with 2n at most head_size");
    REQUIRE(is(args->runs, DTYPE_I32, q.rows, RUN_COLUMNS), "runs must be i32 [queries, 4]");
    REQUIRE(!present(args->lse) || is(args->lse, DTYPE_F32, q.rows, q.columns / args->head_size),
            "lse must be f32 [queries, query heads]");
    REQUIRE(args->window >= 0 && args->window <= INT32_MAX, "window must be at least 0 and below 2^31");
    REQUIRE(is_size(args->cap), "cap must be finite and not negative");
    return NULL;
}

const char *check_sample(const sample_args *args) {
    int64_t rows = args->logits.rows;
    REQUIRE(is_float(args->logits) && rows <= MAX_SIDE && args->logits.columns <= INT32_MAX / 2,
            "logits must be float, with at most 2^20 rows and fewer than 2^30 columns");
    REQUIRE(is(args->keys, DTYPE_I32, rows, 2), "keys must be i32 [rows, 2]");
    REQUIRE(is(args->tokens, DTYPE_I32, rows, 1) && is(args->logprobs, DTYPE_F32, rows, 1),
            "tokens must be i32 [rows, 1], and logprobs f32 [rows, 1]");
    REQUIRE(present(args->history) == present(args->runs), "history and runs must come together");
    REQUIRE(!present(args->history) ||
                (is(args->history, DTYPE_I32, args->history.rows, 1) && args->history.rows <= INT32_MAX &&
                 is(args->runs, DTYPE_I32, rows, RUN_COLUMNS) && is_size(args->penalty) && args->penalty > 0),
            "history must be i32 [n, 1], runs i32 [rows, 4], and their penalty above 0");
    REQUIRE(is_size(args->cap) && is_size(args->temperature),
            "cap and temperature must be finite and not negative");
    REQUIRE(args->top_k >= 0 && args->top_p >= 0 && args->top_p <= 1,
            "top_k must not be negative, and top_p must be from 0 to 1");
    return NULL;
}
