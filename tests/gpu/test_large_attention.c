// Tensor-core attention with many more jobs than processors, which the twins' cases are too small to give.
// The reference is the GPU's own fp32 attention, which the twins compare with the CPU's.
#include <math.h>

#include "runtime/base/memory.h"
#include "tests/support/attention_rig.h"
#include "tests/support/check.h"
#include "tests/support/twins/values.h"

enum { ROWS = 6000, RUNS = 3, PINNED_BYTES = 64 << 20, SPARE_BYTES = 1 << 30 };

static Tensor converted(Rig *rig, Tensor x, Dtype dtype) {
    Tensor out = rig_take(rig, dtype, x.rows, x.columns);
    rig_launch(rig, OP_copy, (Arguments){.copy = {x, out}});
    return out;
}

static Matrix downloaded(Rig *rig, Tensor x) {
    int64_t used_bytes = rig->used_bytes, bytes = x.rows * x.columns * dtype_bytes(x.dtype);
    CHECK(bytes <= PINNED_BYTES);
    Tensor packed = converted(rig, x, x.dtype);
    rig_must(rig->backend->transfer(rig->device, STREAM_COMPUTE, rig->pinned, packed.data, bytes));
    rig_must(rig->backend->finish(rig->device));
    rig->used_bytes = used_bytes;
    packed.data = rig->pinned;
    return matrix_of(packed);
}

static bool is_output(Op op, int operand) {
    return OPS[op].operands[operand].written && !OPS[op].operands[operand].scratch;
}

static Values results_of(Rig *rig, Op op, Arguments args) {
    for (int i = 0; i < OPS[op].operand_count; i++)
        if (is_output(op, i))
            rig_launch(rig, OP_fill, (Arguments){.fill = {args.operands[i], NAN}});
    rig_launch(rig, op, args);
    Values results = {0};
    for (int i = 0; i < OPS[op].operand_count; i++)
        if (is_output(op, i))
            results.operands[i] = downloaded(rig, args.operands[i]);
    return results;
}

static Values reference_of(Rig *rig, Op op, Arguments args) {
    int64_t used_bytes = rig->used_bytes;
    for (int i = 0; i < OPS[op].operand_count; i++)
        if (args.operands[i].columns && dtype_is_float(args.operands[i].dtype))
            args.operands[i] = converted(rig, args.operands[i], DTYPE_F32);
    Values results = results_of(rig, op, args);
    rig->used_bytes = used_bytes;
    return results;
}

static void check_op(Rig *rig, Op op, Arguments args) {
    Values expected = reference_of(rig, op, args), first = results_of(rig, op, args);
    char *mismatch = values_mismatch(op, &first, &expected);
    CHECK_THAT(!mismatch, "%s", mismatch);
    for (int run = 1; run < RUNS; run++) {
        Values again = results_of(rig, op, args);
        for (int i = 0; i < OPS[op].operand_count; i++) {
            Matrix a = first.operands[i], b = again.operands[i];
            CHECK_THAT(!is_output(op, i) || memcmp(a.values, b.values, elements(a) * sizeof *a.values) == 0,
                       "%s differs between runs", OPS[op].operands[i].name);
        }
        values_free(op, &again);
    }
    values_free(op, &first);
    values_free(op, &expected);
}

static void check_workload(Workload workload) {
    const char *reason = NULL;
    const Backend *backend = backend_load_cuda(&reason);
    DeviceInfo info;
    if (!backend || (reason = backend->describe(0, &info)) != NULL)
        check_skip(reason);
    int64_t bytes = workload.rows * workload.stride * dtype_bytes(workload.dtype) + SPARE_BYTES;
    if (bytes + SPARE_BYTES > info.memory_bytes)
        check_skip("the GPU has too little memory");
    Rig rig = rig_open(backend, bytes, PINNED_BYTES);
    attention_backward_args op = rig_operands(&rig, &workload);
    check_op(&rig, OP_attention, (Arguments){.attention = attention_forward_of(&op)});
    check_op(&rig, OP_attention_backward, (Arguments){.attention_backward = op});
    ScratchNeed need = op_scratch(OP_attention_backward, &(Arguments){.attention_backward = op});
    op.scratch.columns = op.scratch.stride = need.least_bytes;
    if (need.least_bytes < need.useful_bytes) // which rules out one pass
        check_op(&rig, OP_attention_backward, (Arguments){.attention_backward = op});
    backend->close(rig.device);
}

TEST(long_pairs) {
    check_workload((Workload){ROWS, 100, 1500, .head_size = 128, 16, 8, .dtype = DTYPE_BF16, .pairs = true});
}

// These three are long enough for a Hopper to take one pass.
TEST(few_key_heads) {
    check_workload((Workload){ROWS, 1500, 2500, .head_size = 128, 18, 3, .dtype = DTYPE_BF16, .pairs = true});
}

TEST(pairs_with_fewer_queries_than_keys) {
    check_workload((Workload){ROWS, 1800, 2100, .head_size = 64, 40, 5, .dtype = DTYPE_BF16, .pairs = true,
                              .keys_only = 400});
}

TEST(one_long_example) {
    check_workload((Workload){ROWS, ROWS, ROWS, .head_size = 80, 10, 5, .dtype = DTYPE_F16});
}

TEST(short_pairs_in_a_window) {
    check_workload(
        (Workload){ROWS, 1, 300, .head_size = 64, 12, 4, .dtype = DTYPE_F16, .window = 150, .pairs = true});
}

TEST(pairs_with_dropout) {
    check_workload(
        (Workload){ROWS, 100, 900, .head_size = 80, 4, 2, .dtype = DTYPE_F16, .rate = 0.1, .pairs = true});
}

TEST(wide_heads_with_a_cap_in_a_window) {
    check_workload(
        (Workload){ROWS, 500, 1500, .head_size = 256, 2, 1, .dtype = DTYPE_F16, .window = 700, .cap = 5});
}

TEST(offsets_beyond_32_bits) {
    check_workload(
        (Workload){ROWS, 2000, 2500, .head_size = 128, 4, 1, .dtype = DTYPE_F16, .stride = 3 << 18});
}
