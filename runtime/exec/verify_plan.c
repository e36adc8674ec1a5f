// The checks that span a plan: every program is sound, and its collectives suit the ranks that run it.
#include "runtime/exec/verify.h"

static int64_t elements_of(View view) {
    return view.rows * view.columns;
}

// The whole's rows say how much is sent, and the share has room for that at any count.
static bool is_share_of(View share, View whole, const Group *group) {
    return elements_of(share) * group->size == elements_of(whole);
}

static const char *check_sizes(const Instruction *instruction, const Group *group) {
    static const char UNEQUAL[] = "its operands do not divide equally among its group";
    View x = instruction->operands[0], out = instruction->operands[1];
    switch (instruction->op) {
    case OP_all_gather:
        return is_share_of(x, out, group) ? NULL : UNEQUAL;
    case OP_reduce_scatter:
    case OP_share:
        return is_share_of(out, x, group) ? NULL : UNEQUAL;
    case OP_all_to_all:
        return x.rows % group->size == 0 ? NULL : UNEQUAL;
    case OP_send:
        return instruction->send.peer < group->size ? NULL : "its group has no such peer";
    case OP_receive:
        return instruction->receive.peer < group->size ? NULL : "its group has no such peer";
    default:
        return NULL;
    }
}

static bool holds_all(const Layout *layout, const Group *group, int32_t program) {
    FOR_EACH (rank, layout->ranks)
        if (rank->program == program && group->seats[rank - layout->ranks.items].subgroup == NO_SUBGROUP)
            return false;
    return true;
}

static const char *check_collective(const Layout *layout, int32_t program, const Instruction *instruction) {
    const char *name = instruction_group(instruction);
    if (!name)
        return NULL;
    const Group *group = layout_group(layout, name);
    if (!group)
        return "the plan has no such group";
    return holds_all(layout, group, program) ? check_sizes(instruction, group)
                                             : "a rank that runs it is not in its group";
}

static bool verify_divided(const Plan *plan, const Program *program, const Binding *binding, Error *error) {
    const Group *group = layout_group(&plan->layout, binding->group);
    bool ok = group && view_is_dense(binding->view) && elements_of(binding->view) % binding->run == 0 &&
              holds_all(&plan->layout, group, (int32_t)(program - plan->programs.items));
    return ok || FAIL(error, "tensor %s is not divided among the ranks that have it", binding->name);
}

static bool verify_collectives(const Plan *plan, const Program *program, Error *error) {
    FOR_EACH (binding, program->bindings)
        if (binding->group && *binding->file && !verify_divided(plan, program, binding, error))
            return false;
    FOR_EACH (instruction, program->instructions) {
        const char *mistake =
            check_collective(&plan->layout, (int32_t)(program - plan->programs.items), instruction);
        if (mistake) {
            error_set(error, "%s", mistake);
            return fail_at_instruction(program, instruction, error);
        }
    }
    return true;
}

bool verify_plan(const Plan *plan, Error *error) {
    FOR_EACH (program, plan->programs)
        if (!verify_instructions(program, error) || !verify_collectives(plan, program, error) ||
            !verify_placement(program, error))
            return plan->programs.count > 1 && FAIL_AT(error, "program %td", program - plan->programs.items);
    return true;
}
