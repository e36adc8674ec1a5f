#include "runtime/device/sources.h"

#include <math.h>
#include <string.h>

#include "runtime/base/hash.h"

enum { SAMPLED_VALUES = 2048, MAX_JSON_BYTES = 4096 };

TensorStore *sources_add(Sources *sources, const char *name) {
    LIST_PUSH(*sources, (Source){.name = text_copy(name)});
    return &sources->items[sources->count - 1].store;
}

void sources_close(Sources *sources) {
    FOR_EACH (source, *sources) {
        store_close(&source->store);
        free(source->name);
        free(source->loaded.items);
        free(source->readings);
    }
    free(sources->items);
    *sources = (Sources){0};
}

Source *sources_named(const Sources *sources, const char *name) {
    FOR_EACH (source, *sources)
        if (strcmp(source->name, name) == 0)
            return source;
    return NULL;
}

const char *source_adapter(const Source *source) {
    size_t length = strlen(ADAPTER_SOURCE);
    return strncmp(source->name, ADAPTER_SOURCE, length) == 0 ? source->name + length : NULL;
}

static const TensorStore *store_of(const Sources *sources, const char *name, const char *tensor,
                                   Error *error) {
    const Source *source = sources_named(sources, name);
    if (source)
        return &source->store;
    error_set(error, "the plan loads %s from '%s', which its manifest does not list", tensor, name);
    return NULL;
}

const StoredTensor *sources_find(const Sources *sources, const load_fields *load, Dtype dtype, Error *error) {
    bool is_part = load->rows || (load->group && *load->group);
    View shape = is_part ? (View){.rows = load->rows, .columns = load->columns} : load->out;
    if (load->transposed)
        shape = (View){.rows = shape.columns, .columns = shape.rows};
    Tensor wanted = {.rows = shape.rows, .columns = shape.columns, .dtype = dtype};
    const TensorStore *store = store_of(sources, load->source, load->name, error);
    const StoredTensor *found = store ? store_find(store, load->name, wanted, error) : NULL;
    if (!found || !load->height || found->height == load->height)
        return found;
    error_set(
        error,
        "%s: tensor %s has matrices of %jd rows, but the plan needs %jd; are its axes in another order?",
        found->path, found->name, (intmax_t)found->height, (intmax_t)load->height);
    return NULL;
}

const StoredTensor *sources_find_piece(const Sources *sources, const load_fields *load, int64_t piece,
                                       Dtype dtype, Error *error) {
    int64_t patterns = 1;
    for (const char *at = load->name; (at = strstr(at, PIECE_SEPARATOR)); at += strlen(PIECE_SEPARATOR))
        patterns++;
    const char *start = load->name;
    for (int64_t skipped = 0; skipped < piece % patterns; skipped++)
        start = strstr(start, PIECE_SEPARATOR) + strlen(PIECE_SEPARATOR);
    const char *end = strstr(start, PIECE_SEPARATOR) ? strstr(start, PIECE_SEPARATOR) : strchr(start, 0);
    const char *star = memchr(start, '*', end - start);
    char *name = star ? text_format("%.*s%jd%.*s", (int)(star - start), start, (intmax_t)(piece / patterns),
                                    (int)(end - star - 1), star + 1)
                      : text_format("%.*s", (int)(end - start), start);
    load_fields one = *load;
    one.name = name;
    const StoredTensor *found = sources_find(sources, &one, dtype, error);
    free(name);
    return found;
}

bool sources_read_number(const Sources *sources, const load_number_fields *load, float *number,
                         Error *error) {
    const TensorStore *store = store_of(sources, load->source, load->name, error);
    const StoredTensor *tensor = store ? store_named(store, load->name, error) : NULL;
    if (!tensor)
        return false;
    char text[MAX_JSON_BYTES];
    int64_t length = MIN(tensor->bytes, MAX_JSON_BYTES);
    json_object *object = NULL;
    bool ok =
        stored_read(tensor, 0, length, DTYPE_U8, text, error) && json_parse(text, length, &object, error);
    *number = (float)json_number(object, load->key, NAN);
    json_object_put(object);
    return (ok && (isfinite(*number) || FAIL(error, "it has no number %s", load->key))) ||
           FAIL_AT(error, "%s: tensor %s", tensor->path, load->name);
}

// Checkpoints hold the result, so this must never change.
static bool hash_sample(const StoredTensor *tensor, bool as_bytes, uint64_t *hash, Error *error) {
    float values[SAMPLED_VALUES];
    Dtype dtype = as_bytes ? DTYPE_U8 : DTYPE_F32;
    int64_t total = as_bytes ? tensor->bytes : tensor->rows * tensor->columns,
            count = MIN(total, SAMPLED_VALUES);
    if (!stored_read(tensor, (total - count) / 2, count, dtype, values, error))
        return false;
    *hash = hash_bytes(values, count * dtype_bytes(dtype), hash_bytes(tensor->name, strlen(tensor->name), 0));
    return true;
}

static bool note_once(Source *source, const StoredTensor *tensor, bool as_bytes, Error *error) {
    if (tensor->reading)
        return true;
    if (!source->readings)
        source->readings = allocate(source->store.tensors.count, sizeof(Reading));
    StoredTensor *tensors = source->store.tensors.items;
    tensors[tensor - tensors].reading = &source->readings[source->loaded.count];
    LIST_PUSH(source->loaded, tensor);
    uint64_t hash = 0;
    bool ok = hash_sample(tensor, as_bytes, &hash, error);
    source->sample += hash;
    return ok;
}

// Those of a load that any member of its group reads.
static Range pieces_of(const Plan *plan, const Instruction *instruction) {
    const load_fields *load = &instruction->load;
    if (!load_has_pieces(load->name))
        return (Range){0, 1};
    const char *group = instruction_group(instruction);
    int64_t first = group ? 0 : load->first, each = load->rows * load->columns;
    int64_t elements =
        load->out.rows * load->out.columns * (group ? layout_group(&plan->layout, group)->size : 1);
    return (Range){first / each, divide_up(first + elements, each)};
}

bool sources_check(const Sources *sources, const Plan *plan, Error *error) {
    bool ok = true;
    FOR_EACH (program, plan->programs)
        FOR_EACH (instruction, program->instructions) {
            if (ok && instruction->op == OP_load_number)
                ok = sources_read_number(sources, &instruction->load_number, &(float){0}, error);
            if (!ok || instruction->op != OP_load)
                continue;
            Dtype dtype = program->buffers.items[instruction->load.out.buffer].dtype;
            for (Range left = pieces_of(plan, instruction); ok && left.first < left.end; left.first++) {
                const StoredTensor *tensor =
                    sources_find_piece(sources, &instruction->load, (int64_t)left.first, dtype, error);
                ok = tensor && note_once(sources_named(sources, instruction->load.source), tensor,
                                         dtype == DTYPE_U8, error);
            }
        }
    return ok;
}

uint64_t sources_sample(const Sources *sources) {
    uint64_t sum = 0;
    FOR_EACH (source, *sources)
        sum += strcmp(source->name, TEACHER_SOURCE) == 0 ? 0 : source->sample;
    return sum;
}
