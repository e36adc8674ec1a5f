// Checks of the convolution and the delta rule.
#include "kernels/shapes/rules.h"

static const char *recurrent(Tensor x, Tensor segments, Tensor cache, int64_t slot_rows) {
    REQUIRE(x.rows <= INT32_MAX / 2 && x.columns <= INT32_MAX / 2,
            "there must be under 2^30 rows and columns");
    REQUIRE(is(segments, DTYPE_I32, segments.rows, SEGMENT_COLUMNS) && segments.rows <= 1 << 20,
            "segments must be i32 [n, 5], with n at most 2^20");
    REQUIRE(!present(cache) || slot_rows > 0, "a cache needs slot_rows");
    return NULL;
}

const char *check_convolution(const convolution_args *args) {
    Tensor x = args->x, cache = args->cache;
    REQUIRE(is_float(x) && alike(args->out, x), "x and out must have one shape and one float type");
    REQUIRE(is(args->weight, x.dtype, x.columns, args->weight.columns) && args->weight.columns <= MAX_TAPS,
            "weight must have x's type, a row for each of its columns, and at most 4 taps");
    REQUIRE(is_flag(args->silu), "silu must be 0 or 1");
    REQUIRE(!present(cache) || is(cache, x.dtype, cache.rows, x.columns),
            "cache must have x's type and columns");
    return recurrent(x, args->segments, cache, args->slot_rows);
}

const char *check_convolution_backward(const convolution_backward_args *args) {
    REQUIRE(alike(args->dx, args->x), "dx must have x's shape and type");
    convolution_args forward = convolution_forward_of(args);
    return check_convolution(&forward);
}

static bool is_state_size(int64_t size) {
    return size > 0 && size <= MAX_STATE_SIZE && size % 8 == 0;
}

const char *check_delta_rule(const delta_rule_args *args) {
    Tensor qkv = args->qkv, out = args->out, cache = args->cache;
    int64_t heads = args->a.columns, key_columns = qkv.columns - out.columns;
    REQUIRE(is_float(qkv) && is(out, qkv.dtype, qkv.rows, out.columns),
            "qkv and out must share rows and a float type");
    REQUIRE(is(args->a, qkv.dtype, qkv.rows, heads) && alike(args->b, args->a) && heads <= 1024,
            "a and b must have qkv's rows and type, and a column for each of at most 1,024 value heads");
    REQUIRE(is_state_size(args->key_size) && out.columns % heads == 0 && is_state_size(out.columns / heads),
            "the sizes of keys and of values must be multiples of 8, at most 128");
    REQUIRE(key_columns > 0 && key_columns % (2 * args->key_size) == 0 &&
                heads % (key_columns / 2 / args->key_size) == 0,
            "qkv must hold whole heads, and the value heads must be a multiple of the key heads");
    REQUIRE(is(args->log_rates, DTYPE_F32, 1, heads) && alike(args->biases, args->log_rates),
            "log_rates and biases must be f32 [1, value heads]");
    REQUIRE(args->scale > 0 && args->eps > 0, "scale and eps must be positive");
    REQUIRE(!present(cache) || is(cache, DTYPE_F32, cache.rows, args->key_size * out.columns),
            "cache must be f32, with a state for each head in a row");
    return recurrent(qkv, args->segments, cache, args->slot_rows);
}

const char *check_delta_rule_backward(const delta_rule_backward_args *args) {
    REQUIRE(alike(args->dqkv, args->qkv) && alike(args->da, args->a) && alike(args->db, args->a),
            "each gradient must have its input's shape and type");
    delta_rule_args forward = delta_rule_forward_of(args);
    return check_delta_rule(&forward);
}
