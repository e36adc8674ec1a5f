// Gives gates, norms and RoPE the narrow matmuls that read their results, which spares reading those again.
#include "compiler/passes/passes.h"
#include "kernels/narrow.h"

static const Numbers NO_ENDS = {0};

static bool is_beside(const Instruction *writer, const Instruction *reader, Op op) {
    return reader->op == op && reader->block == writer->block && reader->region == writer->region;
}

// Each take_ removes an instruction and gives its fields, which are all absent if it finds none.
static matmul_fields take_projection(const Pass *pass, const Instruction *writer, View x,
                                     int64_t most_ranks) {
    FOR_EACH (read, uses_reads(pass->uses, x)) {
        matmul_fields matmul = read->instruction->matmul;
        if (is_beside(writer, read->instruction, OP_matmul) && views_equal(matmul.a, x) &&
            !matmul.transpose_a && matmul.transpose_b && !matmul.addend.buffer &&
            matmul.b.count == COUNT_FIXED && matmul.b.rows <= most_ranks &&
            graph_buffer(pass->graph, matmul.out)->dtype == graph_buffer(pass->graph, x)->dtype) {
            graph_remove(read->instruction);
            return matmul;
        }
    }
    return (matmul_fields){0};
}

static narrow_backward_fields take_b(const Pass *pass, const Instruction *writer, View dx,
                                     int64_t most_parts) {
    FOR_EACH (read, uses_reads(pass->uses, dx)) {
        narrow_backward_fields narrow = read->instruction->narrow_backward;
        if (is_beside(writer, read->instruction, OP_narrow_backward) && views_equal(narrow.dy, dx) &&
            narrow.b.columns <= MAX_GATED_RANK && narrow.ends->count <= most_parts) {
            graph_remove(read->instruction);
            return narrow;
        }
    }
    return (narrow_backward_fields){.ends = &NO_ENDS};
}

// Then nothing needs the forward result, restored or saved, and `again` becomes absent.
static matmul_fields take_a(const Pass *pass, View *again, int64_t most_ranks) {
    Graph *graph = pass->graph;
    Instruction *reader = again->buffer ? uses_reader(pass->uses, *again, OP_matmul) : NULL;
    matmul_fields matmul = reader ? reader->matmul : (matmul_fields){0};
    if (!matmul.transpose_a || matmul.transpose_b || matmul.alpha != 1 || !views_equal(matmul.b, *again) ||
        matmul.out.buffer != graph->gradients.buffer || !views_equal(matmul.addend, matmul.out) ||
        matmul.a.columns > most_ranks)
        return (matmul_fields){0};
    size_t kept = 0;
    FOR_EACH (value, graph->restored)
        if (value->again.buffer != again->buffer)
            graph->restored.items[kept++] = *value;
    graph->restored.count = kept;
    *again = (View){0};
    graph_remove(reader);
    return matmul;
}

static void fuse_gate(const Pass *pass, Instruction *instruction) {
    gated_fields gate = instruction->gated;
    matmul_fields next = take_projection(pass, instruction, gate.out, MAX_GATED_RANK);
    if (next.out.buffer)
        REPLACE(instruction, gated_narrow, gate.gate, gate.up, next.b, gate.out, next.out,
                .function = gate.function, .alpha = next.alpha);
}

// Both, or an absent view unless the second follows the first.
static View side_by_side(View first, View second) {
    return views_equal(view_columns(first, first.columns, first.columns), second)
               ? shape_with_columns(first, 2 * first.columns)
               : (View){0};
}

static void fuse_gate_gradient(const Pass *pass, Instruction *instruction) {
    gated_backward_fields gate = instruction->gated_backward;
    View x = side_by_side(gate.gate, gate.up), dx = side_by_side(gate.dgate, gate.dup);
    if (!x.buffer || !dx.buffer)
        return;
    matmul_fields next = take_a(pass, &gate.out, MAX_GATED_RANK);
    narrow_backward_fields own = take_b(pass, instruction, dx, MAX_NARROW_PARTS);
    if (own.b.buffer || next.out.buffer)
        REPLACE(instruction, gated_narrow_backward, x, gate.dy, dx, gate.out, own.b, own.narrow, own.dnarrow,
                own.db, next.a, next.out, .function = gate.function, .ends = own.ends, .alpha = own.alpha);
}

// `y` is the result or its gradient.
static bool is_plain_norm(const Graph *graph, View x, View weight, View y, int64_t centered) {
    return !centered && weight.columns == x.columns && x.columns <= MAX_NORMED_COLUMNS &&
           graph_buffer(graph, x)->dtype == graph_buffer(graph, y)->dtype;
}

static void fuse_norm(const Pass *pass, Instruction *instruction) {
    rmsnorm_fields norm = instruction->rmsnorm;
    if (norm.shift.buffer || !is_plain_norm(pass->graph, norm.x, norm.weight, norm.out, norm.centered))
        return;
    matmul_fields next = take_projection(pass, instruction, norm.out, MAX_NORMED_RANKS);
    if (next.out.buffer)
        REPLACE(instruction, rmsnorm_narrow, norm.x, norm.weight, next.b, norm.out, next.out, .eps = norm.eps,
                .plus_one = norm.plus_one, .alpha = next.alpha);
}

static void fuse_norm_gradient(const Pass *pass, Instruction *instruction) {
    rmsnorm_backward_fields norm = instruction->rmsnorm_backward;
    if (norm.shift.buffer || !is_plain_norm(pass->graph, norm.x, norm.weight, norm.dy, norm.centered))
        return;
    matmul_fields next = take_a(pass, &norm.out, MAX_NORMED_RANKS);
    if (norm.out.buffer)
        return;
    bool has_room = next.a.columns + MAX_GATED_RANK <= MAX_NORMED_RANKS;
    narrow_backward_fields own = take_b(pass, instruction, norm.dx, has_room ? 1 : 0);
    if (own.b.buffer || next.out.buffer)
        REPLACE(instruction, rmsnorm_narrow_backward, norm.x, norm.weight, norm.dy, norm.addend, norm.dx,
                own.b, own.narrow, own.dnarrow, own.db, next.a, next.out, .eps = norm.eps,
                .plus_one = norm.plus_one, .ends = own.ends, .alpha = own.alpha);
}

void fuse_narrow(Pass *pass) {
    FOR_EACH (instruction, pass->graph->program.instructions)
        if (instruction->op == OP_gated)
            fuse_gate(pass, instruction);
        else if (instruction->op == OP_gated_backward)
            fuse_gate_gradient(pass, instruction);
        else if (instruction->op == OP_rmsnorm)
            fuse_norm(pass, instruction);
        else if (instruction->op == OP_rmsnorm_backward)
            fuse_norm_gradient(pass, instruction);
}

static Instruction *next_reader(const Pass *pass, const Instruction *writer, View value) {
    FOR_EACH (read, uses_reads(pass->uses, value))
        if (read->instruction > writer && views_overlap(*read->view, value))
            return read->instruction;
    return NULL;
}

// RoPE's gradient, once it works in place, waits for the narrow matmuls that read it first.
void fuse_rotation(Pass *pass) {
    FOR_EACH (instruction, pass->graph->program.instructions) {
        rope_fields rope = instruction->rope;
        if (instruction->op != OP_rope || !rope.inverse || !views_equal(rope.x, rope.out))
            continue;
        Instruction *reader = next_reader(pass, instruction, rope.out);
        if (!reader || !is_beside(instruction, reader, OP_narrow_backward))
            continue;
        narrow_backward_fields own = reader->narrow_backward;
        if (own.dy.columns < rope.out.columns ||
            !views_equal(view_columns(own.dy, 0, rope.out.columns), rope.out))
            continue;
        REPLACE(reader, rope_narrow_backward, own.dy, rope.table, own.b, own.narrow, own.dnarrow, own.db,
                .ends = own.ends, .alpha = own.alpha, .rotated = rope.out.columns,
                .head_size = rope.head_size);
        graph_remove(instruction);
    }
}
