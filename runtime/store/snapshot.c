#include "runtime/store/snapshot.h"

#include <string.h>

#include "runtime/base/file.h"

FileNames snapshot_files(const Job *job) {
    FileNames files = {0};
    FOR_EACH (saved, job->saved) {
        bool listed = false;
        FOR_EACH (file, files)
            listed |= strcmp(*file, saved->binding->file) == 0;
        if (!listed)
            LIST_PUSH(files, saved->binding->file);
    }
    return files;
}

static void write_header(const Job *job, const char *file, FILE *stream) {
    LIST(StoredTensor) entries = {0};
    FOR_EACH (saved, job->saved) {
        Tensor tensor = saved_shape(saved);
        if (strcmp(saved->binding->file, file) == 0)
            LIST_PUSH(entries, (StoredTensor){.name = (char *)saved->binding->name,
                                              .dtype = tensor.dtype,
                                              .rows = tensor.rows,
                                              .columns = tensor.columns,
                                              .vector = saved->binding->vector});
    }
    safetensors_write_header(stream, entries.items, entries.count);
    free(entries.items);
}

// The tensors that are bound to `file` go to `name` in `folder`.
static bool write_tensors(Snapshot *snapshot, const char *file, const char *folder, const char *name,
                          Error *error) {
    Draft draft;
    char *path = path_join(folder, name);
    bool opened = draft_open(&draft, path, error);
    free(path);
    if (!opened)
        return false;
    write_header(snapshot->job, file, draft.stream);
    const char *start = snapshot->tensors;
    FOR_EACH (saved, snapshot->job->saved) {
        if (strcmp(saved->binding->file, file) == 0)
            fwrite(start, 1, saved_bytes(saved), draft.stream);
        start += saved_bytes(saved);
        snapshot->tensors_written++;
    }
    return draft_commit(&draft, error);
}

bool snapshot_write_adapter(Snapshot *snapshot, const char *name, const char *folder, Error *error) {
    char *file = path_join(name, ADAPTER_TENSORS_FILE);
    bool ok = folder_create(folder, error) &&
              write_tensors(snapshot, file, folder, ADAPTER_TENSORS_FILE, error) &&
              json_write_texts(json_member(snapshot->job->settings.adapters, name, json_type_object), folder,
                               error);
    free(file);
    return ok;
}

static bool write_if_bound(Snapshot *snapshot, const char *file, const char *folder, Error *error) {
    FOR_EACH (saved, snapshot->job->saved)
        if (strcmp(saved->binding->file, file) == 0)
            return write_tensors(snapshot, file, folder, file, error);
    return true;
}

bool snapshot_write(Snapshot *snapshot, const char *folder, Error *error) {
    bool ok = true;
    json_object_object_foreach (snapshot->job->settings.adapters, name, files) {
        (void)files;
        char *inner = path_join(folder, name);
        ok = ok && snapshot_write_adapter(snapshot, name, inner, error) && folder_sync(inner, error);
        free(inner);
    }
    return ok && write_if_bound(snapshot, OPTIMIZER_FILE, folder, error) &&
           write_if_bound(snapshot, LOSS_SCALE_FILE, folder, error);
}

static bool read_tensors(Snapshot *snapshot, const char *file, const char *folder, Error *error) {
    TensorStore store = {0};
    char *path = path_join(folder, file), *start = snapshot->tensors;
    bool ok = store_open_file(&store, path, error);
    FOR_EACH (saved, snapshot->job->saved) {
        if (ok && strcmp(saved->binding->file, file) == 0) {
            Tensor tensor = saved_shape(saved);
            const StoredTensor *stored = store_find(&store, saved->binding->name, tensor, error);
            ok = stored && stored_read(stored, 0, tensor.rows * tensor.columns, tensor.dtype, start, error);
        }
        start += saved_bytes(saved);
    }
    store_close(&store);
    free(path);
    return ok;
}

bool snapshot_read_adapters(Snapshot *snapshot, const char *folder, Error *error) {
    FileNames files = snapshot_files(snapshot->job);
    bool ok = true;
    FOR_EACH (file, files)
        ok = ok && (!strstr(*file, ADAPTER_TENSORS_FILE) || read_tensors(snapshot, *file, folder, error));
    free(files.items);
    return ok;
}
