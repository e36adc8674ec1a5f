#include "runtime/exec/sources.h"

#include <string.h>

#include "runtime/base/hash.h"

enum { SAMPLED_VALUES = 2048 };

TensorStore *sources_add(Sources *sources, const char *name) {
    LIST_PUSH(*sources, (Source){.name = text_copy(name)});
    return &sources->items[sources->count - 1].store;
}

void sources_close(Sources *sources) {
    FOR_EACH (source, *sources) {
        store_close(&source->store);
        free(source->name);
    }
    free(sources->items);
    *sources = (Sources){0};
}

const StoredTensor *sources_find(const Sources *sources, const load_fields *load, Error *error) {
    FOR_EACH (source, *sources)
        if (strcmp(source->name, load->source) == 0)
            return store_find(&source->store, load->name, load->out.rows, load->out.columns, error);
    error_set(error, "the plan loads %s from '%s', which its manifest does not list", load->name,
              load->source);
    return NULL;
}

// Checkpoints hold the result, so this must never change.
static bool hash_sample(const StoredTensor *tensor, uint64_t *hash, Error *error) {
    float values[SAMPLED_VALUES];
    int64_t total = tensor->rows * tensor->columns, count = MIN(total, SAMPLED_VALUES);
    if (!stored_read(tensor, (total - count) / 2, count, DTYPE_F32, values, error))
        return false;
    *hash = hash_bytes(values, count * sizeof *values, hash_bytes(tensor->name, strlen(tensor->name), 0));
    return true;
}

static bool is_loaded_earlier(const Program *program, const Instruction *instruction) {
    for (const Instruction *earlier = program->instructions.items; earlier < instruction; earlier++)
        if (earlier->op == OP_load && strcmp(earlier->load.name, instruction->load.name) == 0 &&
            strcmp(earlier->load.source, instruction->load.source) == 0)
            return true;
    return false;
}

bool sources_check(const Sources *sources, const Program *program, uint64_t *identity, Error *error) {
    *identity = 0;
    FOR_EACH (instruction, program->instructions) {
        if (instruction->op != OP_load)
            continue;
        const StoredTensor *tensor = sources_find(sources, &instruction->load, error);
        uint64_t hash;
        if (!tensor || !hash_sample(tensor, &hash, error))
            return false;
        *identity += is_loaded_earlier(program, instruction) ? 0 : hash;
    }
    return true;
}
