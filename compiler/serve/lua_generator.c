// The method of native.session that drives the runtime's generator.
#include "compiler/serve/lua_session.h"
#include "runtime/base/hash.h"

enum { PROMPTS = 2, SETTINGS, OBSERVER }; // the arguments

typedef struct {
    lua_State *lua;
    const Generator *generator;
    bool raised; // the observer did, and its error is on the stack
} Observer;

static bool observe(void *context, size_t number, Error *error) {
    static const char *const ENDINGS[] = {[ENDING_STOP] = "stop", [ENDING_LENGTH] = "length"};
    Observer *observer = context;
    lua_State *lua = observer->lua;
    const Answer *answer = &observer->generator->answers.items[number];
    int columns = observer->generator->sampler.score_columns;
    lua_pushvalue(lua, OBSERVER);
    lua_pushinteger(lua, (lua_Integer)number + 1);
    lua_pushinteger(lua, answer->ids.items[answer->ids.count - 1]);
    lua_pushstring(lua, ENDINGS[answer->ending]);
    for (int column = 0; column < columns; column++)
        lua_pushnumber(lua, answer->logprobs.items[answer->logprobs.count - columns + column]);
    observer->raised = lua_pcall(lua, 3 + columns, 0, 0) != LUA_OK;
    return !observer->raised || FAIL(error, "the observer failed");
}

// They stay on the stack, so that raising cannot leak them.
static const Prompt *push_prompts(lua_State *lua, uint64_t seed, size_t count) {
    Prompt *prompts = lua_newuserdatauv(lua, count * sizeof *prompts, 0);
    lua_newtable(lua);
    for (size_t i = 0; i < count; i++) {
        size_t length;
        lua_geti(lua, PROMPTS, (lua_Integer)i + 1);
        lua_getfield(lua, -1, "max_new_tokens");
        int32_t max_new_tokens = (int32_t)luaL_checkinteger(lua, -1);
        lua_getfield(lua, -2, "ids");
        const int32_t *ids = host_push_integers(lua, lua_gettop(lua), &length);
        prompts[i] = (Prompt){ids, (int32_t)length, 1, max_new_tokens, hash_combine(seed, i + 1)};
        lua_rawseti(lua, -5, (lua_Integer)i + 1);
        lua_pop(lua, 3);
    }
    return prompts;
}

int session_generate(lua_State *lua) {
    Session *session = session_check(lua);
    Generator *generator = &session->generator;
    luaL_argcheck(lua, session->program, 1, "nothing is loaded");
    json_object *settings = host_to_json(lua, SETTINGS);
    Stops stops;
    Error error;
    bool ok = stops_read(settings, &stops) || FAIL(&error, "more than %d tokens end an answer", MAX_STOPS);
    uint64_t seed = (uint64_t)json_integer(settings, "seed", 0);
    generator->converses = json_flag(settings, "converses", false);
    json_object_put(settings);
    if (!ok || (!generator->places && !generator_open(generator, &session->interpreter, stops, &error)))
        return host_raise(lua, &error);
    size_t count = (size_t)luaL_len(lua, PROMPTS);
    const Prompt *prompts = push_prompts(lua, seed, count);
    luaL_checkstack(lua, 4 + generator->sampler.score_columns, "too many scores");
    Observer observer = {lua, generator, false};
    generator->observe = observe;
    generator->context = &observer;
    ok = generator_run(generator, prompts, count, &error);
    generator->context = NULL;
    if (observer.raised)
        return lua_error(lua);
    lua_pushboolean(lua, ok);
    return ok || generator->diverged ? 1 : host_raise(lua, &error);
}
