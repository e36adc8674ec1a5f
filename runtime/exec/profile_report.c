#include "runtime/exec/profile_report.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "runtime/base/file.h"
#include "runtime/base/json.h"

typedef struct {
    char label[80];
    int64_t calls;
    double seconds, roofline_s, flops, bytes;
} Row;

static void describe_extent(const Program *program, View view, bool of_rows, char *text, size_t size) {
    if (of_rows && view.count != COUNT_FIXED)
        snprintf(text, size, "%s", program_count(program, view.count).name);
    else
        snprintf(text, size, "%" PRId64, of_rows ? view.rows : view.columns);
}

// Matmuls of different shapes perform too differently to share a line.
static void label_row(const Program *program, const Instruction *instruction, Row *row) {
    Op op = instruction->op;
    if (op != OP_matmul && op != OP_matmul_fp8 && op != OP_matmul_nf4) {
        snprintf(row->label, sizeof row->label, "%s", OPS[op].name);
        return;
    }
    const View *operands = instruction->operands, out = operands[op_operand_named(op, "out")];
    char rows[21], inner[21];
    describe_extent(program, out, true, rows, sizeof rows);
    describe_extent(program, operands[0], op == OP_matmul && instruction->matmul.transpose_a, inner,
                    sizeof inner);
    snprintf(row->label, sizeof row->label, "%s %s x %s x %" PRId64 "%s", OPS[op].name, rows, inner,
             out.columns, operands[op_operand_named(op, "addend")].buffer ? " +" : "");
}

static void add_sample(Row *row, const Sample *sample, Rates rates) {
    row->calls++;
    row->seconds += sample->end_s - sample->start_s;
    row->roofline_s += fmax(sample->work.flops / rates.flops_per_s, sample->work.bytes / rates.bytes_per_s);
    row->flops += sample->work.flops;
    row->bytes += sample->work.bytes;
}

// Its bytes cross the link once, and the device's rates do not bound it.
static void add_transfer(Row *row, const Sample *sample) {
    row->calls++;
    row->seconds += sample->end_s - sample->start_s;
    row->bytes += sample->work.bytes / 2;
}

static int slowest_first(const void *a, const void *b) {
    double left = ((const Row *)a)->seconds, right = ((const Row *)b)->seconds;
    return (left < right) - (left > right);
}

static void print_row(const Row *row, double total_s, FILE *stream) {
    double seconds = fmax(row->seconds, 1e-12);
    fprintf(stream, "%-38s %6" PRId64 " %9.2f %5.1f%% %11.2f %8.1f %7.0f\n", row->label, row->calls,
            row->seconds * 1e3, 100 * row->seconds / total_s, row->roofline_s * 1e3,
            row->flops / seconds / 1e12, row->bytes / seconds / 1e9);
}

void profile_print(const Profile *profile, const Program *program, Rates rates, FILE *stream) {
    LIST(Row) rows = {0};
    Row kinds[WORK_KINDS] = {0}, beside[STREAM_COUNT] = {0}, total = {.label = "total"};
    FOR_EACH (sample, profile->samples) {
        Row fresh = {0};
        if (sample->instruction->stream != STREAM_COMPUTE) {
            if (sample->instruction->op == OP_transfer)
                add_transfer(&beside[sample->instruction->stream], sample);
            else if (sample->instruction->stream == STREAM_DEQUANTIZE && sample->work.bytes > 0)
                add_sample(&beside[STREAM_DEQUANTIZE], sample, rates);
            continue;
        }
        label_row(program, sample->instruction, &fresh);
        size_t index = 0;
        while (index < rows.count && strcmp(rows.items[index].label, fresh.label) != 0)
            index++;
        if (index == rows.count)
            LIST_PUSH(rows, fresh);
        add_sample(&rows.items[index], sample, rates);
        add_sample(&kinds[sample->work.kind], sample, rates);
        add_sample(&total, sample, rates);
    }
    if (rows.count)
        qsort(rows.items, rows.count, sizeof(Row), slowest_first);
    fprintf(stream, "%-38s %6s %9s %6s %11s %8s %7s\n", "op", "calls", "ms", "share", "roofline ms",
            "TFLOP/s", "GB/s");
    FOR_EACH (row, rows)
        print_row(row, total.seconds, stream);
    fputc('\n', stream);
    for (WorkKind kind = 0; kind < WORK_KINDS; kind++) {
        snprintf(kinds[kind].label, sizeof kinds[kind].label, "all %s", WORK_NAMES[kind]);
        print_row(&kinds[kind], total.seconds, stream);
    }
    print_row(&total, total.seconds, stream);
    for (Stream other = 0; other < STREAM_COUNT; other++) {
        snprintf(beside[other].label, sizeof beside[other].label, "%s, beside the above",
                 STREAM_NAMES[other]);
        if (beside[other].calls)
            print_row(&beside[other], total.seconds, stream);
    }
    free(rows.items);
}

static void write_event(const Sample *sample, const Program *program, FILE *stream) {
    const Instruction *instruction = sample->instruction;
    json_object *module = json_object_new_string(instruction->module);
    fprintf(stream,
            ",\n{\"name\":\"%s\",\"cat\":\"%s\",\"ph\":\"X\",\"pid\":1,\"tid\":%d,\"ts\":%.3f,\"dur\":%.3f,"
            "\"args\":{\"instruction\":%td,\"module\":%s,\"layer\":%d,\"flops\":%.0f,\"bytes\":%.0f}}",
            OPS[instruction->op].name, WORK_NAMES[sample->work.kind], instruction->stream + 1,
            round(sample->start_s * 1e9) / 1e3,
            (round(sample->end_s * 1e9) - round(sample->start_s * 1e9)) / 1e3,
            instruction - program->instructions.items, json_print(module, false), instruction->layer,
            sample->work.flops, sample->work.bytes);
    json_object_put(module);
}

bool profile_write_trace(const Profile *profile, const Program *program, const char *title, const char *path,
                         Error *error) {
    Draft draft;
    if (!draft_open(&draft, path, error))
        return false;
    fprintf(draft.stream,
            "{\"traceEvents\":[\n{\"name\":\"process_name\",\"ph\":\"M\",\"pid\":1,\"args\":{\"name\":"
            "\"%s\"}}",
            title);
    for (Stream stream = 0; stream < STREAM_COUNT; stream++)
        fprintf(draft.stream,
                ",\n{\"name\":\"thread_name\",\"ph\":\"M\",\"pid\":1,\"tid\":%d,\"args\":{\"name\":\"%s\"}}",
                stream + 1, STREAM_NAMES[stream]);
    FOR_EACH (sample, profile->samples)
        write_event(sample, program, draft.stream);
    fputs("\n]}\n", draft.stream);
    return draft_commit(&draft, error);
}
