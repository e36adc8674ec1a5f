#include "runtime/serve/sampler.h"

#include <string.h>

static bool find_blocks(Sampler *sampler, const Program *program) {
    int count = 0;
    FOR_EACH (call, program->calls) {
        if (program->routines.items[call->routine].when != TRIGGER_SAMPLING)
            continue;
        if (count == SAMPLING_CALLS || call->phase != (count == SAMPLING_OPEN ? PHASE_BEFORE : PHASE_LOOP))
            return false;
        sampler->blocks[count++] = call->block;
    }
    return count == SAMPLING_CALLS;
}

static void find_limits(Sampler *sampler, const Program *program) {
    FOR_EACH (instruction, program->instructions) {
        bool decodes = instruction->block == sampler->blocks[SAMPLING_DECODE];
        bool feeds_cursors = instruction->op == OP_feed && feed_named(instruction->feed.name) == FEED_CURSORS;
        if (feeds_cursors && decodes)
            sampler->places = (int32_t)instruction->feed.out.rows;
        if (feeds_cursors && instruction->block == sampler->blocks[SAMPLING_PREFILL])
            sampler->prefill_tokens = (int32_t)instruction->feed.out.rows;
        if (instruction->op == OP_rope_table && decodes && instruction->rope_table.lengths.buffer)
            sampler->long_above = instruction->rope_table.long_above;
        sampler->recurs |= instruction->block == sampler->blocks[SAMPLING_FORK];
    }
}

// No columns unless the host can use it in place.
static Tensor find_table(const Interpreter *interpreter, const char *name, Dtype dtype) {
    const Program *program = interpreter->program;
    const Binding *binding = program_binding(program, name);
    const Buffer *buffer = binding ? &program->buffers.items[binding->view.buffer] : NULL;
    bool usable = buffer && buffer->space == SPACE_PINNED && buffer->dtype == dtype &&
                  view_is_dense(binding->view) && binding->view.rows <= INT32_MAX;
    return usable ? view_bind(program, binding->view, program->capacity, interpreter->machine->arenas)
                  : (Tensor){0};
}

bool sampler_open(Sampler *sampler, Interpreter *interpreter, Error *error) {
    const Program *program = interpreter->program;
    const Machine *machine = interpreter->machine;
    Tensor tokens = find_table(interpreter, SAMPLED_TOKENS, DTYPE_I32),
           scores = find_table(interpreter, SAMPLED_SCORES, DTYPE_F32);
    *sampler =
        (Sampler){interpreter, .cache_rows = (int32_t)tokens.rows, .score_columns = (int32_t)scores.columns,
                  .tokens = tokens.data, .scores = scores.data};
    if (find_blocks(sampler, program))
        find_limits(sampler, program);
    if (!sampler->places || !tokens.columns || scores.rows != tokens.rows)
        return FAIL(error, "the program has no routine that samples");
    sampler->cursors = allocate(MAX(sampler->places, sampler->prefill_tokens), sizeof(Cursor));
    sampler->segments = allocate(program->capacity[COUNT_SEGMENTS], sizeof(Segment));
    LIST_PUSH(sampler->inputs.feeds, (FieldValues){FEEDS[FEED_CURSORS], sampler->cursors});
    LIST_PUSH(sampler->inputs.feeds, (FieldValues){FEEDS[FEED_SEGMENTS], sampler->segments});
    for (size_t i = 0; i < COUNT_OF(sampler->marks); i++)
        if (!succeeded(machine->backend->event_create(machine->device, false, &sampler->marks[i]), error))
            return false;
    return true;
}

void sampler_close(Sampler *sampler) {
    free(sampler->inputs.feeds.items);
    free(sampler->cursors);
    free(sampler->segments);
    *sampler = (Sampler){0};
}

// Attention wants its segments in the order of the cache, and recurrences in the order of the places.
static bool has_room(const Sampler *sampler, Passage passage) {
    const int64_t *counts = sampler->inputs.counts;
    int64_t last = counts[COUNT_SEGMENTS] - 1;
    return last < 0 || (counts[COUNT_TOKENS] < sampler->prefill_tokens &&
                        last + 1 < sampler->interpreter->program->capacity[COUNT_SEGMENTS] &&
                        sampler->segments[last].key_start < passage.start &&
                        sampler->cursors[counts[COUNT_TOKENS] - 1].place < passage.place);
}

// A recurrence looks only so far back, so the keys that it is told of stay within the slot.
static Segment state_segment(int32_t place, int32_t query_start, int32_t queries, int32_t cached) {
    return (Segment){query_start, queries, place * STATE_SLOT_ROWS, queries + MIN(cached, MAX_TAPS), -1};
}

static void add_piece(Sampler *sampler, Passage piece) {
    int64_t *counts = sampler->inputs.counts, index = counts[COUNT_SEGMENTS]++;
    Segment segment = {(int32_t)counts[COUNT_TOKENS], piece.end - piece.first, piece.start, piece.end, -1};
    for (int32_t position = piece.first; position < piece.end; position++) {
        sampler->cursors[counts[COUNT_TOKENS]++] =
            (Cursor){piece.start + position, position, piece.length, .place = piece.place};
        sampler->inputs.keys_per_query += position + 1;
    }
    sampler->segments[index] = segment;
    sampler->cursors[index].state =
        state_segment(piece.place, segment.query_start, segment.query_length, piece.first);
}

// A model in which no token bears on a later one has nothing to cache.
bool sampler_prefill(Sampler *sampler, Passage passage, Error *error) {
    while (sampler->prefill_tokens && passage.first < passage.end) {
        if (!has_room(sampler, passage) && !sampler_issue(sampler, SAMPLING_PREFILL, error))
            return false;
        int32_t room = sampler->prefill_tokens - (int32_t)sampler->inputs.counts[COUNT_TOKENS];
        Passage piece = passage;
        passage.first = piece.end = MIN(passage.end, passage.first + room);
        add_piece(sampler, piece);
    }
    return true;
}

void sampler_add(Sampler *sampler, int32_t place, Runs runs, uint64_t key) {
    int32_t index = (int32_t)sampler->inputs.counts[COUNT_TOKENS]++,
            length = runs.prompt_length + runs.own_length;
    Cursor *cursor = &sampler->cursors[index];
    *cursor = (Cursor){runs.own_start + runs.own_length - 1,
                       length - 1,
                       length,
                       place,
                       runs,
                       .state = state_segment(place, index, 1, length - 1)};
    memcpy(cursor->key, &key, sizeof key);
    sampler->inputs.keys_per_query += length;
}

bool sampler_issue(Sampler *sampler, SamplingCall call, Error *error) {
    Inputs *inputs = &sampler->inputs;
    inputs->keys_per_query /= (double)MAX(inputs->counts[COUNT_TOKENS], 1);
    bool ok = (call != SAMPLING_OPEN && !inputs->counts[COUNT_TOKENS]) ||
              interpreter_issue(sampler->interpreter, sampler->blocks[call], inputs, error);
    *inputs = (Inputs){.feeds = inputs->feeds};
    return ok;
}

bool sampler_mark(Sampler *sampler, Error *error) {
    const Machine *machine = sampler->interpreter->machine;
    Event *now = sampler->marks[sampler->mark_count++ % 2], *before = sampler->marks[sampler->mark_count % 2];
    return succeeded(machine->backend->record(machine->device, STREAM_COMPUTE, now), error) &&
           succeeded(machine->backend->host_wait(machine->device, before), error);
}
