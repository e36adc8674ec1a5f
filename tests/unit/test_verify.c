// The verifiers reject each bad program for its own reason, and accept its corrected twin.
#include "runtime/exec/verify.h"
#include "tests/support/check.h"
#include "tests/support/small_program.h"

static void check_twins(void (*build)(Program *, bool broken), const char *reason) {
    for (int broken = 0; broken < 2; broken++) {
        Program program = small_program();
        Error error = {""};
        build(&program, broken);
        bool accepted = verify_instructions(&program, &error) && verify_placement(&program, &error);
        CHECK_THAT(accepted != broken, "%s", broken ? "the bad program is accepted" : error.message);
        CHECK_CONTAINS(error.message, broken ? reason : "");
        program_free(&program);
    }
}

#define TWINS(name, reason)                                                                                  \
    static void build_##name(Program *program, bool broken);                                                 \
    TEST(name) {                                                                                             \
        check_twins(build_##name, reason);                                                                   \
    }                                                                                                        \
    static void build_##name(Program *program, bool broken)

static View columns_of(View view, int64_t first, int64_t count) {
    view.offset += first;
    view.columns = count;
    return view;
}

// ---- Placement

TWINS(live_buffers_overlap, "instruction 3 (copy): buffer 2 was never written, or another buffer has") {
    View a = small_buffer(program, 0, false), b = small_buffer(program, 2, false);
    View c = small_buffer(program, 1, false);
    program->buffers.items[c.buffer].offset_bytes -= broken ? BUFFER_ALIGNMENT : 0;
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
    APPEND(program, FORWARD, COMPUTE, copy, .x = a, .out = b);
    APPEND(program, FORWARD, COMPUTE, copy, .x = b, .out = c);
    APPEND(program, BACKWARD, COMPUTE, copy, .x = a, .out = b);
}

TWINS(only_a_dead_buffer_gives_up_its_place, "overwritten") {
    View a = small_buffer(program, 0, false), b = small_buffer(program, 1, false);
    View c = small_buffer(program, 0, false);
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
    APPEND(program, FORWARD, COMPUTE, copy, .x = a, .out = b);
    APPEND(program, FORWARD, COMPUTE, copy, .x = broken ? a : b, .out = c);
}

TWINS(read_before_write, "never written") {
    View a = small_buffer(program, 0, false), b = small_buffer(program, 1, false);
    APPEND(program, FORWARD, COMPUTE, fill, .out = broken ? b : a);
    APPEND(program, FORWARD, COMPUTE, copy, .x = a, .out = b);
    APPEND(program, BACKWARD, COMPUTE, fill, .out = a);
}

TWINS(a_weight_overwritten_after_its_last_read_of_the_step, "persistent buffer 2 is overwritten") {
    View weight = small_buffer(program, 0, true), a = small_buffer(program, 1, false);
    View late = small_buffer(program, broken ? 0 : 1, false);
    APPEND(program, LOAD, COMPUTE, fill, .out = weight);
    APPEND(program, FORWARD, COMPUTE, copy, .x = weight, .out = a);
    APPEND(program, UPDATE, COMPUTE, fill, .out = late);
}

TWINS(a_total_overwritten_by_the_next_micro_batch, "overwritten") {
    View total = small_buffer(program, 0, false), a = small_buffer(program, 1, false);
    View late = small_buffer(program, broken ? 0 : 1, false);
    program->calls.items[SMALL_FORWARD].phase = PHASE_BEFORE;
    APPEND(program, FORWARD, COMPUTE, fill, .out = total);
    APPEND(program, BACKWARD, COMPUTE, fill, .out = a);
    APPEND(program, BACKWARD, COMPUTE, add, .a = total, .b = a, .out = total);
    APPEND(program, BACKWARD, COMPUTE, fill, .out = late);
}

TWINS(a_corrupted_pool, "persistent buffer 2 is overwritten in routine pool") {
    View weight = small_buffer(program, 0, true), table = small_buffer(program, broken ? 0 : 1, false);
    ADD_ROUTINE(program, "pool", TRIGGER_ONCE, CALL(BEFORE, SMALL_EXTRA));
    APPEND(program, LOAD, COMPUTE, fill, .out = weight);
    APPEND(program, EXTRA, COMPUTE, fill, .out = table);
    APPEND(program, EXTRA, COMPUTE, all_reduce, .x = table, .group = "world");
}

TWINS(only_a_persistent_buffer_outlasts_its_routine, "(all_reduce): buffer 2 was never written") {
    View table = small_buffer(program, 0, !broken);
    ADD_ROUTINE(program, "pool", TRIGGER_ONCE, CALL(BEFORE, SMALL_EXTRA));
    APPEND(program, LOAD, COMPUTE, fill, .out = table);
    APPEND(program, EXTRA, COMPUTE, all_reduce, .x = table, .group = "world");
}

// As a cache for sampling does, which every tick reads and writes.
TWINS(a_routines_buffer_shares_bytes_with_another_routines_only, "overwritten") {
    View a = small_buffer(program, 0, false), cache = small_buffer(program, 0, false);
    View late = small_buffer(program, broken ? 0 : 1, false);
    ADD_ROUTINE(program, "sample", TRIGGER_SAMPLING, CALL(BEFORE, SMALL_EXTRA), CALL(LOOP, SMALL_LAST));
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
    APPEND(program, EXTRA, COMPUTE, fill, .out = cache);
    APPEND(program, LAST, COMPUTE, scale, .x = cache, .out = cache);
    APPEND(program, LAST, COMPUTE, fill, .out = late);
}

// One stream fills a buffer for another to read. Event 0 says that it is full, and event 1 that it is free.
static void hand_over(Program *program, bool waits_until_full, bool waits_until_free) {
    View a = small_buffer(program, 0, false), b = small_buffer(program, 1, false);
    if (waits_until_free)
        APPEND(program, FORWARD, UPLOAD, wait, .event = 1);
    APPEND(program, FORWARD, UPLOAD, fill, .out = a);
    APPEND(program, FORWARD, UPLOAD, record, .event = 0);
    if (waits_until_full)
        APPEND(program, FORWARD, COMPUTE, wait, .event = 0);
    APPEND(program, FORWARD, COMPUTE, copy, .x = a, .out = b);
    APPEND(program, FORWARD, COMPUTE, record, .event = 1);
}

TWINS(a_read_needs_an_event_after_another_streams_write, "(copy): no event orders it") {
    hand_over(program, !broken, true);
}

TWINS(the_next_ticks_write_needs_an_event_after_another_streams_read, "(fill): no event orders it") {
    hand_over(program, true, !broken);
}

TWINS(an_event_recorded_too_soon, "(copy): no event orders it") {
    View a = small_buffer(program, 0, false), b = small_buffer(program, 1, false);
    APPEND(program, UPDATE, UPLOAD, record, .event = broken ? 0 : 1);
    APPEND(program, UPDATE, UPLOAD, fill, .out = a);
    APPEND(program, UPDATE, UPLOAD, record, .event = broken ? 1 : 0);
    APPEND(program, UPDATE, COMPUTE, wait, .event = 0);
    APPEND(program, UPDATE, COMPUTE, copy, .x = a, .out = b);
}

TWINS(streams_share_bytes_only_in_order_even_through_a_third, "no event orders it") {
    View a = small_buffer(program, 0, false), b = small_buffer(program, 0, false);
    APPEND(program, UPDATE, UPLOAD, fill, .out = a);
    APPEND(program, UPDATE, UPLOAD, record, .event = 0);
    APPEND(program, UPDATE, DOWNLOAD, wait, .event = broken ? 2 : 0);
    APPEND(program, UPDATE, DOWNLOAD, record, .event = 1);
    APPEND(program, UPDATE, COMPUTE, wait, .event = 1);
    APPEND(program, UPDATE, COMPUTE, fill, .out = b);
}

TWINS(a_lagged_block_reads_the_next_micro_batchs_data, "another micro-batch's data") {
    View a = small_buffer(program, 0, false), b = small_buffer(program, 1, false);
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
    APPEND(program, BACKWARD, COMPUTE, copy, .x = a, .out = b);
    Call *calls = program->calls.items, forward = calls[SMALL_FORWARD], backward = calls[SMALL_BACKWARD];
    backward.lag = 1; // sound only if it runs before the tick's forward block
    calls[SMALL_FORWARD] = broken ? forward : backward;
    calls[SMALL_BACKWARD] = broken ? backward : forward;
}

TWINS(each_micro_batch_in_flight_needs_a_slot, "another micro-batch's data") {
    View a = small_buffer(program, 0, false), b = small_buffer(program, 3, false);
    program->buffers.items[a.buffer].extra_slots = broken ? 1 : 2;
    program->calls.items[SMALL_BACKWARD].lag = 2;
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
    APPEND(program, BACKWARD, COMPUTE, copy, .x = a, .out = b);
}

TWINS(a_posted_buffer_is_left_alone_until_the_exchange, "still waiting for its exchange") {
    View a = small_buffer(program, 0, true);
    if (!broken)
        APPEND(program, FORWARD, COMPUTE, exchange, .group = "world");
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
    APPEND(program, FORWARD, COMPUTE, send, .x = a, .group = "world");
    APPEND(program, UPDATE, COMPUTE, exchange, .group = "world");
}

TWINS(a_routine_leaves_nothing_posted, "ends before an exchange") {
    View a = small_buffer(program, 0, true);
    APPEND(program, UPDATE, COMPUTE, receive, .out = a, .group = "world");
    if (!broken)
        APPEND(program, UPDATE, COMPUTE, exchange, .group = "world");
}

TWINS(one_part_of_a_buffer_is_summed_while_another_is_written, "(fill): no event orders it") {
    View whole = small_buffer(program, 0, true),
         half = {whole.buffer, .rows = 1, .columns = 64, .stride = 64};
    View other = half;
    other.offset = broken ? 63 : 64;
    APPEND(program, LOAD, COMPUTE, fill, .out = whole);
    APPEND(program, UPDATE, COLLECTIVE, all_reduce, .x = half, .group = "world");
    APPEND(program, UPDATE, COMPUTE, fill, .out = other);
}

TWINS(the_update_reads_only_the_last_micro_batch, "another micro-batch's data") {
    View a = small_buffer(program, 0, !broken), b = small_buffer(program, 1, false);
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
    APPEND(program, UPDATE, COMPUTE, copy, .x = a, .out = b);
}

TWINS(a_buffer_outside_its_arena, "buffer 2 reaches outside its arena") {
    small_buffer(program, broken ? SMALL_SLOTS : SMALL_SLOTS - 1, false);
}

TWINS(a_buffer_on_the_staging_buffer, "overlaps the staging buffer") {
    View a = small_buffer(program, MIN_STAGING_BYTES / SMALL_SLOT_BYTES - broken, false);
    program->buffers.items[a.buffer].space = SPACE_PINNED;
    program->arena_bytes[SPACE_PINNED] *= 2;
}

// ---- Instructions

TWINS(a_view_past_its_buffer, "out reaches outside its buffer") {
    View a = columns_of(small_buffer(program, 0, false), broken ? 5 : 4, 4);
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
}

TWINS(a_stride_that_overflows, "out reaches outside its buffer") {
    View a = small_buffer(program, 0, false);
    if (broken)
        a = (View){a.buffer, COUNT_FIXED, 0, ((int64_t)1 << 32) + 1, 1, (int64_t)1 << 32, 0};
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
}

TWINS(more_rows_than_the_capacity, "more rows than the plan's capacity") {
    View a = small_buffer(program, 0, false);
    a.first_row = broken;
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
}

TWINS(an_operand_follows_another_count_of_equal_capacity, "instruction 1 (copy): ") {
    View a = small_buffer(program, 0, false), b = small_buffer(program, 1, false);
    b.count = broken ? COUNT_TARGETS : COUNT_TOKENS;
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
    APPEND(program, FORWARD, COMPUTE, copy, .x = a, .out = b);
}

TWINS(an_operand_follows_a_declared_count_of_equal_capacity, "instruction 1 (copy): ") {
    View a = small_buffer(program, 0, false), b = small_buffer(program, 1, false);
    LIST_PUSH(program->counts, (CountInfo){"routed", COUNT_EXAMPLES,
                                           .factor = SMALL_TOKENS / program->capacity[COUNT_EXAMPLES]});
    a.count = PACKING_COUNTS;
    b.count = broken ? COUNT_TOKENS : PACKING_COUNTS;
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
    APPEND(program, FORWARD, COMPUTE, copy, .x = a, .out = b);
    CHECK(view_bind(program, a, (int64_t[PACKING_COUNTS]){[COUNT_EXAMPLES] = 3}, NULL).rows == 12);
}

TWINS(an_operand_is_absent, "instruction 1 (add): ") {
    View a = small_buffer(program, 0, false), b = small_buffer(program, 1, false);
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
    APPEND(program, FORWARD, COMPUTE, add, .a = a, .b = broken ? (View){0} : a, .out = b);
}

TWINS(only_the_named_input_may_be_written_over, "out overlaps b") {
    View a = small_buffer(program, 0, false), b = small_buffer(program, 1, false);
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
    APPEND(program, FORWARD, COMPUTE, fill, .out = b);
    APPEND(program, FORWARD, COMPUTE, add, .a = a, .b = b, .out = broken ? b : a);
}

TWINS(columns_of_one_buffer_overlap_in_part, "out overlaps x") {
    View a = small_buffer(program, 0, false);
    APPEND(program, FORWARD, COMPUTE, fill, .out = a);
    APPEND(program, FORWARD, COMPUTE, scale, .x = columns_of(a, 0, 4), .out = columns_of(a, 4 - broken, 4));
}

static void feed_tokens(Program *program, const char *name, Count count) {
    View a = small_buffer(program, 0, false);
    program->buffers.items[a.buffer].dtype = DTYPE_I32;
    APPEND(program, FORWARD, COMPUTE, feed, .out = {a.buffer, count, 0, SMALL_TOKENS, 1, 1, 0}, .name = name);
}

TWINS(an_unknown_feed, "no such input") {
    feed_tokens(program, broken ? "pixels" : "tokens", COUNT_TOKENS);
}

TWINS(a_feed_of_the_wrong_count, "the input's shape") {
    feed_tokens(program, "tokens", broken ? COUNT_TARGETS : COUNT_TOKENS);
}

TWINS(a_field_of_a_count_that_examples_cannot_hold, "no such input") {
    program->capacity[COUNT_SEGMENTS] = SMALL_TOKENS;
    feed_tokens(program, "field.label", broken ? COUNT_SEGMENTS : COUNT_TARGETS);
}

TWINS(the_schedule_has_a_row_for_each_optimizer_group, "the input's shape") {
    for (int group = 0; group < 2 - broken; group++)
        LIST_PUSH(program->lr_factors, 1);
    View out = {small_buffer(program, 0, false).buffer, .rows = 2, .columns = 3, .stride = 3};
    APPEND(program, UPDATE, COMPUTE, feed, .out = out, .name = "schedule");
}

TWINS(an_event_out_of_range, "event") {
    APPEND(program, FORWARD, COMPUTE, record, .event = broken ? MAX_EVENTS : 0);
}

TWINS(a_negative_event, "event") {
    APPEND(program, FORWARD, COMPUTE, wait, .event = broken ? -1 : 0);
}

TWINS(blocks_out_of_order, "outside its block") {
    APPEND(program, BACKWARD, COMPUTE, record, .event = 0);
    APPEND(program, UPDATE, COMPUTE, record, .event = 0);
    program->instructions.items[1].block = broken ? SMALL_FORWARD : SMALL_UPDATE;
}

TWINS(a_temporary_is_saved, "tensor kept cannot be saved") {
    View a = small_buffer(program, 0, !broken);
    APPEND(program, LOAD, COMPUTE, fill, .out = a);
    LIST_PUSH(program->bindings, (Binding){"kept", OPTIMIZER_FILE, a, .vector = false});
}

TWINS(a_saved_tensor_that_nothing_writes, "tensor kept is saved but never written") {
    View a = small_buffer(program, 0, true), b = small_buffer(program, 0, true);
    APPEND(program, LOAD, COMPUTE, fill, .out = broken ? b : a);
    LIST_PUSH(program->bindings, (Binding){"kept", OPTIMIZER_FILE, a, .vector = false});
}
