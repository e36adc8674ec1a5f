#include "runtime/batch/packing.h"

#include <math.h>
#include <string.h>

#include "runtime/base/hash.h"

static bool is_depth_first(ExampleSize size) {
    for (int32_t i = 1; i < size.segment_count; i++) {
        int32_t open = i - 1;
        while (open > size.segments[i].parent)
            open = size.segments[open].parent;
        if (open != size.segments[i].parent)
            return false;
    }
    return true;
}

static bool check_example(const Packer *packer, ExampleSize size, Error *error) {
    if (packer->attends && !is_depth_first(size))
        return FAIL(error, "an example's segments are not in depth-first order, as attention needs them");
    return bin_has_room((Bin){0}, placement_load(&(Placement){.size = size}), packer->capacity) ||
           FAIL(error, "an example is longer than the plan's micro-batch");
}

static bool append_example(Packer *packer, uint32_t index, Stem *stem, Error *error) {
    Example example;
    size_t id = index;
    if (packer->listed)
        example = packer->listed[index];
    else if (!tokens_read(packer->tokens, packer->split, index, &example, error))
        return false;
    else if (packer->split == SPLIT_EVAL)
        id += tokens_count(packer->tokens, SPLIT_TRAIN);
    return inputs_append(&packer->inputs, &example, (int32_t)id, hash_combine(packer->step_key, index), stem,
                         error);
}

static bool select_micro_batch(void *context, int64_t micro_batch, Error *error) {
    Packer *packer = context;
    Inputs *inputs = &packer->inputs;
    for (Count count = 0; count < PACKING_COUNTS; count++)
        inputs->counts[count] = 0;
    inputs->keys_per_query = 0;
    Stem stem = {0};
    for (size_t i = packer->starts.items[micro_batch]; i < packer->starts.items[micro_batch + 1]; i++) {
        const Placement *placement = &packer->dealer.placements.items[i];
        stem.length = placement->shared;
        if (!append_example(packer, placement->example, &stem, error))
            return false;
    }
    if (packer->sorting)
        inputs_sort_targets(inputs, packer->sorting);
    inputs->keys_per_query /= (double)MAX(inputs->counts[COUNT_TOKENS], 1);
    divider_divide(&packer->divider, inputs);
    return inputs->counts[COUNT_TARGETS] <= packer->program->capacity[COUNT_TARGETS] ||
           FAIL(error, "a rank has more targets than the plan has room for");
}

static int64_t tokens_in_group(const Packer *packer, int32_t group) {
    int64_t tokens = 0;
    FOR_EACH (placement, packer->dealer.placements)
        for (int32_t i = 0; i < placement->size.segment_count; i++)
            tokens += placement->size.segments[i].group == group ? placement->size.segments[i].length : 0;
    return tokens;
}

static void write_totals(Packer *packer) {
    Inputs *inputs = &packer->inputs;
    int64_t targets = 0;
    packer->token_count = 0;
    FOR_EACH (placement, packer->dealer.placements) {
        packer->token_count +=
            tree_measure(placement->size.segments, placement->size.segment_count, NULL).path_tokens;
        targets += placement->size.targets;
    }
    *(float *)inputs_of(inputs, FEED_STEP_TARGETS) = (float)targets;
    *(float *)inputs_of(inputs, FEED_STEP_EXAMPLES) = (float)packer->dealer.placements.count;
    for (size_t i = FEED_KINDS; i < inputs->feeds.count; i++) {
        int32_t group = feed_group(GROUP_TOKENS_PREFIX, inputs->feeds.items[i].field.name);
        if (group >= 0)
            *(float *)inputs->feeds.items[i].values = (float)tokens_in_group(packer, group);
    }
}

static void share_out(Packer *packer) {
    Dealer *dealer = &packer->dealer;
    write_totals(packer);
    dealer_deal(dealer, packer->capacity, packer->share.replicas);
    packer->batch.micro_batches = dealer->micro_batches;
    const Placement *all = dealer->placements.items;
    size_t next = 0, count = dealer->placements.count;
    while (next < count && all[next].replica < packer->share.replica)
        next++;
    for (int64_t micro_batch = 0; micro_batch <= dealer->micro_batches; micro_batch++) {
        LIST_PUSH(packer->starts, next);
        while (next < count && all[next].replica == packer->share.replica &&
               all[next].micro_batch == micro_batch)
            next++;
    }
}

static void begin_batch(Packer *packer, const Example *listed, size_t count) {
    packer->listed = listed;
    packer->starts.count = 0;
    LIST_RESERVE(packer->starts, count + 2);
    dealer_begin(&packer->dealer, count);
}

static bool find_prefixes(Packer *packer, Placement *placements, size_t count, Error *error) {
    int32_t *next = packer->roots;
    for (Placement *placement = placements; placement < placements + count; placement++) {
        Example example;
        if (!tokens_read(packer->tokens, packer->split, placement->example, &example, error))
            return false;
        placement->root = memcpy(next, example.ids, example.segments[0].length * sizeof *next);
        next += example.segments[0].length;
    }
    placements_sort_by_root(placements, count);
    return true;
}

// An evaluation looks for prefixes among a step's worth of examples at a time.
bool packer_prepare(Packer *packer, Selection selection, Error *error) {
    size_t count = selection.count;
    Split split = selection.split;
    begin_batch(packer, NULL, count);
    packer->split = split;
    for (size_t i = 0; i < count; i++) {
        uint32_t example = selection_at(selection, i);
        LIST_PUSH(packer->dealer.placements,
                  (Placement){example, .size = tokens_size(packer->tokens, split, example)});
    }
    size_t most = (size_t)packer->settings->global_batch;
    for (size_t i = 0; packer->roots && i < count; i += most)
        if (!find_prefixes(packer, packer->dealer.placements.items + i, MIN(most, count - i), error))
            return false;
    share_out(packer);
    return true;
}

bool packer_prepare_list(Packer *packer, const Example *examples, size_t count, Error *error) {
    begin_batch(packer, examples, count);
    for (size_t i = 0; i < count; i++) {
        Placement placement = {.example = (uint32_t)i};
        if (!example_size(&examples[i], &placement.size, error) ||
            !check_example(packer, placement.size, error))
            return false;
        placement.root = examples[i].ids;
        LIST_PUSH(packer->dealer.placements, placement);
    }
    if (packer->roots)
        placements_sort_by_root(packer->dealer.placements.items, count);
    share_out(packer);
    return true;
}

Selection packer_begin_step(Packer *packer, int64_t step) {
    const Settings *settings = packer->settings;
    int64_t examples = (int64_t)tokens_count(packer->tokens, SPLIT_TRAIN);
    int64_t steps_per_epoch = divide_up(examples, settings->global_batch),
            epoch = (step - 1) / steps_per_epoch;
    if (epoch != packer->epoch) {
        for (int64_t i = 0; i < examples; i++)
            packer->order[i] = (uint32_t)i;
        if (settings->shuffle && epoch > 0) // the token file already has the first epoch's order
            shuffle(packer->order, examples, hash_combine(settings->shuffle_seed, epoch));
        packer->epoch = epoch;
    }
    packer->step_key = hash_combine(settings->dropout_seed, step);
    float *schedule = inputs_of(&packer->inputs, FEED_SCHEDULE);
    int64_t update = step - packer->skipped_steps;
    FOR_EACH (factor, packer->program->lr_factors) {
        *schedule++ = (float)(*factor * settings_learning_rate(settings, update));
        *schedule++ = (float)(1 - pow(settings->beta1, (double)update));
        *schedule++ = (float)(1 - pow(settings->beta2, (double)update));
    }
    int64_t first = (step - 1) % steps_per_epoch * settings->global_batch;
    return (Selection){SPLIT_TRAIN, packer->order, first, MIN(settings->global_batch, examples - first)};
}

bool packer_prepare_step(Packer *packer, int64_t step, Error *error) {
    return packer_prepare(packer, packer_begin_step(packer, step), error);
}

bool packer_prepare_part(Packer *packer, Range part, Error *error) {
    size_t end = MIN(part.end, tokens_count(packer->tokens, SPLIT_EVAL)), first = MIN(part.first, end);
    return packer_prepare(packer, (Selection){SPLIT_EVAL, NULL, first, end - first}, error);
}

bool packer_prepare_evaluation(Packer *packer, Error *error) {
    return packer_prepare_part(packer, (Range){0, SIZE_MAX}, error);
}

static int64_t steps_of_first_epoch(const Packer *packer) {
    int64_t examples = (int64_t)tokens_count(packer->tokens, SPLIT_TRAIN);
    return MIN(packer->settings->steps, divide_up(examples, packer->settings->global_batch));
}

int64_t packer_first_meetings(const Packer *packer) {
    return steps_of_first_epoch(packer) + (tokens_count(packer->tokens, SPLIT_EVAL) > 0);
}

bool packer_prepare_first_meeting(Packer *packer, int64_t batch, Error *error) {
    return batch <= steps_of_first_epoch(packer) ? packer_prepare_step(packer, batch, error)
                                                 : packer_prepare_evaluation(packer, error);
}

void packer_init(Packer *packer, const Program *program, Share share) {
    *packer = (Packer){.program = program, .share = share, .epoch = -1};
    packer->batch = (Batch){0, &packer->inputs, select_micro_batch, packer};
    packer->divider = (Divider){.part = share.part, .parts = share.parts};
    dividing_capacity(program, share.parts, false, packer->capacity);
    inputs_allocate(&packer->inputs, program, share.parts);
    FOR_EACH (instruction, program->instructions)
        packer->attends |= op_operand_named(instruction->op, "segments") >= 0;
}

static void allocate_for_sharing(Packer *packer) {
    const int64_t *capacity = packer->capacity;
    int64_t longest = 0, all = 0;
    for (Split split = 0; split < SPLIT_COUNT; split++)
        for (size_t i = 0; i < tokens_count(packer->tokens, split); i++) {
            int32_t length = tokens_size(packer->tokens, split, i).segments[0].length;
            longest = MAX(longest, length);
            all += length;
        }
    packer->roots = allocate(MIN(all, longest * packer->settings->global_batch) + 1, sizeof(int32_t));
    packer->sorting = allocate(capacity[COUNT_TOKENS] + capacity[COUNT_TARGETS], sizeof(int32_t));
}

bool packer_open(Packer *packer, Tokens *tokens, const Settings *settings, const Program *program,
                 Share share, Error *error) {
    size_t examples = tokens_count(tokens, SPLIT_TRAIN);
    packer_init(packer, program, share);
    packer->tokens = tokens;
    packer->settings = settings;
    dividing_capacity(program, share.parts, settings->share_prefixes, packer->capacity);
    if (!divider_open(&packer->divider, &packer->inputs, program, error))
        return false;
    packer->order = allocate(examples, sizeof *packer->order);
    begin_batch(packer, NULL,
                MAX(MIN(examples, (size_t)settings->global_batch), tokens_count(tokens, SPLIT_EVAL)));
    if (settings->share_prefixes)
        allocate_for_sharing(packer);
    bool trains_stored = settings->steps && (!settings->sampling.group || settings->sampled_share < 1);
    for (Split split = trains_stored ? 0 : SPLIT_EVAL; split < SPLIT_COUNT; split++)
        for (size_t i = 0; i < tokens_count(tokens, split); i++)
            if (!check_example(packer, tokens_size(tokens, split, i), error))
                return FAIL_AT(error, "the token file");
    return examples > 0 || FAIL(error, "the token file has no training examples");
}

void packer_close(Packer *packer) {
    inputs_free(&packer->inputs);
    free(packer->order);
    free(packer->starts.items);
    free(packer->roots);
    free(packer->sorting);
    dealer_free(&packer->dealer);
    divider_free(&packer->divider);
    *packer = (Packer){0};
}
