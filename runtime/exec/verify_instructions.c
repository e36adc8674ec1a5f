#include "runtime/exec/verify.h"
#include "runtime/format/feeds.h"

bool fail_at_instruction(const Program *program, const Instruction *instruction, Error *error) {
    return FAIL_AT(error, "instruction %td (%s%s%s)", instruction - program->instructions.items,
                   OPS[instruction->op].name, *instruction->module ? " of " : "", instruction->module);
}

static const char *check_view(const Program *program, View view) {
    const Buffer *buffer = &program->buffers.items[view.buffer];
    int64_t elements = buffer->rows * buffer->columns;
    if (view.rows < 1 || view.columns < 1)
        return "is empty";
    if ((view.stride && view.rows - 1 > elements / view.stride) || view_end(view) > elements)
        return "reaches outside its buffer";
    if (view.count == COUNT_FIXED ? view.first_row != 0
                                  : view.first_row + view.rows > program_capacity(program, view.count))
        return "has more rows than the plan's capacity";
    return NULL;
}

static bool check_operands(const Program *program, const Instruction *instruction, Error *error) {
    FOR_EACH_OPERAND (view, role, instruction) {
        const char *mistake = check_view(program, *view);
        if (mistake)
            return FAIL(error, "%s %s", role->name, mistake);
    }
    FOR_EACH_OPERAND (view, role, instruction)
        FOR_EACH_OPERAND (other, other_role, instruction) {
            bool in_place = instruction_input_under(instruction, role) == other && views_equal(*view, *other);
            if (role->written && view != other && !in_place && views_overlap(*view, *other))
                return FAIL(error, "%s overlaps %s", role->name, other_role->name);
        }
    return true;
}

static const char *check_feed(const Program *program, const feed_fields *feed) {
    Field asked = feed_of(program, feed), given = asked;
    if (!feed_resolve(program, &given))
        return "this version has no such input";
    bool fits = fields_match(asked, given) &&
                (feed->out.rows == feed_rows(program, given) || feed_named(feed->name) == FEED_CURSORS);
    return fits ? NULL : "out does not have the input's shape";
}

static const char *check_runtime_op(const Program *program, const Instruction *instruction) {
    if (instruction->op == OP_record || instruction->op == OP_wait)
        return instruction->record.event < MAX_EVENTS ? NULL : "there are too many events";
    FOR_EACH_OPERAND (view, role, instruction)
        if (!view_is_dense(*view))
            return "its operands must have no gaps between rows";
    return instruction->op == OP_feed ? check_feed(program, &instruction->feed) : NULL;
}

bool verify_instruction(const Program *program, const Instruction *instruction, Error *error) {
    if (!check_operands(program, instruction, error))
        return false;
    // Counts that all differ expose an operand that follows the wrong one.
    static const int64_t DISTINCT[PACKING_COUNTS] = {0, 7, 5, 3, 2};
    const int64_t *trials[] = {program->capacity, DISTINCT};
    bool is_runtime_op = !OPS[instruction->op].has_kernel && !op_is(instruction->op, GRAPH_ONLY);
    const char *mistake = is_runtime_op ? check_runtime_op(program, instruction) : NULL;
    for (size_t i = 0; i < COUNT_OF(trials) && !mistake; i++) {
        Arguments args;
        instruction_bind(program, instruction, trials[i], NULL, &args);
        mistake = op_check(instruction->op, &args);
    }
    return !mistake || FAIL(error, "%s", mistake);
}

bool verify_instructions(const Program *program, Error *error) {
    int32_t block = 0;
    FOR_EACH (instruction, program->instructions) {
        bool ok = instruction->block >= block ? verify_instruction(program, instruction, error)
                                              : FAIL(error, "it is outside its block");
        if (!ok)
            return fail_at_instruction(program, instruction, error);
        block = instruction->block;
    }
    FOR_EACH (binding, program->bindings) {
        const Buffer *buffer = &program->buffers.items[binding->view.buffer];
        const char *mistake = check_view(program, binding->view);
        if (!mistake && *binding->file &&
            !(buffer->persistent && binding->view.stride >= binding->view.columns))
            mistake = "cannot be saved from where it is";
        if (mistake)
            return FAIL(error, "tensor %s %s", binding->name, mistake);
    }
    return true;
}
