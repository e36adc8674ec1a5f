#include "compiler/passes/expand/operands.h"

void find_casts(Expander *expander) {
    FOR_EACH (index, expander->graph->trained) {
        const Parameter *trained = graph_parameter(expander->graph, *index);
        View *span = &expander->casts[trained->region][trained->role].stored;
        if (!span->buffer)
            *span = (View){trained->value.buffer, .offset = trained->value.offset, .rows = 1};
        span->stride = span->columns = view_end(trained->value) - span->offset;
    }
}

View operand_of(Expander *expander, int32_t index) {
    Graph *graph = expander->graph;
    const Parameter *parameter = graph_parameter(graph, index);
    if (!parameter->trained)
        return emit_dense(graph, parameter);
    Cast *cast = &expander->casts[parameter->region][parameter->role];
    if (cast->block != graph->site.block || cast->reader != graph->site.region) {
        *cast = (Cast){cast->stored, graph_temporary(graph, graph->compute, cast->stored), graph->site.block,
                       graph->site.region};
        EMIT(graph, copy, .x = cast->stored, .out = cast->copy);
    }
    View operand = parameter->value;
    operand.buffer = cast->copy.buffer;
    operand.offset -= cast->stored.offset;
    return operand;
}

// As narrow_backward takes them: of consecutive projections, and one under the other.
static bool stacks_b(const Graph *graph, Terms run, const LowRank *next) {
    const Parameter *above = graph_parameter(graph, next[-1].b), *b = graph_parameter(graph, next->b);
    return run.count < MAX_NARROW_PARTS && next->projection == next[-1].projection + 1 &&
           shares_reading(above) &&
           views_equal(view_rows(above->value, above->value.rows, b->value.rows), b->value);
}

static bool goes_with(const Graph *graph, Terms run, const LowRank *next, Likeness likeness) {
    const LowRank *first = run.items;
    bool kernel_takes_it =
        run.count < MAX_DROPOUT_SITES && a_of(graph, next)->value.rows == a_of(graph, first)->value.rows;
    bool masks_agree = next->dropout == first->dropout && (next->dropout == 0 || kernel_takes_it);
    return !(likeness & ONE_EACH) && (!(likeness & SAME_SCALE) || next->scale == first->scale) &&
           (!(likeness & SAME_MASKS) || masks_agree) &&
           (!(likeness & STACKED_B) || stacks_b(graph, run, next)) &&
           (!(likeness & SAME_BUFFER) || a_of(graph, next)->trained == a_of(graph, first)->trained);
}

bool next_run(const Graph *graph, Terms all, Likeness likeness, Terms *run) {
    *run = run->items ? (Terms){run->items + run->count, .first = run->first + run->columns}
                      : (Terms){all.items, .first = all.first};
    while (all.count && run->items + run->count < all.items + all.count &&
           (!run->count || goes_with(graph, *run, run->items + run->count, likeness)))
        run->columns += a_of(graph, run->items + run->count++)->value.rows;
    return run->count > 0;
}

Terms terms_of(const Graph *graph, const Linear *linear) {
    Terms all = {linear->adapters.items, linear->adapters.count, 0, 0};
    FOR_EACH (term, all)
        all.columns += a_of(graph, term)->value.rows;
    return all;
}

void stage_a(Graph *graph, Terms terms, View out) {
    FOR_EACH_RUN (run, graph, terms, SAME_BUFFER)
        EMIT(graph, pad, .x = stacked(a_of(graph, run.items)->value, run),
             .out = view_rows(out, run.first - terms.first, run.columns));
}

View a_operand(Expander *expander, Terms run) {
    Graph *graph = expander->graph;
    Terms first = {0};
    if (next_run(graph, run, SAME_BUFFER, &first) && first.count == run.count)
        return stacked(operand_of(expander, run.items->a), run);
    View staged = graph_temporary(graph, graph->compute, stacked(a_of(graph, run.items)->value, run));
    stage_a(graph, run, staged);
    return staged;
}

const Numbers *sites_of(Graph *graph, Terms run) {
    double sites[MAX_DROPOUT_SITES];
    FOR_EACH (term, run)
        sites[term - run.items] = (double)term->site;
    return program_numbers(&graph->program, sites, (int64_t)run.count);
}
