// Times the CUDA ops at the sizes of a Llama-3.1-8B step of 8,192 tokens in bf16.
// Usage: ops_tool [TEXT], to run only the cases whose op or label contains TEXT.
//
// Operands are random, and each case rotates through enough copies of them to defeat the L2 cache.
// GB/s counts every operand once for reading and once for writing, as the op uses it.
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "kernels/backend.h"
#include "kernels/nf4.h"
#include "runtime/base/error.h"
#include "runtime/base/memory.h"

enum { TOKENS = 8192, HIDDEN = 4096, QKV = 6144, MLP = 14336, VOCABULARY = 128256, RANK = 16 };
enum { MARGIN = 64 }; // columns beside an activation, for the adapters' matmuls
enum { PARAMETERS = 41943040, REPEATS = 20, MAX_COPIES = 32, INDICES = 2 * TOKENS };
static const int64_t MIB = 1 << 20, ARENA_BYTES = (int64_t)4 << 30, SCRATCH_BYTES = 32 << 20;
static const int64_t ROTATION_BYTES = 256 << 20;

static struct {
    const Backend *backend;
    Device *device;
    Event *start, *end;
    char *scratch, *arena;
    int32_t *indices;   // 0, 1, 2 and so on, pinned
    int64_t used_bytes; // by one copy of the next case's operands
    const char *filter;
} bench;

static _Noreturn void fail(const char *message) {
    error_print("ops_tool", message);
    exit(EXIT_FAILED);
}

static void must(const char *failure) {
    if (failure)
        fail(failure);
}

static void launch(Op op, Arguments args) {
    must(op_check(op, &args));
    must(bench.backend->launch(bench.device, STREAM_COMPUTE, op, &args));
}

static Tensor strided(Dtype dtype, int64_t rows, int64_t columns, int64_t stride) {
    Tensor tensor = {bench.arena + bench.used_bytes, rows, columns, stride, dtype};
    bench.used_bytes += round_up(rows * stride * dtype_bytes(dtype), 256);
    return tensor;
}

static Tensor dense(Dtype dtype, int64_t rows, int64_t columns) {
    return strided(dtype, rows, columns, columns);
}

static Tensor wide(int64_t rows, int64_t columns) {
    return strided(DTYPE_BF16, rows, columns, round_up(columns + 1, MARGIN));
}

static Tensor part(Tensor tensor, int64_t first_column, int64_t columns) {
    tensor.data = (char *)tensor.data + first_column * dtype_bytes(tensor.dtype);
    tensor.columns = columns;
    return tensor;
}

// f32 operands are squared, since variances and norms must not be negative.
static void initialize(Tensor tensor, int seed) {
    if (tensor.dtype == DTYPE_I32) {
        int64_t bytes = tensor.rows * tensor.columns * 4;
        must(bench.backend->transfer(bench.device, STREAM_COMPUTE, tensor.data, bench.indices, bytes));
        return;
    }
    if (tensor.dtype == DTYPE_U8)
        tensor = (Tensor){tensor.data, 1, tensor.columns / 4, tensor.columns / 4, DTYPE_F32};
    launch(OP_random, (Arguments){.random = {tensor, seed, .normal = 1, .scale = 1}});
    if (tensor.dtype == DTYPE_F32)
        launch(OP_mul, (Arguments){.mul = {tensor, tensor, tensor}});
}

// Moves the operands on by `offset_bytes`, fills them, and adds the scratch.
static Arguments prepared(Op op, Arguments args, int64_t offset_bytes) {
    for (int i = 0; i < OPS[op].operand_count; i++) {
        Tensor *operand = &args.operands[i];
        if (OPS[op].operands[i].scratch) {
            int64_t bytes = op_scratch(op, &args).useful_bytes;
            *operand = (Tensor){bench.scratch, 1, bytes, bytes, DTYPE_U8};
        } else if (operand->columns > 0) {
            operand->data = (char *)operand->data + offset_bytes;
            if (OPS[op].operands[i].read)
                initialize(*operand, i);
        }
    }
    return args;
}

static double moved_bytes(Op op, const Arguments *args) {
    int64_t bytes = 0;
    for (int i = 0; i < OPS[op].operand_count; i++) {
        const OperandInfo *info = &OPS[op].operands[i];
        Tensor operand = args->operands[i];
        bytes += (info->read + info->written) * operand.rows * operand.columns * dtype_bytes(operand.dtype);
    }
    return (double)bytes;
}

static double time_op(Op op, const Arguments *args, int64_t copy_bytes) {
    Arguments copies[MAX_COPIES];
    int count = 1;
    while (count < MAX_COPIES && count * copy_bytes < ROTATION_BYTES)
        count++;
    for (int i = 0; i < count; i++)
        copies[i] = prepared(op, *args, i * copy_bytes);
    for (int i = 0; i < count + REPEATS; i++) {
        if (i == count)
            must(bench.backend->record(bench.device, STREAM_COMPUTE, bench.start));
        launch(op, copies[i % count]);
    }
    double seconds;
    must(bench.backend->record(bench.device, STREAM_COMPUTE, bench.end));
    must(bench.backend->host_wait(bench.device, bench.end));
    must(bench.backend->elapsed(bench.device, bench.start, bench.end, &seconds));
    return seconds / REPEATS;
}

static void run(Op op, const char *label, Arguments args) {
    int64_t copy_bytes = bench.used_bytes;
    bench.used_bytes = 0;
    if (!strstr(OPS[op].name, bench.filter) && !strstr(label, bench.filter))
        return;
    double seconds = time_op(op, &args, copy_bytes);
    printf("%-18s %-32s %7.1f us %5.0f GB/s", OPS[op].name, label, seconds * 1e6,
           moved_bytes(op, &args) / seconds / 1e9);
    if (op == OP_matmul) {
        Tensor a = args.matmul.a, b = args.matmul.b;
        double multiplies = (double)a.rows * a.columns * (args.matmul.transpose_b ? b.rows : b.columns);
        printf(" %4.0f TFLOP/s", 2 * multiplies / seconds / 1e12);
    }
    printf("\n");
}

#define RUN(op, label, ...) run(OP_##op, label, (Arguments){.op = {__VA_ARGS__}})

static void weight_cases(int64_t rows, int64_t columns) {
    char label[64];
    snprintf(label, sizeof label, "%ld x %ld", rows, columns);
    int64_t count = rows * columns, blocks = count / NF4_BLOCK, groups = blocks / NF4_GROUP;
    RUN(dequantize_nf4, label, dense(DTYPE_U8, 1, count / 2), dense(DTYPE_U8, 1, blocks),
        dense(DTYPE_F32, 1, groups), dense(DTYPE_F32, 1, 1), wide(rows, columns), 0);
    RUN(quantize_nf4, label, dense(DTYPE_BF16, rows, columns), dense(DTYPE_U8, 1, count / 2),
        dense(DTYPE_F32, 1, blocks));
    RUN(quantize_scales, label, dense(DTYPE_F32, 1, blocks), dense(DTYPE_U8, 1, blocks),
        dense(DTYPE_F32, 1, groups), dense(DTYPE_F32, 1, 1));
}

static void layer_cases(void) {
    RUN(rmsnorm, "", wide(TOKENS, HIDDEN), dense(DTYPE_BF16, 1, HIDDEN), wide(TOKENS, HIDDEN), .eps = 1e-5);
    Tensor dy = wide(TOKENS, HIDDEN), residual = wide(TOKENS, HIDDEN);
    RUN(rmsnorm_backward, "with addend and out", wide(TOKENS, HIDDEN), dense(DTYPE_BF16, 1, HIDDEN), dy,
        residual, residual, dy, .eps = 1e-5);
    Tensor both = wide(TOKENS, 2 * MLP);
    RUN(gated, "", part(both, 0, MLP), part(both, MLP, MLP), wide(TOKENS, MLP), .function = ACTIVATION_SILU);
    both = wide(TOKENS, 2 * MLP);
    Tensor gate = part(both, 0, MLP), up = part(both, MLP, MLP), product = wide(TOKENS, MLP);
    RUN(gated_backward, "with out", gate, up, product, gate, up, product, .function = ACTIVATION_SILU);
    Tensor q_and_k = part(wide(TOKENS, QKV), 0, 5120);
    RUN(rope, "in place", q_and_k, dense(DTYPE_F32, TOKENS, 128), q_and_k, .head_size = 128);
    RUN(add, "", wide(TOKENS, HIDDEN), wide(TOKENS, HIDDEN), wide(TOKENS, HIDDEN));
    RUN(copy, "8192 x 4096", wide(TOKENS, HIDDEN), wide(TOKENS, HIDDEN));
    RUN(copy, "an adapter's A", dense(DTYPE_F32, RANK, HIDDEN), wide(RANK, HIDDEN));
    RUN(pad, "an adapter's B", dense(DTYPE_F32, MLP, RANK), part(wide(MLP, HIDDEN), HIDDEN, 2 * RANK), 0,
        RANK);
}

static void step_cases(void) {
    Tensor logits = dense(DTYPE_BF16, 2048, VOCABULARY);
    RUN(logprob, "2048 rows, slope in place", logits, dense(DTYPE_I32, 2048, 1), dense(DTYPE_F32, 2048, 1),
        .slope = logits);
    RUN(gather_rows, "", wide(TOKENS, HIDDEN), dense(DTYPE_I32, TOKENS, 1), .out = wide(TOKENS, HIDDEN));
    RUN(scatter_rows, "", wide(TOKENS, HIDDEN), dense(DTYPE_I32, TOKENS, 1), wide(TOKENS, HIDDEN));
    RUN(scale_rows, "", wide(TOKENS, HIDDEN), dense(DTYPE_F32, TOKENS, 1), wide(TOKENS, HIDDEN));
    RUN(sum_squares, "", dense(DTYPE_F32, 1, PARAMETERS), .total = dense(DTYPE_F32, 1, 1));
    RUN(adamw, "", dense(DTYPE_F32, 1, PARAMETERS), dense(DTYPE_F32, 1, PARAMETERS),
        dense(DTYPE_F32, 1, PARAMETERS), dense(DTYPE_F32, 1, PARAMETERS), dense(DTYPE_F32, 1, 1),
        dense(DTYPE_F32, 1, 3), .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .clip = 1);
}

// One projection with its adapter, for a new token of each of `rows` sequences.
static void decoding_case(int64_t rows, int64_t inputs, int64_t outputs) {
    char label[64];
    snprintf(label, sizeof label, "%ld rows, %ld x %ld", rows, outputs, inputs);
    int64_t blocks = outputs * inputs / NF4_BLOCK;
    RUN(decode_linear, label, dense(DTYPE_BF16, rows, inputs),
        .codes0 = dense(DTYPE_U8, 1, outputs * inputs / 2), dense(DTYPE_U8, 1, blocks),
        dense(DTYPE_F32, 1, blocks / NF4_GROUP), dense(DTYPE_F32, 1, 1), .a = dense(DTYPE_BF16, RANK, inputs),
        dense(DTYPE_BF16, outputs, RANK), .out = dense(DTYPE_BF16, rows, outputs), .alpha = 1);
}

static void generation_cases(int64_t rows) {
    decoding_case(rows, HIDDEN, HIDDEN);
    decoding_case(rows, HIDDEN, (int64_t)2 * MLP);
    decoding_case(rows, MLP, HIDDEN);
    char label[64];
    snprintf(label, sizeof label, "%ld rows", rows);
    RUN(sample, label, dense(DTYPE_BF16, rows, VOCABULARY), dense(DTYPE_I32, rows, 2),
        .tokens = dense(DTYPE_I32, rows, 1), dense(DTYPE_F32, rows, 1), .temperature = 1, .top_p = 1);
}

// The matmuls of `count` adapters with their common input.
static void dropout_cases(int64_t tokens, int64_t inputs, int count, int rank) {
    char label[64];
    snprintf(label, sizeof label, "%ld x %ld, %d of rank %d", tokens, inputs, count, rank);
    Numbers sites = {count, (double[]){1, 2, 3}};
    int ranks = count * rank;
    RUN(dropout_matmul, label, wide(tokens, inputs), dense(DTYPE_I32, tokens, 2), wide(ranks, inputs),
        wide(tokens, ranks), .rate = 0.1, .sites = &sites, .alpha = 2);
    RUN(dropout_matmul_dx, label, wide(tokens, ranks), dense(DTYPE_I32, tokens, 2), wide(ranks, inputs),
        wide(tokens, inputs), .rate = 0.1, .sites = &sites);
    RUN(dropout_matmul_dw, label, wide(tokens, inputs), dense(DTYPE_I32, tokens, 2), wide(tokens, ranks),
        dense(DTYPE_F32, ranks, inputs), .rate = 0.1, .sites = &sites);
}

static void input_side_cases(int64_t inputs, int ranks) {
    char label[64];
    snprintf(label, sizeof label, "skinny x A^T, %ld to %d", inputs, ranks);
    RUN(matmul, label, wide(TOKENS, inputs), wide(ranks, inputs), .out = wide(TOKENS, ranks),
        .transpose_b = 1, .alpha = 2);
    snprintf(label, sizeof label, "skinny du^T x, %d x %ld", ranks, inputs);
    Tensor gradient = dense(DTYPE_F32, ranks, inputs);
    RUN(matmul, label, wide(TOKENS, ranks), wide(TOKENS, inputs), gradient, gradient, .transpose_a = 1,
        .alpha = 1);
}

static void output_side_cases(int64_t outputs) {
    char label[64];
    snprintf(label, sizeof label, "skinny dy B, %ld to %d", outputs, RANK);
    RUN(matmul, label, wide(TOKENS, outputs), dense(DTYPE_BF16, outputs, RANK), .out = wide(TOKENS, RANK),
        .alpha = 2);
    snprintf(label, sizeof label, "skinny dy^T u, %ld x %d", outputs, RANK);
    Tensor gradient = dense(DTYPE_F32, outputs, RANK);
    RUN(matmul, label, wide(TOKENS, outputs), wide(TOKENS, RANK), gradient, gradient, .transpose_a = 1,
        .alpha = 1);
}

typedef enum { NO_ADDEND, SEPARATE_ADDEND, ADDEND_IN_PLACE, ADDEND_KINDS } AddendKind;

static void block_matmul(int64_t inner, int64_t columns, bool forward) {
    static const char *const SUFFIXES[ADDEND_KINDS] = {"", " + other", " + out"};
    bool is_input_width = columns == HIDDEN || columns == MLP; // others never have an addend
    for (int kind = NO_ADDEND; kind < (is_input_width ? ADDEND_KINDS : SEPARATE_ADDEND); kind++) {
        char label[64];
        snprintf(label, sizeof label, "folded %ld to %ld%s%s", inner, columns, forward ? " ^T" : "",
                 SUFFIXES[kind]);
        Tensor out = wide(TOKENS, columns), addend = {0};
        if (kind != NO_ADDEND)
            addend = kind == ADDEND_IN_PLACE ? out : wide(TOKENS, columns);
        RUN(matmul, label, wide(TOKENS, inner), forward ? wide(columns, inner) : wide(inner, columns), addend,
            out, .transpose_b = forward, .alpha = 1);
    }
}

// A base matmul forward and backward, with `ranks` more of the inner dimension for its adapters.
static void folded_cases(int64_t inputs, int64_t outputs, int ranks) {
    block_matmul(inputs + ranks, outputs, true);
    block_matmul(outputs + ranks, inputs, false);
}

static double now_s(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void print_overhead(const char *when) {
    int64_t used_bytes, free_bytes;
    must(bench.backend->finish(bench.device));
    double start = now_s();
    must(bench.backend->measure(bench.device, &used_bytes, &free_bytes));
    printf("%ld MiB beside the arena %s (measured in %.0f us)\n", (used_bytes - ARENA_BYTES) / MIB, when,
           (now_s() - start) * 1e6);
}

// Each new row count costs the host a call of cuBLASLt's heuristic, and may load another of its kernels.
static void vary_rows(void) {
    if (!strstr("varying rows", bench.filter))
        return;
    Tensor scratch = {bench.scratch, 1, SCRATCH_BYTES, SCRATCH_BYTES, DTYPE_U8};
    for (int pass = 0; pass < 2; pass++) {
        double host_s = 0;
        int launches = 0;
        for (int64_t rows = 5; rows <= TOKENS; rows += 97, bench.used_bytes = 0) {
            Tensor x = wide(rows, HIDDEN), y = wide(rows, QKV), u = wide(rows, RANK);
            Tensor w = wide(QKV, HIDDEN), a = wide(RANK, HIDDEN), da = dense(DTYPE_F32, RANK, HIDDEN);
            matmul_args matmuls[] = {
                {x, w, .out = y, scratch, .transpose_b = 1},
                {y, w, .out = x, scratch},
                {x, a, .out = u, scratch, .transpose_b = 1},
                {u, x, da, da, scratch, .transpose_a = 1},
            };
            double start = now_s();
            for (size_t i = 0; i < COUNT_OF(matmuls); i++, launches++)
                launch(OP_matmul, (Arguments){.matmul = matmuls[i]});
            host_s += now_s() - start;
            must(bench.backend->finish(bench.device));
        }
        printf("%.0f us of host time for a matmul of a %s size\n", host_s / launches * 1e6,
               pass ? "known" : "new");
    }
    print_overhead("after varying rows");
}

static void open_bench(void) {
    const char *reason;
    bench.backend = backend_load_cuda(&reason);
    if (!bench.backend)
        fail(reason);
    DeviceInfo info;
    double start = now_s();
    must(bench.backend->describe(0, &info));
    must(bench.backend->open(0, &bench.device));
    printf("%s, %.0f GB/s, opened in %.2f s\n", info.name, info.memory_bytes_per_s / 1e9, now_s() - start);
    must(bench.backend->allocate(bench.device, SPACE_DEVICE, ARENA_BYTES, (void **)&bench.scratch));
    must(bench.backend->allocate(bench.device, SPACE_PINNED, INDICES * sizeof(int32_t),
                                 (void **)&bench.indices));
    must(bench.backend->event_create(bench.device, true, &bench.start));
    must(bench.backend->event_create(bench.device, true, &bench.end));
    bench.arena = bench.scratch + SCRATCH_BYTES;
    for (int i = 0; i < INDICES; i++)
        bench.indices[i] = i;
}

int main(int count, char **words) {
    bench.filter = count > 1 ? words[1] : "";
    open_bench();
    print_overhead("at the start");
    weight_cases(1024, HIDDEN);
    weight_cases(HIDDEN, HIDDEN);
    weight_cases(MLP, HIDDEN);
    layer_cases();
    step_cases();
    generation_cases(1);
    generation_cases(64);
    generation_cases(256);
    for (int sites = 1; sites <= MAX_DROPOUT_SITES; sites++)
        dropout_cases(TOKENS, HIDDEN, sites, RANK);
    dropout_cases(TOKENS, MLP, 1, RANK);
    dropout_cases(2048, HIDDEN, 3, RANK);
    dropout_cases(TOKENS, HIDDEN, 3, 8);
    dropout_cases(TOKENS, HIDDEN, 3, 32);
    dropout_cases(TOKENS, HIDDEN, 3, 64);
    dropout_cases(TOKENS, MLP, 1, 64);
    for (int sites = 1; sites <= MAX_DROPOUT_SITES; sites++)
        input_side_cases(HIDDEN, sites * RANK);
    input_side_cases(MLP, RANK);
    output_side_cases(1024);
    output_side_cases(HIDDEN);
    output_side_cases(MLP);
    folded_cases(HIDDEN, QKV, 3 * RANK);
    folded_cases(HIDDEN, HIDDEN, RANK);
    folded_cases(HIDDEN, 2 * MLP, 2 * RANK);
    folded_cases(MLP, HIDDEN, RANK);
    print_overhead("after the cases");
    vary_rows();
    bench.backend->close(bench.device);
    return EXIT_DONE;
}
