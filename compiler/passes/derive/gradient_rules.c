// Each op's gradient.
#include "compiler/passes/derive/tape.h"

// Emits an op whose field `result` is a new gradient for `value`, if that needs one.
#define DERIVE(tape, value, op, result, ...)                                                                 \
    do {                                                                                                     \
        if (needs(tape, value)) {                                                                            \
            View derived = graph_temporary_like((tape)->graph, value);                                       \
            EMIT((tape)->graph, op, .result = derived, __VA_ARGS__);                                         \
            contribute(tape, value, derived);                                                                \
        }                                                                                                    \
    } while (0)

// A place for the gradient's instruction to write a forward result again. `restore_inputs` keeps it if it
// pays.
static View again(Tape *tape, View original) {
    Graph *graph = tape->graph;
    if (!tape->fuse)
        return (View){0};
    LIST_PUSH(graph->restored, (Restored){original, graph_temporary_like(graph, original)});
    return graph->restored.items[graph->restored.count - 1].again;
}

static void linear_rule(Tape *tape, Instruction *forward, const View *g) {
    Graph *graph = tape->graph;
    linear_fields *op = &forward->linear;
    const Linear *linear = graph_linear(graph, op->index);
    bool trains = linear_trains(graph, linear);
    View dx = needs(tape, op->x) ? graph_temporary_like(graph, op->x) : (View){0};
    if (trains)
        op->narrow = linear_narrow(graph, linear, op->x);
    if (trains || dx.buffer)
        EMIT(graph, linear_backward, .dy = *g, .x = trains ? op->x : (View){0}, .narrow = op->narrow,
             .keys = op->keys, .dx = dx, .offsets = op->offsets, .index = op->index);
    contribute(tape, op->x, dx);
    contribute(tape, op->addend, *g);
}

static void matmul_rule(Tape *tape, Instruction *forward, const View *g) {
    const matmul_fields *op = &forward->matmul;
    DERIVE(tape, op->a, matmul, out, .a = *g, .b = op->b, .transpose_b = !op->transpose_b,
           .alpha = op->alpha);
    if (needs(tape, op->b)) {
        View db = graph_temporary(tape->graph, DTYPE_F32, op->b);
        EMIT(tape->graph, matmul, .a = op->transpose_b ? *g : op->a, .b = op->transpose_b ? op->a : *g,
             .out = db, .transpose_a = 1, .alpha = op->alpha);
        contribute(tape, op->b, db);
    }
    contribute(tape, op->addend, *g);
}

static void copy_rule(Tape *tape, Instruction *forward, const View *g) {
    View x = forward->copy.x;
    if (graph_buffer(tape->graph, x)->dtype == graph_buffer(tape->graph, *g)->dtype)
        contribute(tape, x, *g);
    else
        DERIVE(tape, x, copy, out, .x = *g);
}

static void add_rule(Tape *tape, Instruction *forward, const View *g) {
    contribute(tape, forward->add.a, *g);
    contribute(tape, forward->add.b, *g);
}

static void mul_rule(Tape *tape, Instruction *forward, const View *g) {
    DERIVE(tape, forward->mul.a, mul, out, .a = *g, .b = forward->mul.b);
    DERIVE(tape, forward->mul.b, mul, out, .a = *g, .b = forward->mul.a);
}

static void div_rule(Tape *tape, Instruction *forward, const View *g) {
    const div_fields *op = &forward->div;
    DERIVE(tape, op->a, div, out, .a = *g, .b = op->b);
    if (!needs(tape, op->b))
        return;
    View weighted = graph_temporary_like(tape->graph, *g), ratio = graph_temporary_like(tape->graph, *g);
    EMIT(tape->graph, mul, .a = *g, .b = op->out, .out = weighted);
    EMIT(tape->graph, div, .a = weighted, .b = op->b, .out = ratio);
    DERIVE(tape, op->b, scale, out, .x = ratio, .factor = -1);
}

static void scale_rule(Tape *tape, Instruction *forward, const View *g) {
    DERIVE(tape, forward->scale.x, scale, out, .x = *g, .factor = forward->scale.factor);
}

static void scale_rows_rule(Tape *tape, Instruction *forward, const View *g) {
    const scale_rows_fields *op = &forward->scale_rows;
    if (needs(tape, op->factors))
        tape->refusal = "its factors are trained";
    DERIVE(tape, op->x, scale_rows, out, .x = *g, .factors = op->factors);
}

static void sum_rule(Tape *tape, Instruction *forward, const View *g) {
    DERIVE(tape, forward->sum.x, copy, out, .x = view_repeated(*g, forward->sum.x));
}

static void group_sum_rule(Tape *tape, Instruction *forward, const View *g) {
    const group_sum_fields *op = &forward->group_sum;
    DERIVE(tape, op->x, group_spread, out, .x = *g, .examples = op->examples, .groups = op->groups,
           .group = op->group);
}

// Gathering tokens into their routed rows and combining those are each other's gradients.
static void gather_rows_rule(Tape *tape, Instruction *forward, const View *g) {
    const gather_rows_fields *op = &forward->gather_rows;
    const Instruction *sort = uses_writer(&tape->graph->uses, op->indices, OP_choose_experts);
    if (!graph_is_temporary(tape->graph, op->table))
        EMIT(tape->graph, add_rows, .x = *g, .indices = op->indices,
             .table = graph_gradient(tape->graph, op->table));
    else if (sort)
        DERIVE(tape, op->table, combine, out, .x = *g, .places = sort->choose_experts.places);
    else if (op->inverse.buffer)
        DERIVE(tape, op->table, gather_rows, out, .table = *g, .indices = op->inverse);
    else if (op->ascending)
        DERIVE(tape, op->table, scatter_rows, out, .x = *g, .indices = op->indices);
    else
        tape->refusal = "its indices are not declared to ascend";
}

static void scatter_rows_rule(Tape *tape, Instruction *forward, const View *g) {
    const scatter_rows_fields *op = &forward->scatter_rows;
    DERIVE(tape, op->x, gather_rows, out, .table = *g, .indices = op->indices);
}

static void combine_rule(Tape *tape, Instruction *forward, const View *g) {
    const combine_fields *op = &forward->combine;
    View sources = uses_writer(&tape->graph->uses, op->places, OP_choose_experts)->choose_experts.sources;
    DERIVE(tape, op->x, gather_rows, out, .table = *g, .indices = view_columns(sources, 0, 1));
    contribute(tape, op->addend, *g);
}

static void route_rule(Tape *tape, Instruction *forward, const View *g) {
    const route_fields *op = &forward->route;
    DERIVE(tape, op->logits, route_backward, dlogits, .logits = op->logits, .choices = op->choices,
           .factors = op->factors, .dweights = *g, .normalize = op->normalize);
}

static void expert_gate_rule(Tape *tape, Instruction *forward, const View *g) {
    const expert_gate_fields *op = &forward->expert_gate;
    View dx = graph_temporary_like(tape->graph, op->x),
         dweights = graph_temporary_like(tape->graph, op->weights);
    EMIT(tape->graph, expert_gate_backward, op->x, op->weights, op->sources, *g, dx, dweights,
         again(tape, op->out), op->function, op->limit, op->sharpness);
    contribute(tape, op->x, dx);
    contribute(tape, op->weights, dweights);
}

// Its factors are frozen, or a trained parameter itself.
static void scale_columns_rule(Tape *tape, Instruction *forward, const View *g) {
    const scale_columns_fields *op = &forward->scale_columns;
    if (needs(tape, op->factors))
        EMIT(tape->graph, sum_columns, .x = op->x, .weights = *g, .divisors = op->divisors,
             .total = graph_gradient(tape->graph, op->factors));
    DERIVE(tape, op->x, scale_columns, out, .x = *g, .factors = op->factors, .divisors = op->divisors);
}

// The slope is written over the logits, and so keeps the zeros that pad them.
static void write_slope(Tape *tape, View logits, View *slope, const View *g) {
    View padded = graph_whole(tape->graph, logits);
    *slope = logits;
    if (uses_reads(&tape->graph->uses, padded).count > 1)
        tape->refusal = "something else reads its logits";
    DERIVE(tape, padded, scale_rows, out, .x = padded, .factors = *g);
}

static void logprob_rule(Tape *tape, Instruction *forward, const View *g) {
    write_slope(tape, forward->logprob.logits, &forward->logprob.slope, g);
}

static void divergence_rule(Tape *tape, Instruction *forward, const View *g) {
    if (needs(tape, forward->divergence.reference))
        tape->refusal = "its reference is trained";
    write_slope(tape, forward->divergence.logits, &forward->divergence.slope, g);
}

static void activation_rule(Tape *tape, Instruction *forward, const View *g) {
    const activation_fields *op = &forward->activation;
    DERIVE(tape, op->x, activation_backward, dx, .x = op->x, .dy = *g, .out = again(tape, op->out),
           .function = op->function);
}

static void gated_rule(Tape *tape, Instruction *forward, const View *g) {
    const gated_fields *op = &forward->gated;
    View dgate = graph_temporary_like(tape->graph, op->gate), dup = graph_temporary_like(tape->graph, op->up);
    EMIT(tape->graph, gated_backward, .gate = op->gate, .up = op->up, .dy = *g, .dgate = dgate, .dup = dup,
         .out = again(tape, op->out), .function = op->function);
    contribute(tape, op->gate, dgate);
    contribute(tape, op->up, dup);
}

static void curve_rule(Tape *tape, Instruction *forward, const View *g) {
    const curve_fields *op = &forward->curve;
    if (op->derivative) // only steps are taken so, and they are flat
        return;
    View slope = graph_temporary_like(tape->graph, op->x);
    EMIT(tape->graph, curve, .x = op->x, .out = slope, .function = op->function, .derivative = 1);
    DERIVE(tape, op->x, mul, out, .a = *g, .b = slope);
}

static void dropout_rule(Tape *tape, Instruction *forward, const View *g) {
    const dropout_fields *op = &forward->dropout;
    DERIVE(tape, op->x, dropout, out, .x = *g, .keys = op->keys, .rate = op->rate, .site = op->site);
}

static void rmsnorm_rule(Tape *tape, Instruction *forward, const View *g) {
    const rmsnorm_fields *op = &forward->rmsnorm;
    DERIVE(tape, op->x, rmsnorm_backward, dx, .x = op->x, .weight = op->weight, .dy = *g,
           .out = again(tape, op->out), .shift = op->shift, .eps = op->eps, .centered = op->centered,
           .plus_one = op->plus_one);
}

static void rope_rule(Tape *tape, Instruction *forward, const View *g) {
    const rope_fields *op = &forward->rope;
    DERIVE(tape, op->x, rope, out, .x = *g, .table = op->table, .head_size = op->head_size,
           .inverse = !op->inverse);
}

// A sink is one more key, whose value is zeros. So attention's gradient holds for the pair, given their
// results.
static void add_sinks_rule(Tape *tape, Instruction *forward, const View *g) {
    contribute(tape, forward->add_sinks.x, *g);
}

static void attention_rule(Tape *tape, Instruction *forward, const View *g) {
    Graph *graph = tape->graph;
    const attention_fields *op = &forward->attention;
    const Instruction *sinks = uses_reader_in(&graph->uses, op->lse, BLOCK_FORWARD, OP_add_sinks);
    View out = sinks ? sinks->add_sinks.out : op->out, lse = sinks ? sinks->add_sinks.total_lse : op->lse;
    View dq = graph_temporary_like(graph, op->q), dk = graph_temporary_like(graph, op->k);
    View dv = graph_temporary_like(graph, op->v);
    EMIT(graph, attention_backward, .q = op->q, .k = op->k, .v = op->v, .segments = op->segments, .out = out,
         .lse = lse, .dout = *g, .dq = dq, .dk = dk, .dv = dv, .head_size = op->head_size, .scale = op->scale,
         .window = op->window, .cap = op->cap, .keys = op->keys, .rate = op->rate, .site = op->site);
    contribute(tape, op->q, dq);
    contribute(tape, op->k, dk);
    contribute(tape, op->v, dv);
}

// Either part may be unused.
static void split_heads_rule(Tape *tape, Instruction *forward, const View *g) {
    const split_heads_fields *op = &forward->split_heads;
    View first = g[0].buffer ? g[0] : emit_gradient(tape, op->first);
    View second = g[1].buffer ? g[1] : emit_gradient(tape, op->second);
    DERIVE(tape, op->x, join_heads, out, .first = first, .second = second, .head_size = op->head_size);
}

static void convolution_rule(Tape *tape, Instruction *forward, const View *g) {
    const convolution_fields *op = &forward->convolution;
    DERIVE(tape, op->x, convolution_backward, dx, .x = op->x, .weight = op->weight, .segments = op->segments,
           .dy = *g, .silu = op->silu);
}

static void delta_rule_rule(Tape *tape, Instruction *forward, const View *g) {
    Graph *graph = tape->graph;
    const delta_rule_fields *op = &forward->delta_rule;
    View dqkv = graph_temporary_like(graph, op->qkv), da = graph_temporary_like(graph, op->a);
    View db = graph_temporary_like(graph, op->b);
    EMIT(graph, delta_rule_backward, .qkv = op->qkv, .a = op->a, .b = op->b, .log_rates = op->log_rates,
         .biases = op->biases, .segments = op->segments, .dout = *g, .dqkv = dqkv, .da = da, .db = db,
         .key_size = op->key_size, .scale = op->scale, .eps = op->eps);
    contribute(tape, op->qkv, dqkv);
    contribute(tape, op->a, da);
    contribute(tape, op->b, db);
}

static void deal_columns_rule(Tape *tape, Instruction *forward, const View *g) {
    const deal_columns_fields *op = &forward->deal_columns;
    DERIVE(tape, op->x, collect_columns, out, .x = *g, .blocks = op->blocks);
}

static void collect_columns_rule(Tape *tape, Instruction *forward, const View *g) {
    const collect_columns_fields *op = &forward->collect_columns;
    DERIVE(tape, op->x, deal_columns, out, .x = *g, .blocks = op->blocks);
}

// The copy leaves fusion free to give the gradient gaps between its rows.
static void all_gather_rule(Tape *tape, Instruction *forward, const View *g) {
    const all_gather_fields *op = &forward->all_gather;
    View inbox = graph_temporary_like(tape->graph, op->x);
    EMIT(tape->graph, reduce_scatter, .x = *g, .out = inbox, .group = op->group);
    DERIVE(tape, op->x, copy, out, .x = inbox);
}

static void all_sum_rule(Tape *tape, Instruction *forward, const View *g) {
    DERIVE(tape, forward->all_sum.x, all_sum, out, .x = *g, .group = forward->all_sum.group);
}

static void all_to_all_rule(Tape *tape, Instruction *forward, const View *g) {
    DERIVE(tape, forward->all_to_all.x, all_to_all, out, .x = *g, .group = forward->all_to_all.group);
}

static void reduce_scatter_rule(Tape *tape, Instruction *forward, const View *g) {
    const reduce_scatter_fields *op = &forward->reduce_scatter;
    View outbox = graph_temporary_like(tape->graph, op->out);
    EMIT(tape->graph, copy, .x = *g, .out = outbox);
    DERIVE(tape, op->x, all_gather, out, .x = outbox, .group = op->group);
}

static void pad_rule(Tape *tape, Instruction *forward, const View *g) {
    const pad_fields *op = &forward->pad;
    View inside = view_columns(view_rows(*g, op->row, op->x.rows), op->column, op->x.columns);
    inside.count = op->x.count;
    DERIVE(tape, op->x, copy, out, .x = inside);
}

#define RULE(name, outputs) [OP_##name] = {name##_rule, outputs}

const Rule RULES[OP_COUNT] = {
    RULE(linear, 1),        RULE(matmul, 1),
    RULE(copy, 1),          RULE(add, 1),
    RULE(mul, 1),           RULE(div, 1),
    RULE(scale, 1),         RULE(sum, 1),
    RULE(group_sum, 1),     RULE(gather_rows, 1),
    RULE(scale_columns, 1), RULE(logprob, 1),
    RULE(activation, 1),    RULE(gated, 1),
    RULE(curve, 1),         RULE(dropout, 1),
    RULE(rmsnorm, 1),       RULE(rope, 1),
    RULE(attention, 1),     RULE(split_heads, 2),
    RULE(scale_rows, 1),    RULE(convolution, 1),
    RULE(delta_rule, 1),    RULE(add_sinks, 1),
    RULE(route, 1),         RULE(expert_gate, 1),
    RULE(combine, 1),       RULE(scatter_rows, 1),
    RULE(deal_columns, 1),  RULE(collect_columns, 1),
    RULE(all_gather, 1),    RULE(all_sum, 1),
    RULE(all_to_all, 1),    RULE(reduce_scatter, 1),
    RULE(pad, 1),           RULE(divergence, 1),
};
