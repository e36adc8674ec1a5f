#include "runtime/format/program.h"

#include <stdarg.h>
#include <string.h>

const char *const COUNT_NAMES[PACKING_COUNTS] = {"fixed", "tokens", "targets", "segments", "examples"};
const char *const USE_NAMES[USE_KINDS] = {"weights", "adapters", "optimizer", "activations", "scratch"};
const char *const STREAM_NAMES[STREAM_COUNT] = {"compute", "upload", "download", "collective", "dequantize"};
const char *const SPACE_NAMES[SPACE_COUNT] = {"device", "pinned"};

void program_free(Program *program) {
    FOR_EACH (memory, program->owned)
        free(*memory);
    free(program->owned.items);
    free(program->buffers.items);
    free(program->blocks.items);
    free(program->instructions.items);
    free(program->counts.items);
    free(program->lr_factors.items);
    free(program->routines.items);
    free(program->calls.items);
    free(program->bindings.items);
    *program = (Program){0};
}

const char *program_text(Program *program, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = text_format_list(format, arguments);
    va_end(arguments);
    LIST_PUSH(program->owned, text);
    return text;
}

const Numbers *program_numbers(Program *program, const void *values, int64_t count) {
    Numbers *numbers = allocate(1, sizeof *numbers + count * sizeof(double));
    *numbers = (Numbers){count, (const double *)(numbers + 1)};
    if (count)
        memcpy(numbers + 1, values, count * sizeof(double));
    LIST_PUSH(program->owned, numbers);
    return numbers;
}

CountInfo program_count(const Program *program, Count count) {
    return count < PACKING_COUNTS ? (CountInfo){COUNT_NAMES[count], count, .factor = 1}
                                  : program->counts.items[count - PACKING_COUNTS];
}

Count program_count_named(const Program *program, const char *name) {
    Count count = PACKING_COUNTS + (Count)program->counts.count - 1;
    while (count >= 0 && strcmp(program_count(program, count).name, name) != 0)
        count--;
    return count;
}

static int64_t rows_of(const Program *program, Count count, const int64_t counts[PACKING_COUNTS]) {
    CountInfo info = program_count(program, count);
    return info.factor * (info.full ? program->capacity : counts)[info.base];
}

int64_t program_capacity(const Program *program, Count count) {
    return rows_of(program, count, program->capacity);
}

const Binding *program_binding(const Program *program, const char *name) {
    FOR_EACH (binding, program->bindings)
        if (strcmp(binding->name, name) == 0)
            return binding;
    return NULL;
}

static size_t first_in_block(const Program *program, int32_t block) {
    size_t low = 0, high = program->instructions.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (program->instructions.items[middle].block < block)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

Range program_block(const Program *program, int32_t block) {
    return (Range){first_in_block(program, block), first_in_block(program, block + 1)};
}

int32_t program_event_count(const Program *program) {
    int64_t count = 0;
    FOR_EACH (instruction, program->instructions)
        if (instruction->op == OP_record || instruction->op == OP_wait)
            count = MAX(count, instruction->record.event + 1);
    return (int32_t)count;
}

void program_add_routine(Program *program, Routine routine, const Call *calls, size_t count) {
    for (size_t i = 0; i < count; i++)
        LIST_PUSH(program->calls,
                  (Call){(int32_t)program->routines.count, calls[i].phase, calls[i].block, calls[i].lag});
    LIST_PUSH(program->routines, routine);
}

bool program_has_trigger(const Program *program, Trigger when) {
    FOR_EACH (routine, program->routines)
        if (routine->when == when)
            return true;
    return false;
}

bool routine_loops(const Program *program, int32_t routine) {
    FOR_EACH (call, program->calls)
        if (call->routine == routine && call->phase == PHASE_LOOP)
            return true;
    return false;
}

bool block_loops(const Program *program, int32_t block) {
    FOR_EACH (call, program->calls)
        if (call->block == block && call->phase == PHASE_LOOP)
            return true;
    return false;
}

bool block_runs_at(const Program *program, int32_t block, Trigger when) {
    FOR_EACH (call, program->calls)
        if (call->block == block && program->routines.items[call->routine].when == when)
            return true;
    return false;
}

bool program_walk(const Program *program, int32_t routine, int64_t micro_batches, BlockVisitor *visit,
                  void *context, Error *error) {
    int64_t ticks[PHASE_COUNT] = {1, 0, 1};
    FOR_EACH (call, program->calls)
        if (call->routine == routine && call->phase == PHASE_LOOP)
            ticks[PHASE_LOOP] = MAX(ticks[PHASE_LOOP], micro_batches + call->lag);
    for (Phase phase = 0; phase < PHASE_COUNT; phase++)
        for (int64_t tick = 0; tick < ticks[phase]; tick++)
            FOR_EACH (call, program->calls) {
                int64_t micro_batch = phase == PHASE_LOOP ? tick - call->lag : -1;
                bool exists = phase != PHASE_LOOP || (micro_batch >= 0 && micro_batch < micro_batches);
                if (call->routine == routine && call->phase == phase && exists &&
                    !visit(context, call->block, micro_batch, error))
                    return false;
            }
    return true;
}

bool views_equal(View a, View b) {
    return a.buffer == b.buffer && a.count == b.count && a.offset == b.offset && a.rows == b.rows &&
           a.columns == b.columns && a.stride == b.stride && a.first_row == b.first_row;
}

bool views_overlap(View a, View b) {
    if (a.buffer != b.buffer || view_end(a) <= b.offset || view_end(b) <= a.offset)
        return false;
    if (a.stride != b.stride || a.stride == 0)
        return true;
    int64_t b_column = b.offset - a.offset; // with a's first as 0
    if (llabs(b_column) >= a.stride)        // which is rare, and a division is slow
        b_column %= a.stride;
    b_column += b_column < 0 ? a.stride : 0;
    return b_column < a.columns || b_column + b.columns > a.stride;
}

Attribute *instruction_attributes(const Instruction *instruction) {
    const char *operands = (const char *)instruction + offsetof(Instruction, operands);
    return (Attribute *)(operands + OPS[instruction->op].operand_count * sizeof(View));
}

const char *instruction_group(const Instruction *instruction) {
    int index = OPS[instruction->op].has_kernel ? -1 : op_attribute_named(instruction->op, "group");
    const char *group = index < 0 ? NULL : instruction_attributes(instruction)[index].text;
    return instruction->op == OP_load && group && !*group ? NULL : group;
}

const View *instruction_input_under(const Instruction *instruction, const OperandInfo *output) {
    return output->over ? &instruction->operands[op_operand_named(instruction->op, output->over)] : NULL;
}

Tensor view_bind(const Program *program, View view, const int64_t counts[PACKING_COUNTS],
                 char *const arenas[SPACE_COUNT]) {
    if (!view.buffer)
        return (Tensor){0};
    const Buffer *buffer = &program->buffers.items[view.buffer];
    Tensor tensor = {NULL, view.rows, view.columns, view.stride, buffer->dtype};
    if (view.count != COUNT_FIXED)
        tensor.rows = MAX(0, MIN(view.rows, rows_of(program, view.count, counts) - view.first_row));
    if (arenas)
        tensor.data = arenas[buffer->space] + buffer->offset_bytes + view.offset * dtype_bytes(buffer->dtype);
    return tensor;
}

void instruction_bind(const Program *program, const Instruction *instruction,
                      const int64_t counts[PACKING_COUNTS], char *const arenas[SPACE_COUNT],
                      Arguments *args) {
    const OpInfo *info = &OPS[instruction->op];
    for (int i = 0; i < info->operand_count; i++)
        args->operands[i] = view_bind(program, instruction->operands[i], counts, arenas);
    memcpy(op_attributes(instruction->op, args), instruction_attributes(instruction),
           info->attribute_count * sizeof(Attribute));
}

void instruction_select_slots(const Program *program, const Instruction *instruction, int64_t micro_batch,
                              Arguments *args) {
    FOR_EACH_OPERAND (view, role, instruction) {
        const Buffer *buffer = &program->buffers.items[view->buffer];
        Tensor *tensor = &args->operands[view - instruction->operands];
        if (buffer->extra_slots)
            tensor->data =
                (char *)tensor->data + buffer_slot(buffer, micro_batch) * buffer_slot_bytes(buffer);
    }
}
