// A program that trains nothing, loaded on one device of this machine.
#ifndef QLC_SERVE_SESSION_H
#define QLC_SERVE_SESSION_H

#include "runtime/serve/generator.h"

// Starts zeroed, must not move, and is closed whatever happens. The caller fills `sources`.
typedef struct {
    bool gpu;
    Sources sources;
    const Program *program;
    Machine machine;
    Cluster alone;
    Interpreter interpreter;
    size_t next;         // the instruction that session_advance starts from
    Generator generator; // opened by its first user
} Session;

// What the device has free for a program, once the last one is unloaded.
bool session_free_bytes(Session *session, int64_t *bytes, Error *error);

// Takes the place of the last program. The program is verified, and outlasts its time in the session.
bool session_load(Session *session, const Program *program, Error *error);

// The same, but nothing runs yet. It is for a program that only loads, and writes one tensor again and again.
bool session_begin(Session *session, const Program *program, Error *error);
bool session_advance(Session *session, Error *error); // until it next writes that tensor

void session_close(Session *session);

// Runs a trigger's routines on a token file's evaluation split, and adds to `metrics`.
bool session_run(Session *session, Trigger when, const char *tokens_path, Range part, Metrics *metrics,
                 Error *error);

// The tensor that the program binds to that name, at the program's capacity.
bool session_tensor(const Session *session, const char *name, Tensor *tensor, Error *error);

// Appends a tensor of the device, which has no gaps, to `bytes`.
bool session_fetch(Session *session, Tensor tensor, Bytes *bytes, Error *error);

#endif
