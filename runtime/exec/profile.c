#include "runtime/exec/profile.h"

static bool mark_now(Machine *machine, Stream stream, Event **event, Error *error) {
    return succeeded(machine->backend->event_create(machine->device, true, event), error) &&
           succeeded(machine->backend->record(machine->device, stream, *event), error);
}

bool profile_begin(Profile *profile, Machine *machine, Error *error) {
    *profile = (Profile){.machine = machine};
    return mark_now(machine, STREAM_COMPUTE, &profile->began, error);
}

bool profile_mark(Profile *profile, const Instruction *instruction, const Arguments *args,
                  double keys_per_query, Error *error) {
    Sample sample = {.instruction = instruction, .work = op_work(instruction->op, args, keys_per_query)};
    if (!mark_now(profile->machine, instruction->stream, &sample.ended, error))
        return false;
    LIST_PUSH(profile->samples, sample);
    return true;
}

bool profile_end(Profile *profile, Error *error) {
    const Machine *machine = profile->machine;
    double reached_s[STREAM_COUNT] = {0};
    FOR_EACH (sample, profile->samples) {
        if (!succeeded(
                machine->backend->elapsed(machine->device, profile->began, sample->ended, &sample->end_s),
                error))
            return false;
        sample->start_s = reached_s[sample->instruction->stream];
        reached_s[sample->instruction->stream] = sample->end_s;
    }
    return true;
}

void profile_free(Profile *profile) {
    free(profile->samples.items);
    *profile = (Profile){0};
}
