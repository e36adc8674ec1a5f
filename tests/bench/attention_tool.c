// Times attention forward and backward on the first GPU, with Llama-3.1-8B's widths, and prints a table.
// It runs in bf16, or in f16 if that is its argument.
#include <stdio.h>
#include <string.h>

#include "runtime/base/memory.h"
#include "tests/support/attention_rig.h"

enum { WARM_UPS = 3, REPEATS = 15, PINNED_BYTES = 1 << 20 };
static const int64_t DEVICE_BYTES = (int64_t)2 << 30;
enum { BEFORE_FORWARD, BEFORE_BACKWARD, AFTER_BACKWARD, MARK_COUNT };

#define HEADS_OF(size) .head_size = (size), .query_heads = 4 * (1024 / (size)), .key_heads = 1024 / (size)

static const struct {
    const char *name;
    Workload workload;
} CASES[] = {
    {"4 x 2,048", {8192, 2048, 2048, HEADS_OF(128)}},
    {"1 x 2,048", {2048, 2048, 2048, HEADS_OF(128)}},
    {"8,192 in 20 to 500", {8192, 20, 500, HEADS_OF(128)}},
    {"8,192 in 8 to 60", {8192, 8, 60, HEADS_OF(128)}},
    {"4 x 2,048, heads of 64", {8192, 2048, 2048, HEADS_OF(64)}},
    {"4 x 2,048, heads of 256", {8192, 2048, 2048, HEADS_OF(256)}},
    {"heads of 80, window 512", {8192, 2048, 2048, HEADS_OF(80), .window = 512}},
    {"heads of 96, window 512", {8192, 2048, 2048, HEADS_OF(96), .window = 512}},
    {"heads of 256, window 512", {8192, 2048, 2048, HEADS_OF(256), .window = 512}},
    {"4 x 2,048, heads of 512", {8192, 2048, 2048, HEADS_OF(512)}},
    {"Gemma 4 E4B, sliding",
     {8192, 2048, 2048, .head_size = 256, .query_heads = 8, .key_heads = 2, .window = 512}},
    {"Gemma 4 E4B, full", {8192, 2048, 2048, .head_size = 512, .query_heads = 8, .key_heads = 2}},
    {"Qwen3.5-9B", {8192, 2048, 2048, .head_size = 256, .query_heads = 16, .key_heads = 4}},
    {"heads of 256, cap", {8192, 2048, 2048, HEADS_OF(256), .cap = 50}},
    {"heads of 64, dropout", {8192, 2048, 2048, HEADS_OF(64), .rate = 0.1}},
    {"1 x 16,384", {16384, 16384, 16384, HEADS_OF(128)}},
    {"1 x 32,768", {32768, 32768, 32768, HEADS_OF(128)}},
};

typedef Event *Marks[REPEATS][MARK_COUNT];

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_seconds(const Rig *rig, Marks marks, int from) {
    double seconds[REPEATS];
    for (int i = 0; i < REPEATS; i++)
        rig_must(rig->backend->elapsed(rig->device, marks[i][from], marks[i][from + 1], &seconds[i]));
    qsort(seconds, REPEATS, sizeof *seconds, ascending);
    return seconds[REPEATS / 2];
}

// By convention forward counts as two matmuls and backward as five, whatever is computed twice.
static double operations(const Rig *rig, const attention_backward_args *op) {
    const Segment *segments = (const Segment *)rig->pinned;
    double pairs = 0;
    for (int64_t i = 0; i < op->segments.rows; i++) {
        double length = segments[i].key_length, seen = op->window ? MIN(length, (double)op->window) : length;
        pairs += seen * (seen + 1) / 2 + (length - seen) * seen;
    }
    return 7 * 2 * pairs * (double)op->q.columns;
}

static void time_case(Rig *rig, Marks marks, const char *name, Workload workload, Dtype dtype) {
    workload.dtype = dtype;
    rig->used_bytes = 0;
    attention_backward_args op = rig_operands(rig, &workload);
    for (int i = -WARM_UPS; i < REPEATS; i++) {
        Event **mark = marks[MAX(i, 0)];
        rig_must(rig->backend->record(rig->device, STREAM_COMPUTE, mark[BEFORE_FORWARD]));
        rig_launch(rig, OP_attention, (Arguments){.attention = attention_forward_of(&op)});
        rig_must(rig->backend->record(rig->device, STREAM_COMPUTE, mark[BEFORE_BACKWARD]));
        rig_launch(rig, OP_attention_backward, (Arguments){.attention_backward = op});
        rig_must(rig->backend->record(rig->device, STREAM_COMPUTE, mark[AFTER_BACKWARD]));
    }
    rig_must(rig->backend->finish(rig->device));
    double forward = median_seconds(rig, marks, BEFORE_FORWARD),
           backward = median_seconds(rig, marks, BEFORE_BACKWARD);
    printf("%-24s %10.3f %11.3f %8.3f %8.0f\n", name, forward * 1e3, backward * 1e3,
           (forward + backward) * 1e3, operations(rig, &op) / (forward + backward) * 1e-12);
}

int main(int count, char **arguments) {
    Dtype dtype = count > 1 && strcmp(arguments[1], "f16") == 0 ? DTYPE_F16 : DTYPE_BF16;
    const char *reason = NULL;
    const Backend *backend = backend_load_cuda(&reason);
    rig_must(backend ? NULL : reason);
    Rig rig = rig_open(backend, DEVICE_BYTES, PINNED_BYTES);
    Marks marks;
    for (int i = 0; i < REPEATS; i++)
        for (int mark = 0; mark < MARK_COUNT; mark++)
            rig_must(rig.backend->event_create(rig.device, true, &marks[i][mark]));
    printf("%-24s %10s %11s %8s %8s\n", "segments", "forward ms", "backward ms", "both ms", "TFLOP/s");
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        time_case(&rig, marks, CASES[i].name, CASES[i].workload, dtype);
    rig.backend->close(rig.device);
    return 0;
}
