#include "runtime/train/state.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "runtime/base/file.h"
#include "runtime/store/checkpoints.h"
#include "runtime/train/gather.h"
#include "runtime/train/overflow.h"

enum { LARGEST_FP16 = 65504 };

// Takes the first `row_bytes` of every `stride_bytes` that it receives, and puts them `step_bytes` apart.
typedef struct {
    char *start;
    int64_t row_bytes, stride_bytes, step_bytes, received_bytes;
} TensorCopier;

static TensorCopier copier_for(const Saved *saved, int32_t member, char *whole) {
    Tensor share = saved_share(saved, NULL);
    int64_t unit = dtype_bytes(share.dtype), run_bytes = saved->binding->run * unit;
    if (saved->group)
        return (TensorCopier){whole + member * run_bytes, run_bytes, run_bytes,
                              saved->group->size * run_bytes, 0};
    return (TensorCopier){whole, share.columns * unit, share.stride * unit, share.columns * unit, 0};
}

static void copy_piece(void *context, const void *piece, int64_t bytes) {
    TensorCopier *copier = context;
    for (int64_t done = 0, into_row; done < bytes; done += copier->stride_bytes - into_row) {
        int64_t row = (copier->received_bytes + done) / copier->stride_bytes;
        into_row = (copier->received_bytes + done) % copier->stride_bytes;
        if (into_row < copier->row_bytes)
            memcpy(copier->start + row * copier->step_bytes + into_row, (const char *)piece + done,
                   MIN(copier->row_bytes - into_row, bytes - done));
    }
    copier->received_bytes += bytes;
}

// 8-bit moments come in any length, so the values need not be aligned.
static bool all_within(const char *values, size_t count, float limit) {
    int within = 1;
#pragma omp simd reduction(& : within)
    for (size_t i = 0; i < count; i++) {
        float value;
        memcpy(&value, values + i * sizeof value, sizeof value);
        within &= fabsf(value) <= limit;
    }
    return within;
}

// A step's loss and gradient norm come before its update, so only this check sees the newest one. A norm may
// turn even huge weights into a finite loss, so a result must also fit the narrowest type that it is served
// in.
static bool check_values(const Saved *saved, const char *values, bool is_result, Error *error) {
    const Binding *binding = saved->binding;
    size_t count = saved_shape(saved).dtype == DTYPE_F32 ? saved_bytes(saved) / sizeof(float) : 0;
    if (!all_within(values, count, FLT_MAX))
        return FAIL(error, "the last update left %s not finite" DIVERGED, binding->name);
    return !is_result || !strstr(binding->file, ADAPTER_TENSORS_FILE) ||
           all_within(values, count, LARGEST_FP16) ||
           FAIL(error, "training has diverged: %s has values beyond %d" DIVERGED, binding->name,
                LARGEST_FP16);
}

bool state_take(Engine *engine, int64_t step, const Ranking *ranking, Snapshot *snapshot, Error *error) {
    const Settings *settings = &snapshot->job->settings;
    bool is_result = ranking->best.step == step ||
                     (step == settings->steps && ranking_choose(ranking, settings, step).step == step);
    int64_t total_bytes = 0;
    FOR_EACH (saved, snapshot->job->saved)
        total_bytes += saved_bytes(saved);
    if (!snapshot->tensors)
        snapshot->tensors = allocate(total_bytes, 1);
    snapshot->step = step;
    snapshot->tally = (Tally){engine->packer.skipped_steps, engine_batches_to_prepare(engine), *ranking};
    char *start = snapshot->tensors;
    FOR_EACH (saved, snapshot->job->saved) {
        for (int32_t member = 0; member < saved_shares(saved); member++) {
            TensorCopier copier = copier_for(saved, member, start);
            if (!gather_tensor(engine, saved, member, copy_piece, &copier, error))
                return false;
        }
        if (!check_values(saved, start, is_result, error))
            return false;
        start += saved_bytes(saved);
    }
    return true;
}

static bool read_tensor(Machine *machine, Tensor tensor, const StoredTensor *stored, Error *error) {
    if (tensor.stride == tensor.columns)
        return machine_load(machine, STREAM_COMPUTE, tensor, stored, 0, error);
    int64_t unit = dtype_bytes(tensor.dtype);
    char *dense = allocate(tensor.rows * tensor.columns, unit),
         *spread = allocate(with_gaps(tensor).columns, unit);
    bool ok = stored_read(stored, 0, tensor.rows * tensor.columns, tensor.dtype, dense, error);
    for (int64_t row = 0; row < tensor.rows; row++)
        memcpy(spread + row * tensor.stride * unit, dense + row * tensor.columns * unit,
               tensor.columns * unit);
    ok = ok && machine_upload(machine, STREAM_COMPUTE, with_gaps(tensor), spread, error);
    free(dense);
    free(spread);
    return ok;
}

static bool read_share(Engine *engine, Tensor share, const StoredTensor *stored, const Group *group,
                       int64_t run, Error *error) {
    int64_t elements = share.rows * share.columns, run_bytes = run * dtype_bytes(share.dtype);
    int32_t member = group->seats[engine->cluster.rank].member;
    char *whole = allocate(tensor_bytes(share), group->size);
    bool ok = stored_read(stored, 0, elements * group->size, share.dtype, whole, error);
    for (int64_t i = 0; i < elements / run; i++)
        memmove(whole + i * run_bytes, whole + (i * group->size + member) * run_bytes, run_bytes);
    ok = ok && machine_upload(&engine->machine, STREAM_COMPUTE, share, whole, error);
    free(whole);
    return ok;
}

static bool read_tensors(Engine *engine, const char *file, const char *path, bool prepared, Error *error) {
    TensorStore store = {0};
    bool ok = store_open_file(&store, path, error);
    const Program *program = engine->job->program;
    FOR_EACH (binding, program->bindings) {
        if (!ok || strcmp(binding->file, file) != 0 ||
            (prepared && strcmp(binding->name, REFERENCE_TABLE) == 0))
            continue;
        pulse_beat(engine->cluster.pulse);
        Tensor tensor = view_bind(program, binding->view, program->capacity, engine->machine.arenas);
        const Group *group = binding->group ? layout_group(&engine->job->plan.layout, binding->group) : NULL;
        const StoredTensor *stored =
            store_find(&store, binding->name, whole_shape(binding, tensor, group ? group->size : 1), error);
        ok = stored && (group ? read_share(engine, tensor, stored, group, binding->run, error)
                              : read_tensor(&engine->machine, tensor, stored, error));
    }
    store_close(&store);
    return ok;
}

bool state_restore(Engine *engine, int64_t step, bool prepared, Error *error) {
    FileNames files = snapshot_files(engine->job);
    bool ok = true;
    FOR_EACH (file, files) {
        char *path = path_join(checkpoint_folder(engine->job, step).text, *file);
        bool starts_afresh = strcmp(*file, LOSS_SCALE_FILE) == 0 && !file_exists(path); // it was not in fp16
        ok = ok && (starts_afresh || read_tensors(engine, *file, path, prepared, error));
        free(path);
    }
    free(files.items);
    return ok;
}
