#include "runtime/exec/verify.h"
#include "runtime/format/program_codec.h"
#include "tests/support/check.h"
#include "tests/support/small_program.h"

static const double FREQUENCIES[SMALL_COLUMNS / 2] = {1, 0.1, 1e-2, 1e-300};

// A sound program with every kind of attribute, an absent operand, two streams, a lag, a binding,
// a declared count and two optimizer groups.
static Bytes encoded_sample(void) {
    Program sample = small_program(), *program = &sample;
    View weight = small_buffer(program, 0, true), a = small_buffer(program, 1, false);
    View positions = small_buffer(program, 2, false), b = small_buffer(program, 3, false);
    weight.count = COUNT_FIXED;
    weight.rows = SMALL_COLUMNS;
    positions.columns = positions.stride = 1;
    program->buffers.items[positions.buffer].dtype = DTYPE_I32;
    program->calls.items[SMALL_BACKWARD].lag = 3;
    LIST_PUSH(program->counts, (CountInfo){"picked", COUNT_EXAMPLES, .factor = 4});
    LIST_PUSH(program->lr_factors, 1);
    LIST_PUSH(program->lr_factors, 16);
    View picked = small_buffer(program, 4, false);
    picked.count = PACKING_COUNTS;
    const Numbers *frequencies = program_numbers(program, FREQUENCIES, COUNT_OF(FREQUENCIES));
    APPEND(program, LOAD, UPLOAD, load, .out = weight, .source = "model", .name = "größe");
    APPEND(program, FORWARD, COMPUTE, feed, .out = positions, .name = "positions");
    APPEND(program, FORWARD, COMPUTE, rope_table, .positions = positions, .table = a,
           .frequencies = frequencies, .scale = 1);
    APPEND(program, FORWARD, COMPUTE, matmul, .a = a, .b = weight, .out = b, .transpose_b = 1, .alpha = 0.1);
    APPEND(program, BACKWARD, COMPUTE, record, .event = 2);
    APPEND(program, UPDATE, DOWNLOAD, wait, .event = 2);
    APPEND(program, UPDATE, DOWNLOAD, random, .out = weight, .seed = INT64_MIN, .scale = 1);
    APPEND(program, UPDATE, DOWNLOAD, fill, .out = picked);
    program->instructions.items[3].module = "mlp.up_proj";
    program->instructions.items[3].layer = NO_LAYER;
    LIST_PUSH(program->bindings, (Binding){"weight", OPTIMIZER_FILE, weight, .vector = false});
    Bytes bytes = {0};
    program_encode(program, &bytes);
    program_free(program);
    return bytes;
}

// From a copy of the exact length, so that a sanitizer sees any read past it.
static bool is_accepted(const char *data, size_t length, Error *error) {
    char *copy = memcpy(allocate(length, 1), data, length);
    Program program;
    error->message[0] = '\0';
    bool ok = program_decode(copy, length, &program, error) && verify_instructions(&program, error) &&
              verify_placement(&program, error);
    CHECK(ok || error->message[0]);
    program_free(&program);
    free(copy);
    return ok;
}

TEST(a_program_round_trips) {
    Bytes bytes = encoded_sample(), again = {0};
    Program program;
    Error error;
    CHECK_THAT(is_accepted(bytes.items, bytes.count, &error), "%s", error.message);
    CHECK(program_decode(bytes.items, bytes.count, &program, &error));
    const Instruction *items = program.instructions.items;
    CHECK(program.instructions.count == 8 && program.calls.items[SMALL_BACKWARD].lag == 3);
    CHECK(items[0].stream == STREAM_UPLOAD && strcmp(items[0].load.name, "größe") == 0);
    CHECK(items[2].rope_table.frequencies->count == 4 &&
          items[2].rope_table.frequencies->values[3] == 1e-300);
    CHECK(items[3].matmul.alpha == 0.1 && !items[3].matmul.addend.buffer && items[3].layer == NO_LAYER);
    CHECK(strcmp(items[3].module, "mlp.up_proj") == 0 && items[6].random.seed == INT64_MIN);
    CHECK(views_equal(program.bindings.items[0].view, items[3].matmul.b));
    CHECK(program_capacity(&program, items[7].fill.out.count) == 16 && program.lr_factors.items[1] == 16);
    CHECK(strcmp(program.routines.items[1].name, "step") == 0 &&
          program.routines.items[1].when == TRIGGER_STEP);
    program_encode(&program, &again);
    CHECK(again.count == bytes.count && memcmp(again.items, bytes.items, bytes.count) == 0);
    program_free(&program);
    free(bytes.items);
    free(again.items);
}

TEST(every_other_length_is_refused) {
    Bytes bytes = encoded_sample();
    Error error;
    size_t length = bytes.count;
    LIST_PUSH(bytes, '\0');
    for (size_t cut = 0; cut <= bytes.count; cut++)
        CHECK(is_accepted(bytes.items, cut, &error) == (cut == length));
    free(bytes.items);
}

TEST(names_from_a_later_version_are_quoted) {
    static const char *const KNOWN[][2] = {
        {"rope_table", "op Xope_table"}, {"frequencies", "attribute Xrequencies"}, {"out", "operand Xut"}};
    for (size_t i = 0; i < COUNT_OF(KNOWN); i++) {
        Bytes bytes = encoded_sample();
        Error error;
        char *name = memmem(bytes.items, bytes.count, KNOWN[i][0], strlen(KNOWN[i][0]));
        CHECK(name);
        *name = 'X';
        CHECK(!is_accepted(bytes.items, bytes.count, &error));
        CHECK_CONTAINS(error.message, KNOWN[i][1]);
        free(bytes.items);
    }
}

// Each byte in turn becomes other bytes, and numbers at the edges of what the format allows.
TEST(mutated_bytes_are_refused_with_a_message_or_are_still_sound) {
    static const char *const REPLACEMENTS[] = {
        "",
        "\x01",
        "\x02",
        "\x03",
        "\x04",
        "\x10",
        "\x7e",
        "\x80",
        "\x80\x80\x80\x80\x10",
        "\x80\x80\x80\x80\x80\x80\x08",
        "\xfe\xff\xff\xff\xff\xff\xff\xff\xff\x01",
        "\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
    };
    Bytes bytes = encoded_sample(), mutant = {0};
    size_t refused = 0;
    for (size_t at = 0; at < bytes.count; at++)
        for (size_t i = 0; i < COUNT_OF(REPLACEMENTS); i++) {
            Error error;
            mutant.count = 0;
            bytes_append(&mutant, bytes.items, at);
            bytes_append(&mutant, REPLACEMENTS[i], MAX(strlen(REPLACEMENTS[i]), 1));
            bytes_append(&mutant, bytes.items + at + 1, bytes.count - at - 1);
            refused += !is_accepted(mutant.items, mutant.count, &error);
        }
    CHECK(refused > bytes.count * COUNT_OF(REPLACEMENTS) / 2);
    free(bytes.items);
    free(mutant.items);
}
