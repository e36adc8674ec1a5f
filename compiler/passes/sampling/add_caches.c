// Whatever needs earlier tokens finds them in a cache, so only new tokens need rows. Prefilling does no more
// than fill the caches. They are persistent until size_sampling, so that `schedule` keeps what writes them.
#include "compiler/passes/sampling/cursors.h"

// Layers that read the same keys and values share their caches.
typedef struct {
    View k, v; // as the prefill block has them
    View k_cache, v_cache;
} Cached;

typedef struct {
    Pass *pass;
    LIST(Cached) cached;
} Cacher;

// It starts as zeros, since kernels may read past a sequence.
static View add_cache(Graph *graph, const Instruction *user, Dtype dtype, int64_t rows, int64_t columns) {
    View cache = graph_persistent(graph, dtype, USE_ACTIVATIONS, shape_fixed(rows, columns));
    graph_serve(graph, BLOCK_OPEN, user);
    EMIT(graph, fill, .out = cache);
    return cache;
}

static View add_filled_cache(Pass *pass, const Instruction *attention, View fresh) {
    Graph *graph = pass->graph;
    View cache = add_cache(graph, attention, graph_buffer(graph, fresh)->dtype, pass->choices->cache_rows,
                           fresh.columns);
    graph_precede(graph, attention);
    EMIT(graph, put_rows, .x = fresh, .indices = CURSOR_VIEW(graph, row), .table = cache);
    return cache;
}

// A later layer that shares this one's caches finds the keys there.
static bool is_served(const Instruction *attention, Use read) {
    const attention_fields *own = &attention->attention, *other = &read.instruction->attention;
    return read.view == &own->q || (read.instruction->op == OP_attention && read.view == &other->k &&
                                    views_equal(other->k, own->k) && views_equal(other->v, own->v));
}

// The rotation that gives attention this operand, and that nothing else needs; or NULL.
static Instruction *private_rope(const Pass *pass, const Instruction *attention, View operand) {
    Instruction *last = NULL;
    FOR_EACH (write, uses_writes(pass->uses, operand))
        last = views_overlap(*write->view, operand) ? write->instruction : last;
    if (!last || last->op != OP_rope || last->rope.inverse ||
        last->rope.head_size != attention->attention.head_size || operand.offset < last->rope.out.offset ||
        view_end(operand) > view_end(last->rope.out))
        return NULL;
    FOR_EACH (read, uses_reads(pass->uses, operand))
        if (read->instruction > last && views_overlap(*read->view, last->rope.out) &&
            !is_served(attention, *read))
            return NULL;
    return last;
}

static View unrotated(const Instruction *rope, View operand) {
    return view_columns(rope->rope.x, operand.offset - rope->rope.out.offset, operand.columns);
}

static void absorb_ropes(const Pass *pass, const Instruction *attention, decode_attention_fields *op) {
    Instruction *of_q = private_rope(pass, attention, op->q),
                *of_k = op->k.buffer ? private_rope(pass, attention, op->k) : of_q;
    if (!of_q || !of_k || !views_equal(of_q->rope.table, of_k->rope.table))
        return;
    op->table = of_q->rope.table;
    op->q = unrotated(of_q, op->q);
    op->k = op->k.buffer ? unrotated(of_k, op->k) : op->k;
    graph_remove(of_q);
    graph_remove(of_k);
}

static void cache_attention(Cacher *cacher, Instruction *prefill, Instruction *decode) {
    Pass *pass = cacher->pass;
    attention_fields *reading = &prefill->attention, old = decode->attention;
    decode_attention_fields op = {.q = old.q,
                                  .out = old.out,
                                  .head_size = old.head_size,
                                  .scale = old.scale,
                                  .window = old.window,
                                  .cap = old.cap};
    FOR_EACH (earlier, cacher->cached)
        if (views_equal(earlier->k, reading->k) && views_equal(earlier->v, reading->v)) {
            op.k_cache = earlier->k_cache;
            op.v_cache = earlier->v_cache;
        }
    if (!op.k_cache.buffer) {
        op.k = old.k;
        op.v = old.v;
        op.k_cache = add_filled_cache(pass, prefill, reading->k);
        op.v_cache = add_filled_cache(pass, prefill, reading->v);
        LIST_PUSH(cacher->cached, (Cached){reading->k, reading->v, op.k_cache, op.v_cache});
    }
    absorb_ropes(pass, decode, &op);
    reading->k = op.k_cache;
    reading->v = op.v_cache;
    graph_follow(pass->graph, decode);
    op.runs = CURSOR_VIEW(pass->graph, runs);
    op.lse = uses_reads(pass->uses, old.lse).count ? old.lse : (View){0};
    graph_replace(decode, (Instruction){.op = OP_decode_attention, .decode_attention = op});
}

// `states` has a row for each place.
static void emit_fork(Graph *graph, const Instruction *user, View states) {
    graph_serve(graph, BLOCK_FORK, user);
    View places = CURSOR_VIEW(graph, place), first = view_rows(places, 0, 1);
    View state = graph_temporary_like(graph, view_rows(states, 0, 1));
    first.count = COUNT_FIXED;
    EMIT(graph, gather_rows, .table = states, .indices = first, .out = state);
    EMIT(graph, put_rows, .x = view_repeated(state, places), .indices = places, .table = states);
}

static void use_states(Graph *graph, Instruction *user, View cache) {
    graph_follow(graph, user);
    View segments = CURSOR_VIEW(graph, state);
    if (user->block == BLOCK_PREFILL) {
        segments.count = COUNT_SEGMENTS;
        segments.rows = MIN(segments.rows, graph->program.capacity[COUNT_SEGMENTS]);
    }
    user->operands[op_operand_named(user->op, "segments")] = segments;
    user->operands[op_operand_named(user->op, "cache")] = cache;
    instruction_attributes(user)[op_attribute_named(user->op, "slot_rows")].integer = STATE_SLOT_ROWS;
}

static void cache_states(Pass *pass, Instruction *prefill, Instruction *decode) {
    Graph *graph = pass->graph;
    int64_t places = pass->choices->places;
    View x = prefill->operands[0];
    View cache =
        prefill->op == OP_convolution
            ? add_cache(graph, prefill, graph_buffer(graph, x)->dtype, places * (MAX_TAPS - 1), x.columns)
            : add_cache(graph, prefill, DTYPE_F32, places,
                        prefill->delta_rule.key_size * prefill->delta_rule.out.columns);
    use_states(graph, prefill, cache);
    use_states(graph, decode, cache);
    emit_fork(graph, prefill, view_reshaped(cache, places));
}

static bool looks_back(const Instruction *instruction) {
    return instruction->op != OP_COUNT && op_operand_named(instruction->op, "segments") >= 0;
}

void add_caches(Pass *pass) {
    Program *program = &pass->graph->program;
    Range range = program_block(program, BLOCK_PREFILL);
    Instruction *decode = program->instructions.items + program_block(program, BLOCK_DECODE).first;
    Cacher cacher = {pass, {0}};
    pass->idle = range.first == range.end;
    for (size_t i = range.first; i < range.end; i++) {
        Instruction *prefill = &program->instructions.items[i];
        if (prefill->op == OP_put_rows) // of the draw, without which `schedule` drops the head
            graph_remove(prefill);
        if (!looks_back(prefill))
            continue;
        while (!looks_back(decode))
            decode++;
        if (prefill->op == OP_attention)
            cache_attention(&cacher, prefill, decode++);
        else
            cache_states(pass, prefill, decode++);
    }
    free(cacher.cached.items);
}
