// The methods of native.graph that lower a graph, measure the result, and write or read it as a plan.
#include <string.h>

#include "compiler/graph/lua_graph.h"
#include "compiler/graph/printer.h"
#include "compiler/passes/lives.h"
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

static Indices read_indices(json_object *settings, const char *key) {
    Indices indices = {0};
    FOR_EACH_ITEM (index, settings, key)
        LIST_PUSH(indices, json_object_get_int(index));
    return indices;
}

static AdapterTarget read_target(json_object *entry) {
    const char *module = json_text(entry, "module", "");
    AdapterTarget target = {module, json_integer(entry, "rank", 0), json_number(entry, "scale", 0),
                            .path = json_text(entry, "path", module)};
    FOR_EACH_ITEM (piece, entry, "pieces")
        if (target.pieces.count < MAX_PIECES)
            target.pieces.names[target.pieces.count++] = json_object_get_string(piece);
    return target;
}

static Adapter read_adapter(json_object *entry) {
    Adapter adapter = {.name = json_text(entry, "name", ""),
                       .saved = json_flag(entry, "saved", false),
                       .trainable = json_flag(entry, "trainable", true),
                       .dropout = json_number(entry, "dropout", 0),
                       .dora = json_flag(entry, "dora", false),
                       .embedding_rows = read_indices(entry, "embedding_rows"),
                       .head_rows = read_indices(entry, "head_rows")};
    FOR_EACH_ITEM (whole, entry, "whole")
        LIST_PUSH(adapter.whole,
                  (WholeModule){json_text(whole, "module", ""), json_flag(whole, "fixed", false),
                                json_flag(whole, "added", false)});
    FOR_EACH_ITEM (target, entry, "targets")
        LIST_PUSH(adapter.targets, read_target(target));
    return adapter;
}

static Quantized read_quantized(json_object *entry) {
    json_object *block = json_member(entry, "block", json_type_object);
    Quantization how = {.block_rows = json_integer(block, "rows", 0),
                        .block_columns = json_integer(block, "columns", 0),
                        .double_quant = json_flag(entry, "double_quant", false),
                        .stored = json_flag(entry, "stored", false),
                        .dequantized_once = json_flag(entry, "decoded_once", false)};
    for (QuantFormat format = 0; format < FORMAT_KINDS; format++)
        if (strcmp(FORMAT_NAMES[format], json_text(entry, "kind", "")) == 0)
            how.format = format;
    return (Quantized){json_text(entry, "module", ""), how};
}

// A parameter whose role no group names is in the first.
static void read_group(json_object *entry, Learning *learning) {
    for (ParameterRole role = 0; role < PARAMETER_ROLES; role++)
        if (json_flag(json_member(entry, "roles", json_type_object), PARAMETER_ROLE_NAMES[role], false))
            learning->group_of[role] = (int32_t)learning->groups.count;
    LIST_PUSH(learning->groups,
              (OptimizerGroup){json_number(entry, "lr_factor", 1), json_number(entry, "weight_decay", 0),
                               json_integer(entry, "moment_bits", 32)});
}

static Role read_role(json_object *role) {
    return (Role){
        .stage = (int32_t)json_integer(role, "stage", 0),
        .stages = (int32_t)json_integer(role, "stages", 1),
        .first_layer = (int32_t)json_integer(role, "first_layer", 0),
        .end_layer = (int32_t)json_integer(role, "end_layer", 0),
        .replicas_group = json_text(role, "replicas_group", NULL),
        .stages_group = json_text(role, "stages_group", NULL),
        .ends_group = json_text(role, "ends_group", NULL),
        .contexts = (int32_t)json_integer(role, "contexts", 1),
        .experts = (int32_t)json_integer(role, "experts", 1),
        .contexts_group = json_text(role, "contexts_group", NULL),
        .experts_group = json_text(role, "experts_group", NULL),
        .expert_replicas_group = json_text(role, "expert_replicas_group", NULL),
    };
}

static Sampling read_sampling(json_object *entry) {
    return (Sampling){
        .wanted = entry != NULL,
        .scores = json_flag(entry, "scores", false),
        .temperature = json_number(entry, "temperature", 0),
        .top_p = json_number(entry, "top_p", 1),
        .repetition_penalty = json_number(entry, "repetition_penalty", 1),
        .top_k = json_integer(entry, "top_k", 0),
    };
}

// Its strings belong to `settings`.
static Learning read_learning(json_object *settings) {
    Learning learning = {
        .vocabulary = json_integer(settings, "vocabulary", 0),
        .beta1 = json_number(settings, "beta1", 0),
        .beta2 = json_number(settings, "beta2", 0),
        .eps = json_number(settings, "eps", 0),
        .clip = json_number(settings, "clip", 0),
        .evaluate = json_flag(settings, "evaluate", false),
        .forward_only = json_flag(settings, "forward_only", false),
        .merge = json_flag(settings, "merge", false),
        .merged_stack = json_text(settings, "merged_stack", NULL),
        .fuse = json_flag(settings, "fuse", false),
        .few_targets = json_flag(settings, "few_targets", false),
        .fp8 = json_flag(settings, "fp8", false),
        .sampling = read_sampling(json_member(settings, "sampling", json_type_object)),
        .role = read_role(json_member(settings, "role", json_type_object)),
        .dropout = json_flag(settings, "dropout", true),
        .examples = json_integer(settings, "examples", 1),
        .sampled_targets = json_integer(settings, "sampled_targets", 1),
    };
    FOR_EACH_ITEM (group, settings, "groups")
        read_group(group, &learning);
    FOR_EACH_ITEM (module, settings, "quantized")
        LIST_PUSH(learning.quantized, read_quantized(module));
    FOR_EACH_ITEM (adapter, settings, "adapters")
        LIST_PUSH(learning.adapters, read_adapter(adapter));
    return learning;
}

static CodeReading read_code_reading(json_object *reading) {
    return (CodeReading){json_integer(reading, "rows", 0), json_integer(reading, "idle_rows", 0),
                         json_flag(reading, "always", false)};
}

static Choices read_choices(json_object *settings) {
    json_object *sampling = json_member(settings, "sampling", json_type_object);
    Choices choices = {
        .head_rows = json_integer(settings, "head_rows", 1),
        .mlp_rows = json_integer(settings, "mlp_rows", INT64_MAX),
        .most_staged_bytes = json_integer(settings, "most_staged_bytes", INT64_MAX),
        .code_reading = read_code_reading(json_member(settings, "code_reading", json_type_object)),
        .recomputed = read_indices(settings, "recomputed"),
        .offloaded = read_indices(settings, "offloaded"),
        .keeping_inputs = read_indices(settings, "keeping_inputs"),
        .keeping_weights = read_indices(settings, "keeping_weights"),
        .streamed = read_indices(settings, "streamed"),
        .sharded = read_indices(settings, "sharded"),
        .shards = json_integer(settings, "shards", 1),
        .shards_group = json_text(settings, "shards_group", NULL),
        .host_embeddings = json_flag(settings, "host_embeddings", false),
        .host_optimizer = json_flag(settings, "host_optimizer", false),
        .decode_ahead = json_flag(settings, "decode_ahead", false),
        .unpacked = json_flag(settings, "unpacked", false),
        .places = json_integer(sampling, "places", 1),
        .cache_rows = json_integer(sampling, "cache_rows", 2),
        .prefill_tokens = json_integer(sampling, "prefill_tokens", 1),
        .merged_tensor = json_text(settings, "merged_tensor", NULL),
        .gpu = json_flag(settings, "gpu", false),
        .staging_bytes = json_integer(settings, "staging_bytes", MIN_STAGING_BYTES),
        .workspace_bytes = json_integer(settings, "workspace_bytes", BUFFER_ALIGNMENT),
    };
    for (Count count = COUNT_TOKENS; count < PACKING_COUNTS; count++)
        choices.capacity[count] =
            json_integer(json_member(settings, "capacity", json_type_object), COUNT_NAMES[count], 1);
    return choices;
}

static int push_bytes(lua_State *lua, Bytes bytes) {
    lua_pushlstring(lua, bytes.items, bytes.count);
    free(bytes.items);
    return 1;
}

static Inspection check_inspection(lua_State *lua, int index, Bytes *dumps) {
    enum { CHECKED, TRIAL, DUMPED };
    static const char *const MODES[] = {"checked", "trial", "dumped", NULL};
    int mode = luaL_checkoption(lua, index, "checked", MODES);
    return (Inspection){.trial = mode == TRIAL, .dumps = mode == DUMPED ? dumps : NULL};
}

// graph:derive(learning, [mode]): the dumps.
static int derive(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    Bytes dumps = {0};
    Inspection inspection = check_inspection(lua, 3, &dumps);
    json_object *settings = host_to_json(lua, 2);
    Learning learning = read_learning(settings);
    Error error;
    bool ok = derive_step(graph, &learning, inspection, &error);
    FOR_EACH (adapter, learning.adapters)
        FREE_ALL(adapter->targets.items, adapter->whole.items, adapter->embedding_rows.items,
                 adapter->head_rows.items);
    FREE_ALL(learning.adapters.items, learning.quantized.items, learning.groups.items);
    json_object_put(settings);
    push_bytes(lua, dumps);
    return ok ? 1 : host_raise(lua, &error);
}

static void free_choices(Choices *choices) {
    FREE_ALL(choices->recomputed.items, choices->offloaded.items, choices->keeping_inputs.items,
             choices->keeping_weights.items, choices->streamed.items, choices->sharded.items);
}

// graph:lower(choices, [mode]): a lowered copy, and the dumps.
static int lower(lua_State *lua) {
    const Graph *derived = graph_check(lua, 1);
    Bytes dumps = {0};
    Inspection inspection = check_inspection(lua, 3, &dumps);
    json_object *settings = host_to_json(lua, 2);
    Choices choices = read_choices(settings);
    Graph *copy = graph_push(lua);
    lua_pushvalue(lua, 1);
    lua_setiuservalue(lua, -2, 1);
    graph_copy(copy, derived);
    Error error;
    bool ok = lower_step(copy, &choices, inspection, &error);
    free_choices(&choices);
    json_object_put(settings);
    push_bytes(lua, dumps);
    return ok ? 2 : host_raise(lua, &error);
}

// graph:place(choices): gives a trial the arenas that it would really take. It stays unverified.
static int place_trial(lua_State *lua) {
    Graph *graph = graph_check(lua, 1);
    json_object *settings = host_to_json(lua, 2);
    Choices choices = read_choices(settings);
    Error error;
    bool ok = place_step(graph, &choices, (Inspection){.trial = true}, &error);
    free_choices(&choices);
    json_object_put(settings);
    return ok ? 0 : host_raise(lua, &error);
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

// graph:saved_bytes(members): the size of the tensors that a checkpoint holds, where so many ranks divide
// some.
static int saved_bytes(lua_State *lua) {
    const Program *program = &graph_check(lua, 1)->program;
    int64_t bytes = 0;
    FOR_EACH (binding, program->bindings) {
        View view = binding->view;
        if (*binding->file)
            bytes += view.rows * view.columns * dtype_bytes(program->buffers.items[view.buffer].dtype) *
                     (binding->group ? luaL_checkinteger(lua, 2) : 1);
    }
    lua_pushinteger(lua, bytes);
    return 1;
}

static double number_field(lua_State *lua, int table, const char *key) {
    lua_getfield(lua, table, key);
    double number = luaL_checknumber(lua, -1);
    lua_pop(lua, 1);
    return number;
}

static Conditions read_conditions(lua_State *lua) {
    Conditions conditions = {
        .keys_per_query = number_field(lua, 2, "keys_per_query"),
        .idle_tokens = number_field(lua, 2, "idle_tokens"),
        .message_s = number_field(lua, 3, "message_s"),
        .fill = number_field(lua, 2, "fill"),
        .speeds = {.flops_per_s = {[WORK_MATMUL] = number_field(lua, 3, "flops_per_s"),
                                   [WORK_ATTENTION] = number_field(lua, 3, "attention_flops_per_s")},
                   .bytes_per_s = number_field(lua, 3, "bytes_per_s"),
                   .launch_s = number_field(lua, 3, "launch_s")},
    };
    conditions.speeds.hopper_kernels = lua_getfield(lua, 3, "hopper_kernels") != LUA_TNIL;
    lua_pop(lua, 1);
    graph_read_counts(lua, 2, conditions.counts);
    return conditions;
}

// graph:price_sampling(load, device)
static int price_passes(lua_State *lua) {
    Conditions conditions = read_conditions(lua);
    json_object *prices = price_sampling(&graph_check(lua, 1)->program, &conditions);
    host_push_json(lua, prices);
    json_object_put(prices);
    return 1;
}

// graph:price(load, device, links)
static int price(lua_State *lua) {
    Conditions conditions = read_conditions(lua);
    conditions.layer_targets = (int64_t)number_field(lua, 2, "layer_targets");
    conditions.links = host_to_json(lua, 4);
    json_object *load = host_to_json(lua, 2);
    conditions.code_reading = read_code_reading(json_member(load, "code_reading", json_type_object));
    json_object_put(load);
    json_object *prices = price_step(graph_check(lua, 1), &conditions);
    json_object_put(conditions.links);
    host_push_json(lua, prices);
    json_object_put(prices);
    return 1;
}

// graph:listing([full])
static int listing(lua_State *lua) {
    Bytes text = {0};
    print_program(&graph_check(lua, 1)->program, lua_toboolean(lua, 2), &text);
    return push_bytes(lua, text);
}

// graph:groups(): the group of each collective that it has, once for each run of them.
static int groups(lua_State *lua) {
    const char *last = "";
    lua_newtable(lua);
    FOR_EACH (instruction, graph_check(lua, 1)->program.instructions) {
        const char *group = instruction_group(instruction);
        if (group && strcmp(group, last) != 0) {
            lua_pushstring(lua, last = group);
            lua_rawseti(lua, -2, (lua_Integer)lua_rawlen(lua, -2) + 1);
        }
    }
    return 1;
}

// graph:evaluated(): the names of the metrics that an evaluation gives.
static int evaluated(lua_State *lua) {
    const Program *program = &graph_check(lua, 1)->program;
    lua_newtable(lua);
    FOR_EACH (instruction, program->instructions)
        if (instruction->op == OP_report && block_runs_at(program, instruction->block, TRIGGER_EVALUATION)) {
            lua_pushstring(lua, instruction->report.name);
            lua_rawseti(lua, -2, (lua_Integer)lua_rawlen(lua, -2) + 1);
        }
    return 1;
}

// encode_plan(manifest, graphs): the plan file's bytes.
int plan_encode_for_lua(lua_State *lua) {
    size_t count = (size_t)luaL_len(lua, 2);
    Program *programs = lua_newuserdatauv(lua, count * sizeof *programs, 0);
    for (size_t i = 0; i < count; i++, lua_pop(lua, 1)) {
        lua_geti(lua, 2, (lua_Integer)i + 1);
        programs[i] = graph_check(lua, -1)->program;
    }
    json_object *manifest = host_to_json(lua, 1);
    Bytes file = {0};
    plan_encode(manifest, programs, count, &file);
    json_object_put(manifest);
    return push_bytes(lua, file);
}

const luaL_Reg PLAN_METHODS[] = {
    {"derive", derive},           {"lower", lower},   {"place", place_trial},
    {"memory", memory},           {"price", price},   {"price_sampling", price_passes},
    {"listing", listing},         {"groups", groups}, {"evaluated", evaluated},
    {"saved_bytes", saved_bytes}, {NULL, NULL},
};

// read_plan(path): the manifest, and a list with a graph for each program.
int plan_read_for_lua(lua_State *lua) {
    Plan plan;
    Error error;
    bool ok =
        plan_read(luaL_checkstring(lua, 1), &plan, &error) &&
        (verify_plan(&plan, &error) || FAIL_AT(&error, "%s: the plan is not valid", lua_tostring(lua, 1)));
    if (ok) {
        host_push_json(lua, plan.manifest);
        lua_newtable(lua);
        FOR_EACH (program, plan.programs) {
            graph_push(lua)->program = *program;
            *program = (Program){0};
            lua_rawseti(lua, -2, program - plan.programs.items + 1);
        }
    }
    plan_free(&plan);
    return ok ? 2 : host_raise(lua, &error);
}
