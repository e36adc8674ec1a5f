#include "runtime/serve/generator.h"

#include <string.h>

#include "runtime/base/hash.h"

// A prefill pass takes long however few its tokens, so it waits until one place in this many is free.
enum { REFILL_SHARE = 8 };

bool generator_open(Generator *generator, Interpreter *interpreter, Stops stops, Error *error) {
    if (!sampler_open(&generator->sampler, interpreter, error))
        return false;
    generator->stops = stops;
    generator->free_places = generator->sampler.places;
    generator->places = allocate(generator->sampler.places, sizeof(Place));
    generator->rows.count = generator->sampler.cache_rows;
    return true;
}

static void forget_answers(Generator *generator) {
    FOR_EACH (answer, generator->answers) {
        free(answer->ids.items);
        free(answer->logprobs.items);
    }
    generator->answers.count = 0;
}

void generator_close(Generator *generator) {
    forget_answers(generator);
    sampler_close(&generator->sampler);
    free(generator->answers.items);
    free(generator->waiting.items);
    free(generator->places);
    free(generator->rows.leases.items);
    *generator = (Generator){0};
}

#define FOR_EACH_PLACE(place, generator)                                                                     \
    for (Place *place = (generator)->places; place < (generator)->places + (generator)->sampler.places;      \
         place++)

static int32_t number_of(const Generator *generator, const Place *place) {
    return (int32_t)(place - generator->places);
}

static Answer *answer_of(const Generator *generator, Party party) {
    return &generator->answers.items[party.answer];
}

static int32_t token_at(const Generator *generator, Party party, int32_t position) {
    const Prompt *prompt = party.prompt;
    return position < prompt->length ? prompt->ids[position]
                                     : answer_of(generator, party)->ids.items[position - prompt->length];
}

// ---- Seating. The members share the rows of all but the prompt's last token, from which each draws its
// first.

static void vacate(Generator *generator, Place *place) {
    if (place->runs.prompt_length)
        cache_rows_release(&generator->rows, place->runs.prompt_start);
    if (place->runs.own_start != NO_ROWS)
        cache_rows_release(&generator->rows, place->runs.own_start);
    *place = (Place){0};
    generator->free_places++;
}

// A sequence that grows past long_above must be read anew.
static int32_t most_tokens(const Sampler *sampler, int32_t length, int32_t wanted) {
    return length <= sampler->long_above ? (int32_t)MIN(wanted, sampler->long_above + 1 - length) : wanted;
}

static bool holds_member(const Place *place, Party party) {
    return place->party.members && place->party.answer >= party.answer &&
           place->party.answer < party.answer + party.members;
}

// Gives the first member's, or NULL if there are too few places or rows.
static const Place *take_places(Generator *generator, Party party) {
    int32_t begun = (int32_t)answer_of(generator, party)->ids.count,
            shared = party.prompt->length + begun - 1;
    int32_t most = most_tokens(&generator->sampler, shared + 1, party.prompt->max_new_tokens - begun);
    if (party.members > generator->free_places)
        return NULL;
    Runs runs = {shared ? cache_rows_take(&generator->rows, shared, party.members) : 0, shared, 0, 0};
    if (runs.prompt_start == NO_ROWS)
        return NULL;
    const Place *first = NULL;
    int32_t seated = 0;
    FOR_EACH_PLACE (place, generator)
        if (!place->party.members && seated < party.members) {
            runs.own_start = cache_rows_take(&generator->rows, most + 1, 1);
            *place =
                (Place){{party.prompt, party.member + seated, 1, party.answer + seated}, runs, .most = most};
            first = seated++ ? first : place;
        }
    generator->free_places -= seated;
    if (runs.own_start != NO_ROWS) // the last member's, so all have theirs
        return first;
    FOR_EACH_PLACE (place, generator)
        if (holds_member(place, party))
            vacate(generator, place);
    return NULL;
}

// A lone sequence always starts at row 0. A recurrent state cannot go back to an earlier token.
static int32_t reusable_tokens(const Generator *generator, const Place *place) {
    const Sampler *sampler = &generator->sampler;
    int32_t count = 0, shared = place->runs.prompt_length, cached = generator->cached;
    bool rotates_alike = (cached > sampler->long_above) == (shared + 1 > sampler->long_above);
    while (rotates_alike && count < MIN(cached, shared) &&
           sampler->tokens[count] == token_at(generator, place->party, count))
        count++;
    return sampler->recurs && count < cached ? 0 : count;
}

static bool read_prompt(Generator *generator, Party party, const Place *first, Error *error) {
    Sampler *sampler = &generator->sampler;
    int32_t start = first->runs.prompt_start, shared = first->runs.prompt_length;
    Passage passage = {number_of(generator, first), start, reusable_tokens(generator, first), shared,
                       shared + 1};
    for (int32_t position = 0; position < shared; position++)
        sampler->tokens[start + position] = token_at(generator, party, position);
    FOR_EACH_PLACE (place, generator)
        if (holds_member(place, party))
            sampler->tokens[place->runs.own_start] = token_at(generator, party, shared);
    if (!sampler_prefill(sampler, passage, error))
        return false;
    if (!sampler->recurs || party.members == 1)
        return true;
    if (!sampler_issue(sampler, SAMPLING_PREFILL, error))
        return false;
    FOR_EACH_PLACE (place, generator)
        if (holds_member(place, party))
            sampler_add(sampler, number_of(generator, place), place->runs, 0);
    return sampler_issue(sampler, SAMPLING_FORK, error);
}

static bool seat_waiting(Generator *generator, Error *error) {
    Sampler *sampler = &generator->sampler;
    if (generator->free_places < sampler->places / REFILL_SHARE)
        return true;
    while (generator->waiting.count) {
        Party party = generator->waiting.items[generator->waiting.count - 1];
        const Place *first = take_places(generator, party);
        if (!first)
            break;
        generator->waiting.count--;
        if (!read_prompt(generator, party, first, error))
            return false;
    }
    if (generator->free_places == sampler->places)
        return FAIL(error, "a prompt and its answers need more than the cache's %d rows",
                    sampler->cache_rows);
    return sampler_issue(sampler, SAMPLING_PREFILL, error);
}

// ---- Decoding

static bool issue_tokens(Generator *generator, Error *error) {
    FOR_EACH_PLACE (place, generator) {
        Party party = place->party;
        place->in_flight =
            party.members && !answer_of(generator, party)->ending && place->runs.own_length < place->most;
        if (!place->in_flight)
            continue;
        int32_t position = place->runs.prompt_length + ++place->runs.own_length;
        sampler_add(&generator->sampler, number_of(generator, place), place->runs,
                    hash_combine(hash_combine(party.prompt->key, party.member), position));
    }
    return sampler_issue(&generator->sampler, SAMPLING_DECODE, error);
}

static bool is_stop(Stops stops, int32_t token) {
    for (int32_t i = 0; i < stops.count; i++)
        if (stops.ids[i] == token)
            return true;
    return false;
}

static bool read_token(Generator *generator, Place *place, Error *error) {
    const Sampler *sampler = &generator->sampler;
    Answer *answer = answer_of(generator, place->party);
    int64_t row = place->runs.own_start + ++place->read;
    int32_t token = sampler->tokens[row];
    generator->diverged = token < 0;
    if (generator->diverged)
        return FAIL(error, "the sampler's logits are not finite");
    LIST_PUSH(answer->ids, token);
    for (int32_t column = 0; column < sampler->score_columns; column++)
        LIST_PUSH(answer->logprobs, sampler->scores[row * sampler->score_columns + column]);
    if (is_stop(generator->stops, token))
        answer->ending = ENDING_STOP;
    else if (answer->ids.count == (size_t)place->party.prompt->max_new_tokens)
        answer->ending = ENDING_LENGTH;
    return !generator->observe || generator->observe(generator->context, place->party.answer, error);
}

// A place is kept until its last pass has ended, since that writes rows which the host would give to another.
static bool collect_tokens(Generator *generator, Error *error) {
    FOR_EACH_PLACE (place, generator) {
        if (!place->party.members)
            continue;
        const Answer *answer = answer_of(generator, place->party);
        bool is_drawn = place->read < place->runs.own_length - place->in_flight;
        if (is_drawn && !answer->ending && !read_token(generator, place, error))
            return false;
        if (place->in_flight)
            continue;
        if (!answer->ending)
            LIST_PUSH(generator->waiting, place->party);
        generator->cached = generator->converses ? place->runs.prompt_length + place->runs.own_length : 0;
        vacate(generator, place);
    }
    return true;
}

static void queue_prompts(Generator *generator, const Prompt *prompts, size_t count) {
    int32_t places = generator->sampler.places;
    forget_answers(generator);
    for (size_t i = 0; i < count; i++)
        for (int32_t member = 0; member < prompts[i].members; member++)
            LIST_PUSH(generator->answers, (Answer){0});
    size_t first = generator->answers.count;
    while (count > 0) {
        const Prompt *prompt = &prompts[--count];
        first -= prompt->members;
        for (int32_t member = (prompt->members - 1) / places * places; member >= 0; member -= places)
            LIST_PUSH(generator->waiting,
                      (Party){prompt, member, MIN(places, prompt->members - member), first + member});
    }
}

bool generator_run(Generator *generator, const Prompt *prompts, size_t count, Error *error) {
    Sampler *sampler = &generator->sampler;
    queue_prompts(generator, prompts, count);
    bool ok = !count || generator->cached || sampler_issue(sampler, SAMPLING_OPEN, error);
    while (ok && (generator->waiting.count || generator->free_places < sampler->places))
        ok = seat_waiting(generator, error) && issue_tokens(generator, error) &&
             sampler_mark(sampler, error) && collect_tokens(generator, error);
    return ok && cluster_complete(sampler->interpreter->cluster, NULL, error);
}
