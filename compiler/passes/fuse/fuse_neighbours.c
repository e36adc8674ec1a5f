// Fusions of an instruction with its neighbour, each of which saves a trip through memory.
#include "compiler/graph/join.h"
#include "compiler/passes/passes.h"

static bool fuse_gate(const Pass *pass, Instruction *mul, View activated, View up) {
    const Instruction *gate = uses_writer(pass->uses, activated, OP_activation);
    if (!gate || gate->region != mul->region || !views_equal(gate->activation.out, activated))
        return false;
    REPLACE(mul, gated, .gate = gate->activation.x, .up = up, .out = mul->mul.out,
            .function = gate->activation.function);
    return true;
}

// f(gate) * up
void fuse_gates(Pass *pass) {
    FOR_EACH (mul, pass->graph->program.instructions)
        if (mul->op == OP_mul && !fuse_gate(pass, mul, mul->mul.a, mul->mul.b))
            fuse_gate(pass, mul, mul->mul.b, mul->mul.a);
}

// The operands of an instruction that can add to its result.
typedef struct {
    View *result, *addend;
} Adder;

#define ADDER(op, result, addend)                                                                            \
    case OP_##op:                                                                                            \
        return (Adder) {                                                                                     \
            &instruction->op.result, &instruction->op.addend                                                 \
        }

static Adder as_adder(Instruction *instruction) {
    switch (instruction->op) {
        ADDER(linear, out, addend);
        ADDER(linear_backward, dx, addend);
        ADDER(rmsnorm, out, shift);
        ADDER(rmsnorm_backward, dx, addend);
        ADDER(dropout, out, addend);
        ADDER(combine, out, addend);
    default:
        return (Adder){0};
    }
}

static bool is_written_before(const Pass *pass, View value, const Instruction *instruction) {
    UseList writes = uses_writes(pass->uses, value);
    return writes.items[writes.count - 1].instruction < instruction;
}

// The instruction that makes the later term of a sum takes over the adding, as of a residual.
void fuse_addends(Pass *pass) {
    FOR_EACH (instruction, pass->graph->program.instructions) {
        Adder op = as_adder(instruction);
        Instruction *sum =
            op.result && !op.addend->buffer ? uses_reader(pass->uses, *op.result, OP_add) : NULL;
        if (!sum || sum->region != instruction->region || sum->block != instruction->block)
            continue;
        bool is_first = views_equal(sum->add.a, *op.result);
        View other = is_first ? sum->add.b : sum->add.a;
        if ((is_first || views_equal(sum->add.b, *op.result)) &&
            is_written_before(pass, other, instruction)) {
            *op.addend = other;
            *op.result = sum->add.out;
            graph_remove(sum);
        }
    }
}

// The instruction that last staged the same weight in the same way, if only work by rows lies between them.
static const Instruction *staged_just_before(const Pass *pass, const Instruction *staging) {
    const Instruction *last = NULL;
    FOR_EACH (read, uses_reads(pass->uses, staging->operands[0]))
        if (read->instruction < staging && read->instruction->op == staging->op)
            last = read->instruction;
    if (!last || last->block != staging->block || last->region != staging->region)
        return NULL;
    for (const Instruction *between = last; between < staging; between++)
        if (between->op != OP_COUNT && !works_by_rows(between))
            return NULL;
    return last;
}

// A second reader of a dequantized weight, such as DoRA's norms, finds it where the first did.
void share_weights(Pass *pass) {
    FOR_EACH (staging, pass->graph->program.instructions) {
        if (!op_is(staging->op, STAGES_WEIGHTS) || staging->block == BLOCK_LOAD ||
            (OPS[staging->op].attribute_count && !dequantizes_four_bits(staging)))
            continue;
        int out = op_operand_named(staging->op, "out");
        const Instruction *first =
            graph_is_movable(pass->graph, staging->operands[out]) ? staged_just_before(pass, staging) : NULL;
        if (first) {
            graph_relocate(pass->graph, staging->operands[out], first->operands[out]);
            graph_remove(staging);
        }
    }
}

static bool rotate_together(Graph *graph, rope_fields *left, const rope_fields *right) {
    const View inputs[] = {left->x, right->x}, outputs[] = {left->out, right->out};
    bool one_side_joined = inputs[0].buffer == inputs[1].buffer || outputs[0].buffer == outputs[1].buffer;
    if (!one_side_joined || !views_equal(left->table, right->table) || left->head_size != right->head_size ||
        left->inverse != right->inverse || views_overlap(left->out, right->x) ||
        views_overlap(right->out, left->x) || !join_is_possible(graph, inputs, 2) ||
        !join_is_possible(graph, outputs, 2))
        return false;
    left->x = join(graph, inputs, 2);
    left->out = join(graph, outputs, 2);
    return true;
}

// Queries and keys that lie side by side rotate in one launch.
void fuse_ropes(Pass *pass) {
    FOR_EACH (second, pass->graph->program.instructions) {
        Instruction *first = second - 1;
        if (second->op != OP_rope || first->op != OP_rope || first->region != second->region)
            continue;
        if (rotate_together(pass->graph, &first->rope, &second->rope))
            graph_remove(second);
        else if (rotate_together(pass->graph, &second->rope, &first->rope))
            graph_remove(first);
    }
}
