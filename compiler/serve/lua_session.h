// The session as a Lua object, for other native modules.
#ifndef QLC_SERVE_LUA_SESSION_H
#define QLC_SERVE_LUA_SESSION_H

#include "compiler/host/host.h"
#include "runtime/serve/session.h"

Session *session_check(lua_State *lua); // the first argument

// session:generate(prompts, settings, observe), as .ci/types/session.lua describes it.
int session_generate(lua_State *lua);

#endif
