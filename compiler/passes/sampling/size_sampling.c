// Gives the sampling routine's buffers their rows, and lets its caches end with it, so that they can share
// their bytes with any other routine's temporaries.
#include "compiler/passes/passes.h"
#include "runtime/format/sampling.h"

static void stretch_table(Pass *pass, const char *name) {
    Program *program = &pass->graph->program;
    View *table = (View *)&program_binding(program, name)->view;
    int64_t added = pass->choices->cache_rows - table->rows;
    program->buffers.items[table->buffer].rows = table->rows += added;
    FOR_EACH (instruction, program->instructions)
        FOR_EACH_OPERAND (view, role, instruction)
            view->rows += view->buffer == table->buffer ? added : 0;
}

static void limit_tokens(Program *program, Instruction *instruction, int64_t tokens) {
    FOR_EACH_OPERAND (view, role, instruction) {
        Buffer *buffer = &program->buffers.items[view->buffer];
        CountInfo count = program_count(program, view->count);
        if (count.base == COUNT_SEGMENTS)
            view->rows = MIN(view->rows, buffer->rows);
        if (count.base != COUNT_TOKENS)
            continue;
        view->rows = count.factor * tokens;
        if (role->written)
            buffer->rows = view->rows;
    }
}

void size_sampling(Pass *pass) {
    Program *program = &pass->graph->program;
    const Choices *choices = pass->choices;
    pass->idle = true;
    if (!program_has_trigger(program, TRIGGER_SAMPLING))
        return;
    stretch_table(pass, SAMPLED_TOKENS);
    stretch_table(pass, SAMPLED_SCORES);
    for (size_t i = program_block(program, BLOCK_OPEN).first; i < program->instructions.count; i++) {
        Instruction *instruction = &program->instructions.items[i];
        limit_tokens(program, instruction,
                     instruction->block == BLOCK_PREFILL ? choices->prefill_tokens : choices->places);
        if (instruction->block == BLOCK_OPEN && instruction->op == OP_fill)
            program->buffers.items[instruction->fill.out.buffer].persistent = false;
    }
}
