// The CPU backend: memory, streams and events, with and without QLC_DELAY_ASYNC.
#include <stdlib.h>

#include "kernels/backend.h"
#include "tests/support/check.h"
#include "tests/support/twins/tensors.h"

static const Backend *const cpu = &CPU_BACKEND;

static Device *open_device(bool delaying) {
    Device *device;
    setenv("QLC_DELAY_ASYNC", delaying ? "1" : "0", 1);
    CHECK(!cpu->open(0, &device));
    return device;
}

static Event *new_event(Device *device) {
    Event *event;
    CHECK(!cpu->event_create(device, true, &event));
    return event;
}

static void move(Device *device, Stream stream, float *to, const float *from) {
    CHECK(!cpu->transfer(device, stream, to, from, sizeof *to));
}

static void fill(Device *device, Stream stream, float *to, double value) {
    CHECK(!cpu->launch(device, stream, OP_fill, &(Arguments){.fill = {{to, 1, 1, 1, DTYPE_F32}, value}}));
}

TEST(memory_is_aligned_given_once_and_committed_at_once) {
    enum { BYTES = 32 << 20 };
    Device *device = open_device(false);
    DeviceInfo info;
    void *memory, *pinned;
    int64_t before, after, free_bytes;
    CHECK(!cpu->describe(0, &info) && info.processors >= 1 && info.capability == 0);
    CHECK(!cpu->measure(device, &before, &free_bytes));
    CHECK(cpu->allocate(device, SPACE_DEVICE, INT64_MAX, &memory));
    CHECK(!cpu->allocate(device, SPACE_DEVICE, BYTES, &memory) && (uintptr_t)memory % 256 == 0);
    CHECK(!cpu->allocate(device, SPACE_PINNED, 0, &pinned));
    CHECK_CONTAINS(cpu->allocate(device, SPACE_DEVICE, 1, &pinned), "already");
    CHECK(!cpu->measure(device, &after, &free_bytes));
    CHECK_THAT(llabs(after - before - BYTES) < BYTES / 4, "%ld bytes became %ld", before, after);
    CHECK(free_bytes > 0 && free_bytes <= info.memory_bytes);
    cpu->close(device);
}

TEST(work_runs_at_once_by_default) {
    Device *device = open_device(false);
    float from = 1, to = 0;
    move(device, STREAM_UPLOAD, &to, &from);
    CHECK(to == 1);
    cpu->close(device);
}

TEST(delayed_work_runs_only_up_to_the_awaited_record) {
    Device *device = open_device(true);
    Event *event = new_event(device), *unrecorded = new_event(device);
    float from = 1, early = 0, late = 0, computed = 0;
    move(device, STREAM_UPLOAD, &early, &from);
    CHECK(!cpu->record(device, STREAM_UPLOAD, event));
    fill(device, STREAM_UPLOAD, &late, 3);
    fill(device, STREAM_COMPUTE, &computed, 4);
    CHECK(!cpu->host_wait(device, unrecorded) && !cpu->stream_wait(device, STREAM_COMPUTE, unrecorded));
    CHECK(early == 0 && computed == 4);
    from = 2; // what a missing wait would let the host do
    CHECK(!cpu->stream_wait(device, STREAM_COMPUTE, event) && early == 2 && late == 0);
    CHECK(!cpu->finish(device) && late == 3);
    cpu->close(device);
}

TEST(a_delayed_wait_keeps_the_record_that_it_saw) {
    Device *device = open_device(true);
    Event *uploaded = new_event(device), *downloaded = new_event(device);
    float value = 0, copy = 0;
    double seconds;
    fill(device, STREAM_UPLOAD, &value, 1);
    CHECK(!cpu->record(device, STREAM_UPLOAD, uploaded) &&
          !cpu->stream_wait(device, STREAM_DOWNLOAD, uploaded));
    move(device, STREAM_DOWNLOAD, &copy, &value);
    CHECK(!cpu->record(device, STREAM_DOWNLOAD, downloaded));
    fill(device, STREAM_UPLOAD, &value, 2);
    CHECK(!cpu->record(device, STREAM_UPLOAD, uploaded) && value == 0);
    CHECK(!cpu->host_wait(device, downloaded) && copy == 1 && value == 1);
    CHECK(!cpu->elapsed(device, downloaded, uploaded, &seconds) && value == 2 && seconds >= 0);
    fill(device, STREAM_UPLOAD, &value, 3);
    cpu->close(device);
    CHECK(value == 2);
}

TEST(segments_that_leave_their_operands_are_refused) {
    Segment damaged[][2] = {
        {{0, 2, 0, 2, -1}, {2, 3, 2, 3, -1}}, {{0, 2, 0, 2, -1}, {2, 1, 2, 1, -1}},
        {{0, 2, 0, 2, -1}, {9, 2, 2, 2, -1}}, {{0, 2, 0, 2, -1}, {2, 2, -2, 2, -1}},
        {{0, 3, 0, 2, -1}, {3, 1, 2, 2, -1}}, {{0, -1, 0, -1, -1}, {-1, 5, -1, 5, -1}},
        {{0, 2, 0, 2, 1}, {2, 2, 2, 2, -1}},  {{0, 2, 0, 2, -1}, {2, 2, 2, 2, 1}},
        {{0, 2, 0, 2, -1}, {2, 2, 2, 2, -2}},
    };
    Device *device = open_device(false);
    Tensor q = tensor_random(4, 8), out = tensor_like(q), lse = tensor_random(4, 1);
    for (size_t i = 0; i < sizeof damaged / sizeof *damaged; i++) {
        Tensor segments = tensor_of_integers(damaged[i], 2, SEGMENT_COLUMNS);
        Arguments forward = {.attention = {q, q, q, segments, out, lse, .head_size = 8}};
        Arguments backward = {
            .attention_backward = {q, q, q, segments, q, lse, q, out, out, out, .head_size = 8}};
        CHECK_THAT(cpu->launch(device, STREAM_COMPUTE, OP_attention, &forward), "forward took damage %zu", i);
        CHECK_THAT(cpu->launch(device, STREAM_COMPUTE, OP_attention_backward, &backward),
                   "backward took damage %zu", i);
    }
    cpu->close(device);
}
