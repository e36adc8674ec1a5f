// native.graph: what builder.lua builds a forward graph from.
#include "compiler/graph/lua_graph.h"

#include <string.h>

#include "kernels/experts.h"
#include "runtime/exec/verify.h"

static const char GRAPH[] = "qlc.graph";

enum { MAX_SIZE = 1 << 22 };

Graph *graph_push(lua_State *lua) {
    // The user value holds the graph that this one was copied from, which owns its strings.
    Graph *graph = lua_newuserdatauv(lua, sizeof *graph, 1);
    *graph = (Graph){0};
    luaL_setmetatable(lua, GRAPH);
    return graph;
}

Graph *graph_check(lua_State *lua, int index) {
    return luaL_checkudata(lua, index, GRAPH);
}

void graph_read_counts(lua_State *lua, int table, int64_t counts[PACKING_COUNTS]) {
    counts[COUNT_FIXED] = 0;
    for (Count count = COUNT_TOKENS; count < PACKING_COUNTS; count++, lua_pop(lua, 1)) {
        lua_getfield(lua, table, COUNT_NAMES[count]);
        counts[count] = luaL_checkinteger(lua, -1);
    }
}

static Dtype check_dtype(lua_State *lua, int index) {
    const char *name = luaL_checkstring(lua, index);
    for (Dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (strcmp(DTYPE_NAMES[dtype], name) == 0)
            return dtype;
    return luaL_error(lua, "'%s' is not known here", name);
}

static Count check_count(lua_State *lua, const Graph *graph, int index) {
    const char *name = luaL_checkstring(lua, index);
    Count count = program_count_named(&graph->program, name);
    return count >= 0 ? count : luaL_error(lua, "'%s' is not known here", name);
}

// A value is the table { buffer, count, rows, columns, dtype }.
static int push_value(lua_State *lua, const Graph *graph, View view) {
    lua_createtable(lua, 0, 5);
    const struct {
        const char *key;
        int64_t number;
    } numbers[] = {{"buffer", view.buffer}, {"rows", view.rows}, {"columns", view.columns}};
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        lua_pushinteger(lua, numbers[i].number);
        lua_setfield(lua, -2, numbers[i].key);
    }
    lua_pushstring(lua, program_count(&graph->program, view.count).name);
    lua_setfield(lua, -2, "count");
    lua_pushstring(lua, DTYPE_NAMES[graph_buffer(graph, view)->dtype]);
    lua_setfield(lua, -2, "dtype");
    return 1;
}

static int64_t check_size(lua_State *lua, int index) {
    lua_Integer size = lua_isinteger(lua, index) ? lua_tointeger(lua, index) : 0;
    if (size < 1 || size > MAX_SIZE)
        luaL_error(lua, "a size must be an integer from 1 to %d", MAX_SIZE);
    return size;
}

// A value may also have first_column, to be a slice, or `repeated`.
static View refine(lua_State *lua, const Graph *graph, int index, View view) {
    if (lua_getfield(lua, index, "first_column") != LUA_TNIL) {
        lua_getfield(lua, index, "columns");
        int64_t first = luaL_checkinteger(lua, -2), columns = check_size(lua, -1);
        if (first < 0 || first > view.columns - columns)
            luaL_error(lua, "the parts are wider than the value's %d columns", (int)view.columns);
        view = view_columns(view, first, columns);
        lua_pop(lua, 1);
    }
    if (lua_getfield(lua, index, "repeated") != LUA_TNIL) {
        view.rows = program_capacity(&graph->program, view.count);
        view.stride = 0;
    }
    lua_pop(lua, 2);
    return view;
}

static View check_value(lua_State *lua, const Graph *graph, int index) {
    index = lua_absindex(lua, index);
    luaL_checktype(lua, index, LUA_TTABLE);
    lua_getfield(lua, index, "buffer");
    lua_getfield(lua, index, "count");
    lua_Integer number = luaL_checkinteger(lua, -2);
    luaL_argcheck(lua, number > 0 && (size_t)number < graph->program.buffers.count, index, "not a value");
    Count count = check_count(lua, graph, -1);
    lua_pop(lua, 2);
    return refine(lua, graph, index, graph_whole(graph, (View){.buffer = (int32_t)number, .count = count}));
}

// new(capacity, compute_dtype, stored_dtype, seed)
static int new_graph(lua_State *lua) {
    int64_t capacity[PACKING_COUNTS];
    graph_read_counts(lua, 1, capacity);
    Dtype compute = check_dtype(lua, 2), stored = check_dtype(lua, 3);
    uint64_t seed = (uint64_t)luaL_checkinteger(lua, 4);
    Graph *graph = graph_push(lua);
    graph_init(graph, capacity, compute, stored, seed);
    graph_enter(graph, BLOCK_FORWARD, AT_END);
    graph_open_region(graph, REGION_INPUT);
    return 1;
}

// graph:open(kind): what follows belongs to a new region.
static int open_region(lua_State *lua) {
    static const char *const KINDS[] = {"layer", "output", "head", "loss", NULL};
    graph_open_region(graph_check(lua, 1), REGION_LAYER + luaL_checkoption(lua, 2, NULL, KINDS));
    return 0;
}

// graph:model(source, prefix, stored_dtype): what follows is another model, as a Checkpoint describes it. Its
// layers come after those so far, but it starts in the one input region.
static int begin_model(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    graph->checkpoint =
        (Checkpoint){program_text(&graph->program, "%s", luaL_checkstring(lua, 2)),
                     program_text(&graph->program, "%s", luaL_checkstring(lua, 3)), check_dtype(lua, 4)};
    graph->site = (Site){BLOCK_FORWARD, STEP_REGION + 1, "", AT_START};
    return 0;
}

static const char *check_name(lua_State *lua, Graph *graph, int index) {
    return program_text(&graph->program, "%s%s", graph->checkpoint.prefix, luaL_checkstring(lua, index));
}

// graph:compute(): the type of the arithmetic.
static int compute_type(lua_State *lua) {
    lua_pushstring(lua, DTYPE_NAMES[graph_check(lua, 1)->compute]);
    return 1;
}

// graph:enter(module)
static int enter(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    graph->site.module = check_name(lua, graph, 2);
    return 0;
}

// graph:temporary(dtype, count, columns); the count "fixed" has one row.
static int temporary(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    View shape = {.count = check_count(lua, graph, 3), .columns = check_size(lua, 4)};
    shape.rows = shape.count == COUNT_FIXED ? 1 : program_capacity(&graph->program, shape.count);
    return push_value(lua, graph, graph_temporary(graph, check_dtype(lua, 2), shape));
}

// graph:count(name, base, factor): declares a count with `factor` rows for each row of a packing count.
static int declare_count(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    Program *program = &graph->program;
    CountInfo info = {program_text(program, "%s", luaL_checkstring(lua, 2)), check_count(lua, graph, 3),
                      .factor = check_size(lua, 4)};
    luaL_argcheck(lua, info.base > COUNT_FIXED && info.base < PACKING_COUNTS, 3, "not a packing count");
    luaL_argcheck(lua, info.factor <= MAX_COUNT_FACTOR, 4, "too large");
    Count count = program_count_named(program, info.name);
    CountInfo known = count < 0 ? info : program_count(program, count);
    luaL_argcheck(lua, known.base == info.base && known.factor == info.factor, 2,
                  "it is another count's name");
    if (count < 0)
        LIST_PUSH(program->counts, info);
    return 0;
}

// graph:feed(name, [dtype, count, columns]): only a field of the examples needs its shape given.
static int feed(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    Field input = {.name = program_text(&graph->program, "%s", luaL_checkstring(lua, 2))};
    if (feed_field(input.name))
        input =
            (Field){input.name, check_dtype(lua, 3), check_count(lua, graph, 4), (int32_t)check_size(lua, 5)};
    luaL_argcheck(lua, feed_resolve(&graph->program, &input), 2, "no such input");
    return push_value(lua, graph, graph_input(graph, input));
}

// graph:parameter(name, role, rows, columns, origin, [number, dtype])
static int parameter(lua_State *lua) {
    static const char *const ORIGINS[] = {"files", "transposed", "normal", "constant", "new", NULL};
    Graph *graph = graph_check(lua, 1);
    Parameter fresh = {.name = check_name(lua, graph, 2),
                       .module = graph->site.module,
                       .role = luaL_checkoption(lua, 3, NULL, PARAMETER_ROLE_NAMES),
                       .origin = luaL_checkoption(lua, 6, NULL, ORIGINS),
                       .number = lua_tonumber(lua, 7)};
    Dtype dtype = lua_isnoneornil(lua, 8) ? graph->compute : check_dtype(lua, 8);
    fresh.value =
        graph_persistent(graph, dtype, USE_WEIGHTS, shape_fixed(check_size(lua, 4), check_size(lua, 5)));
    graph_bind(graph, fresh.name, "", fresh.value);
    graph_add_parameter(graph, fresh);
    return push_value(lua, graph, fresh.value);
}

static int32_t check_parameter(lua_State *lua, const Graph *graph, int index) {
    int32_t found = graph_parameter_in(graph, check_value(lua, graph, index));
    luaL_argcheck(lua, found, index, "not a weight");
    return found;
}

// graph:embeddings(weight): it is the table that adapters mean by the embeddings.
static int embeddings(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    graph->embeddings = check_parameter(lua, graph, 2);
    return 0;
}

// graph:stored_in(weight, experts, name, [name]): its Pieces, and its experts if it is a stack.
static int stored_in(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    Parameter *weight = graph_parameter(graph, check_parameter(lua, graph, 2));
    lua_Integer experts = luaL_optinteger(lua, 3, 0);
    Pieces pieces = {.count = lua_gettop(lua) - 3};
    luaL_argcheck(lua, pieces.count >= 1 && pieces.count <= MAX_PIECES, 4, "expected one name or two");
    luaL_argcheck(lua, experts >= 0 && weight->exact.rows % (MAX(experts, 1) * pieces.count) == 0, 3,
                  "its rows do not divide among them");
    for (int i = 0; i < pieces.count; i++)
        pieces.names[i] = program_text(&graph->program, "%s", luaL_checkstring(lua, 4 + i));
    weight->experts = (int32_t)experts;
    weight->pieces = pieces;
    return 0;
}

// graph:discard(weight): nothing reads it, so it is not loaded.
static int discard(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    graph_parameter(graph, check_parameter(lua, graph, 2))->origin = ORIGIN_REPLACED;
    return 0;
}

static int emit_checked(lua_State *lua, Graph *graph, Instruction instruction) {
    Error error;
    if (!verify_instruction(&graph->program, &instruction, &error)) {
        error_prepend(&error, "%s of '%s'", OPS[instruction.op].name, graph->site.module);
        return host_raise(lua, &error);
    }
    graph_emit(graph, instruction);
    return 0;
}

// graph:linear(x, weight, [bias, offsets]): x weight^T + bias. The first in the head's region gives the
// logits. A stack needs the offsets.
static int linear(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    View x = check_value(lua, graph, 2);
    Projection projection = {graph->site.module, check_parameter(lua, graph, 3),
                             .bias = lua_isnoneornil(lua, 4) ? 0 : check_parameter(lua, graph, 4)};
    View weight = graph_parameter(graph, projection.weight)->value;
    luaL_argcheck(lua, x.count != COUNT_FIXED && x.columns == weight.columns, 2,
                  "not a row of the weight's width for each token");
    luaL_argcheck(lua, graph_buffer(graph, x)->dtype == graph->compute, 2, "not of the arithmetic's type");
    int32_t experts = graph_parameter(graph, projection.weight)->experts;
    projection.outputs = weight.rows / MAX(experts, 1);
    linear_fields op = {.x = x,
                        .out = graph_temporary_like(graph, shape_with_columns(x, projection.outputs)),
                        .offsets = experts ? check_value(lua, graph, 5) : (View){0},
                        .index = graph_add_linear(graph, projection)};
    if (graph->regions.items[graph->site.region].kind == REGION_HEAD && graph->head < 0)
        graph->head = (int32_t)op.index;
    emit_checked(lua, graph, (Instruction){.op = OP_linear, .linear = op});
    return push_value(lua, graph, op.out);
}

static const Numbers *check_numbers(lua_State *lua, Program *program) {
    luaL_checktype(lua, -1, LUA_TTABLE);
    int64_t count = (int64_t)lua_rawlen(lua, -1);
    double *values = lua_newuserdatauv(lua, count * sizeof *values, 0);
    for (int64_t i = 0; i < count; i++, lua_pop(lua, 1)) {
        lua_rawgeti(lua, -2, i + 1);
        values[i] = luaL_checknumber(lua, -1);
    }
    const Numbers *numbers = program_numbers(program, values, count);
    lua_pop(lua, 1);
    return numbers;
}

static Attribute check_attribute(lua_State *lua, Program *program, AttributeKind kind) {
    switch (kind) {
    case ATTRIBUTE_INT:
        return (Attribute){.integer = luaL_optinteger(lua, -1, 0)};
    case ATTRIBUTE_REAL:
        return (Attribute){.real = luaL_optnumber(lua, -1, 0)};
    case ATTRIBUTE_TEXT:
        return (Attribute){.text = program_text(program, "%s", luaL_checkstring(lua, -1))};
    default:
        return (Attribute){.numbers = check_numbers(lua, program)};
    }
}

// graph:emit(op, fields), with the operands and attributes under their names in ops.def.
static int emit(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    Instruction instruction = {.op = op_named(luaL_checkstring(lua, 2))};
    luaL_argcheck(lua, instruction.op < OP_COUNT && OPS[instruction.op].has_kernel, 2, "no such op");
    const OpInfo *info = &OPS[instruction.op];
    for (int i = 0; i < info->operand_count; i++, lua_pop(lua, 1))
        if (lua_getfield(lua, 3, info->operands[i].name) != LUA_TNIL)
            instruction.operands[i] = check_value(lua, graph, -1);
    for (int i = 0; i < info->attribute_count; i++, lua_pop(lua, 1)) {
        lua_getfield(lua, 3, info->attributes[i].name);
        instruction_attributes(&instruction)[i] =
            check_attribute(lua, &graph->program, info->attributes[i].kind);
    }
    return emit_checked(lua, graph, instruction);
}

// Absent if nothing has been added to it yet.
static View find_total(const Graph *graph, const char *name) {
    size_t length = strlen(METRIC_PREFIX);
    FOR_EACH (binding, graph->program.bindings)
        if (strncmp(binding->name, METRIC_PREFIX, length) == 0 && strcmp(binding->name + length, name) == 0)
            return binding->view;
    return (View){0};
}

static View new_total(Graph *graph, const char *name) {
    View total = graph_persistent(graph, DTYPE_F32, USE_SCRATCH, shape_fixed(1, 1));
    graph_bind(graph, program_text(&graph->program, METRIC_PREFIX "%s", name), "", total);
    Site site = graph->site;
    graph_enter(graph, BLOCK_BEGIN, AT_END);
    EMIT(graph, fill, .out = total);
    graph->site = site;
    return total;
}

static View add_total(Graph *graph, const char *name, View value) {
    View total = find_total(graph, name);
    total = total.buffer ? total : new_total(graph, name);
    EMIT(graph, add, .a = total, .b = value, .out = total);
    return total;
}

// graph:output(name, value, [divisor]): each is summed over the step, and over the calls with that name.
// Training minimises the one named "loss".
static int output(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    const char *name = program_text(&graph->program, "%s", luaL_checkstring(lua, 2));
    bool is_new = !find_total(graph, name).buffer;
    View value = check_value(lua, graph, 3), total = add_total(graph, name, value), divisor = {0};
    if (strcmp(name, "loss") == 0)
        graph->loss = value;
    if (!lua_isnoneornil(lua, 4))
        divisor =
            add_total(graph, program_text(&graph->program, "%s.divisor", name), check_value(lua, graph, 4));
    Site site = graph->site;
    graph_enter(graph, BLOCK_REPORT, AT_END);
    if (is_new)
        EMIT(graph, report, .x = total, .divisor = divisor, .name = name);
    graph->site = site;
    return 0;
}

// graph:seed_for(name): a function of the recipe's seed and the name, such as a dropout's site.
static int seed_for(lua_State *lua) {
    lua_pushinteger(lua, graph_seed_for(graph_check(lua, 1), luaL_checkstring(lua, 2)));
    return 1;
}

// Gives a copy of the value, which a pass will replace.
static int push_stand_in(lua_State *lua, Graph *graph, View value, Views *list) {
    View stand_in = graph_temporary_like(graph, value);
    EMIT(graph, copy, .x = value, .out = stand_in);
    LIST_PUSH(*list, stand_in);
    return push_value(lua, graph, stand_in);
}

// graph:step_sum(value): one number's sum over all the step's micro-batches.
static int step_sum(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    View value = check_value(lua, graph, 2);
    luaL_argcheck(lua, !value.count && value.rows * value.columns == 1, 2, "not one number");
    return push_stand_in(lua, graph, value, &graph->step_sums);
}

// graph:reference(value): what a value with a row for each example or target was before step 1.
static int reference(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    View value = check_value(lua, graph, 2);
    luaL_argcheck(lua, (value.count == COUNT_EXAMPLES || value.count == COUNT_TARGETS) && value.columns == 1,
                  2, "not a number an example or a target");
    luaL_argcheck(lua, !graph->references.count || graph->references.items->count == value.count, 2,
                  "not of the first one's count");
    return push_stand_in(lua, graph, value, &graph->references);
}

static int release(lua_State *lua) {
    graph_free(graph_check(lua, 1));
    return 0;
}

int native_open_graph(lua_State *lua) {
    static const luaL_Reg methods[] = {
        {"enter", enter},          {"temporary", temporary},
        {"count", declare_count},  {"feed", feed},
        {"parameter", parameter},  {"embeddings", embeddings},
        {"linear", linear},        {"open", open_region},
        {"compute", compute_type}, {"emit", emit},
        {"output", output},        {"reference", reference},
        {"step_sum", step_sum},    {"release", release},
        {"__gc", release},         {"seed_for", seed_for},
        {"discard", discard},      {"stored_in", stored_in},
        {"model", begin_model},    {NULL, NULL},
    };
    static const luaL_Reg functions[] = {{"new", new_graph},
                                         {"encode_plan", plan_encode_for_lua},
                                         {"read_plan", plan_read_for_lua},
                                         {NULL, NULL}};
    luaL_newmetatable(lua, GRAPH);
    luaL_setfuncs(lua, methods, 0);
    luaL_setfuncs(lua, PLAN_METHODS, 0);
    lua_pushvalue(lua, -1);
    lua_setfield(lua, -2, "__index");
    luaL_newlib(lua, functions);
    lua_pushinteger(lua, MAX_HEAD_SIZE);
    lua_setfield(lua, -2, "MAX_HEAD_SIZE");
    lua_pushinteger(lua, MAX_STATE_SIZE);
    lua_setfield(lua, -2, "MAX_STATE_SIZE");
    lua_pushinteger(lua, MAX_EXPERTS);
    lua_setfield(lua, -2, "MAX_EXPERTS");
    lua_pushinteger(lua, MAX_TAPS);
    lua_setfield(lua, -2, "MAX_TAPS");
    return 1;
}
