// op_check, which runs before every launch: the rules that hold for every op, and then the op's own.
#include "kernels/shapes/rules.h"

enum { SCRATCH_ALIGNMENT_BYTES = 256 };

static const char *operand_rules(const OperandInfo *info, Tensor t) {
    if (!present(t))
        return info->optional ? NULL : "a required operand is absent";
    REQUIRE((unsigned)t.dtype < DTYPE_COUNT, "an operand has an unknown type");
    REQUIRE(t.rows >= 0 && t.columns > 0, "an operand has a negative size");
    REQUIRE(t.stride >= t.columns || (t.stride == 0 && !info->written),
            "a stride must be at least the columns, or 0 for an input");
    int64_t width = t.stride ? t.stride : t.columns;
    REQUIRE(width <= MAX_ELEMENTS && t.rows <= MAX_ELEMENTS / width, "an operand is too large");
    REQUIRE((uintptr_t)t.data % dtype_bytes(t.dtype) == 0, "an operand must be aligned to its element");
    REQUIRE(!info->scratch ||
                (is(t, DTYPE_U8, 1, t.columns) && (uintptr_t)t.data % SCRATCH_ALIGNMENT_BYTES == 0),
            "scratch must be u8 [1, n], aligned to 256 bytes");
    return NULL;
}

static const char *own_rules(Op op, const Arguments *args) {
    switch (op) {
#define OP(name, ...)                                                                                        \
    case OP_##name:                                                                                          \
        return check_##name(&args->name);
#define RUNTIME_OP OP
#include "kernels/ops.def"
    default:
        return "the op is unknown";
    }
}

const char *op_check(Op op, const Arguments *args) {
    REQUIRE((unsigned)op < OP_COUNT, "the op is unknown");
    int64_t scratch_bytes = 0;
    for (int i = 0; i < OPS[op].operand_count; i++) {
        const char *broken = operand_rules(&OPS[op].operands[i], args->operands[i]);
        if (broken)
            return broken;
        if (OPS[op].operands[i].scratch)
            scratch_bytes = args->operands[i].columns;
    }
    const char *broken = own_rules(op, args);
    if (broken)
        return broken;
    // A CPU's plan carries little scratch, so each backend itself refuses to go without what it needs.
    REQUIRE(scratch_bytes == 0 || scratch_bytes >= op_scratch(op, args).least_bytes, "scratch is too small");
    return NULL;
}
