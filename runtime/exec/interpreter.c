#include "runtime/exec/interpreter.h"

#include <math.h>
#include <string.h>

#include "runtime/cluster/collectives.h"
#include "runtime/exec/verify.h"

typedef struct {
    Interpreter *interpreter;
    const Batch *batch;
    Metrics *metrics;
    int64_t selected, current; // micro-batches; the current one is -1 outside the loop
} Execution;

const FieldValues *inputs_find(const Inputs *inputs, const char *name) {
    FOR_EACH (feed, inputs->feeds)
        if (strcmp(feed->field.name, name) == 0)
            return feed;
    return NULL;
}

bool interpreter_open(Interpreter *interpreter, const Program *program, Cluster *cluster,
                      const Sources *sources, Error *error) {
    Machine *machine = cluster->machine;
    int32_t count = program_event_count(program);
    *interpreter = (Interpreter){program, machine, cluster, sources, allocate(count, sizeof(Event *)), NULL};
    for (int32_t i = 0; i < count; i++)
        if (!succeeded(machine->backend->event_create(machine->device, false, &interpreter->events[i]),
                       error))
            return false;
    return true;
}

void interpreter_close(Interpreter *interpreter) {
    free(interpreter->events);
    interpreter->events = NULL;
}

double metrics_value(const Metrics *metrics, const char *name) {
    for (int i = 0; i < metrics->count; i++)
        if (strcmp(metrics->items[i].name, name) == 0)
            return metrics->items[i].value;
    return NAN;
}

bool metrics_add(Metrics *metrics, const char *name, double value, Error *error) {
    if (metrics->count == MAX_METRICS)
        return FAIL(error, "a step or an evaluation may report at most %d metrics", MAX_METRICS);
    metrics->items[metrics->count].name = name;
    metrics->items[metrics->count++].value = value;
    return true;
}

static void receive_float(void *to, const void *piece, int64_t bytes) {
    memcpy(to, piece, bytes);
}

static bool report(Execution *execution, Stream stream, const report_args *args, Error *error) {
    Machine *machine = execution->interpreter->machine;
    float x = 0, divisor = 1;
    if (!machine_download(machine, stream, args->x, receive_float, &x, error) ||
        (args->divisor.columns &&
         !machine_download(machine, stream, args->divisor, receive_float, &divisor, error)))
        return false;
    return divisor == 0 ||
           metrics_add(execution->metrics, args->name, args->root ? sqrtf(x / divisor) : x / divisor, error);
}

static bool load(const Interpreter *interpreter, Stream stream, const load_args *args,
                 const StoredTensor *stored, Error *error) {
    Tensor out = args->out;
    int64_t first = args->first;
    if (args->group && *args->group) {
        first = collectives_member(interpreter->cluster, args->group) * out.columns;
        out.columns = MAX(0, MIN(out.columns, args->rows * args->columns - first));
    } else if (first < 0 || first > (args->rows ? args->rows * args->columns - out.rows * out.columns : 0))
        return FAIL(error, "it reads outside %s", args->name);
    return machine_load(interpreter->machine, stream, out, stored, first, error);
}

static bool load_pieces(const Interpreter *interpreter, const Instruction *instruction, Tensor out,
                        Error *error) {
    const load_fields *load = &instruction->load;
    const char *group = instruction_group(instruction);
    int64_t each = load->rows * load->columns, total = out.rows * out.columns;
    int64_t first = group ? collectives_member(interpreter->cluster, group) * total : load->first;
    for (int64_t done = 0, length; done < total; done += length) {
        int64_t within = (first + done) % each;
        length = MIN(each - within, total - done);
        Tensor part = {(char *)out.data + done * dtype_bytes(out.dtype), 1, length, length, out.dtype};
        const StoredTensor *stored =
            sources_find_piece(interpreter->sources, load, (first + done) / each, out.dtype, error);
        if (!stored || !machine_load(interpreter->machine, instruction->stream, part, stored, within, error))
            return false;
        pulse_beat(interpreter->cluster->pulse);
    }
    return true;
}

static bool copy_bytes(const Machine *machine, Stream stream, Tensor to, const void *from, Error *error) {
    return succeeded(machine->backend->transfer(machine->device, stream, to.data, from, tensor_bytes(to)),
                     error);
}

static bool issue(Execution *execution, const Instruction *instruction, const Arguments *args, Error *error) {
    const Interpreter *interpreter = execution->interpreter;
    Machine *machine = interpreter->machine;
    const Backend *backend = machine->backend;
    Stream stream = instruction->stream;
    switch (instruction->op) {
    case OP_load: {
        if (load_has_pieces(args->load.name))
            return load_pieces(interpreter, instruction, args->load.out, error);
        const StoredTensor *stored =
            sources_find(interpreter->sources, &instruction->load, args->load.out.dtype, error);
        StoredTensor oriented = stored ? *stored : (StoredTensor){0};
        oriented.read_transposed = args->load.transposed;
        return stored && load(interpreter, stream, &args->load, &oriented, error);
    }
    case OP_load_number: {
        float number;
        return sources_read_number(interpreter->sources, &instruction->load_number, &number, error) &&
               machine_upload(machine, stream, args->load_number.out, &number, error);
    }
    case OP_feed: {
        const FieldValues *feed = inputs_find(execution->batch->inputs, args->feed.name);
        if (!feed || !fields_match(feed->field, feed_of(interpreter->program, &instruction->feed)))
            return FAIL(error, "the routine has no input %s of that shape", args->feed.name);
        return machine_upload(machine, stream, args->feed.out, feed->values, error);
    }
    case OP_report:
        return report(execution, stream, &args->report, error);
    case OP_transfer:
        return copy_bytes(machine, stream, args->transfer.out, args->transfer.x.data, error);
    case OP_share: {
        int64_t member = collectives_member(interpreter->cluster, args->share.group);
        const char *from = (const char *)args->share.x.data + member * tensor_bytes(args->share.out);
        return copy_bytes(machine, stream, args->share.out, from, error);
    }
    case OP_all_reduce:
        if (args->all_reduce.last && execution->current >= 0 &&
            execution->current + 1 < execution->batch->micro_batches)
            return true;
        return collectives_issue(interpreter->cluster, stream, OP_all_reduce, args, error);
    case OP_all_sum: {
        Arguments sum = {.all_reduce = {.x = args->all_sum.out, .group = args->all_sum.group}};
        return copy_bytes(machine, stream, args->all_sum.out, args->all_sum.x.data, error) &&
               collectives_issue(interpreter->cluster, stream, OP_all_reduce, &sum, error);
    }
    case OP_all_to_all:
    case OP_all_gather:
    case OP_reduce_scatter:
    case OP_send:
    case OP_receive:
    case OP_exchange:
        return collectives_issue(interpreter->cluster, stream, instruction->op, args, error);
    case OP_record:
        return succeeded(backend->record(machine->device, stream, interpreter->events[args->record.event]),
                         error);
    case OP_wait:
        return succeeded(backend->stream_wait(machine->device, stream, interpreter->events[args->wait.event]),
                         error);
    default:
        return succeeded(backend->launch(machine->device, stream, instruction->op, args), error);
    }
}

static bool run_range(Execution *execution, Range range, Error *error) {
    const Interpreter *interpreter = execution->interpreter;
    const Program *program = interpreter->program;
    const Batch *batch = execution->batch;
    for (size_t i = range.first; i < range.end; i++) {
        const Instruction *instruction = &program->instructions.items[i];
        Arguments args;
        pulse_beat(interpreter->cluster->pulse);
        instruction_bind(program, instruction, batch->inputs->counts, interpreter->machine->arenas, &args);
        instruction_select_slots(program, instruction, execution->current, &args);
        if (!succeeded(op_check(instruction->op, &args), error) ||
            !issue(execution, instruction, &args, error))
            return fail_at_instruction(program, instruction, error);
        if (interpreter->profile &&
            !profile_mark(interpreter->profile, instruction, &args, batch->inputs->keys_per_query, error))
            return false;
    }
    return true;
}

static bool run_block(void *context, int32_t block, int64_t micro_batch, Error *error) {
    Execution *execution = context;
    const Batch *batch = execution->batch;
    if (micro_batch >= 0 && micro_batch != execution->selected) {
        if (!batch->select(batch->context, micro_batch, error))
            return false;
        execution->selected = micro_batch;
    }
    execution->current = micro_batch;
    return run_range(execution, program_block(execution->interpreter->program, block), error);
}

bool interpreter_run_part(Interpreter *interpreter, Range instructions, const Batch *batch, Error *error) {
    Execution execution = {interpreter, batch, &(Metrics){0}, .selected = -1, .current = -1};
    return run_range(&execution, instructions, error) && cluster_complete(interpreter->cluster, NULL, error);
}

bool interpreter_run(Interpreter *interpreter, int32_t routine, const Batch *batch, Metrics *metrics,
                     Error *error) {
    Execution execution = {interpreter, batch, metrics, .selected = -1};
    return program_walk(interpreter->program, routine, batch->micro_batches, run_block, &execution, error) &&
           cluster_complete(interpreter->cluster, NULL, error);
}

bool interpreter_trigger(Interpreter *interpreter, Trigger when, const Batch *batch, Metrics *metrics,
                         Error *error) {
    const Program *program = interpreter->program;
    for (int32_t routine = 0; routine < (int32_t)program->routines.count; routine++)
        if (program->routines.items[routine].when == when &&
            !interpreter_run(interpreter, routine, batch, metrics, error))
            return false;
    return true;
}

bool interpreter_issue(Interpreter *interpreter, int32_t block, const Inputs *inputs, Error *error) {
    Execution execution = {interpreter, &(Batch){.inputs = inputs}, &(Metrics){0}, .selected = -1};
    return run_block(&execution, block, -1, error);
}
