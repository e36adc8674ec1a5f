// The twin harness must catch each kind of fault, or a pass on a GPU would mean nothing. Here the CPU backend
// plays a device whose kernel does one thing wrong after computing the right result.
#include "kernels/cpu/span.h"
#include "tests/support/twins/twins.h"

static void (*fault)(const Arguments *args);

static const char *faulty_launch(Device *device, Stream stream, Op op, const Arguments *args) {
    const char *failure = CPU_BACKEND.launch(device, stream, op, args);
    fault(args);
    return failure;
}

static void check_caught(Op op, void (*chosen)(const Arguments *), const char *complaint) {
    Backend faulty = CPU_BACKEND;
    faulty.launch = faulty_launch;
    fault = chosen;
    char *text;
    size_t length;
    FILE *report = open_memstream(&text, &length);
    int failures = twins_failures(&faulty, op, cpu_reference, report);
    fclose(report);
    CHECK(failures > 1);
    CHECK_CONTAINS(text, complaint);
    free(text);
}

static void write_past_the_row(const Arguments *args) {
    f32_row(&args->group_sum.out, 0)[1] = 0;
}

static void change_an_input(const Arguments *args) {
    *f32_row(&args->group_sum.x, 0) = 7;
}

static void read_a_guard(const Arguments *args) {
    if (args->group_sum.out.rows)
        *f32_row(&args->group_sum.out, 0) += 0 * f32_row(&args->group_sum.x, 0)[-1];
}

static void be_slightly_off(const Arguments *args) {
    if (args->group_sum.out.rows)
        *f32_row(&args->group_sum.out, 0) *= 1.0001f;
}

static void vary_the_last_bit(const Arguments *args) {
    static unsigned launches;
    if (args->group_sum.out.rows)
        *(uint32_t *)args->group_sum.out.data ^= launches++ % 2;
}

static void write_past_the_scratch(const Arguments *args) {
    const Tensor *scratch = &args->attention.scratch;
    if (scratch->columns)
        ((uint8_t *)scratch->data)[scratch->columns] = 0;
}

TEST(stray_writes_are_caught) {
    check_caught(OP_group_sum, write_past_the_row,
                 "wrote outside its outputs, 4 bytes from the start of out");
    check_caught(OP_group_sum, change_an_input, "wrote outside its outputs, 0 bytes from the start of x");
    check_caught(OP_attention, write_past_the_scratch, "wrote past its scratch");
}

TEST(a_stray_read_is_caught) {
    check_caught(OP_group_sum, read_a_guard, "nan, not");
}

TEST(an_error_of_one_in_ten_thousand_is_caught) {
    check_caught(OP_group_sum, be_slightly_off, "wrong, first at [0, 0]");
}

TEST(results_that_vary_are_caught) {
    check_caught(OP_group_sum, vary_the_last_bit, "a second run gave other bits");
}
