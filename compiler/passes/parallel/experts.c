// Leaves each rank of a subgroup an equal run of every mixture's experts, with their adapters.
//
// A rank routes its own tokens. Then it gathers all members' tokens and weights, runs its experts on those
// that chose them, and gets its own rows of the members' summed results. Messages hold a whole capacity, and
// the routed rows have room for the worst routing, so no size depends on the router.
#include <inttypes.h>

#include "compiler/passes/derive/parameters.h"
#include "kernels/experts.h"
#include "kernels/nf4.h"

typedef struct {
    Pass *pass;
    Graph *graph;
    int64_t members;
    const char *group;
} Divider;

// ---- Parameters. Each is made whole on every member, as on one device, and then cut.

static const Instruction *last_writer(const Divider *divider, const Parameter *parameter) {
    UseList writes = uses_writes(divider->pass->uses, parameter->value);
    const Instruction *last = writes.count ? writes.items[writes.count - 1].instruction : NULL;
    for (int part = 0; part < QUANTIZED_PARTS; part++)
        FOR_EACH (write, uses_writes(divider->pass->uses, parameter->storage.parts[part]))
            last = last ? MAX(last, write->instruction) : write->instruction;
    return last;
}

// The members divide the reading of each tensor that goes into the whole.
static void share_reading(const Divider *divider, View whole) {
    Graph *graph = divider->graph;
    FOR_EACH (write, uses_writes(&graph->uses, whole)) {
        Instruction *writer = write->instruction;
        View out = *write->view;
        if (writer->op != OP_load) {
            FOR_EACH_OPERAND (view, role, writer)
                if (role->read && write == uses_writes(&graph->uses, whole).items)
                    share_reading(divider, *view);
        } else if (!instruction_group(writer) && out.rows * out.columns % divider->members == 0) {
            load_in_slices(graph, writer, view_reshaped(out, 1), divider->members, divider->group);
        }
    }
}

// The whole lasts only while loading, and its share takes over its name.
static View replace_whole(const Divider *divider, View whole, View shape, int64_t run) {
    Graph *graph = divider->graph;
    Buffer *old = &graph->program.buffers.items[whole.buffer];
    BufferUse use = old->use;
    old->persistent = false;
    old->use = USE_SCRATCH;
    View own = graph_persistent(graph, old->dtype, use, shape);
    FOR_EACH (binding, graph->program.bindings)
        if (binding->view.buffer == whole.buffer)
            *binding = (Binding){binding->name, binding->file, own, .group = divider->group, .run = run};
    return own;
}

// A matrix is cut by its rows, and a list along its length.
static View keep_share(const Divider *divider, View whole) {
    View shape = whole.rows > 1 ? shape_fixed(whole.rows / divider->members, whole.columns)
                                : shape_fixed(1, whole.columns / divider->members);
    View own = replace_whole(divider, whole, shape, shape.rows * shape.columns);
    EMIT(divider->graph, share, .x = whole, .out = own, .group = divider->group);
    return own;
}

static bool parts_divide(const Parameter *stack, int64_t members) {
    const Quantization *how = &stack->quantization;
    int64_t rows = stack->exact.rows / members, elements = rows * stack->exact.columns;
    if (how->format == FORMAT_FP8)
        return how->block_rows && rows % how->block_rows == 0;
    return how->format == FORMAT_INT8 || how->format == FORMAT_MXFP4 ||
           elements % (NF4_BLOCK * (how->double_quant ? NF4_GROUP : 1)) == 0;
}

// Where two members' weights have a scale in common, each keeps its own dequantized.
static void dequantize_whole(Graph *graph, Parameter *stack) {
    stack->value = graph_persistent(graph, graph->compute, USE_WEIGHTS, stack->exact);
    graph_bind(graph, stack->name, "", stack->value);
    stage_parameter(graph, stack, stack->value);
    for (int part = 0; part < QUANTIZED_PARTS; part++)
        graph->program.buffers.items[stack->storage.parts[part].buffer].persistent = false;
    stack->storage = (Storage){0};
}

static void divide_frozen(const Divider *divider, Parameter *parameter) {
    Storage *storage = &parameter->storage;
    share_reading(divider, parameter->value);
    for (int part = 0; part < QUANTIZED_PARTS; part++)
        share_reading(divider, storage->parts[part]);
    graph_follow(divider->graph, last_writer(divider, parameter));
    if (storage->codes.buffer && !parts_divide(parameter, divider->members))
        dequantize_whole(divider->graph, parameter);
    if (storage->codes.buffer)
        parameter->value.rows /= divider->members;
    else
        parameter->value = keep_share(divider, parameter->value);
    for (View *part = storage->parts; part < &storage->offset; part++)
        *part = part->buffer ? keep_share(divider, *part) : *part;
    parameter->exact.rows /= divider->members;
    parameter->experts /= (int32_t)divider->members;
}

// An expert has every `experts`-th element of B, so a run of them is a run of its transpose's rows.
static void divide_b(const Divider *divider, Parameter *b, int64_t experts) {
    Graph *graph = divider->graph;
    const Instruction *writer = last_writer(divider, b);
    View whole = b->value, shape = shape_fixed(whole.rows, whole.columns / divider->members);
    int64_t each = whole.rows * whole.columns / experts;
    b->value = replace_whole(divider, whole, shape, b->run = experts / divider->members);
    if (!writer) // a new one is zeros
        return;
    View by_expert = graph_temporary_like(graph, view_reshaped(whole, experts));
    View own = graph_temporary_like(graph, view_rows(by_expert, 0, b->run));
    View fused = graph_temporary_like(graph, b->value); // which is relocated, as no reshaped view can be
    graph_follow(graph, writer);
    EMIT(graph, transpose, view_reshaped(whole, each), by_expert);
    EMIT(graph, share, .x = by_expert, .out = own, .group = divider->group);
    EMIT(graph, transpose, own, view_reshaped(fused, each));
    EMIT(graph, copy, .x = fused, .out = b->value);
}

static void divide_adapter(const Divider *divider, const LowRank *term, int64_t experts) {
    Parameter *a = graph_parameter(divider->graph, term->a), *b = graph_parameter(divider->graph, term->b);
    graph_follow(divider->graph, last_writer(divider, a));
    a->value = keep_share(divider, a->value);
    a->exact = shape_fixed(a->value.rows, a->value.columns);
    a->run = a->value.rows * a->value.columns;
    divide_b(divider, b, experts);
    b->exact = shape_fixed(b->value.rows, b->value.columns);
}

static void divide_linear(const Divider *divider, const Linear *linear) {
    const Projection *projection = linear->projections.items;
    FOR_EACH (term, linear->adapters)
        divide_adapter(divider, term, linear_experts(divider->graph, linear));
    divide_frozen(divider, graph_parameter(divider->graph, projection->weight));
    if (projection->bias)
        divide_frozen(divider, graph_parameter(divider->graph, projection->bias));
}

// ---- Rows

// Rows for `factor` times the capacity in tokens, of which about `usual` times the tokens are worked on.
static View full_rows(Graph *graph, int64_t factor, int64_t usual, int64_t columns) {
    Program *program = &graph->program;
    const char *name = usual == factor ? program_text(program, "capacity*%" PRId64, factor)
                                       : program_text(program, "room*%" PRId64 "/%" PRId64, factor, usual);
    if (program_count_named(program, name) < 0)
        LIST_PUSH(program->counts, (CountInfo){name, COUNT_TOKENS, factor, .full = true, .usual = usual});
    Count count = program_count_named(program, name);
    return (View){.count = count, .rows = program_capacity(program, count), .columns = columns};
}

static View gathered_like(const Divider *divider, View x) {
    View shape = full_rows(divider->graph, divider->members, divider->members, x.columns);
    return graph_temporary(divider->graph, graph_buffer(divider->graph, x)->dtype, shape);
}

// The zeros below a member's tokens choose no expert.
static View gather_tokens(const Divider *divider, View x) {
    Graph *graph = divider->graph;
    View outbox = graph_temporary(graph, graph_buffer(graph, x)->dtype, full_rows(graph, 1, 1, x.columns));
    View all = gathered_like(divider, x);
    EMIT(graph, pad, .x = x, .out = outbox);
    EMIT(graph, all_gather, .x = outbox, .out = all, .group = divider->group);
    return all;
}

static void scatter_results(const Divider *divider, Instruction *instruction) {
    Graph *graph = divider->graph;
    combine_fields *op = &instruction->combine;
    View out = op->out, inbox = graph_temporary_like(graph, out);
    op->out = gathered_like(divider, out);
    graph_follow(graph, instruction);
    EMIT(graph, reduce_scatter, .x = op->out, .out = inbox, .group = divider->group);
    if (op->addend.buffer)
        EMIT(graph, add, .a = inbox, .b = op->addend, .out = out);
    else
        EMIT(graph, copy, .x = inbox, .out = out);
    op->addend = (View){0};
}

// The number of this member's first expert.
static View first_expert(const Divider *divider, int64_t own) {
    Graph *graph = divider->graph;
    Site site = enter_load(graph);
    View all = graph_temporary(graph, DTYPE_F32, shape_fixed(1, divider->members));
    View first = graph_persistent(graph, DTYPE_F32, USE_WEIGHTS, shape_fixed(1, 1));
    for (int64_t member = 0; member < divider->members; member++)
        EMIT(graph, fill, .out = view_columns(all, member, 1), .value = (double)(member * own));
    EMIT(graph, share, .x = all, .out = first, .group = divider->group);
    graph_bind(graph, program_text(&graph->program, "experts.first.%" PRId64, own), "", first);
    graph->site = site;
    return first;
}

// Sorts all members' tokens by those of this member's experts that they have weights for.
static choose_experts_fields sort_again(const Divider *divider, const choose_experts_fields *sort,
                                        View weights, View first) {
    Graph *graph = divider->graph;
    int64_t own = weights.columns / divider->members, most = MIN(sort->choices.columns, own);
    choose_experts_fields op = {gather_tokens(divider, weights), .first = first};
    op.choices = graph_temporary(graph, DTYPE_I32, shape_with_columns(op.logits, most));
    op.places = graph_temporary_like(graph, op.choices);
    op.offsets = graph_temporary(graph, DTYPE_I32, shape_fixed(1, own + 1));
    op.sources = graph_temporary(graph, DTYPE_I32,
                                 full_rows(graph, divider->members * most, sort->choices.columns, 2));
    graph_emit(graph, (Instruction){.op = OP_choose_experts, .choose_experts = op});
    return op;
}

static void reroute(const Divider *divider, Instruction *instruction, const choose_experts_fields *old,
                    const choose_experts_fields *own) {
    Graph *graph = divider->graph;
    FOR_EACH_OPERAND (view, role, instruction) {
        if (view->count == old->sources.count) {
            view->buffer = view->buffer == old->sources.buffer ? own->sources.buffer : view->buffer;
            view->count = own->sources.count;
            graph->program.buffers.items[view->buffer].rows = view->rows = own->sources.rows;
        }
    }
    if (instruction->op == OP_gather_rows) {
        graph_precede(graph, instruction);
        instruction->gather_rows.table = gather_tokens(divider, instruction->gather_rows.table);
    } else if (instruction->op == OP_linear) {
        instruction->linear.offsets = own->offsets;
        divide_linear(divider, graph_linear(graph, instruction->linear.index));
    } else if (instruction->op == OP_expert_gate) {
        instruction->expert_gate.weights = own->logits;
    } else {
        instruction->combine.places = own->places;
        scatter_results(divider, instruction);
    }
}

static void divide_mixture(const Divider *divider, const Instruction *sort, View *first) {
    const Uses *uses = divider->pass->uses;
    const choose_experts_fields *old = &sort->choose_experts;
    const Instruction *gate = uses_reader_in(uses, old->sources, BLOCK_FORWARD, OP_expert_gate);
    if (!gate)
        return;
    View weights = gate->expert_gate.weights;
    graph_follow(divider->graph, uses_writes(uses, weights).items[0].instruction);
    *first = first->buffer ? *first : first_expert(divider, weights.columns / divider->members);
    const choose_experts_fields own = sort_again(divider, old, weights, *first);
    const View decisions[] = {old->sources, old->offsets, old->places};
    for (size_t i = 0; i < COUNT_OF(decisions); i++)
        FOR_EACH (read, uses_reads(uses, decisions[i]))
            reroute(divider, read->instruction, old, &own);
}

void divide_experts(Pass *pass) {
    Graph *graph = pass->graph;
    const Role *role = &pass->learning->role;
    pass->idle = role->experts <= 1;
    if (pass->idle)
        return;
    const Divider divider = {pass, graph, role->experts,
                             program_text(&graph->program, "%s", role->experts_group)};
    View firsts[MAX_EXPERTS + 1] = {0}; // by the mixture's number of experts
    FOR_EACH (instruction, graph->program.instructions) {
        if (instruction->op != OP_choose_experts)
            continue;
        int64_t experts = instruction->choose_experts.logits.columns;
        if (experts > MAX_EXPERTS || experts % divider.members) {
            pass->failed = !FAIL(pass->error,
                                 "parallel.expert is %d, which does not divide the %" PRId64 " experts of %s",
                                 role->experts, experts, instruction->module);
            return;
        }
        divide_mixture(&divider, instruction, &firsts[experts]);
    }
}
