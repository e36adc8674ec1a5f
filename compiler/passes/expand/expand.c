// Turns `linear` and `linear_backward` into kernels. Fused, a layer's adapters share one narrow matmul for
// each scale, draw their own dropout masks, and fold into the matmul with the weights (block.h). Unfused,
// each adapter is spelled out.
#include "compiler/passes/expand/block.h"
#include "compiler/passes/expand/grouped.h"

static View as_type(Graph *graph, View x, Dtype dtype) {
    if (graph_buffer(graph, x)->dtype == dtype)
        return x;
    View converted = graph_temporary(graph, dtype, x);
    EMIT(graph, copy, .x = x, .out = converted);
    return converted;
}

// ---- Forward

static View emit_dropped(Graph *graph, View x, View keys, const LowRank *term, View addend) {
    View out = graph_temporary_like(graph, x);
    EMIT(graph, dropout, .x = x, .keys = keys, .out = out, .addend = addend, .rate = term->dropout,
         .site = term->site);
    return out;
}

static void emit_narrow(Expander *expander, const linear_fields *op, Terms run, View out) {
    Graph *graph = expander->graph;
    const LowRank *term = run.items;
    bool drops = op->keys.buffer && term->dropout > 0;
    View a = a_operand(expander, run);
    if (drops && expander->fuse) {
        EMIT(graph, dropout_matmul, op->x, op->keys, a, out, .rate = term->dropout,
             .sites = sites_of(graph, run), .alpha = term->scale);
    } else {
        View x = drops ? emit_dropped(graph, op->x, op->keys, term, (View){0}) : op->x;
        EMIT(graph, matmul, .a = x, .b = a, .out = out, .transpose_b = 1, .alpha = term->scale);
    }
}

static void expand_forward(Expander *expander, linear_fields op) {
    Graph *graph = expander->graph;
    const Linear *linear = graph_linear(graph, op.index);
    const Projection *first = linear->projections.items;
    Terms all = terms_of(graph, linear), none = {0};
    bool folds = expander->fuse && first->weight;
    bool routes = uses_reader_in(&graph->uses, op.out, graph->site.block, OP_choose_experts);
    View narrow = op.narrow.buffer ? op.narrow : linear_narrow(graph, linear, op.x), y = op.addend;
    FOR_EACH_RUN (run, graph, all,
                  !expander->fuse  ? ONE_EACH
                  : op.keys.buffer ? SAME_SCALE | SAME_MASKS
                                   : SAME_SCALE)
        emit_narrow(expander, &op, run, columns_of(narrow, run));
    if (first->bias) {
        View biases = view_columns(graph_parameter(graph, first->bias)->value, 0, op.out.columns);
        y = graph_sum(graph, y,
                      view_repeated(as_type(graph, biases, graph_buffer(graph, op.out)->dtype), op.out));
    }
    if (first->weight)
        y = emit_block_matmul(
            expander, (BlockMatmul){op.index, .wide = op.x, .folded = folds ? all : none, y, op.out, routes},
            narrow);
    FOR_EACH_RUN (one, graph, folds ? none : all, ONE_EACH) {
        View b = operand_of(expander, one.items->b), sum = graph_temporary_like(graph, op.out);
        EMIT(graph, matmul, columns_of(narrow, one), b, y, sum, .transpose_b = 1, .alpha = 1);
        y = sum;
    }
    graph_relocate(graph, y, op.out);
}

// ---- Backward

static void add_to_gradient(Graph *graph, View trained, View left, View right) {
    View total = graph_gradient(graph, trained);
    EMIT(graph, matmul, left, right, total, total, .transpose_a = 1, .alpha = 1);
}

static void emit_through_b(Expander *expander, const linear_backward_fields *op, Terms run, View du) {
    Graph *graph = expander->graph;
    const Projection *first = &graph_linear(graph, op->index)->projections.items[run.items->projection];
    const Parameter *b = graph_parameter(graph, run.items->b);
    double ends[MAX_NARROW_PARTS];
    int64_t outputs = 0;
    for (size_t i = 0; i < run.count; i++)
        ends[i] = (double)(outputs += first[i].outputs);
    graph->site.module = first->module;
    View dy = view_columns(op->dy, first->first, outputs), narrow = columns_of(op->narrow, run),
         operand = view_rows(operand_of(expander, run.items->b), 0, outputs);
    if (expander->fuse && shares_reading(b)) {
        EMIT(graph, narrow_backward, dy, operand, narrow, du,
             graph_gradient(graph, view_rows(b->value, 0, outputs)),
             .ends = program_numbers(&graph->program, ends, (int64_t)run.count), .alpha = run.items->scale);
        return;
    }
    EMIT(graph, matmul, .a = dy, .b = operand, .out = du, .alpha = run.items->scale);
    if (b->trained)
        add_to_gradient(graph, b->value, dy, narrow);
}

// The gradient of `narrow`, scaled, and of the trained B's.
static View emit_narrow_gradient(Expander *expander, const linear_backward_fields *op, Terms all) {
    Graph *graph = expander->graph;
    const Linear *linear = graph_linear(graph, op->index);
    View du = linear_narrow(graph, linear, op->dy);
    FOR_EACH_RUN (run, graph, all, expander->fuse ? SAME_SCALE | STACKED_B : ONE_EACH)
        emit_through_b(expander, op, run, columns_of(du, run));
    graph->site.module = linear->projections.items->module;
    return du;
}

// Adds to `sum` what reaches x through adapters that are not folded.
static View emit_through_a(Expander *expander, const linear_backward_fields *op, Terms run, View du,
                           View sum) {
    Graph *graph = expander->graph;
    const LowRank *term = run.items;
    View a = a_operand(expander, run), dx = graph_temporary_like(graph, op->dx);
    if (term->dropout > 0 && expander->fuse) {
        EMIT(graph, dropout_matmul_dx, du, op->keys, a, dx, .rate = term->dropout,
             .sites = sites_of(graph, run));
        return graph_sum(graph, sum, dx);
    }
    EMIT(graph, matmul, du, a, term->dropout > 0 ? (View){0} : sum, dx, .alpha = 1);
    return term->dropout > 0 ? emit_dropped(graph, dx, op->keys, term, sum) : dx;
}

static void emit_input_gradient(Expander *expander, const linear_backward_fields *op, Terms all, View du) {
    Graph *graph = expander->graph;
    bool has_weights = graph_linear(graph, op->index)->projections.items->weight;
    Terms folded = {0};
    View sum = op->addend;
    FOR_EACH_RUN (run, graph, all, expander->fuse ? SAME_MASKS : ONE_EACH)
        if (expander->fuse && has_weights && run.items->dropout == 0) // join_linears puts those first
            folded = run;
        else
            sum = emit_through_a(expander, op, run, columns_of(du, run), sum);
    if (has_weights)
        sum = emit_block_matmul(expander,
                                (BlockMatmul){op->index, true, op->dy, .folded = folded, sum, op->dx}, du);
    graph_relocate(graph, sum, op->dx);
}

static void emit_a_gradient(Expander *expander, const linear_backward_fields *op, Terms run, View du) {
    Graph *graph = expander->graph;
    const LowRank *term = run.items;
    View a = stacked(a_of(graph, term)->value, run);
    if (term->dropout > 0 && expander->fuse)
        EMIT(graph, dropout_matmul_dw, op->x, op->keys, du, graph_gradient(graph, a), .rate = term->dropout,
             .sites = sites_of(graph, run));
    else
        add_to_gradient(graph, a, du,
                        term->dropout > 0 ? emit_dropped(graph, op->x, op->keys, term, (View){0}) : op->x);
}

// What reads x comes last, since the gradient of x's writer may write it again.
static void expand_backward(Expander *expander, linear_backward_fields op) {
    Graph *graph = expander->graph;
    const Linear *linear = graph_linear(graph, op.index);
    Terms all = terms_of(graph, linear);
    op.dy = as_type(graph, op.dy, graph->compute); // that of an fp32 result
    View du = emit_narrow_gradient(expander, &op, all);
    if (op.dx.buffer)
        emit_input_gradient(expander, &op, all, du);
    FOR_EACH_RUN (run, graph, all, expander->fuse ? SAME_MASKS | SAME_BUFFER : ONE_EACH)
        if (a_of(graph, run.items)->trained)
            emit_a_gradient(expander, &op, run, columns_of(du, run));
    FOR_EACH (projection, linear->projections) {
        const Parameter *weight = graph_parameter(graph, projection->weight);
        if (weight->trained)
            add_to_gradient(graph, weight->value, view_columns(op.dy, projection->first, projection->outputs),
                            op.x);
    }
}

void expand(Pass *pass) {
    Graph *graph = pass->graph;
    Expander expander = {graph, pass->learning->fuse, pass->learning->fp8,
                         allocate(graph->regions.count, sizeof *expander.casts), fp8_begin(graph)};
    find_casts(&expander);
    FOR_EACH (instruction, graph->program.instructions) {
        if (!op_is(instruction->op, GRAPH_ONLY))
            continue;
        graph_follow(graph, instruction);
        if (instruction->operands[op_operand_named(instruction->op, "offsets")].buffer)
            expand_grouped(&expander, instruction);
        else if (instruction->op == OP_linear)
            expand_forward(&expander, instruction->linear);
        else
            expand_backward(&expander, instruction->linear_backward);
        graph_remove(instruction);
    }
    FREE_ALL(expander.casts, expander.scales.largest, expander.scales.loaded_at);
}
