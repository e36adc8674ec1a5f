#include "compiler/graph/uses.h"

void uses_free(Uses *uses) {
    free(uses->writes);
    free(uses->reads);
    free(uses->storage);
    *uses = (Uses){0};
}

static void note(UseList *list, Use use) {
    if (list->items)
        list->items[list->count] = use;
    list->count++;
}

// Counts on the first sweep, when the lists have no room yet, and fills them on the second.
static size_t sweep(Uses *uses, Program *program) {
    size_t total = 0;
    FOR_EACH (instruction, program->instructions)
        FOR_EACH_OPERAND (view, role, instruction) {
            if (role->written)
                note(&uses->writes[view->buffer], (Use){instruction, view});
            if (role->read)
                note(&uses->reads[view->buffer], (Use){instruction, view});
            total += role->written + role->read;
        }
    return total;
}

static void give_room(UseList *list, Use **next) {
    list->items = *next;
    *next += list->count;
    list->count = 0;
}

void uses_index(Uses *uses, Program *program) {
    uses_free(uses);
    uses->buffer_count = program->buffers.count;
    uses->writes = allocate(uses->buffer_count, sizeof(UseList));
    uses->reads = allocate(uses->buffer_count, sizeof(UseList));
    Use *next = uses->storage = allocate(sweep(uses, program), sizeof(Use));
    for (size_t buffer = 0; buffer < uses->buffer_count; buffer++) {
        give_room(&uses->writes[buffer], &next);
        give_room(&uses->reads[buffer], &next);
    }
    sweep(uses, program);
}

UseList uses_writes(const Uses *uses, View view) {
    return (size_t)view.buffer < uses->buffer_count ? uses->writes[view.buffer] : (UseList){0};
}

UseList uses_reads(const Uses *uses, View view) {
    return (size_t)view.buffer < uses->buffer_count ? uses->reads[view.buffer] : (UseList){0};
}

static Instruction *only(UseList list, Op op) {
    return list.count == 1 && list.items[0].instruction->op == op ? list.items[0].instruction : NULL;
}

Instruction *uses_writer(const Uses *uses, View view, Op op) {
    return only(uses_writes(uses, view), op);
}

Instruction *uses_reader(const Uses *uses, View view, Op op) {
    return only(uses_reads(uses, view), op);
}

Instruction *uses_reader_in(const Uses *uses, View view, int32_t block, Op op) {
    FOR_EACH (read, uses_reads(uses, view))
        if (read->instruction->op == op && read->instruction->block == block)
            return read->instruction;
    return NULL;
}

Instruction *uses_private_writer(const Uses *uses, View view, Op op) {
    return uses_reads(uses, view).count == 1 ? uses_writer(uses, view, op) : NULL;
}
