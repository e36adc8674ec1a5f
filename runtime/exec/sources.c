#include "runtime/exec/sources.h"

#include <string.h>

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

bool sources_check(const Sources *sources, const Program *program, Error *error) {
    FOR_EACH (instruction, program->instructions)
        if (instruction->op == OP_load && !sources_find(sources, &instruction->load, error))
            return false;
    return true;
}
