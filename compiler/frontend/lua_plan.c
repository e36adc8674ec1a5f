// The methods of native.graph that lower a graph, measure the result, and write or read it as a plan.
#include "compiler/frontend/lua_graph.h"
#include "compiler/graph/printer.h"
#include "compiler/passes/passes.h"
#include "compiler/planner/cost.h"
#include "runtime/exec/verify.h"
#include "runtime/format/plan.h"

#define FOR_EACH_ITEM(item, object, key)                                                                     \
    for (size_t index_ = 0; index_ < length_of(object, key); index_++)                                       \
        for (json_object *item =                                                                             \
                 json_object_array_get_idx(json_member(object, key, json_type_array), index_);               \
             item; item = NULL)

static size_t length_of(json_object *object, const char *key) {
    json_object *array = json_member(object, key, json_type_array);
    return array ? json_object_array_length(array) : 0;
}

static Adapter read_adapter(json_object *entry) {
    Adapter adapter = {.name = json_text(entry, "name", ""),
                       .saved = json_flag(entry, "saved", false),
                       .trainable = json_flag(entry, "trainable", true),
                       .dropout = json_number(entry, "dropout", 0)};
    FOR_EACH_ITEM (target, entry, "targets")
        LIST_PUSH(adapter.targets,
                  (AdapterTarget){json_text(target, "module", ""), json_integer(target, "rank", 0),
                                  json_number(target, "scale", 0)});
    return adapter;
}

// Its strings belong to the two objects.
static Lowering read_lowering(json_object *learning, json_object *choices) {
    Lowering lowering = {
        .double_quant = json_flag(learning, "double_quant", false),
        .beta1 = json_number(learning, "beta1", 0),
        .beta2 = json_number(learning, "beta2", 0),
        .eps = json_number(learning, "eps", 0),
        .weight_decay = json_number(learning, "weight_decay", 0),
        .clip = json_number(learning, "clip", 0),
        .evaluate = json_flag(learning, "evaluate", false),
        .gpu = json_flag(choices, "gpu", false),
        .fuse = json_flag(choices, "fuse", false),
        .head_rows = json_integer(choices, "head_rows", 1),
        .staging_bytes = json_integer(choices, "staging_bytes", MIN_STAGING_BYTES),
        .workspace_bytes = json_integer(choices, "workspace_bytes", BUFFER_ALIGNMENT),
    };
    FOR_EACH_ITEM (module, learning, "quantized")
        LIST_PUSH(lowering.quantized, json_object_get_string(module));
    FOR_EACH_ITEM (adapter, learning, "adapters")
        LIST_PUSH(lowering.adapters, read_adapter(adapter));
    FOR_EACH_ITEM (flag, choices, "recompute")
        LIST_PUSH(lowering.recompute, json_object_get_boolean(flag));
    return lowering;
}

static void free_lowering(Lowering *lowering) {
    FOR_EACH (adapter, lowering->adapters)
        free(adapter->targets.items);
    free(lowering->adapters.items);
    free(lowering->quantized.items);
    free(lowering->recompute.items);
}

static int push_bytes(lua_State *lua, Bytes bytes) {
    lua_pushlstring(lua, bytes.items, bytes.count);
    free(bytes.items);
    return 1;
}

// graph:lower(learning, choices, [with_dumps]): the dumps.
static int lower_graph(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    json_object *learning = host_to_json(lua, 2), *choices = host_to_json(lua, 3);
    Lowering lowering = read_lowering(learning, choices);
    Bytes dumps = {0};
    Error error;
    bool ok = lower(graph, &lowering, lua_toboolean(lua, 4) ? &dumps : NULL, &error);
    free_lowering(&lowering);
    json_object_put(learning);
    json_object_put(choices);
    push_bytes(lua, dumps);
    return ok ? 1 : host_raise(lua, &error);
}

static void set_integer(lua_State *lua, const char *key, int64_t value) {
    lua_pushinteger(lua, value);
    lua_setfield(lua, -2, key);
}

// graph:memory(): each arena's bytes by the space's name, and the device's at its peak by use.
static int memory(lua_State *lua) {
    const Program *program = &graph_check(lua, 1)->program;
    int64_t peak[USE_KINDS];
    measure_peak(program, SPACE_DEVICE, peak);
    lua_newtable(lua);
    for (Space space = 0; space < SPACE_COUNT; space++)
        set_integer(lua, SPACE_NAMES[space], program->arena_bytes[space]);
    lua_newtable(lua);
    for (BufferUse use = 0; use < USE_KINDS; use++)
        set_integer(lua, USE_NAMES[use], peak[use]);
    return 2;
}

static double number_field(lua_State *lua, int table, const char *key) {
    lua_getfield(lua, table, key);
    double number = luaL_checknumber(lua, -1);
    lua_pop(lua, 1);
    return number;
}

// graph:step_seconds(load, speeds)
static int step_seconds(lua_State *lua) {
    Load load = {.micro_batches = (int64_t)number_field(lua, 2, "micro_batches"),
                 .keys_per_query = number_field(lua, 2, "keys_per_query")};
    graph_read_counts(lua, 2, load.counts);
    Speeds speeds = {.flops_per_s = {[WORK_MATMUL] = number_field(lua, 3, "flops_per_s"),
                                     [WORK_ATTENTION] = number_field(lua, 3, "attention_flops_per_s")},
                     .bytes_per_s = number_field(lua, 3, "bytes_per_s"),
                     .launch_s = number_field(lua, 3, "launch_s")};
    lua_pushnumber(lua, cost_routine_seconds(&graph_check(lua, 1)->program, ROUTINE_STEP, &load, &speeds));
    return 1;
}

// graph:listing([full])
static int listing(lua_State *lua) {
    Bytes text = {0};
    print_program(&graph_check(lua, 1)->program, lua_toboolean(lua, 2), &text);
    return push_bytes(lua, text);
}

// graph:encode(manifest): the plan file's bytes.
static int encode(lua_State *lua) {
    const Program *program = &graph_check(lua, 1)->program;
    json_object *manifest = host_to_json(lua, 2);
    Bytes file = {0};
    plan_encode(manifest, program, &file);
    json_object_put(manifest);
    return push_bytes(lua, file);
}

const luaL_Reg PLAN_METHODS[] = {
    {"lower", lower_graph}, {"memory", memory}, {"step_seconds", step_seconds},
    {"listing", listing},   {"encode", encode}, {NULL, NULL},
};

// read_plan(path): the manifest and the graph.
int plan_read_for_lua(lua_State *lua) {
    Plan plan;
    Error error;
    bool ok = plan_read(luaL_checkstring(lua, 1), &plan, &error) &&
              (verify_instructions(&plan.program, &error) ||
               FAIL_AT(&error, "%s: the plan is not valid", lua_tostring(lua, 1)));
    if (ok) {
        host_push_json(lua, plan.manifest);
        graph_push(lua)->program = plan.program;
        plan.program = (Program){0};
    }
    plan_free(&plan);
    return ok ? 2 : host_raise(lua, &error);
}

int plan_is_for_lua(lua_State *lua) {
    lua_pushboolean(lua, plan_has_signature(luaL_checkstring(lua, 1)));
    return 1;
}
