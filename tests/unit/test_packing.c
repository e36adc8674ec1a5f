#include "kernels/cpu/kernels.h"
#include "runtime/base/hash.h"
#include "runtime/batch/packing.h"
#include "tests/support/check.h"
#include "tests/support/small_program.h"

enum { X = LABEL_IGNORED };
enum { EXAMPLES = 50, LONGEST = 20, BATCH = 12, STEPS_PER_EPOCH = 5 };

static const Settings SETTINGS = {.steps = 100, .global_batch = BATCH, .shuffle = true, .dropout_seed = 3};
static const int64_t ROOMY[PACKING_COUNTS] = {0, 1000, 1000, 100, 100};

#define FED(packer, type, name) ((const type *)inputs_of(&(packer)->inputs, FEED_##name))
#define CHECK_FED(packer, name, ...)                                                                         \
    CHECK(memcmp(FED(packer, int32_t, name), (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__})) == 0)

// Both splits hold every example, in order.
static Tokens *tokens_of(const Example *examples, uint32_t count) {
    Error error;
    uint32_t order[EXAMPLES];
    uint64_t hash;
    TokensWriter *writer = tokens_create("tokens", &error);
    CHECK(writer);
    for (uint32_t i = 0; i < count; i++) {
        CHECK_THAT(tokens_append(writer, &examples[i], &error), "%s", error.message);
        order[i] = i;
    }
    CHECK(tokens_finish(writer, (const uint32_t *[]){order, order}, (size_t[]){count, count}, &hash, &error));
    tokens_writer_free(writer);
    Tokens *tokens = tokens_open("tokens", &error);
    CHECK(tokens);
    return tokens;
}

// Every third is a pair. An id tells its example and its place there, and every token but the first is
// trained.
static Tokens *numbered_tokens(void) {
    static int32_t ids[EXAMPLES][LONGEST];
    ExampleSegment trees[EXAMPLES][3];
    Example examples[EXAMPLES];
    for (int32_t number = 0; number < EXAMPLES; number++) {
        int32_t length = 4 + number * 7 % (LONGEST - 3);
        for (int32_t i = 0; i < length; i++)
            ids[number][i] = number * LONGEST + i;
        const ExampleSegment pair[] = {
            {NO_PARENT, number % 3 ? length : 1, 0}, {0, 2, 1}, {0, length - 3, 2}};
        memcpy(trees[number], pair, sizeof pair);
        examples[number] = (Example){trees[number], number % 3 ? 1 : 3, ids[number], .labels = ids[number]};
    }
    return tokens_of(examples, EXAMPLES);
}

static void select_micro_batch(Packer *packer, int64_t micro_batch) {
    Error error;
    CHECK(packer->batch.select(packer->batch.context, micro_batch, &error));
}

// What a batch gives each token, by id.
typedef struct {
    uint64_t keys[EXAMPLES * LONGEST];
    int32_t uses[EXAMPLES * LONGEST], positions[EXAMPLES * LONGEST];
} Seen;

static void add_rows(const Packer *packer, Seen *seen) {
    for (int64_t row = 0; row < packer->inputs.counts[COUNT_TOKENS]; row++) {
        int32_t id = FED(packer, int32_t, TOKENS)[row];
        CHECK(id % LONGEST == 0 || (row > 0 && FED(packer, int32_t, TOKENS)[row - 1] == id - 1));
        seen->uses[id]++;
        seen->positions[id] = FED(packer, int32_t, POSITIONS)[row];
        seen->keys[id] = FED(packer, uint64_t, DROPOUT_KEYS)[row];
    }
}

static void add_batch(Packer *packer, Seen *seen) {
    int64_t totals[PACKING_COUNTS] = {0};
    for (int64_t micro_batch = 0; micro_batch < packer->batch.micro_batches; micro_batch++) {
        select_micro_batch(packer, micro_batch);
        for (Count count = COUNT_TOKENS; count < PACKING_COUNTS; count++) {
            CHECK(packer->inputs.counts[count] > 0 &&
                  packer->inputs.counts[count] <= packer->program->capacity[count]);
            totals[count] += packer->inputs.counts[count];
        }
        add_rows(packer, seen);
    }
    int64_t pairs = (totals[COUNT_SEGMENTS] - totals[COUNT_EXAMPLES]) / 2; // each has a root of one token
    CHECK(totals[COUNT_TOKENS] + pairs == packer->token_count);
    CHECK(totals[COUNT_TARGETS] == totals[COUNT_TOKENS] - totals[COUNT_EXAMPLES]);
    CHECK(totals[COUNT_TARGETS] == *FED(packer, float, STEP_TARGETS));
    CHECK(totals[COUNT_EXAMPLES] == *FED(packer, float, STEP_EXAMPLES));
}

// It has no instructions, and lasts as long as the test.
static const Program *program_of(const int64_t capacity[PACKING_COUNTS]) {
    static Program programs[128];
    static size_t used;
    memcpy(programs[used].capacity, capacity, sizeof programs->capacity);
    return &programs[used++];
}

static Packer *open_packer(Packer *packer, Tokens *tokens, const int64_t capacity[PACKING_COUNTS]) {
    Error error;
    CHECK_THAT(packer_open(packer, tokens, &SETTINGS, program_of(capacity), ALONE, &error), "%s",
               error.message);
    return packer;
}

TEST(a_pair_shares_its_prompt) {
    const Example examples[] = {
        {(ExampleSegment[]){{NO_PARENT, 2, 0}, {0, 2, 1}, {0, 1, 2}}, 3, (int32_t[]){20, 21, 30, 31, 40},
         .labels = (int32_t[]){X, X, 30, 31, 40}},
        {&(ExampleSegment){NO_PARENT, 6, 0}, 1, (int32_t[]){10, 11, 12, 13, 14, 15},
         .labels = (int32_t[]){X, X, X, 13, X, 99}},
    };
    Tokens *tokens = tokens_of(examples, 2);
    Packer *packer = open_packer(&(Packer){0}, tokens, ROOMY);
    CHECK(packer_prepare_step(packer, 1, &(Error){0}));
    CHECK(packer->batch.micro_batches == 1);
    select_micro_batch(packer, 0);
    CHECK(memcmp(packer->inputs.counts, (int64_t[]){0, 11, 5, 4, 2}, sizeof packer->inputs.counts) == 0);
    CHECK_FED(packer, TOKENS, 10, 11, 12, 13, 14, 15, 20, 21, 30, 31, 40);
    CHECK_FED(packer, POSITIONS, 0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 2);
    const Segment segments[] = {{0, 6, 0, 6, -1}, {6, 2, 6, 2, -1}, {8, 2, 8, 2, 1}, {10, 1, 10, 1, 1}};
    CHECK(memcmp(FED(packer, Segment, SEGMENTS), segments, sizeof segments) == 0);
    CHECK_FED(packer, TARGET_ROWS, 2, 4, 7, 7, 8);
    CHECK_FED(packer, TARGET_TOKENS, 13, 99, 30, 40, 31);
    CHECK_FED(packer, TARGET_EXAMPLES, 0, 0, 1, 1, 1);
    CHECK_FED(packer, TARGET_GROUPS, 0, 0, 1, 2, 1);
    packer_close(packer);
    tokens_close(tokens);
}

// The root 1 2 is continued by 3 and by 4 5, and 3 in turn by 6 7 and by 8.
static const ExampleSegment TREE[] = {{NO_PARENT, 2, 0}, {0, 1, 0}, {0, 2, 7}, {1, 2, 1}, {1, 1, 7}};
static const int32_t TREE_IDS[] = {1, 2, 3, 4, 5, 6, 7, 8}, TREE_LABELS[] = {X, X, 3, 4, 5, 6, X, 8};
static const FieldValues TREE_FIELDS[] = {
    {{"rewards", DTYPE_F32, COUNT_EXAMPLES, 2}, (float[]){0.5f, -1}},
    {{"kind", DTYPE_I32, COUNT_TOKENS, 1}, (int32_t[]){11, 12, 13, 14, 15, 16, 17, 18}},
    {{"weight", DTYPE_I32, COUNT_TARGETS, 1}, (int32_t[]){21, 22, 23, 24, 25, 26, 27, 28}},
};
static const Example TREE_EXAMPLE = {TREE,        COUNT_OF(TREE), TREE_IDS,
                                     TREE_LABELS, TREE_FIELDS,    .field_count = COUNT_OF(TREE_FIELDS)};

static Program program_that_reads(const Field *feeds, size_t count) {
    Program program = small_program();
    memcpy(program.capacity, ROOMY, sizeof ROOMY);
    for (const Field *feed = feeds; feed < feeds + count; feed++) {
        LIST_PUSH(program.buffers, (Buffer){.dtype = feed->dtype});
        View out = {(int32_t)program.buffers.count - 1, feed->count, .columns = feed->columns};
        APPEND(&program, FORWARD, COMPUTE, feed, .out = out, .name = feed->name);
    }
    return program;
}

static bool holds(const Packer *packer, const char *name, const void *expected, size_t bytes) {
    return memcmp(inputs_find(&packer->inputs, name)->values, expected, bytes) == 0;
}

#define CHECK_NAMED(packer, name, type, ...)                                                                 \
    CHECK(holds(packer, name, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__})))

static void check_two_trees(Packer *packer) {
    select_micro_batch(packer, 0);
    CHECK(memcmp(packer->inputs.counts, (int64_t[]){0, 16, 10, 10, 2}, sizeof packer->inputs.counts) == 0);
    CHECK(packer->token_count == 2 * (4 + 5 + 4));
    CHECK_FED(packer, TOKENS, 1, 2, 3, 4, 5, 6, 7, 8, 1, 2);
    CHECK_FED(packer, POSITIONS, 0, 1, 2, 2, 3, 3, 4, 3, 0, 1);
    CHECK_FED(packer, LENGTHS, 5, 5, 5, 5, 5, 5, 5, 5, 5);
    CHECK_NAMED(packer, "segments", Segment, {0, 2, 0, 2, -1}, {2, 1, 2, 1, 0}, {3, 2, 3, 2, 0},
                {5, 2, 5, 2, 1}, {7, 1, 7, 1, 1}, {8, 2, 8, 2, -1}, {10, 1, 10, 1, 5}, {11, 2, 11, 2, 5},
                {13, 2, 13, 2, 6}, {15, 1, 15, 1, 6});
    CHECK_FED(packer, TARGET_ROWS, 1, 1, 2, 2, 3, 9, 9, 10, 10, 11);
    CHECK_FED(packer, TARGET_TOKENS, 3, 4, 6, 8, 5, 3);
    CHECK_FED(packer, TARGET_GROUPS, 0, 7, 1, 7, 7, 0);
    CHECK_FED(packer, TARGET_EXAMPLES, 0, 0, 0, 0, 0, 1);
    CHECK_NAMED(packer, "step_tokens.7", float, 6);
    CHECK_NAMED(packer, "field.rewards", float, 0.5f, -1, 0.5f, -1);
    CHECK_NAMED(packer, "field.kind", int32_t, 11, 12, 13, 14, 15, 16, 17, 18, 11, 12);
    CHECK_NAMED(packer, "field.weight", int32_t, 23, 24, 26, 28, 25, 23, 24);
    packer_close(packer);
}

TEST(a_tree_of_three_levels_and_its_fields_pack_alike_from_a_file_and_from_memory) {
    static const Field READ[] = {
        {"field.weight", DTYPE_I32, COUNT_TARGETS, 1},
        {"step_tokens.7", DTYPE_F32, COUNT_FIXED, 1},
        {"field.rewards", DTYPE_F32, COUNT_EXAMPLES, 2},
        {"field.kind", DTYPE_I32, COUNT_TOKENS, 1},
    };
    const Example examples[] = {TREE_EXAMPLE, TREE_EXAMPLE};
    Program program = program_that_reads(READ, COUNT_OF(READ));
    Tokens *tokens = tokens_of(examples, 2);
    Packer packer;
    Error error;
    CHECK(packer_open(&packer, tokens, &SETTINGS, &program, ALONE, &error));
    CHECK(packer_prepare_step(&packer, 1, &(Error){0}));
    check_two_trees(&packer);
    packer_init(&packer, &program, ALONE);
    CHECK(packer_prepare_list(&packer, examples, 2, &error));
    check_two_trees(&packer);
    tokens_close(tokens);
    program_free(&program);
}

TEST(a_tree_that_is_not_depth_first_is_refused_for_attention) {
    Program program = program_that_reads(NULL, 0);
    APPEND(&program, FORWARD, COMPUTE, attention, .window = 0);
    Tokens *tokens = tokens_of(&TREE_EXAMPLE, 1);
    Packer packer;
    Error error;
    CHECK(!packer_open(&packer, tokens, &SETTINGS, &program, ALONE, &error));
    CHECK_CONTAINS(error.message, "not in depth-first order");
    CHECK(!packer_prepare_list(&packer, &TREE_EXAMPLE, 1, &error));
    packer_close(&packer);
    tokens_close(tokens);
    program_free(&program);
}

TEST(a_field_that_is_absent_or_shaped_otherwise_is_refused) {
    static const Field READ[] = {{"field.label", DTYPE_F32, COUNT_EXAMPLES, 2},
                                 {"field.rewards", DTYPE_F32, COUNT_EXAMPLES, 3}};
    for (size_t i = 0; i < COUNT_OF(READ); i++) {
        Program program = program_that_reads(&READ[i], 1);
        Packer packer;
        Error error;
        packer_init(&packer, &program, ALONE);
        CHECK(packer_prepare_list(&packer, &TREE_EXAMPLE, 1, &error));
        CHECK(!packer.batch.select(packer.batch.context, 0, &error));
        CHECK_CONTAINS(error.message, feed_field(READ[i].name));
        packer_close(&packer);
        program_free(&program);
    }
}

TEST(each_optimizer_group_has_a_row_of_the_schedule) {
    const Settings settings = {
        .steps = 9, .global_batch = 1, .learning_rate = 0.25, .beta1 = 0.5, .beta2 = 0.75};
    Program program = program_that_reads(NULL, 0);
    LIST_PUSH(program.lr_factors, 1);
    LIST_PUSH(program.lr_factors, 16);
    Tokens *tokens = tokens_of(&TREE_EXAMPLE, 1);
    Packer packer;
    CHECK(packer_open(&packer, tokens, &settings, &program, ALONE, &(Error){0}));
    CHECK(packer_prepare_step(&packer, 2, &(Error){0}));
    CHECK_NAMED(&packer, "schedule", float, 0.25f, 0.75f, 0.4375f, 4, 0.75f, 0.4375f);
    packer_close(&packer);
    tokens_close(tokens);
    program_free(&program);
}

TEST(a_step_depends_neither_on_the_capacity_nor_on_the_steps_before) {
    static const int64_t TIGHT[][PACKING_COUNTS] = {{0, LONGEST, 1000, 100, 100},
                                                    {0, 1000, LONGEST, 100, 100},
                                                    {0, 1000, 1000, 3, 100},
                                                    {0, 1000, 1000, 100, 1}};
    Tokens *tokens = numbered_tokens();
    Packer *roomy = open_packer(&(Packer){0}, tokens, ROOMY);
    for (int64_t step = 1; step <= 3 * STEPS_PER_EPOCH; step++) {
        Seen expected = {0};
        CHECK(packer_prepare_step(roomy, step, &(Error){0}));
        CHECK(roomy->batch.micro_batches == 1);
        add_batch(roomy, &expected);
        for (size_t i = 0; i < COUNT_OF(TIGHT); i++) {
            Seen seen = {0};
            Packer *fresh = open_packer(&(Packer){0}, tokens, TIGHT[i]);
            CHECK(packer_prepare_step(fresh, step, &(Error){0}));
            add_batch(fresh, &seen);
            CHECK(memcmp(&seen, &expected, sizeof seen) == 0);
            packer_close(fresh);
        }
        CHECK(packer_prepare_evaluation(roomy, &(Error){0}));
    }
    packer_close(roomy);
    tokens_close(tokens);
}

TEST(an_epoch_or_an_evaluation_takes_each_example_once_and_no_dropout_key_repeats) {
    static const int64_t CAPACITY[PACKING_COUNTS] = {0, 45, 45, 9, 9};
    Tokens *tokens = numbered_tokens();
    Packer *packer = open_packer(&(Packer){0}, tokens, CAPACITY);
    Seen epochs[2] = {0}, evaluation = {0};
    for (int64_t step = 1; step <= 2 * STEPS_PER_EPOCH; step++) {
        CHECK(packer_prepare_step(packer, step, &(Error){0}));
        add_batch(packer, &epochs[(step - 1) / STEPS_PER_EPOCH]);
    }
    CHECK(packer_prepare_evaluation(packer, &(Error){0}));
    add_batch(packer, &evaluation);
    for (int32_t id = 0; id < EXAMPLES * LONGEST; id++) {
        int32_t uses = id % LONGEST < tokens_size(tokens, SPLIT_TRAIN, id / LONGEST).length;
        CHECK(epochs[0].uses[id] == uses && epochs[1].uses[id] == uses && evaluation.uses[id] == uses);
        for (int32_t other = 0; uses && other < EXAMPLES * LONGEST; other++)
            CHECK(epochs[0].keys[id] != epochs[1].keys[other] &&
                  (epochs[0].keys[id] == epochs[0].keys[other]) == (id == other));
    }
    packer_close(packer);
    tokens_close(tokens);
}

TEST(an_example_beyond_the_capacity_is_refused) {
    static const int64_t SMALL[][PACKING_COUNTS] = {
        {0, LONGEST - 1, 99, 9, 9}, {0, 99, LONGEST - 2, 9, 9}, {0, 99, 99, 2, 9}};
    Tokens *tokens = numbered_tokens();
    for (size_t i = 0; i < COUNT_OF(SMALL); i++) {
        Packer packer;
        Error error;
        CHECK(!packer_open(&packer, tokens, &SETTINGS, program_of(SMALL[i]), ALONE, &error));
        CHECK_CONTAINS(error.message, "longer than the plan's micro-batch");
        packer_close(&packer);
    }
    tokens_close(tokens);
}

// Gives the replica's tokens.
static int64_t add_share(Packer *packer, Seen *seen) {
    int64_t tokens = 0;
    for (int64_t micro_batch = 0; micro_batch < packer->batch.micro_batches; micro_batch++) {
        select_micro_batch(packer, micro_batch);
        tokens += packer->inputs.counts[COUNT_TOKENS];
        add_rows(packer, seen);
    }
    return tokens;
}

// The last step of the epoch has two examples for five replicas.
TEST(replicas_share_a_step_evenly_and_run_equally_many_micro_batches) {
    enum { REPLICAS = 5 };
    static const int64_t TIGHT[PACKING_COUNTS] = {0, LONGEST, 1000, 100, 100};
    Tokens *tokens = numbered_tokens();
    Packer *alone = open_packer(&(Packer){0}, tokens, ROOMY);
    for (int64_t step = 1; step <= STEPS_PER_EPOCH; step++) {
        Seen expected = {0}, seen = {0};
        CHECK(packer_prepare_step(alone, step, &(Error){0}));
        add_batch(alone, &expected);
        int64_t least = INT64_MAX, most = 0, micro_batches = 0;
        for (int32_t replica = 0; replica < REPLICAS; replica++) {
            Packer packer;
            CHECK(packer_open(&packer, tokens, &SETTINGS, program_of(TIGHT), (Share){replica, REPLICAS, 0, 1},
                              &(Error){0}));
            CHECK(packer_prepare_step(&packer, step, &(Error){0}));
            micro_batches = replica ? micro_batches : packer.batch.micro_batches;
            CHECK(micro_batches > 0 && packer.batch.micro_batches == micro_batches);
            CHECK(*FED(&packer, float, STEP_TARGETS) == *FED(alone, float, STEP_TARGETS));
            int64_t share = add_share(&packer, &seen);
            least = MIN(least, share), most = MAX(most, share);
            packer_close(&packer);
        }
        CHECK(memcmp(&seen, &expected, sizeof seen) == 0);
        CHECK(step < STEPS_PER_EPOCH ? most - least <= LONGEST / 2 : least == 0);
    }
    packer_close(alone);
    tokens_close(tokens);
}

// ---- Shared prefixes

enum { RUN = LEAST_SHARED_TOKENS, LONGEST_CHAT = 6 * RUN };

static const Settings SHARING = {
    .steps = 100, .global_batch = BATCH, .shuffle = true, .share_prefixes = true};

TEST(a_prefix_is_computed_once_and_predicts_for_each_example) {
    int32_t ids[3][2 * RUN + 2] = {{[RUN] = 9}, {[2 * RUN + 1] = 7}, {[2 * RUN] = 5}}, labels[2 * RUN + 2];
    for (int32_t i = 0; i < 2 * RUN + 2; i++)
        labels[i] = i == RUN || i == 2 * RUN ? i : X;
    Example examples[3];
    const ExampleSegment root = {NO_PARENT, 2 * RUN + 2, 0};
    for (int i = 0; i < 3; i++)
        examples[i] = (Example){&root, 1, ids[i], .labels = labels};
    Tokens *tokens = tokens_of(examples, 3);
    Packer *packer = &(Packer){0};
    CHECK(packer_open(packer, tokens, &SHARING, program_of(ROOMY), ALONE, &(Error){0}));
    CHECK(packer_prepare_step(packer, 1, &(Error){0}));
    select_micro_batch(packer, 0);
    CHECK(packer->token_count == 3 * 34);
    CHECK(memcmp(packer->inputs.counts, (int64_t[]){0, 54, 6, 5, 3}, sizeof packer->inputs.counts) == 0);
    CHECK_NAMED(packer, "segments", Segment, {0, 16, 0, 16, -1}, {16, 16, 16, 16, 0}, {32, 2, 32, 2, 1},
                {34, 2, 34, 2, 1}, {36, 18, 36, 18, 0});
    CHECK_FED(packer, EXAMPLE_IDS, 1, 2, 0);
    CHECK_FED(packer, TARGET_ROWS, 15, 15, 15, 31, 31, 51);
    CHECK_FED(packer, TARGET_EXAMPLES, 0, 1, 2, 0, 1, 2);
    packer_close(packer);
    tokens_close(tokens);
}

// Each copies some of an earlier one, or all of it. Half are pairs, and a target's weight tells its example.
static Tokens *related_tokens(uint64_t seed) {
    static int32_t ids[EXAMPLES][LONGEST_CHAT], labels[EXAMPLES][LONGEST_CHAT],
        weights[EXAMPLES][LONGEST_CHAT];
    ExampleSegment trees[EXAMPLES][3];
    FieldValues fields[EXAMPLES];
    Example examples[EXAMPLES];
    for (int32_t number = 0; number < EXAMPLES; number++) {
        uint64_t bits = hash_combine(seed, number);
        int32_t root = (int32_t)(bits % 11) * RUN / 2, copied = (int32_t)(bits >> 8 & 127);
        for (int32_t i = 0; i < LONGEST_CHAT; i++) {
            uint64_t own = hash_combine(bits, i);
            ids[number][i] = number && i < copied ? ids[(bits >> 16) % number][i] : (int32_t)(own % 3);
            labels[number][i] = i && own >> 8 & 1 ? ids[number][i] : X;
            weights[number][i] = number * LONGEST_CHAT + i;
        }
        bool is_pair = bits >> 32 & 1 || !root;
        labels[number][root ? 0 : 2] = X; // nothing predicts the first token of an answer without a prompt
        memcpy(trees[number], (ExampleSegment[]){{NO_PARENT, root, 0}, {0, 2, 1}, {0, 5, 2}}, sizeof *trees);
        fields[number] = (FieldValues){{"weight", DTYPE_I32, COUNT_TARGETS, 1}, weights[number]};
        examples[number] = (Example){trees[number],  is_pair ? 3 : 1, ids[number],
                                     labels[number], &fields[number], .field_count = 1};
    }
    return tokens_of(examples, EXAMPLES);
}

// A hash of the ids and positions of a row and of all that it attends to.
static uint64_t context_of(const Packer *packer, int32_t row) {
    const Segment *segments = FED(packer, Segment, SEGMENTS);
    int32_t index = 0;
    uint64_t hash = 0;
    while (row >= segments[index].query_start + segments[index].query_length)
        index++;
    for (; index >= 0; index = segments[index].parent)
        for (row = MIN(row, segments[index].query_start + segments[index].query_length - 1);
             row >= segments[index].query_start; row--)
            hash = hash_combine(hash_combine(hash, FED(packer, int32_t, TOKENS)[row]),
                                FED(packer, int32_t, POSITIONS)[row]);
    return hash;
}

// What a step asks of the model, whatever the rows that it is in.
typedef struct {
    uint64_t targets[EXAMPLES * LONGEST_CHAT], ends[EXAMPLES];
} Asked;

static void add_questions(const Packer *packer, Asked *asked) {
    const int64_t *counts = packer->inputs.counts;
    Tensor segments = {inputs_of(&packer->inputs, FEED_SEGMENTS), counts[COUNT_SEGMENTS], SEGMENT_COLUMNS,
                       SEGMENT_COLUMNS, DTYPE_I32};
    CHECK(segments_are_sound(&segments, counts[COUNT_TOKENS], counts[COUNT_TOKENS], NO_LEEWAY));
    const int32_t *rows = FED(packer, int32_t, TARGET_ROWS), *ids = FED(packer, int32_t, EXAMPLE_IDS);
    const int32_t *weights = inputs_find(&packer->inputs, "field.weight")->values;
    for (int64_t i = 0; i < counts[COUNT_TARGETS]; i++) {
        CHECK(i == 0 || rows[i - 1] <= rows[i]);
        CHECK(ids[FED(packer, int32_t, TARGET_EXAMPLES)[i]] == weights[i] / LONGEST_CHAT);
        asked->targets[weights[i]] += context_of(packer, rows[i]) + FED(packer, int32_t, TARGET_TOKENS)[i] +
                                      (uint64_t)FED(packer, int32_t, TARGET_GROUPS)[i] * 8;
    }
    const int32_t *ends = inputs_find(&packer->inputs, "last_rows.2")->values;
    for (int32_t i = 0, last = 0; i < counts[COUNT_EXAMPLES]; i++) {
        CHECK(ends[i] < 0 || ends[i] >= last);
        last = MAX(last, ends[i]);
        asked->ends[ids[i]] += ends[i] < 0 ? 1 : context_of(packer, ends[i]);
    }
}

// Gives the rows that all replicas compute.
static int64_t ask(Tokens *tokens, const Settings *settings, const Program *program, int32_t replicas,
                   Asked *asked) {
    int64_t rows = 0;
    for (int32_t replica = 0; replica < replicas; replica++) {
        Packer packer;
        CHECK(packer_open(&packer, tokens, settings, program, (Share){replica, replicas, 0, 1}, &(Error){0}));
        for (int64_t step = 1; step <= STEPS_PER_EPOCH; step++) {
            CHECK(packer_prepare_step(&packer, step, &(Error){0}));
            for (int64_t micro_batch = 0; micro_batch < packer.batch.micro_batches; micro_batch++) {
                select_micro_batch(&packer, micro_batch);
                for (Count count = COUNT_TOKENS; count < PACKING_COUNTS; count++)
                    CHECK(packer.inputs.counts[count] <= program->capacity[count]);
                rows += packer.inputs.counts[COUNT_TOKENS];
                add_questions(&packer, asked);
            }
        }
        packer_close(&packer);
    }
    return rows;
}

TEST(sharing_leaves_every_target_its_context_at_any_capacity_and_on_any_replicas) {
    static const Field READ[] = {{"field.weight", DTYPE_I32, COUNT_TARGETS, 1},
                                 {"last_rows.2", DTYPE_I32, COUNT_EXAMPLES, 1}};
    static const int64_t CAPACITIES[][PACKING_COUNTS] = {{0, 1000, 1000, 100, 100},
                                                         {0, 120, 1000, 100, 100},
                                                         {0, 1000, 90, 100, 100},
                                                         {0, 1000, 1000, 7, 100}};
    Program program = program_that_reads(READ, COUNT_OF(READ));
    for (uint64_t seed = 0; seed < 24; seed++) {
        Tokens *tokens = related_tokens(seed);
        Asked expected = {0}, asked = {0};
        memcpy(program.capacity, CAPACITIES[seed % 4], sizeof program.capacity);
        int64_t unshared = ask(tokens, &SETTINGS, &program, 1, &expected);
        CHECK(ask(tokens, &SHARING, &program, 1 + (int32_t)seed % 3, &asked) < unshared);
        CHECK(memcmp(&asked, &expected, sizeof asked) == 0);
        tokens_close(tokens);
    }
    program_free(&program);
}
