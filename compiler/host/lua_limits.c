// native.limits: runs a Lua thread under a limit on processor time and a ceiling on the heap.
//
// When the time is up, a hook raises an error at every instruction, so catching it gains nothing. A thread
// that is still running a moment later is inside one C call, such as a pattern match that backtracks. Nothing
// can unwind that safely, so the process prints the message and ends.
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

#include "compiler/host/host.h"
#include "runtime/base/file.h"

enum { GRACE_MICROSECONDS = 500000 };

static struct {
    lua_State *thread;
    const char *place, *overdue_message;
    volatile sig_atomic_t overdue;
    lua_Alloc allocator;
    void *allocator_data;
    int64_t spare_bytes;
} watch;

static void *allocate_within_limit(void *unused, void *block, size_t old_bytes, size_t new_bytes) {
    (void)unused;
    int64_t growth = (int64_t)new_bytes - (block ? (int64_t)old_bytes : 0);
    if (growth > 0 && growth > watch.spare_bytes)
        return NULL;
    watch.spare_bytes -= growth;
    return watch.allocator(watch.allocator_data, block, old_bytes, new_bytes);
}

// Finds the innermost call in a user's file. Such chunks are named "=PATH", and ours "@PATH".
static bool find_user_frame(lua_State *thread, lua_Debug *frame) {
    enum { MOST_LEVELS = 1000 }; // each is found by a walk from the top, and an overflowed stack has 10^5
    for (int level = 0; level < MOST_LEVELS && lua_getstack(thread, level, frame); level++)
        if (lua_getinfo(thread, "Sl", frame) && frame->source[0] == '=' && frame->currentline > 0)
            return true;
    return false;
}

static void raise_overdue(lua_State *thread, lua_Debug *frame) {
    (void)frame;
    lua_pushstring(thread, watch.overdue_message);
    lua_error(thread);
}

static void on_timer(int signal_number) {
    (void)signal_number;
    if (!watch.overdue) {
        watch.overdue = true;
        lua_sethook(watch.thread, raise_overdue, LUA_MASKCOUNT, 1);
        return;
    }
    lua_Debug frame;
    Error error;
    if (find_user_frame(watch.thread, &frame))
        error_set(&error, "%s:%d: %s", frame.source + 1, frame.currentline, watch.overdue_message);
    else
        error_set(&error, "%s: %s", watch.place, watch.overdue_message);
    error_print("qlc", error.message);
    draft_unlink_all();
    _exit(EXIT_FAILED);
}

static void start_timer(double seconds) {
    struct itimerval timer = {
        .it_value = {(time_t)seconds, (suseconds_t)(seconds * 1e6) % 1000000},
        .it_interval = {0, GRACE_MICROSECONDS},
    };
    setitimer(ITIMER_PROF, &timer, NULL);
}

// resume(thread, seconds, spare_bytes, place, overdue_message): runs a new coroutine to its end. Gives true
// and its result, or false and its error; the thread then keeps its stack, for `place`.
static int resume(lua_State *lua) {
    luaL_checktype(lua, 1, LUA_TTHREAD);
    luaL_argcheck(lua, !watch.thread, 1, "limits do not nest");
    double seconds = luaL_checknumber(lua, 2);
    watch.spare_bytes = luaL_checkinteger(lua, 3);
    watch.place = luaL_checkstring(lua, 4);
    watch.overdue_message = luaL_checkstring(lua, 5);
    watch.overdue = false;
    lua_State *thread = watch.thread = lua_tothread(lua, 1);
    watch.allocator = lua_getallocf(lua, &watch.allocator_data);

    lua_setallocf(lua, allocate_within_limit, NULL);
    start_timer(seconds);
    int result_count;
    int status = lua_resume(thread, lua, 0, &result_count);
    setitimer(ITIMER_PROF, &(struct itimerval){0}, NULL);
    lua_setallocf(lua, watch.allocator, watch.allocator_data);
    watch.thread = NULL;

    lua_pushboolean(lua, status == LUA_OK);
    if (status == LUA_OK && result_count == 0)
        return 1;
    lua_xmove(thread, lua, 1);
    return 2;
}

// place(thread): the user's file and line that the thread has reached, or nothing.
static int place(lua_State *lua) {
    luaL_checktype(lua, 1, LUA_TTHREAD);
    lua_Debug frame;
    if (!find_user_frame(lua_tothread(lua, 1), &frame))
        return 0;
    lua_pushstring(lua, frame.source + 1);
    lua_pushinteger(lua, frame.currentline);
    return 2;
}

int native_open_limits(lua_State *lua) {
    static const luaL_Reg functions[] = {{"resume", resume}, {"place", place}, {NULL, NULL}};
    sigaction(SIGPROF, &(struct sigaction){.sa_handler = on_timer, .sa_flags = SA_RESTART}, NULL);
    luaL_newlib(lua, functions);
    return 1;
}
