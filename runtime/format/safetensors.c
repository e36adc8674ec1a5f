#include "runtime/format/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "kernels/cpu/span.h"
#include "runtime/base/file.h"
#include "runtime/base/json.h"

enum { MAX_HEADER_BYTES = 100000000, CONVERSION_BLOCK = 1 << 14 };

enum {
    SHARE_BYTES = 1 << 20,  // one thread copies from the page cache at a fraction of a GPU link's speed
    CACHED_BYTES = 1 << 17, // so much is still in the core's cache when it is hashed
};

static const char *const STORED_DTYPES[DTYPE_COUNT] = {"F32", "BF16", "F16", "I32", "U8"};

static int compare_names(const void *a, const void *b) {
    return strcmp(((const StoredTensor *)a)->name, ((const StoredTensor *)b)->name);
}

static void sort_tensors(TensorStore *store) {
    if (store->tensors.count)
        qsort(store->tensors.items, store->tensors.count, sizeof(StoredTensor), compare_names);
}

// The integers of an array, or -1 where there is something else.
static int64_t integer_at(json_object *array, size_t index) {
    json_object *item = array ? json_object_array_get_idx(array, index) : NULL;
    return json_object_is_type(item, json_type_int) ? json_object_get_int64(item) : -1;
}

static bool parse_entry(json_object *entry, int64_t data_bytes, StoredTensor *tensor, Error *error) {
    json_object *shape = json_member(entry, "shape", json_type_array);
    json_object *offsets = json_member(entry, "data_offsets", json_type_array);
    int64_t begin = integer_at(offsets, 0), end = integer_at(offsets, 1), elements = 1, bytes;
    bool valid = shape && begin >= 0 && end >= begin;
    tensor->rows = tensor->columns = 1;
    tensor->vector = valid && json_object_array_length(shape) == 1;
    for (size_t i = 0; valid && i < json_object_array_length(shape); i++) {
        tensor->rows = elements;
        tensor->columns = integer_at(shape, i);
        valid = tensor->columns >= 0 && !__builtin_mul_overflow(elements, tensor->columns, &elements);
    }
    tensor->height = valid && json_object_array_length(shape) > 2 ? integer_at(shape, 1) : tensor->rows;
    const char *type = json_text(entry, "dtype", "");
    tensor->other_fp8 = strncmp(type, "F8_", 3) == 0 && strcmp(type, "F8_E4M3") != 0;
    tensor->dtype = 0;
    while (tensor->dtype < DTYPE_COUNT && strcmp(STORED_DTYPES[tensor->dtype], type) != 0)
        tensor->dtype++;
    if (valid && tensor->dtype < DTYPE_COUNT)
        valid = !__builtin_mul_overflow(elements, dtype_bytes(tensor->dtype), &bytes) && bytes == end - begin;
    if (!valid)
        return FAIL(error, "its shape and offsets do not agree");
    if (end > data_bytes)
        return FAIL(error, "the file is cut short; fetch or copy it again");
    tensor->offset_bytes += begin;
    tensor->bytes = end - begin;
    return true;
}

static bool read_header(const StoredFile *file, json_object **header, int64_t *data_start,
                        int64_t *data_bytes, Error *error) {
    uint64_t length = 0;
    int64_t file_bytes = lseek(file->descriptor, 0, SEEK_END);
    if (!file_read_at(file->descriptor, file->path, &length, sizeof length, 0, error))
        return false;
    if (length > MAX_HEADER_BYTES)
        return FAIL(
            error,
            "%s: not a safetensors file (is it a Git LFS pointer?), or its header is over the limit of %d MB",
            file->path, MAX_HEADER_BYTES / 1000000);
    *data_start = (int64_t)(sizeof length + length);
    *data_bytes = file_bytes - *data_start;
    char *text = allocate(length, 1);
    bool ok = file_read_at(file->descriptor, file->path, text, length, sizeof length, error) &&
              (json_parse(text, length, header, error) || FAIL_AT(error, "%s: header", file->path));
    free(text);
    return ok && (json_object_is_type(*header, json_type_object) ||
                  FAIL(error, "%s: its header is not a JSON object", file->path));
}

static bool add_tensors(TensorStore *store, StoredFile file, json_object *header, int64_t data_start,
                        int64_t data_bytes, Error *error) {
    json_object_object_foreach (header, name, entry) {
        StoredTensor tensor = {.path = file.path, .descriptor = file.descriptor, .offset_bytes = data_start};
        if (strcmp(name, "__metadata__") == 0)
            continue;
        if (!parse_entry(entry, data_bytes, &tensor, error))
            return FAIL_AT(error, "%s: tensor %s", file.path, name);
        tensor.name = text_copy(name);
        LIST_PUSH(store->tensors, tensor);
    }
    sort_tensors(store);
    return true;
}

static bool add_file(TensorStore *store, const char *path, Error *error) {
    FOR_EACH (file, store->files)
        if (strcmp(file->path, path) == 0)
            return true;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return FAIL(error, "%s: %s", path, strerror(errno));
    StoredFile file = {text_copy(path), descriptor};
    LIST_PUSH(store->files, file);
    json_object *header = NULL;
    int64_t data_start = 0, data_bytes = 0;
    bool ok = read_header(&file, &header, &data_start, &data_bytes, error) &&
              add_tensors(store, file, header, data_start, data_bytes, error);
    json_object_put(header);
    return ok;
}

bool store_open_file(TensorStore *store, const char *path, Error *error) {
    store->origin = text_copy(path);
    return add_file(store, path, error);
}

static bool add_shards(TensorStore *store, const char *index_path, json_object *index, Error *error) {
    json_object *shards = json_member(index, "weight_map", json_type_object);
    if (!shards)
        return FAIL(error, "%s: it has no weight_map", index_path);
    json_object_object_foreach (shards, name, shard) {
        (void)shard;
        char *path = path_join(store->origin, json_text(shards, name, ""));
        bool ok = file_exists(path) ? add_file(store, path, error)
                                    : FAIL(error, "%s: this shard is missing; %s lists it", path, index_path);
        free(path);
        if (!ok)
            return false;
    }
    return true;
}

bool store_open_model(TensorStore *store, const char *folder, Error *error) {
    char *single = path_join(folder, "model.safetensors");
    char *index_path = path_join(folder, "model.safetensors.index.json");
    json_object *index = NULL;
    bool ok;
    store->origin = text_copy(folder);
    if (file_exists(single))
        ok = add_file(store, single, error);
    else if (file_exists(index_path))
        ok = json_read_object(index_path, &index, error) && add_shards(store, index_path, index, error);
    else
        ok = FAIL(error, "%s: no model.safetensors or model.safetensors.index.json there", folder);
    json_object_put(index);
    free(single);
    free(index_path);
    return ok;
}

void store_rename(TensorStore *store, const char *from, const char *to) {
    size_t length = strlen(from);
    FOR_EACH (tensor, store->tensors)
        if (strncmp(tensor->name, from, length) == 0) {
            char *renamed = text_format("%s%s", to, tensor->name + length);
            free(tensor->name);
            tensor->name = renamed;
        }
    sort_tensors(store);
}

void store_close(TensorStore *store) {
    FOR_EACH (file, store->files) {
        close(file->descriptor);
        free(file->path);
    }
    FOR_EACH (tensor, store->tensors)
        free(tensor->name);
    free(store->files.items);
    free(store->tensors.items);
    free(store->origin);
    *store = (TensorStore){0};
}

const StoredTensor *store_named(const TensorStore *store, const char *name, Error *error) {
    if (!store->tensors.count) {
        error_set(error, "%s: it holds no tensors", store->origin);
        return NULL;
    }
    const StoredTensor key = {.name = (char *)name};
    const StoredTensor *found =
        bsearch(&key, store->tensors.items, store->tensors.count, sizeof key, compare_names);
    if (!found)
        error_set(error, "%s: no tensor is named %s; the names there look like %s", store->origin, name,
                  store->tensors.items[store->tensors.count / 2].name);
    return found;
}

static bool check_readable(const StoredTensor *tensor, Tensor wanted, Error *error) {
    if (tensor->other_fp8)
        return FAIL(error, "%s: tensor %s is in a kind of FP8 other than E4M3", tensor->path, tensor->name);
    if (wanted.dtype == DTYPE_U8)
        return tensor->bytes == wanted.rows * wanted.columns ||
               FAIL(error, "%s: tensor %s has %" PRId64 " bytes, but the plan needs %" PRId64, tensor->path,
                    tensor->name, tensor->bytes, wanted.rows * wanted.columns);
    if (!dtype_is_float(tensor->dtype))
        return FAIL(error, "%s: tensor %s is not in F32, BF16 or F16", tensor->path, tensor->name);
    return (tensor->rows == wanted.rows && tensor->columns == wanted.columns) ||
           FAIL(error,
                "%s: tensor %s is %" PRId64 " x %" PRId64 ", but the plan needs %" PRId64 " x %" PRId64,
                tensor->path, tensor->name, tensor->rows, tensor->columns, wanted.rows, wanted.columns);
}

const StoredTensor *store_find(const TensorStore *store, const char *name, Tensor wanted, Error *error) {
    const StoredTensor *found = store_named(store, name, error);
    return found && check_readable(found, wanted, error) ? found : NULL;
}

static bool read_as_stored(const StoredTensor *tensor, int64_t first_bytes, int64_t bytes, void *to,
                           Digest *digest, Error *error) {
    int64_t unit = dtype_is_float(tensor->dtype) ? dtype_bytes(tensor->dtype) : 1;
    for (int64_t done = 0; done < bytes; done += CACHED_BYTES) {
        int64_t first = first_bytes + done, length = MIN(CACHED_BYTES, bytes - done);
        char *piece = (char *)to + done;
        if (!file_read_at(tensor->descriptor, tensor->path, piece, length, tensor->offset_bytes + first,
                          error))
            return false;
        if (digest)
            digest_add_values(digest, tensor->dtype, piece, first / unit, length / unit);
    }
    return true;
}

static bool read_along_rows(const StoredTensor *tensor, int64_t first, int64_t count, Dtype dtype, void *to,
                            Digest *digest, Error *error) {
    Dtype stored = dtype == DTYPE_U8 ? dtype : tensor->dtype;
    int64_t stored_bytes = dtype_bytes(stored);
    if (dtype == stored)
        return read_as_stored(tensor, first * stored_bytes, count * stored_bytes, to, digest, error);
    for (int64_t done = 0; done < count; done += CONVERSION_BLOCK) {
        float raw[CONVERSION_BLOCK];
        int64_t length = MIN(CONVERSION_BLOCK, count - done);
        if (!read_as_stored(tensor, (first + done) * stored_bytes, length * stored_bytes, raw, digest, error))
            return false;
        const Tensor source = {raw, 1, length, length, tensor->dtype};
        const Tensor target = {(char *)to + done * dtype_bytes(dtype), 1, length, length, dtype};
        for (int64_t number = 0; number < span_count(&source); number++) {
            float wide[SPAN];
            Span span = span_numbered(&source, number);
            span_load(&source, span, span_target(&target, span, wide));
            span_write(&target, span, span_target(&target, span, wide));
        }
    }
    return true;
}

// The wanted elements are a few columns, so each row is read for its part of them.
static bool read_down_columns(const StoredTensor *tensor, int64_t first, int64_t count, Dtype dtype, void *to,
                              Digest *digest, Error *error) {
    int64_t rows = tensor->rows, unit = dtype_bytes(dtype);
    for (int64_t row = 0; row < rows; row++) {
        int64_t end = divide_up(first + count - row, rows);
        for (int64_t column = divide_up(first - row, rows); column < end; column += CONVERSION_BLOCK) {
            float part[CONVERSION_BLOCK];
            int64_t length = MIN(CONVERSION_BLOCK, end - column);
            if (!read_along_rows(tensor, row * tensor->columns + column, length, dtype, part, digest, error))
                return false;
            for (int64_t i = 0; i < length; i++)
                memcpy((char *)to + ((column + i) * rows + row - first) * unit, (char *)part + i * unit,
                       unit);
        }
    }
    return true;
}

bool stored_read(const StoredTensor *tensor, int64_t first, int64_t count, Dtype dtype, void *to,
                 Error *error) {
    return (tensor->read_transposed ? read_down_columns : read_along_rows)(tensor, first, count, dtype, to,
                                                                           NULL, error);
}

static bool load_share(const StoredTensor *tensor, int64_t first, int64_t count, Dtype dtype, void *to,
                       Digest *digest, Error *error) {
    float unwanted[SHARE_BYTES / sizeof(float)];
    return (tensor->read_transposed ? read_down_columns : read_along_rows)(tensor, first, count, dtype,
                                                                           to ? to : unwanted, digest, error);
}

bool stored_load(const StoredTensor *tensor, int64_t first, int64_t count, Dtype dtype, void *to,
                 Error *error) {
    int64_t unit = dtype_bytes(dtype), stored_unit = dtype == DTYPE_U8 ? 1 : dtype_bytes(tensor->dtype);
    Reading *reading = tensor->reading ? tensor->reading : &(Reading){0};
    if (first * stored_unit != reading->first_bytes + reading->bytes)
        *reading = (Reading){.first_bytes = first * stored_unit};
    bool ok = true;
#pragma omp parallel for if (count * unit > SHARE_BYTES)
    for (int64_t done = 0; done < count; done += SHARE_BYTES / unit) {
        Error failure;
        Digest share = {0};
        bool read = load_share(tensor, first + done, MIN(SHARE_BYTES / unit, count - done), dtype,
                               to ? (char *)to + done * unit : NULL, &share, &failure);
#pragma omp critical
        {
            digest_add(&reading->digest, share);
            if (!read)
                *error = failure, ok = false;
        }
    }
    reading->bytes += count * stored_unit;
    return ok;
}

bool store_check_tie(const TensorStore *store, const char *head, const char *embeddings, Error *error) {
    const StoredTensor *copy = store_named(store, head, &(Error){0});
    const StoredTensor *table = store_named(store, embeddings, &(Error){0});
    if (!copy || !table || !dtype_is_float(table->dtype))
        return true;
    bool equal = dtype_is_float(copy->dtype) && copy->rows == table->rows && copy->columns == table->columns;
    int64_t total = table->rows * table->columns;
    Dtype dtype = copy->dtype == table->dtype ? table->dtype : DTYPE_F32;
    for (int64_t first = 0; equal && first < total; first += CONVERSION_BLOCK) {
        float left[CONVERSION_BLOCK], right[CONVERSION_BLOCK];
        int64_t count = MIN(CONVERSION_BLOCK, total - first);
        if (!stored_read(copy, first, count, dtype, left, error) ||
            !stored_read(table, first, count, dtype, right, error))
            return false;
        equal = memcmp(left, right, count * dtype_bytes(dtype)) == 0;
    }
    return equal || FAIL(error,
                         "%s: %s differs from %s, to which config.json ties it; set tie_word_embeddings to "
                         "false there, and compile again",
                         copy->path, head, embeddings);
}

static json_object *pair_of(int64_t first, int64_t second) {
    json_object *pair = json_object_new_array();
    json_object_array_add(pair, json_object_new_int64(first));
    json_object_array_add(pair, json_object_new_int64(second));
    return pair;
}

void safetensors_write_header(FILE *stream, const StoredTensor *tensors, size_t count) {
    json_object *header = json_tokener_parse("{\"__metadata__\": {\"format\": \"pt\"}}");
    int64_t begin = 0;
    for (const StoredTensor *tensor = tensors; tensor < tensors + count; tensor++) {
        json_object *entry = json_object_new_object();
        int64_t end = begin + tensor->rows * tensor->columns * dtype_bytes(tensor->dtype);
        json_object_object_add(entry, "dtype", json_object_new_string(STORED_DTYPES[tensor->dtype]));
        json_object *shape = pair_of(tensor->rows, tensor->columns);
        if (tensor->vector)
            json_object_array_del_idx(shape, 0, 1);
        json_object_object_add(entry, "shape", shape);
        json_object_object_add(entry, "data_offsets", pair_of(begin, end));
        json_object_object_add(header, tensor->name, entry);
        begin = end;
    }
    const char *text = json_print(header, false);
    uint64_t padded = (uint64_t)round_up((int64_t)strlen(text), sizeof padded);
    fwrite(&padded, sizeof padded, 1, stream);
    fprintf(stream, "%-*s", (int)padded, text);
    json_object_put(header);
}
