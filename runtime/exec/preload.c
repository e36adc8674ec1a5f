#include "runtime/exec/preload.h"

// Kernels are chosen for one of four sizes in each octave, and this passes over none.
static const double SIZE_RATIO = 0.88;

static bool varies(const Program *program, const Instruction *instruction) {
    bool counted = false;
    FOR_EACH_OPERAND (view, role, instruction)
        counted |= view->count != COUNT_FIXED;
    return counted && OPS[instruction->op].has_kernel && block_loops(program, instruction->block);
}

static bool are_alike(const Program *program, const Instruction *a, const Instruction *b) {
    if (a->op != b->op)
        return false;
    for (int i = 0; i < OPS[a->op].operand_count; i++) {
        View left = a->operands[i], right = b->operands[i];
        if (left.count != right.count || left.rows != right.rows || left.columns != right.columns ||
            left.stride != right.stride ||
            program->buffers.items[left.buffer].dtype != program->buffers.items[right.buffer].dtype)
            return false;
    }
    for (int i = 0; i < OPS[a->op].attribute_count; i++)
        if (OPS[a->op].attributes[i].kind == ATTRIBUTE_INT &&
            instruction_attributes(a)[i].integer != instruction_attributes(b)[i].integer)
            return false;
    return true;
}

static void preload_sizes(const Interpreter *interpreter, const Instruction *instruction) {
    const Program *program = interpreter->program;
    const Machine *machine = interpreter->machine;
    int64_t most = MAX(program->capacity[COUNT_TOKENS], program->capacity[COUNT_TARGETS]);
    for (int64_t rows = most; rows > 0; rows = (int64_t)((double)rows * SIZE_RATIO)) {
        int64_t counts[PACKING_COUNTS];
        for (Count count = 0; count < PACKING_COUNTS; count++)
            counts[count] = MIN(rows, program->capacity[count]);
        Arguments args;
        instruction_bind(program, instruction, counts, machine->arenas, &args);
        if (!op_check(instruction->op, &args))
            machine->backend->preload(machine->device, instruction->op, &args);
    }
    pulse_beat(interpreter->cluster->pulse);
}

void preload_kernels(const Interpreter *interpreter) {
    const Program *program = interpreter->program;
    LIST(const Instruction *) shown = {0};
    FOR_EACH (instruction, program->instructions) {
        bool is_new = interpreter->machine->backend->preload && varies(program, instruction);
        for (size_t i = 0; is_new && i < shown.count; i++)
            is_new = !are_alike(program, shown.items[i], instruction);
        if (is_new) {
            LIST_PUSH(shown, instruction);
            preload_sizes(interpreter, instruction);
        }
    }
    free(shown.items);
}
