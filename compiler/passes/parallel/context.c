// Lets each rank of a context take a part of the tokens. What works by rows needs no change. An op that looks
// along the tokens gets the rows that it needs from the other ranks, and a sum over rows is completed among
// them. docs/internals/context.md explains the scheme.
#include "compiler/passes/passes.h"

typedef struct {
    Graph *graph;
    int32_t parts;
    const char *group;
    bool *partial; // by buffer: the true value is the sum of every rank's
    View *twins;   // by buffer: that sum, once it is made; or a convolution's result, still divided by heads
} Context;

static bool is_divided(const Graph *graph, View view) {
    Count base = program_count(&graph->program, view.count).base;
    return base == COUNT_TOKENS || base == COUNT_TARGETS;
}

// ---- The rows of all ranks

// Of the model's type, with a row for each token of the whole micro-batch.
static View whole_like(const Context *context, View model, int64_t columns) {
    Graph *graph = context->graph;
    View shape = {.count = feed_row_order(&graph->program).count, .columns = columns};
    shape.rows = program_capacity(&graph->program, shape.count);
    return graph_temporary(graph, graph_buffer(graph, model)->dtype, shape);
}

typedef enum { BY_POSITION, BY_RANK } Order; // the columns of RowOrder

static View reorder(const Context *context, View x, Order wanted) {
    Graph *graph = context->graph;
    View order = graph_input(graph, feed_row_order(&graph->program)), out = graph_temporary_like(graph, x);
    EMIT(graph, gather_rows, .table = x, .indices = view_columns(order, wanted, 1), .out = out,
         .inverse = view_columns(order, !wanted, 1));
    return out;
}

// Replaces each value with that of all tokens. They travel side by side.
static void gather_whole(const Context *context, View *const *values, size_t count) {
    Graph *graph = context->graph;
    int64_t width = values[0]->columns;
    View outbox = graph_temporary_like(graph, shape_with_columns(*values[0], (int64_t)count * width));
    View inbox = whole_like(context, outbox, outbox.columns);
    for (size_t i = 0; i < count; i++)
        EMIT(graph, copy, .x = *values[i], .out = view_columns(outbox, (int64_t)i * width, width));
    EMIT(graph, all_gather, .x = outbox, .out = inbox, .group = context->group);
    View whole = reorder(context, inbox, BY_POSITION);
    for (size_t i = 0; i < count; i++)
        *values[i] = view_columns(whole, (int64_t)i * width, width);
}

static void divide_attention(Context *context, Instruction *instruction) {
    attention_fields *op = &instruction->attention;
    gather_whole(context, (View *[]){&op->k, &op->v}, 2);
    op->segments = graph_input(context->graph, feed_own_segments(&context->graph->program));
}

// Indices that are not divided count the rows of the whole.
static void divide_gather_rows(Context *context, Instruction *instruction) {
    gather_rows_fields *op = &instruction->gather_rows;
    if (!is_divided(context->graph, op->indices))
        gather_whole(context, (View *[]){&op->table}, 1);
}

// ---- Recurrences, for which a rank takes some heads of all tokens

enum { MOST_SECTIONS = 3 };

// A value's columns are sections, each of which has an equal share for every head.
typedef struct {
    int64_t heads, sections[MOST_SECTIONS];
} Heads;

// Where the ranks do not divide the heads, the last ones get heads of zeros.
static int64_t own_columns(const Context *context, Heads heads, int64_t columns) {
    return divide_up(heads.heads, context->parts) * (columns / heads.heads);
}

static int64_t own_width(const Context *context, Heads heads) {
    return own_columns(context, heads, heads.sections[0] + heads.sections[1] + heads.sections[2]);
}

static View exchange(const Context *context, View outbox) {
    View inbox = graph_temporary_like(context->graph, outbox);
    EMIT(context->graph, all_to_all, .x = outbox, .out = inbox, .group = context->group);
    return inbox;
}

// Each section of `value` is dealt into its columns of `blocks`, or collected from them.
static void move_sections(const Context *context, Op op, View value, View blocks, Heads heads) {
    value.columns = blocks.columns = 0;
    for (int i = 0; i < MOST_SECTIONS && heads.sections[i]; i++) {
        value = view_columns(value, value.columns, heads.sections[i]);
        blocks = view_columns(blocks, blocks.columns, own_columns(context, heads, heads.sections[i]));
        if (op == OP_deal_columns)
            EMIT(context->graph, deal_columns, .x = value, .out = blocks, .blocks = context->parts);
        else
            EMIT(context->graph, collect_columns, .x = blocks, .out = value, .blocks = context->parts);
    }
}

static View to_heads(const Context *context, View x, Heads heads) {
    View outbox = whole_like(context, x, own_width(context, heads));
    move_sections(context, OP_deal_columns, x, outbox, heads);
    return reorder(context, exchange(context, outbox), BY_POSITION);
}

// `out` becomes the result for the rank's heads, from which what follows writes the one for its tokens.
static void from_heads(const Context *context, const Instruction *instruction, View *out, Heads heads) {
    View own = whole_like(context, *out, own_width(context, heads));
    graph_follow(context->graph, instruction);
    move_sections(context, OP_collect_columns, *out, exchange(context, reorder(context, own, BY_RANK)),
                  heads);
    *out = own;
}

// The rank's heads of a frozen tensor, which has `each` elements for each of their columns, as one row.
static View keep_heads(const Context *context, View tensor, Heads heads, int64_t each) {
    Graph *graph = context->graph;
    Site site = graph->site;
    Dtype dtype = graph_buffer(graph, tensor)->dtype;
    for (int i = 0; i < MOST_SECTIONS; i++)
        heads.sections[i] *= each;
    View blocks = graph_temporary(graph, dtype, shape_fixed(context->parts, own_width(context, heads)));
    View own = graph_persistent(graph, dtype, USE_WEIGHTS, shape_fixed(1, blocks.columns));
    graph->site = (Site){BLOCK_LOAD, site.region, site.module, AT_END};
    move_sections(context, OP_deal_columns, view_reshaped(tensor, 1), blocks, heads);
    EMIT(graph, share, .x = blocks, .out = own, .group = context->group);
    graph->site = site;
    return own;
}

static Heads heads_of_delta_rule(const delta_rule_fields *op) {
    int64_t keys = (op->qkv.columns - op->out.columns) / 2;
    return (Heads){keys / op->key_size, {keys, keys, op->out.columns}};
}

// Its columns are independent, so it divides them as a recurrence that reads it will.
static void divide_convolution(Context *context, Instruction *instruction) {
    convolution_fields *op = &instruction->convolution;
    const Instruction *reader = uses_reader(&context->graph->uses, op->out, OP_delta_rule);
    int64_t columns = op->x.columns, taps = op->weight.columns;
    View *twin =
        reader && views_equal(reader->delta_rule.qkv, op->out) ? &context->twins[op->out.buffer] : NULL;
    Heads heads = twin
                      ? heads_of_delta_rule(&reader->delta_rule)
                      : (Heads){columns % MATMUL_ALIGNMENT ? columns : columns / MATMUL_ALIGNMENT, {columns}};
    op->x = to_heads(context, op->x, heads);
    op->weight = view_reshaped(keep_heads(context, op->weight, heads, taps), op->x.columns);
    from_heads(context, instruction, &op->out, heads);
    if (twin)
        *twin = op->out;
}

static void divide_delta_rule(Context *context, Instruction *instruction) {
    delta_rule_fields *op = &instruction->delta_rule;
    Heads heads = heads_of_delta_rule(op), gates = {heads.heads, {op->a.columns}};
    View twin = context->twins[op->qkv.buffer];
    op->qkv = twin.buffer ? twin : to_heads(context, op->qkv, heads);
    op->a = to_heads(context, op->a, gates);
    op->b = to_heads(context, op->b, gates);
    op->log_rates = keep_heads(context, op->log_rates, gates, 1);
    op->biases = keep_heads(context, op->biases, gates, 1);
    from_heads(context, instruction, &op->out, (Heads){heads.heads, {op->out.columns}});
}

// ---- Values without divided rows. Every rank has all of one, or else it is partial.

static void complete(Context *context, View *value) {
    Graph *graph = context->graph;
    View *sum = &context->twins[value->buffer], part = graph_whole(graph, *value);
    if (!sum->buffer) {
        *sum = graph_temporary_like(graph, part);
        EMIT(graph, all_sum, .x = part, .out = *sum, .group = context->group);
    }
    value->buffer = sum->buffer;
}

// For a value that is about to be summed over all ranks. A factor of 1 or 0 is exact, as a reference must be.
static View counted_once(const Context *context, View value) {
    Graph *graph = context->graph;
    View leads = view_repeated(graph_feed(graph, FEED_LEADS), value),
         out = graph_temporary_like(graph, value);
    EMIT(graph, scale_rows, .x = value, .factors = leads, .out = out);
    return out;
}

static void add_to_metric(Context *context, add_fields *op) {
    Graph *graph = context->graph;
    bool is_loss = views_equal(op->b, graph->loss);
    op->b = context->partial[op->b.buffer] ? op->b : counted_once(context, op->b);
    graph->loss = is_loss ? op->b : graph->loss;
}

static bool is_stand_in(const Graph *graph, const Instruction *instruction) {
    return instruction->op == OP_copy && (views_find(&graph->references, instruction->copy.out) ||
                                          views_find(&graph->step_sums, instruction->copy.out));
}

// ---- The pass

static void (*const DIVIDERS[OP_COUNT])(Context *, Instruction *) = {
    [OP_attention] = divide_attention,
    [OP_gather_rows] = divide_gather_rows,
    [OP_convolution] = divide_convolution,
    [OP_delta_rule] = divide_delta_rule,
};

static bool divide(Context *context, Instruction *instruction, Error *error) {
    Graph *graph = context->graph;
    graph_precede(graph, instruction);
    if (instruction->op == OP_add && !graph_is_temporary(graph, instruction->add.out)) {
        add_to_metric(context, &instruction->add);
        return true;
    }
    bool reads_rows = false;
    FOR_EACH_OPERAND (view, role, instruction) {
        reads_rows |= role->read && is_divided(graph, *view);
        if (role->read && context->partial[view->buffer])
            complete(context, view);
    }
    if (is_stand_in(graph, instruction))
        instruction->copy.x = counted_once(context, instruction->copy.x);
    else if (reads_rows && DIVIDERS[instruction->op])
        DIVIDERS[instruction->op](context, instruction);
    else if (op_operand_named(instruction->op, "segments") >= 0)
        return FAIL(error, "parallel.context cannot divide the tokens of %s", OPS[instruction->op].name);
    else if (reads_rows) // whole numbers, such as the offsets of experts, describe the rank's own rows
        FOR_EACH_OPERAND (view, role, instruction)
            context->partial[view->buffer] |= role->written && !is_divided(graph, *view) &&
                                              dtype_is_float(graph_buffer(graph, *view)->dtype);
    return true;
}

void divide_tokens(Pass *pass) {
    Graph *graph = pass->graph;
    Program *program = &graph->program;
    const Role *role = &pass->learning->role;
    pass->idle = role->contexts <= 1;
    if (pass->idle)
        return;
    LIST_PUSH(program->counts, count_whole_tokens(role->contexts));
    LIST_PUSH(program->counts, COUNT_OWN_SEGMENTS);
    Context context = {graph, role->contexts, program_text(program, "%s", role->contexts_group),
                       allocate(program->buffers.count, sizeof(bool)),
                       allocate(program->buffers.count, sizeof(View))};
    Range forward = program_block(program, BLOCK_FORWARD);
    for (size_t i = forward.first; i < forward.end && !pass->failed; i++)
        pass->failed = !divide(&context, &program->instructions.items[i], pass->error);
    FREE_ALL(context.partial, context.twins);
}
