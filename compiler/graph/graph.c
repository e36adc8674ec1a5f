#include "compiler/graph/graph.h"

#include <string.h>

#include "runtime/base/hash.h"

static const char *const BLOCK_NAMES[BLOCK_COUNT] = {
    "load",   "begin", "forward", "backward", "evaluate", "rewind",  "reference", "return", "pool",
    "survey", "tally", "report",  "update",   "open",     "prefill", "fork",      "decode"};

const char *const PARAMETER_ROLE_NAMES[PARAMETER_ROLES + 1] = {
    "lora_a", "lora_b", "magnitude", "norm", "head", "embedding", "linear", "bias", "other"};

void free_each(void *const *pointers, size_t count) {
    for (size_t i = 0; i < count; i++)
        free(pointers[i]);
}

void graph_init(Graph *graph, const int64_t capacity[PACKING_COUNTS], Dtype compute, Dtype stored,
                uint64_t seed) {
    *graph = (Graph){.compute = compute, .checkpoint = {"model", "", stored}, .seed = seed, .head = -1};
    memcpy(graph->program.capacity, capacity, sizeof graph->program.capacity);
    for (int block = 0; block < BLOCK_COUNT; block++)
        LIST_PUSH(graph->program.blocks, BLOCK_NAMES[block]);
    graph_temporary(graph, DTYPE_F32, (View){0}); // buffer 0 stands for none
    graph_open_region(graph, REGION_STEP);
    graph_add_parameter(graph, (Parameter){.name = "", .module = "", .origin = ORIGIN_REPLACED});
}

#define LIST_COPY(to, from)                                                                                  \
    do {                                                                                                     \
        LIST_RESERVE(to, (from).count);                                                                      \
        FOR_EACH (item, from)                                                                                \
            (to).items[(to).count++] = *item;                                                                \
    } while (0)

void graph_copy(Graph *copy, const Graph *committed) {
    const Program *program = &committed->program;
    *copy = (Graph){.forward_only = committed->forward_only, .compute = committed->compute};
    memcpy(copy->program.capacity, program->capacity, sizeof program->capacity);
    LIST_COPY(copy->program.buffers, program->buffers);
    LIST_COPY(copy->program.blocks, program->blocks);
    LIST_COPY(copy->program.instructions, program->instructions);
    LIST_COPY(copy->program.counts, program->counts);
    LIST_COPY(copy->program.lr_factors, program->lr_factors);
    LIST_COPY(copy->program.routines, program->routines);
    LIST_COPY(copy->program.calls, program->calls);
    LIST_COPY(copy->program.bindings, program->bindings);
    LIST_COPY(copy->homes, committed->homes);
    LIST_COPY(copy->restored, committed->restored);
    FOR_EACH (region, committed->regions) {
        Region own = {.kind = region->kind, .layer = region->layer};
        LIST_COPY(own.outputs, region->outputs);
        LIST_COPY(own.saved, region->saved);
        LIST_COPY(own.weights, region->weights);
        LIST_PUSH(copy->regions, own);
    }
    uses_index(&copy->uses, &copy->program);
}

void graph_free(Graph *graph) {
    program_free(&graph->program);
    uses_free(&graph->uses);
    FOR_EACH (linear, graph->linears) {
        free(linear->projections.items);
        free(linear->adapters.items);
    }
    FOR_EACH (region, graph->regions)
        FREE_ALL(region->parameters.items, region->inputs.items, region->outputs.items, region->saved.items,
                 region->weights.items);
    FREE_ALL(graph->emitted.items, graph->homes.items, graph->parameters.items, graph->linears.items,
             graph->regions.items, graph->restored.items, graph->references.items, graph->step_sums.items,
             graph->received.items, graph->sent.items, graph->trained.items);
    *graph = (Graph){0};
}

void graph_open_region(Graph *graph, RegionKind kind) {
    int32_t layers = 0;
    FOR_EACH (region, graph->regions)
        layers += region->kind == REGION_LAYER;
    graph->site.region = (int32_t)graph->regions.count;
    graph->site.after = AT_END;
    LIST_PUSH(graph->regions, (Region){.kind = kind, .layer = kind == REGION_LAYER ? layers : NO_LAYER});
}

int32_t graph_add_parameter(Graph *graph, Parameter parameter) {
    parameter.region = graph->site.region;
    parameter.checkpoint = graph->checkpoint;
    if (!parameter.exact.rows)
        parameter.exact = shape_fixed(parameter.value.rows, parameter.value.columns);
    LIST_PUSH(graph->parameters, parameter);
    return (int32_t)graph->parameters.count - 1;
}

int32_t graph_add_linear(Graph *graph, Projection projection) {
    Linear linear = {0};
    LIST_PUSH(linear.projections, projection);
    LIST_PUSH(graph->linears, linear);
    return (int32_t)graph->linears.count - 1;
}

int32_t graph_parameter_in(const Graph *graph, View view) {
    int32_t index = (int32_t)graph->parameters.count - 1;
    while (index > 0 && graph_parameter(graph, index)->value.buffer != view.buffer)
        index--;
    return index;
}

bool linear_trains(const Graph *graph, const Linear *linear) {
    bool trains = false;
    FOR_EACH (projection, linear->projections)
        trains |= graph_parameter(graph, projection->weight)->trained;
    FOR_EACH (adapter, linear->adapters)
        trains |= graph_parameter(graph, adapter->a)->trained;
    return trains;
}

// An adapter of experts lies as PEFT has it, so it is padded only as it is read.
int64_t linear_rank(const Graph *graph, const Linear *linear, const LowRank *term) {
    int64_t rows = graph_parameter(graph, term->a)->value.rows, experts = linear_experts(graph, linear);
    return experts ? round_up(rows / experts, MATMUL_ALIGNMENT) : rows;
}

View linear_narrow(Graph *graph, const Linear *linear, View x) {
    int64_t columns = 0;
    FOR_EACH (adapter, linear->adapters)
        columns += linear_rank(graph, linear, adapter);
    return columns ? graph_temporary_like(graph, shape_with_columns(x, columns)) : (View){0};
}

bool graph_follows_from_feeds(const Graph *graph, View value) {
    if (!graph_is_temporary(graph, value))
        return false;
    const Instruction *writer = uses_writes(&graph->uses, value).items[0].instruction;
    if (graph_region(graph, writer)->kind > REGION_INPUT || writer->op == OP_linear)
        return false;
    FOR_EACH_OPERAND (view, role, writer)
        if (role->read && !graph_follows_from_feeds(graph, *view))
            return false;
    return true;
}

static View add_buffer(Graph *graph, Buffer buffer, View shape) {
    buffer.rows = shape.rows;
    buffer.columns = shape.stride = shape.columns;
    shape.buffer = (int32_t)graph->program.buffers.count;
    shape.offset = 0;
    LIST_PUSH(graph->program.buffers, buffer);
    LIST_PUSH(graph->homes, (View){0});
    return shape;
}

View graph_temporary(Graph *graph, Dtype dtype, View shape) {
    BufferUse use = shape.count == COUNT_FIXED ? USE_SCRATCH : USE_ACTIVATIONS;
    return add_buffer(graph, (Buffer){.dtype = dtype, .use = use}, shape);
}

View graph_persistent(Graph *graph, Dtype dtype, BufferUse use, View shape) {
    return add_buffer(graph, (Buffer){.dtype = dtype, .use = use, .persistent = true}, shape);
}

View graph_temporary_like(Graph *graph, View model) {
    return graph_temporary(graph, graph_buffer(graph, model)->dtype, model);
}

View graph_append(Graph *graph, View *flat, Dtype dtype, BufferUse use, View shape) {
    if (!flat->buffer)
        *flat = graph_persistent(graph, dtype, use, shape_fixed(1, 0));
    View part = {flat->buffer, .offset = flat->columns, shape.rows, shape.columns, shape.columns};
    flat->stride = flat->columns += shape.rows * shape.columns;
    graph->program.buffers.items[flat->buffer].columns = flat->columns;
    return part;
}

View graph_whole(const Graph *graph, View view) {
    const Buffer *buffer = graph_buffer(graph, view);
    return (View){view.buffer, view.count, .rows = buffer->rows, .columns = buffer->columns,
                  .stride = buffer->columns};
}

View view_rows(View view, int64_t first, int64_t rows) {
    view.offset += first * view.stride;
    view.rows = rows;
    if (view.count != COUNT_FIXED)
        view.first_row += first;
    return view;
}

View view_columns(View view, int64_t first, int64_t columns) {
    view.offset += first;
    view.columns = columns;
    return view;
}

void graph_bind(Graph *graph, const char *name, const char *file, View view) {
    LIST_PUSH(graph->program.bindings, (Binding){name, file, view, .vector = false});
}

int64_t graph_seed_for(const Graph *graph, const char *name) {
    return (int64_t)(hash_bytes(name, strlen(name), graph->seed) >> 16);
}

void graph_follow(Graph *graph, const Instruction *instruction) {
    graph->site = (Site){instruction->block, instruction->region, instruction->module,
                         instruction - graph->program.instructions.items};
}

void graph_precede(Graph *graph, const Instruction *instruction) {
    graph_follow(graph, instruction);
    graph->site.after--;
}

void graph_emit(Graph *graph, Instruction instruction) {
    instruction.block = graph->site.block;
    instruction.region = graph->site.region;
    instruction.layer = graph_region(graph, &instruction)->layer;
    instruction.module = graph->site.module;
    LIST_PUSH(graph->emitted, (Emitted){instruction, graph->site.after});
}

View graph_sum(Graph *graph, View a, View b) {
    if (!a.buffer)
        return b;
    View sum = graph_temporary_like(graph, b);
    EMIT(graph, add, .a = a, .b = b, .out = sum);
    return sum;
}

void graph_replace(Instruction *old, Instruction replacement) {
    replacement.block = old->block;
    replacement.region = old->region;
    replacement.layer = old->layer;
    replacement.module = old->module;
    *old = replacement;
}

static bool feeds(const Instruction *instruction, int32_t block, Field feed) {
    return instruction->op == OP_feed && instruction->block == block &&
           strcmp(instruction->feed.name, feed.name) == 0;
}

View graph_input(Graph *graph, Field feed) {
    Site site = graph->site;
    FOR_EACH (emitted, graph->emitted)
        if (feeds(&emitted->instruction, site.block, feed))
            return emitted->instruction.feed.out;
    FOR_EACH (instruction, graph->program.instructions)
        if (feeds(instruction, site.block, feed))
            return instruction->feed.out;
    View shape = {.count = feed.count, .rows = feed_rows(&graph->program, feed), .columns = feed.columns};
    View out = graph_temporary(graph, feed.dtype, shape);
    graph_enter(graph, site.block, AT_START);
    EMIT(graph, feed, .out = out, .name = feed.name);
    graph->site = site;
    return out;
}

void graph_relocate(Graph *graph, View whole, View home) {
    graph->homes.items[whole.buffer] = home;
    graph->relocated = true;
}

View graph_resolve(const Graph *graph, View view) {
    for (View home; (home = graph->homes.items[view.buffer]).buffer;) {
        int64_t width = graph_buffer(graph, view)->columns;
        view.offset = home.offset + view.offset / width * home.stride + view.offset % width;
        view.stride = view.stride ? home.stride : 0;
        view.buffer = home.buffer;
    }
    return view;
}

bool graph_is_movable(const Graph *graph, View view) {
    const Buffer *buffer = graph_buffer(graph, view);
    return graph_is_temporary(graph, view) && !graph->homes.items[view.buffer].buffer &&
           view.rows == buffer->rows && view.columns == buffer->columns && view.stride == buffer->columns;
}

// By block, and then by a position from AT_START to AT_END.
static int64_t order_of(int32_t block, int64_t position) {
    return ((int64_t)block << 33) + position;
}

static int compare_emitted(const void *a, const void *b) {
    const Emitted *left = *(const Emitted *const *)a, *right = *(const Emitted *const *)b;
    int64_t difference =
        order_of(left->instruction.block, left->after) - order_of(right->instruction.block, right->after);
    return difference ? (difference > 0) - (difference < 0) : (left > right) - (left < right);
}

// Works from the end, in place, so that instructions before the first change are never moved.
static void merge_emitted(Graph *graph) {
    Instructions *list = &graph->program.instructions;
    size_t old = list->count, fresh = graph->emitted.count;
    const Emitted **sorted = allocate(fresh, sizeof *sorted);
    for (size_t i = 0; i < fresh; i++)
        sorted[i] = &graph->emitted.items[i];
    qsort(sorted, fresh, sizeof *sorted, compare_emitted);
    LIST_RESERVE(*list, fresh);
    list->count += fresh;
    while (fresh > 0) {
        const Emitted *next = sorted[fresh - 1];
        bool old_is_later = old > 0 && order_of(list->items[old - 1].block, (int64_t)old - 1) >
                                           order_of(next->instruction.block, next->after);
        Instruction *slot = &list->items[old + fresh - 1];
        *slot = old_is_later ? list->items[--old] : sorted[--fresh]->instruction;
    }
    free(sorted);
    graph->emitted.count = 0;
}

static void drop_removed(Instructions *list) {
    Instruction *next = list->items;
    FOR_EACH (instruction, *list) {
        if (instruction->op == OP_COUNT)
            continue;
        if (next != instruction)
            *next = *instruction;
        next++;
    }
    list->count = next - list->items;
}

static void apply_relocations(Graph *graph) {
    FOR_EACH (instruction, graph->program.instructions)
        FOR_EACH_OPERAND (view, role, instruction)
            if (graph->homes.items[view->buffer].buffer)
                *view = graph_resolve(graph, *view);
    FOR_EACH (binding, graph->program.bindings)
        binding->view = graph_resolve(graph, binding->view);
    FOR_EACH (restored, graph->restored)
        *restored =
            (Restored){graph_resolve(graph, restored->original), graph_resolve(graph, restored->again)};
    graph->relocated = false;
}

void graph_commit(Graph *graph) {
    merge_emitted(graph);
    drop_removed(&graph->program.instructions);
    if (graph->relocated)
        apply_relocations(graph);
    uses_index(&graph->uses, &graph->program);
}
