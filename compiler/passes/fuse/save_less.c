// Passes that settle what the forward pass leaves for the backward pass.
#include "compiler/passes/passes.h"

// Nothing waits for a parameter's gradient, so it can read the value from a later instruction. It does not
// wait across attention, which would keep its other operand whole and alive.
static bool can_wait_for(const Graph *graph, const Instruction *reader, const Instruction *writer) {
    FOR_EACH_OPERAND (view, role, reader)
        if (role->written && graph_is_temporary(graph, *view))
            return false;
    for (const Instruction *between = reader; between < writer; between++)
        if (!works_by_rows(between) && !op_is(between->op, ROUTED))
            return false;
    return reader->region == writer->region;
}

static bool restore(Pass *pass, Restored value, const Instruction *writer) {
    UseList reads = uses_reads(pass->uses, value.original);
    bool wanted = false;
    FOR_EACH (read, reads) {
        if (read->instruction->block != BLOCK_BACKWARD || !views_overlap(*read->view, value.original))
            continue;
        if (!views_equal(*read->view, value.original) ||
            !can_wait_for(pass->graph, read->instruction, writer))
            return false;
        wanted = true;
    }
    FOR_EACH (read, reads)
        if (read->instruction->block == BLOCK_BACKWARD && views_equal(*read->view, value.original))
            *read->view = value.again;
    return wanted;
}

// An adapter's input that came from a norm or an activation is not saved: their gradients have all they need
// to write it again, for the price of one store.
void restore_inputs(Pass *pass) {
    Graph *graph = pass->graph;
    size_t kept = 0;
    FOR_EACH (value, graph->restored) {
        UseList writes = uses_writes(pass->uses, value->again);
        if (writes.count && restore(pass, *value, writes.items[0].instruction))
            graph->restored.items[kept++] = *value;
        else if (writes.count)
            *writes.items[0].view = (View){0};
    }
    graph->restored.count = kept;
}

// Where the planner found memory to spare, the input is saved after all, and that store is spared.
void keep_inputs(Pass *pass) {
    pass->idle = !pass->choices->keeping_inputs.count;
    FOR_EACH (value, pass->graph->restored) {
        Use write = uses_writes(pass->uses, value->again).items[0];
        if (!indices_hold(&pass->choices->keeping_inputs, write.instruction->layer))
            continue;
        FOR_EACH (read, uses_reads(pass->uses, value->again))
            *read->view = view_rows(value->original, 0, read->view->rows);
        *write.view = (View){0};
    }
}

// The columns of the buffer that the backward pass reads, or an absent view.
static View columns_read_backward(const Pass *pass, View value) {
    View span = {0};
    FOR_EACH (read, uses_reads(pass->uses, value)) {
        View part = *read->view;
        if (read->instruction->block != BLOCK_BACKWARD)
            continue;
        if (part.rows != graph_buffer(pass->graph, part)->rows || !part.stride)
            return (View){0};
        int64_t first = span.buffer ? MIN(span.offset, part.offset) : part.offset;
        int64_t end = MAX(span.offset + span.columns, part.offset + part.columns);
        span = view_columns(part, first - part.offset, end - first);
    }
    return span;
}

static void narrow(Pass *pass, const Instruction *last_writer, View value) {
    Graph *graph = pass->graph;
    View span = columns_read_backward(pass, value);
    if (!span.buffer || 2 * span.columns > span.stride || !dtype_is_float(graph_buffer(graph, span)->dtype))
        return;
    View kept = graph_temporary_like(graph, span);
    graph_follow(graph, last_writer);
    EMIT(graph, copy, .x = span, .out = kept);
    FOR_EACH (read, uses_reads(pass->uses, value))
        if (read->instruction->block == BLOCK_BACKWARD)
            *read->view = view_columns(kept, read->view->offset - span.offset, read->view->columns);
}

// A few columns must not keep a wide buffer alive, so they are copied out.
void narrow_saved(Pass *pass) {
    for (size_t buffer = 1; buffer < pass->uses->buffer_count; buffer++) {
        UseList writes = pass->uses->writes[buffer];
        const Use *last = writes.count ? &writes.items[writes.count - 1] : NULL;
        if (last && last->instruction->block == BLOCK_FORWARD && graph_is_temporary(pass->graph, *last->view))
            narrow(pass, last->instruction, *last->view);
    }
}
