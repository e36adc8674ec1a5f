// A persistent buffer goes by its tensor's name. A temporary is numbered within the block and layer that
// first write it, so that every layer reads the same and a change to one does not renumber the others.
#include "compiler/graph/printer.h"

#include <inttypes.h>
#include <string.h>

#include "runtime/base/hash.h"

enum { MAX_LISTED_NUMBERS = 4 };

typedef struct {
    int32_t block, layer, number; // number 0: not met yet
    bool handed_on; // layer after layer writes over it, so its distance would make each read differently
} Name;

typedef struct {
    const Program *program;
    bool full;
    Name *names;
    int32_t layer;         // of the instruction at hand
    const char *last_name; // of a tensor on this line
    Bytes *text;
} Printer;

static Name *name_temporaries(const Program *program) {
    int32_t layers = 0, block = 0;
    FOR_EACH (instruction, program->instructions)
        layers = MAX(layers, instruction->layer + 1);
    Name *names = allocate(program->buffers.count, sizeof *names);
    int32_t *counters = allocate(layers + 1, sizeof *counters);
    FOR_EACH (instruction, program->instructions) {
        if (instruction->block != block)
            memset(counters, 0, (layers + 1) * sizeof *counters);
        block = instruction->block;
        FOR_EACH_OPERAND (view, role, instruction) {
            Name *name = &names[view->buffer];
            if (!name->number && !program->buffers.items[view->buffer].persistent)
                *name = (Name){block, instruction->layer, ++counters[instruction->layer + 1], false};
            name->handed_on |= role->written && abs(instruction->layer - name->layer) > 1;
        }
    }
    free(counters);
    return names;
}

// When folding, a layer's number is written as its distance from the layer at hand: *, *+1, *-1.
static void print_path(const Printer *printer, const char *path) {
    const char *digits = path + strcspn(path, "0123456789");
    char *rest;
    long distance = strtol(digits, &rest, 10) - printer->layer;
    if (printer->full || printer->layer == NO_LAYER || digits == path || digits[-1] != '.' || *rest != '.')
        bytes_format(printer->text, "%s", path);
    else if (distance)
        bytes_format(printer->text, "%.*s*%+ld%s", (int)(digits - path), path, distance, rest);
    else
        bytes_format(printer->text, "%.*s*%s", (int)(digits - path), path, rest);
}

// The largest tensor that starts where the view does and is no larger.
static const Binding *binding_at(const Program *program, View view) {
    const Binding *best = NULL;
    FOR_EACH (binding, program->bindings)
        if (binding->view.buffer == view.buffer && binding->view.offset == view.offset &&
            view_end(binding->view) <= view_end(view) &&
            (!best || view_end(binding->view) > view_end(best->view)))
            best = binding;
    return best;
}

static void print_buffer_name(const Printer *printer, View view) {
    Name name = printer->names[view.buffer];
    Bytes *text = printer->text;
    if (!name.number) {
        bytes_format(text, "buffer%d", view.buffer);
        return;
    }
    if (name.layer == NO_LAYER && printer->layer != NO_LAYER)
        bytes_format(text, "top.");
    else if (name.layer != NO_LAYER && (printer->layer == NO_LAYER || name.handed_on))
        bytes_format(text, "layer%d.", name.layer);
    else if (name.layer != printer->layer)
        bytes_format(text, "layer%+d.", name.layer - printer->layer);
    bytes_format(text, "%.1s%d", printer->program->blocks.items[name.block], name.number);
}

// When folding, a tensor named like the one before it on the line shows only its last word.
static void print_tensor_name(Printer *printer, const char *name) {
    const char *word = strrchr(name, '.');
    bool sibling = word && !printer->full && strncmp(name, printer->last_name, word + 1 - name) == 0;
    print_path(printer, sibling ? word : name);
    printer->last_name = name;
}

static void print_view(Printer *printer, View view, bool with_type) {
    const Buffer *buffer = &printer->program->buffers.items[view.buffer];
    const Binding *binding = buffer->persistent ? binding_at(printer->program, view) : NULL;
    Bytes *text = printer->text;
    if (binding) {
        print_tensor_name(printer, binding->name);
        bytes_format(text, "%s", view_end(binding->view) < view_end(view) ? "+" : "");
    } else {
        print_buffer_name(printer, view);
        if (view.offset)
            bytes_format(text, "@%" PRId64 ",%" PRId64, view.offset / buffer->columns,
                         view.offset % buffer->columns);
    }
    if (binding && !with_type && !printer->full)
        return;
    bytes_format(text, "[%s%s", with_type ? DTYPE_NAMES[buffer->dtype] : "", with_type ? " " : "");
    if (view.count == COUNT_FIXED)
        bytes_format(text, "%" PRId64, view.rows);
    else if (view.rows == program_capacity(printer->program, view.count))
        bytes_format(text, "%s", program_count(printer->program, view.count).name);
    else
        bytes_format(text, "%s %" PRId64 ":%" PRId64, program_count(printer->program, view.count).name,
                     view.first_row, view.first_row + view.rows);
    bytes_format(text, " x %" PRId64 "%s", view.columns, view.stride ? "" : " repeated");
    if (buffer->extra_slots && with_type)
        bytes_format(text, ", %d slots", 1 + buffer->extra_slots);
    bytes_format(text, "]");
    if (printer->full)
        bytes_format(text, "{%s+%" PRId64 " stride %" PRId64 "}", SPACE_NAMES[buffer->space],
                     buffer->offset_bytes + view.offset * dtype_bytes(buffer->dtype), view.stride);
}

static void print_numbers(const Printer *printer, const Numbers *numbers) {
    if (!printer->full && numbers->count > MAX_LISTED_NUMBERS) {
        bytes_format(printer->text, "(%" PRId64 " values, hash %08" PRIx64 ")", numbers->count,
                     hash_bytes(numbers->values, numbers->count * sizeof(double), 0) >> 32);
        return;
    }
    bytes_format(printer->text, "(");
    for (int64_t i = 0; i < numbers->count; i++)
        bytes_format(printer->text, "%s%.15g", i ? " " : "", numbers->values[i]);
    bytes_format(printer->text, ")");
}

static bool differs_by_layer(const char *attribute) {
    static const char *const NAMES[] = {"seed", "site", "sites", "event"};
    for (size_t i = 0; i < COUNT_OF(NAMES); i++)
        if (strcmp(attribute, NAMES[i]) == 0)
            return true;
    return false;
}

static bool is_switched_off(const AttributeInfo *info, Attribute value) {
    if (info->kind == ATTRIBUTE_INT)
        return !value.integer;
    if (info->kind == ATTRIBUTE_TEXT)
        return !value.text || !*value.text;
    return (strcmp(info->name, "cap") == 0 || strcmp(info->name, "rate") == 0 ||
            strcmp(info->name, "temperature") == 0) &&
           value.real == 0;
}

static void print_attribute(const Printer *printer, const AttributeInfo *info, Attribute value) {
    if (is_switched_off(info, value) || (!printer->full && differs_by_layer(info->name)))
        return;
    bytes_format(printer->text, " %s=", info->name);
    switch (info->kind) {
    case ATTRIBUTE_INT:
        bytes_format(printer->text, "%" PRId64, value.integer);
        break;
    case ATTRIBUTE_REAL:
        bytes_format(printer->text, "%.9g", value.real);
        break;
    case ATTRIBUTE_TEXT:
        print_path(printer, value.text);
        break;
    case ATTRIBUTE_NUMBERS:
        print_numbers(printer, value.numbers);
        break;
    }
}

static void print_instruction(Printer *printer, const Instruction *instruction) {
    const OpInfo *info = &OPS[instruction->op];
    Bytes *text = printer->text;
    int outputs = 0;
    printer->last_name = "";
    if (printer->full)
        bytes_format(text, "%6td", instruction - printer->program->instructions.items);
    bytes_format(text, "    ");
    FOR_EACH_OPERAND (view, role, instruction)
        if (role->written && !role->scratch) {
            bytes_format(text, "%s", outputs++ ? ", " : "");
            print_view(printer, *view, true);
        }
    bytes_format(text, "%s%s", outputs ? " = " : "", info->name);
    FOR_EACH_OPERAND (view, role, instruction)
        if (!role->written || (role->scratch && printer->full)) {
            bytes_format(text, " %s=", role->name);
            print_view(printer, *view, false);
        }
    for (int i = 0; i < info->attribute_count; i++)
        print_attribute(printer, &info->attributes[i], instruction_attributes(instruction)[i]);
    if (instruction->stream != STREAM_COMPUTE)
        bytes_format(text, " on %s", STREAM_NAMES[instruction->stream]);
    if (*instruction->module) {
        bytes_format(text, "  # ");
        print_path(printer, instruction->module);
    }
    bytes_format(text, "\n");
}

// Consecutive layers whose text is the same.
typedef struct {
    int32_t first_layer, last_layer;
    Bytes text;
} Fold;

typedef LIST(Fold) Folds;

// Layers that read like earlier ones, as when two kinds alternate, only point to them.
static void flush(const Fold *fold, Folds *printed, Bytes *text) {
    if (!fold->text.count)
        return;
    if (fold->first_layer == NO_LAYER)
        bytes_format(text, "  top");
    else if (fold->first_layer == fold->last_layer)
        bytes_format(text, "  layer %d", fold->first_layer);
    else
        bytes_format(text, "  layers %d to %d", fold->first_layer, fold->last_layer);
    int32_t model = NO_LAYER;
    FOR_EACH (earlier, *printed)
        if (model == NO_LAYER && strcmp(earlier->text.items, fold->text.items) == 0)
            model = earlier->first_layer;
    if (model != NO_LAYER)
        bytes_format(text, ", as layer %d\n", model);
    else
        bytes_format(text, "\n%s", fold->text.items);
    LIST_PUSH(*printed, *fold);
}

static void print_block(Printer printer, int32_t block) {
    const Instruction *instructions = printer.program->instructions.items;
    Range range = program_block(printer.program, block);
    Bytes *text = printer.text;
    Fold fold = {0};
    Folds printed = {0};
    if (range.first < range.end)
        bytes_format(text, "\nblock %s\n", printer.program->blocks.items[block]);
    for (size_t i = range.first; i < range.end;) {
        Fold run = {instructions[i].layer, instructions[i].layer, {0}};
        printer.layer = run.first_layer;
        printer.text = &run.text;
        for (; i < range.end && instructions[i].layer == run.first_layer; i++)
            print_instruction(&printer, &instructions[i]);
        if (fold.text.items && run.text.items && strcmp(fold.text.items, run.text.items) == 0) {
            fold.last_layer = run.first_layer;
            free(run.text.items);
        } else {
            flush(&fold, &printed, text);
            fold = run;
        }
    }
    flush(&fold, &printed, text);
    FOR_EACH (done, printed)
        free(done->text.items);
    free(printed.items);
}

static void print_routine(const Program *program, int32_t routine, Bytes *text) {
    static const char *const PHASE_NAMES[PHASE_COUNT] = {"first", "for each micro-batch", "then"};
    int calls = 0;
    for (Phase phase = 0; phase < PHASE_COUNT; phase++) {
        int in_phase = 0;
        FOR_EACH (call, program->calls) {
            if (call->routine != routine || call->phase != phase)
                continue;
            if (!calls++)
                bytes_format(text, "routine %s:", program->routines.items[routine].name);
            else
                bytes_format(text, "%s", in_phase ? "," : ";");
            if (!in_phase++)
                bytes_format(text, " %s", PHASE_NAMES[phase]);
            bytes_format(text, " %s", program->blocks.items[call->block]);
            if (call->lag)
                bytes_format(text, " (lag %d)", call->lag);
        }
    }
    bytes_format(text, "%s", calls ? "\n" : "");
}

void print_program(const Program *program, bool full, Bytes *text) {
    Printer printer = {program, full, name_temporaries(program), NO_LAYER, "", text};
    bytes_format(text, "capacity:");
    for (Count count = COUNT_TOKENS; count < PACKING_COUNTS; count++)
        bytes_format(text, " %" PRId64 " %s%s", program->capacity[count], COUNT_NAMES[count],
                     count + 1 < PACKING_COUNTS ? "," : "\n");
    FOR_EACH (count, program->counts)
        bytes_format(text, "count %s: %" PRId64 " x %s%s\n", count->name, count->factor,
                     count->full ? "the capacity in " : "", COUNT_NAMES[count->base]);
    for (size_t group = 0; group < program->lr_factors.count; group++)
        if (program->lr_factors.items[group] != 1)
            bytes_format(text, "optimizer group %zu: %g x the learning rate\n", group,
                         program->lr_factors.items[group]);
    for (int32_t routine = 0; routine < (int32_t)program->routines.count; routine++)
        print_routine(program, routine, text);
    for (size_t block = 0; block < program->blocks.count; block++)
        print_block(printer, (int32_t)block);
    free(printer.names);
}
