// Checks of the ops that have no kernel.
#include <string.h>

#include "kernels/shapes/rules.h"

const char *check_load(const load_args *args) {
    REQUIRE(is_float(args->out) || args->out.dtype == DTYPE_U8, "out must be float or u8");
    REQUIRE(args->source && args->name, "source and name must be given");
    REQUIRE(is_flag(args->transposed), "transposed must be 0 or 1");
    REQUIRE(!args->group || !*args->group || (args->out.rows == 1 && args->rows > 0 && args->columns > 0),
            "a share is one row of a tensor whose shape is given");
    REQUIRE(!strchr(args->name, '*') ||
                (args->rows > 0 && args->rows <= INT32_MAX && args->columns > 0 &&
                 args->columns <= INT32_MAX && args->first >= 0 && args->first <= MAX_ELEMENTS),
            "many tensors must have a shape, and first lie within them");
    return NULL;
}

const char *check_load_number(const load_number_args *args) {
    REQUIRE(is(args->out, DTYPE_F32, 1, 1), "out must be f32 [1, 1]");
    REQUIRE(args->source && args->name && args->key, "source, name and key must be given");
    return NULL;
}

const char *check_feed(const feed_args *args) {
    REQUIRE(args->name, "name must be given");
    return NULL;
}

const char *check_report(const report_args *args) {
    REQUIRE(is(args->x, DTYPE_F32, 1, 1), "x must be f32 [1, 1]");
    REQUIRE(absent_or_alike(args->divisor, args->x), "divisor must have x's shape and type");
    REQUIRE(args->name, "name must be given");
    REQUIRE(is_flag(args->root), "root must be 0 or 1");
    return NULL;
}

const char *check_transfer(const transfer_args *args) {
    REQUIRE(alike(args->x, args->out), "x and out must have one type and shape");
    return NULL;
}

const char *check_record(const record_args *args) {
    REQUIRE(args->event >= 0, "event must not be negative");
    return NULL;
}

const char *check_wait(const wait_args *args) {
    REQUIRE(args->event >= 0, "event must not be negative");
    return NULL;
}

// ---- Collectives. Their sizes depend on the group, so verify_plan checks those.

const char *check_all_reduce(const all_reduce_args *args) {
    REQUIRE(args->x.dtype == DTYPE_F32 && is_flag(args->last), "x must be f32, and last 0 or 1");
    return NULL;
}

const char *check_all_gather(const all_gather_args *args) {
    REQUIRE(args->x.dtype == args->out.dtype, "x and out must have one type");
    return NULL;
}

const char *check_reduce_scatter(const reduce_scatter_args *args) {
    REQUIRE(is_float(args->x) && args->x.dtype == args->out.dtype, "x and out must have one float type");
    return NULL;
}

const char *check_all_sum(const all_sum_args *args) {
    REQUIRE(args->x.dtype == DTYPE_F32 && alike(args->x, args->out), "x and out must be f32, of one shape");
    return NULL;
}

const char *check_all_to_all(const all_to_all_args *args) {
    REQUIRE(alike(args->x, args->out), "x and out must have one type and shape");
    return NULL;
}

const char *check_share(const share_args *args) {
    REQUIRE(args->x.dtype == args->out.dtype, "x and out must have one type");
    return NULL;
}

const char *check_send(const send_args *args) {
    REQUIRE(args->peer >= 0, "peer must not be negative");
    return NULL;
}

const char *check_receive(const receive_args *args) {
    REQUIRE(args->peer >= 0, "peer must not be negative");
    return NULL;
}

const char *check_exchange(const exchange_args *args) {
    REQUIRE(args->group, "group must be given");
    return NULL;
}

// ---- Ops of the compiler's graph. Their weights are checked in the matmuls that they become.

const char *check_linear(const linear_args *args) {
    REQUIRE(is_float(args->x) && is(args->out, args->x.dtype, args->x.rows, args->out.columns),
            "x and out must have one float type and as many rows");
    REQUIRE(absent_or_alike(args->addend, args->out), "addend must have out's shape and type");
    return NULL;
}

const char *check_linear_backward(const linear_backward_args *args) {
    REQUIRE(is_float(args->dy), "dy must be float");
    REQUIRE(absent_or_alike(args->addend, args->dx), "addend must have dx's shape and type");
    return NULL;
}
