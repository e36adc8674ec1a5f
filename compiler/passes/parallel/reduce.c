// The sums that make many ranks take one step: of gradients over replicas, and of metrics over all.
#include <string.h>

#include "compiler/passes/overlap.h"
#include "runtime/format/layout.h"

enum { LEAST_BUCKET_BYTES = 1 << 20 };

static void emit_sum(Graph *graph, int32_t block, int64_t after, View x, const char *group) {
    graph_enter(graph, block, after);
    EMIT(graph, all_reduce, .x = x, .group = program_text(&graph->program, "%s", group));
}

// `last` means nothing in the update block, until overlap_reductions moves these into the loop. An expert has
// met the tokens of all who divide the experts with it.
static void reduce_gradients(Graph *graph, const Role *role) {
    graph_enter(graph, BLOCK_UPDATE, AT_START);
    FOR_EACH (index, graph->trained) {
        const Parameter *trained = graph_parameter(graph, *index);
        const char *group = trained->run ? role->expert_replicas_group : role->replicas_group;
        if (group)
            EMIT(graph, all_reduce, .x = graph_gradient(graph, trained->value),
                 .group = program_text(&graph->program, "%s", group), .last = 1);
    }
}

// Each example's row is written by one replica, and is zero on the others.
static void reduce_references(Graph *graph, const Role *role) {
    FOR_EACH (instruction, graph->program.instructions)
        if (instruction->op == OP_put_rows &&
            block_runs_at(&graph->program, instruction->block, TRIGGER_ONCE)) {
            View table = graph_whole(graph, instruction->put_rows.table);
            emit_sum(graph, BLOCK_POOL, AT_END, table, role->replicas_group);
            ADD_ROUTINE(&graph->program, "pool", TRIGGER_ONCE, CALL(BEFORE, BLOCK_POOL));
            return;
        }
}

static void reduce_step_sums(Graph *graph, const Role *role) {
    FOR_EACH (instruction, graph->program.instructions)
        if (instruction->block == BLOCK_TALLY)
            emit_sum(graph, BLOCK_TALLY, AT_END, instruction->copy.out, role->replicas_group);
}

static bool is_metric(const Binding *binding) {
    return strncmp(binding->name, METRIC_PREFIX, strlen(METRIC_PREFIX)) == 0;
}

// The totals move side by side, for one sum.
static void reduce_metrics(Graph *graph) {
    int64_t count = 0;
    FOR_EACH (binding, graph->program.bindings)
        count += is_metric(binding);
    View all = graph_persistent(graph, DTYPE_F32, USE_SCRATCH, shape_fixed(count, 1));
    FOR_EACH (binding, graph->program.bindings)
        if (is_metric(binding))
            graph_relocate(graph, binding->view, view_rows(all, --count, 1));
    emit_sum(graph, BLOCK_REPORT, AT_START, all, WORLD_GROUP);
}

void add_reductions(Pass *pass) {
    Graph *graph = pass->graph;
    const Role *role = &pass->learning->role;
    pass->idle = role->stages <= 1 && !role->replicas_group;
    if (pass->idle)
        return;
    reduce_metrics(graph);
    if (role->replicas_group) {
        reduce_gradients(graph, role);
        reduce_references(graph, role);
        reduce_step_sums(graph, role);
    }
    FOR_EACH (parameter, graph->parameters)
        if (parameter->shared)
            emit_sum(graph, BLOCK_UPDATE, AT_START, graph_gradient(graph, parameter->value),
                     role->ends_group);
}

typedef struct {
    Instruction sum;
    int64_t ready; // the instruction that completes its gradient
} Pending;

static int by_readiness(const void *a, const void *b) {
    int64_t difference = ((const Pending *)a)->ready - ((const Pending *)b)->ready;
    return (difference > 0) - (difference < 0);
}

static int by_place(const void *a, const void *b) {
    View left = ((const Pending *)a)->sum.all_reduce.x, right = ((const Pending *)b)->sum.all_reduce.x;
    return left.buffer != right.buffer ? left.buffer - right.buffer
                                       : (left.offset > right.offset) - (left.offset < right.offset);
}

static int64_t completed_at(const Mover *mover, View gradient) {
    int64_t ready = earliest_start(mover, BLOCK_BACKWARD);
    FOR_EACH (write, uses_writes(&mover->graph->uses, gradient))
        if (write->instruction->block <= BLOCK_BACKWARD && views_overlap(*write->view, gradient))
            ready = MAX(ready, write->instruction - mover->instructions);
    return ready;
}

static int64_t bytes_of(const Pending *pending) {
    return pending->sum.all_reduce.x.rows * pending->sum.all_reduce.x.columns * dtype_bytes(DTYPE_F32);
}

// Gradients that lie end to end become one sum.
static void start_bucket(Mover *mover, Pending *bucket, size_t count) {
    int64_t ready = bucket[count - 1].ready;
    Instructions sums = {0};
    qsort(bucket, count, sizeof *bucket, by_place);
    for (size_t i = 0; i < count; i++) {
        View next = bucket[i].sum.all_reduce.x,
             *run = sums.count ? &sums.items[sums.count - 1].all_reduce.x : NULL;
        if (run && run->buffer == next.buffer && view_end(*run) == next.offset &&
            strcmp(sums.items[sums.count - 1].all_reduce.group, bucket[i].sum.all_reduce.group) == 0) {
            run->stride = run->columns = view_end(next) - run->offset;
            run->rows = 1;
        } else {
            LIST_PUSH(sums, bucket[i].sum);
        }
    }
    int64_t deadline = (int64_t)program_block(&mover->graph->program, BLOCK_BACKWARD).end - 1;
    overlap(mover, STREAM_COLLECTIVE, sums.items, sums.count, ready, deadline);
    free(sums.items);
}

// Moves the gradients' sums into the last micro-batch's backward pass, a few layers to a bucket.
void overlap_reductions(Pass *pass) {
    Mover mover = mover_for(pass->graph);
    LIST(Pending) pending = {0};
    FOR_EACH (instruction, pass->graph->program.instructions)
        if (instruction->op == OP_all_reduce && instruction->all_reduce.last)
            LIST_PUSH(pending, (Pending){*instruction, completed_at(&mover, instruction->all_reduce.x)});
    FOR_EACH (instruction, pass->graph->program.instructions)
        if (instruction->op == OP_all_reduce && instruction->all_reduce.last)
            graph_remove(instruction);
    pass->idle = !pending.count;
    if (pass->idle)
        return;
    qsort(pending.items, pending.count, sizeof(Pending), by_readiness);
    int64_t total_bytes = 0, bytes = 0;
    FOR_EACH (next, pending)
        total_bytes += bytes_of(next);
    Pending *first = pending.items, *last = &pending.items[pending.count - 1];
    FOR_EACH (next, pending) {
        bytes += bytes_of(next);
        bool full = bytes >= MAX(total_bytes / GRADIENT_BUCKETS, LEAST_BUCKET_BYTES);
        if (next == last ||
            (full && mover.instructions[next[1].ready].layer != mover.instructions[next->ready].layer)) {
            start_bucket(&mover, first, next + 1 - first);
            first = next + 1;
            bytes = 0;
        }
    }
    free(pending.items);
}
