#include "runtime/serve/session.h"

#include "runtime/batch/packing.h"

static const Inputs NO_INPUTS;
static const Batch NO_EXAMPLES = {.inputs = &NO_INPUTS};

static void unload(Session *session) {
    generator_close(&session->generator);
    interpreter_close(&session->interpreter);
    machine_close(&session->machine);
    session->program = NULL;
}

// A device takes one allocation, so each program gets it anew.
static bool open_empty(Session *session, Error *error) {
    if (session->program)
        unload(session);
    return session->machine.device || machine_open(&session->machine, session->gpu, error);
}

bool session_free_bytes(Session *session, int64_t *bytes, Error *error) {
    int64_t used_bytes;
    return open_empty(session, error) &&
           succeeded(session->machine.backend->measure(session->machine.device, &used_bytes, bytes), error);
}

bool session_begin(Session *session, const Program *program, Error *error) {
    const Plan plan = {.programs = {(Program *)program, 1, 1}};
    if (!sources_check(&session->sources, &plan, error) || !open_empty(session, error))
        return false;
    session->program = program;
    session->alone.machine = &session->machine;
    session->next = 0;
    return machine_allocate(&session->machine, program, error) &&
           interpreter_open(&session->interpreter, program, &session->alone, &session->sources, error);
}

bool session_load(Session *session, const Program *program, Error *error) {
    return session_begin(session, program, error) &&
           interpreter_trigger(&session->interpreter, TRIGGER_LOAD, &NO_EXAMPLES, &(Metrics){0}, error);
}

bool session_advance(Session *session, Error *error) {
    const Program *program = session->program;
    for (size_t first = session->next; session->next < program->instructions.count;) {
        const Instruction *instruction = &program->instructions.items[session->next++];
        FOR_EACH_OPERAND (view, role, instruction)
            if (role->written && view->buffer == program->bindings.items->view.buffer)
                return interpreter_run_part(&session->interpreter, (Range){first, session->next},
                                            &NO_EXAMPLES, error);
    }
    return FAIL(error, "the program has ended");
}

void session_close(Session *session) {
    unload(session);
    sources_close(&session->sources);
}

bool session_run(Session *session, Trigger when, const char *tokens_path, Range part, Metrics *metrics,
                 Error *error) {
    const Settings settings = {.global_batch = 1};
    Tokens *tokens = tokens_open(tokens_path, error);
    Packer packer = {0};
    bool ok = tokens && packer_open(&packer, tokens, &settings, session->program, ALONE, error);
    ok = ok && packer_prepare_part(&packer, part, error) &&
         interpreter_trigger(&session->interpreter, when, &packer.batch, metrics, error);
    packer_close(&packer);
    tokens_close(tokens);
    return ok;
}

bool session_tensor(const Session *session, const char *name, Tensor *tensor, Error *error) {
    const Program *program = session->program;
    const Binding *binding = program_binding(program, name);
    if (!binding)
        return FAIL(error, "the program has no tensor %s", name);
    *tensor = view_bind(program, binding->view, program->capacity, session->machine.arenas);
    return true;
}

static void append_piece(void *bytes, const void *piece, int64_t length) {
    bytes_append(bytes, piece, length);
}

bool session_fetch(Session *session, Tensor tensor, Bytes *bytes, Error *error) {
    return machine_download(&session->machine, STREAM_COMPUTE, tensor, append_piece, bytes, error);
}
