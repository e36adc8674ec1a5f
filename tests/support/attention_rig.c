#include "tests/support/attention_rig.h"

#include <math.h>

#include "runtime/base/error.h"
#include "runtime/base/memory.h"

void rig_must(const char *failure) {
    if (!failure)
        return;
    error_print("attention", failure);
    exit(EXIT_FAILED);
}

Rig rig_open(const Backend *backend, int64_t memory_bytes, int64_t pinned_bytes) {
    Rig rig = {.backend = backend, .memory_bytes = memory_bytes};
    rig_must(backend->open(0, &rig.device));
    rig_must(backend->allocate(rig.device, SPACE_DEVICE, memory_bytes, (void **)&rig.memory));
    rig_must(backend->allocate(rig.device, SPACE_PINNED, pinned_bytes, (void **)&rig.pinned));
    return rig;
}

Tensor rig_take(Rig *rig, Dtype dtype, int64_t rows, int64_t columns) {
    Tensor tensor = {rig->memory + rig->used_bytes, rows, columns, columns, dtype};
    rig->used_bytes += round_up(rows * columns * dtype_bytes(dtype), 256);
    rig_must(rig->used_bytes > rig->memory_bytes ? "the workload does not fit" : NULL);
    return tensor;
}

void rig_launch(const Rig *rig, Op op, Arguments args) {
    rig_must(op_check(op, &args));
    rig_must(rig->backend->launch(rig->device, STREAM_COMPUTE, op, &args));
}

static Tensor drawn(const Rig *rig, Tensor tensor, int seed) {
    rig_launch(rig, OP_random, (Arguments){.random = {tensor, seed, .normal = 1, .scale = 1}});
    return tensor;
}

static Tensor cut_columns(Tensor *rest, int64_t columns) {
    Tensor part = {rest->data, rest->rows, columns, rest->stride, rest->dtype};
    rest->data = (char *)rest->data + columns * dtype_bytes(rest->dtype);
    return part;
}

static Tensor upload_segments(Rig *rig, const Workload *workload, int *queries) {
    enum { SPREADING_PRIME = 7919 };
    Segment *segments = (Segment *)rig->pinned;
    int count = 0;
    for (int start = 0; start < workload->rows; start += segments[count++].key_length) {
        int extra = count * SPREADING_PRIME % (workload->longest - workload->shortest + 1);
        int length = MIN(workload->shortest + extra, workload->rows - start);
        int parent = workload->pairs && count % 3 ? count / 3 * 3 : -1;
        segments[count] = (Segment){*queries, MAX(length - workload->keys_only, 0), start, length, parent};
        *queries += segments[count].query_length;
    }
    Tensor table = rig_take(rig, DTYPE_I32, count, SEGMENT_COLUMNS);
    rig_must(rig->backend->transfer(rig->device, STREAM_COMPUTE, table.data, segments,
                                    count * (int64_t)sizeof *segments));
    return table;
}

attention_backward_args rig_operands(Rig *rig, const Workload *workload) {
    int64_t rows = workload->rows, size = workload->head_size;
    int64_t query_columns = workload->query_heads * size, key_columns = workload->key_heads * size;
    Tensor rest =
        rig_take(rig, workload->dtype, rows, MAX(workload->stride, 2 * query_columns + 4 * key_columns));
    attention_backward_args op = {.head_size = size,
                                  .scale = 1 / sqrt((double)size),
                                  .window = workload->window,
                                  .cap = workload->cap,
                                  .rate = workload->rate};
    op.q = drawn(rig, cut_columns(&rest, query_columns), 1);
    op.k = drawn(rig, cut_columns(&rest, key_columns), 2);
    op.v = drawn(rig, cut_columns(&rest, key_columns), 3);
    op.dq = cut_columns(&rest, query_columns);
    op.dk = cut_columns(&rest, key_columns);
    op.dv = cut_columns(&rest, key_columns);
    int queries = 0;
    op.segments = upload_segments(rig, workload, &queries);
    rows = op.q.rows = op.dq.rows = queries;
    op.out = rig_take(rig, workload->dtype, rows, query_columns);
    op.lse = rig_take(rig, DTYPE_F32, rows, workload->query_heads);
    op.dout = drawn(rig, rig_take(rig, workload->dtype, rows, query_columns), 4);
    if (op.rate > 0) {
        op.keys = drawn(rig, rig_take(rig, DTYPE_F32, rows, 2), 5);
        op.keys.dtype = DTYPE_I32; // any bits will do
    }
    ScratchNeed need = op_scratch(OP_attention_backward, &(Arguments){.attention_backward = op});
    op.scratch = rig_take(rig, DTYPE_U8, 1, need.useful_bytes);
    return op;
}
