#include "runtime/train/rollout.h"

#include <string.h>

#include "runtime/base/hash.h"

static const uint64_t SAMPLING_SALT = 0x73616d706c65; // keeps the draws apart from dropout's

enum { OWN_FIELDS = 2 };

bool rollout_open(Rollout *rollout, Packer *packer, Interpreter *interpreter, Error *error) {
    if (!packer->settings->sampling.group)
        return true;
    rollout->packer = packer;
    rollout->cluster = interpreter->cluster;
    return generator_open(&rollout->generator, interpreter, packer->settings->sampling.stops, error);
}

void rollout_close(Rollout *rollout) {
    judge_close(&rollout->judge);
    generator_close(&rollout->generator);
    void *lists[] = {rollout->seeds.items,    rollout->prompts.items,  rollout->notes.items,
                     rollout->examples.items, rollout->segments.items, rollout->outlines.items,
                     rollout->fields.items,   rollout->judged.items,   rollout->ids.items,
                     rollout->labels.items,   rollout->numbers.items,  rollout->logprobs.items};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        free(lists[i]);
    *rollout = (Rollout){0};
}

static int32_t members_of(const Rollout *rollout, const Seed *seed) {
    return seed->sampled ? (int32_t)rollout->packer->settings->sampling.group : 1;
}

static int32_t room_of(const Rollout *rollout, const Seed *seed) {
    return seed->length + (seed->sampled ? (int32_t)rollout->packer->settings->sampling.max_new_tokens : 0);
}

static size_t answer_at(const Rollout *rollout, const Seed *seed, int32_t member) {
    return seed->first_token + (size_t)member * room_of(rollout, seed) + seed->length;
}

// ---- The stored examples

static void add_seed(Rollout *rollout, const Example *stored, uint32_t index, uint64_t key, double share) {
    Seed seed = {index,
                 (double)(hash_combine(key, UINT64_MAX) >> 11) * 0x1p-53 < share,
                 rollout->ids.count,
                 rollout->outlines.count,
                 rollout->notes.count,
                 stored->segments[0].length,
                 stored->note_bytes};
    seed.length = seed.sampled ? prompt_length(stored->labels, seed.length) : seed.length;
    bytes_append(&rollout->notes, stored->note, stored->note_bytes);
    for (int32_t member = 0; member < members_of(rollout, &seed); member++) {
        LIST_PUSH(rollout->outlines, (Outline){0});
        for (int32_t i = 0; i < room_of(rollout, &seed); i++) {
            LIST_PUSH(rollout->ids, i < seed.length ? stored->ids[i] : 0);
            LIST_PUSH(rollout->labels, seed.sampled ? LABEL_IGNORED : stored->labels[i]);
            LIST_PUSH(rollout->numbers, 0);
            LIST_PUSH(rollout->logprobs, 0);
        }
    }
    LIST_PUSH(rollout->seeds, seed);
    if (seed.sampled)
        LIST_PUSH(rollout->prompts, (Prompt){.length = seed.length,
                                             .members = members_of(rollout, &seed),
                                             .max_new_tokens = room_of(rollout, &seed) - seed.length,
                                             .key = key});
}

static bool is_judged(const Rollout *rollout, Split split) {
    return rollout->judge.cluster && (split == SPLIT_TRAIN || rollout->packer->settings->samples_held_out);
}

static bool read_seeds(Rollout *rollout, Selection selection, int64_t step, Error *error) {
    const Packer *packer = rollout->packer;
    uint64_t key = hash_combine(packer->settings->dropout_seed ^ SAMPLING_SALT,
                                selection.split == SPLIT_EVAL ? 0 : step);
    // Without rewards, an evaluation has the stored answers to score, which stay the same from step to step.
    double share = selection.split == SPLIT_EVAL && !is_judged(rollout, SPLIT_EVAL)
                       ? 0
                       : packer->settings->sampled_share;
    rollout->seeds.count = rollout->prompts.count = rollout->notes.count = rollout->outlines.count = 0;
    rollout->ids.count = rollout->labels.count = rollout->numbers.count = rollout->logprobs.count = 0;
    for (size_t i = 0; i < selection.count; i++) {
        uint32_t index = selection_at(selection, i);
        Example stored;
        if (!tokens_read(packer->tokens, selection.split, index, &stored, error))
            return false;
        if (stored.segment_count != 1)
            return FAIL(error, "a plan that samples takes examples of one segment");
        add_seed(rollout, &stored, index, hash_combine(key, index), share);
    }
    Prompt *prompt = rollout->prompts.items;
    FOR_EACH (seed, rollout->seeds)
        if (seed->sampled)
            prompt++->ids = rollout->ids.items + seed->first_token;
    return true;
}

// ---- Sampling

// A rank's stretch of the seeds, which has its share of the prompts.
typedef struct {
    Range prompts, seeds;
} Stretch;

static size_t seed_of_prompt(const Rollout *rollout, size_t prompt) {
    size_t seed = 0;
    for (; seed < rollout->seeds.count && (!rollout->seeds.items[seed].sampled || prompt > 0); seed++)
        prompt -= rollout->seeds.items[seed].sampled;
    return seed;
}

static Stretch stretch_of(const Rollout *rollout, int32_t rank) {
    size_t count = rollout->prompts.count, ranks = cluster_size(rollout->cluster);
    Range prompts = {count * rank / ranks, count * (rank + 1) / ranks};
    return (Stretch){prompts, {seed_of_prompt(rollout, prompts.first), seed_of_prompt(rollout, prompts.end)}};
}

static bool sample_own(Rollout *rollout, Error *error) {
    Stretch own = stretch_of(rollout, rollout->cluster->rank);
    if (own.prompts.first == own.prompts.end)
        return true;
    if (!generator_run(&rollout->generator, rollout->prompts.items + own.prompts.first,
                       own.prompts.end - own.prompts.first, error))
        return false;
    const Answer *answer = rollout->generator.answers.items;
    for (size_t i = own.seeds.first; i < own.seeds.end; i++) {
        const Seed *seed = &rollout->seeds.items[i];
        for (int32_t member = 0; seed->sampled && member < members_of(rollout, seed); member++, answer++) {
            size_t at = answer_at(rollout, seed, member), length = answer->ids.count;
            memcpy(rollout->ids.items + at, answer->ids.items, length * sizeof(int32_t));
            memcpy(rollout->logprobs.items + at, answer->logprobs.items, length * sizeof(float));
            rollout->outlines.items[seed->first_example + member] =
                (Outline){(int32_t)length, answer->ending != ENDING_STOP};
        }
    }
    return true;
}

// Where a seed's tokens and examples begin, or where the last one's end.
static Seed start_of(const Rollout *rollout, size_t seed) {
    return seed < rollout->seeds.count
               ? rollout->seeds.items[seed]
               : (Seed){.first_token = rollout->ids.count, .first_example = rollout->outlines.count};
}

static bool pass_round(Rollout *rollout, Error *error) {
    Cluster *cluster = rollout->cluster;
    for (int32_t rank = 0; rank < cluster_size(cluster); rank++) {
        Range seeds = stretch_of(rollout, rank).seeds;
        Seed first = start_of(rollout, seeds.first), end = start_of(rollout, seeds.end);
        int64_t token_bytes = (int64_t)((end.first_token - first.first_token) * sizeof(int32_t));
        int64_t outline_bytes = (int64_t)((end.first_example - first.first_example) * sizeof(Outline));
        if (!cluster_broadcast(cluster, rollout->ids.items + first.first_token, token_bytes, rank, error) ||
            !cluster_broadcast(cluster, rollout->logprobs.items + first.first_token, token_bytes, rank,
                               error) ||
            !cluster_broadcast(cluster, rollout->outlines.items + first.first_example, outline_bytes, rank,
                               error))
            return false;
    }
    return true;
}

// ---- Judging

static json_object *id_list(const int32_t *ids, int32_t count) {
    json_object *list = json_object_new_array();
    for (int32_t i = 0; i < count; i++)
        json_object_array_add(list, json_object_new_int(ids[i]));
    return list;
}

static json_object *describe_seed(const Rollout *rollout, const Seed *seed) {
    json_object *prompt = json_object_new_object(), *answers = json_object_new_array();
    for (int32_t member = 0; member < members_of(rollout, seed); member++) {
        Outline outline = rollout->outlines.items[seed->first_example + member];
        json_object *answer = json_object_new_object();
        json_object_object_add(
            answer, "ids", id_list(rollout->ids.items + answer_at(rollout, seed, member), outline.length));
        json_object_object_add(answer, "cut_off", json_object_new_boolean(outline.cut_off));
        json_object_array_add(answers, answer);
    }
    json_object_object_add(prompt, "example", json_object_new_int64(seed->index));
    json_object_object_add(prompt, "ids", id_list(rollout->ids.items + seed->first_token, seed->length));
    json_object_object_add(prompt, "note",
                           json_object_new_string_len(rollout->notes.items + seed->note, seed->note_bytes));
    json_object_object_add(prompt, "answers", answers);
    return prompt;
}

static bool ask_judge(Rollout *rollout, Split split, int64_t step, Error *error) {
    json_object *request = json_object_new_object(), *prompts = json_object_new_array();
    FOR_EACH (seed, rollout->seeds)
        if (rollout->cluster->rank == 0 && seed->sampled)
            json_object_array_add(prompts, describe_seed(rollout, seed));
    json_object_object_add(request, "step", json_object_new_int64(step));
    json_object_object_add(request, "evaluation", json_object_new_boolean(split == SPLIT_EVAL));
    json_object_object_add(request, "prompts", prompts);
    rollout->unjudged = !judge_ask(&rollout->judge, request, split == SPLIT_TRAIN, error);
    return !rollout->unjudged;
}

// What the judge says of an example, under that name.
static json_object *verdict(const Rollout *rollout, size_t example, const char *name) {
    json_object *verdicts = json_member(rollout->judge.reply, "answers", json_type_array);
    return verdicts ? json_object_object_get(json_object_array_get_idx(verdicts, example), name) : NULL;
}

// ---- The batch

static void list_fields(Rollout *rollout, size_t example, size_t first_token) {
    LIST_PUSH(rollout->fields, (FieldValues){{SAMPLED_LOGPROB_FIELD, DTYPE_F32, COUNT_TARGETS, 1},
                                             rollout->logprobs.items + first_token});
    LIST_PUSH(rollout->fields, (FieldValues){{TARGET_NUMBER_FIELD, DTYPE_I32, COUNT_TARGETS, 1},
                                             rollout->numbers.items + first_token});
    FOR_EACH (feed, rollout->packer->inputs.feeds) {
        const char *name = feed_field(feed->field.name);
        if (!name || feed->field.count != COUNT_EXAMPLES)
            continue;
        LIST_PUSH(rollout->judged, (float)json_object_get_double(verdict(rollout, example, name)));
        LIST_PUSH(rollout->fields, (FieldValues){{name, DTYPE_F32, COUNT_EXAMPLES, 1},
                                                 &rollout->judged.items[rollout->judged.count - 1]});
    }
}

static void add_example(Rollout *rollout, const Seed *seed, int32_t member, int32_t *targets) {
    size_t example = rollout->examples.count, answer = answer_at(rollout, seed, member);
    size_t first = answer - seed->length, first_field = rollout->fields.count;
    int32_t length = rollout->outlines.items[example].length;
    if (!json_object_get_boolean(verdict(rollout, example, "untrained")))
        memcpy(rollout->labels.items + answer, rollout->ids.items + answer, length * sizeof(int32_t));
    for (size_t i = first; i < answer + length; i++)
        rollout->numbers.items[i] = rollout->labels.items[i] == LABEL_IGNORED ? 0 : (*targets)++;
    list_fields(rollout, example, first);
    LIST_PUSH(rollout->segments, (ExampleSegment){NO_PARENT, seed->length + length, 0});
    LIST_PUSH(rollout->examples, (Example){.segments = &rollout->segments.items[example],
                                           .segment_count = 1,
                                           .ids = rollout->ids.items + first,
                                           .labels = rollout->labels.items + first,
                                           .fields = rollout->fields.items + first_field,
                                           .field_count = (int32_t)(rollout->fields.count - first_field)});
}

// The examples point into these lists, which therefore must not grow once the first is made.
static void list_examples(Rollout *rollout) {
    size_t count = rollout->outlines.count, fields = rollout->packer->inputs.feeds.count - FEED_KINDS;
    int32_t targets = 0;
    rollout->examples.count = rollout->segments.count = rollout->fields.count = rollout->judged.count = 0;
    LIST_RESERVE(rollout->segments, count + 1);
    LIST_RESERVE(rollout->fields, count * (OWN_FIELDS + fields) + 1);
    LIST_RESERVE(rollout->judged, count * fields + 1);
    FOR_EACH (seed, rollout->seeds)
        for (int32_t member = 0; member < members_of(rollout, seed); member++)
            add_example(rollout, seed, member, &targets);
}

bool rollout_prepare(Rollout *rollout, Selection selection, int64_t step, Error *error) {
    bool sampled = read_seeds(rollout, selection, step, error) && sample_own(rollout, error);
    if (!cluster_all(rollout->cluster, sampled, error) || !pass_round(rollout, error) ||
        (is_judged(rollout, selection.split) && !ask_judge(rollout, selection.split, step, error)))
        return false;
    list_examples(rollout);
    return rollout_prepare_part(rollout, (Range){0, SIZE_MAX}, error);
}

bool rollout_prepare_part(Rollout *rollout, Range part, Error *error) {
    size_t first = start_of(rollout, part.first).first_example;
    return packer_prepare_list(rollout->packer, rollout->examples.items + first,
                               start_of(rollout, part.end).first_example - first, error);
}
