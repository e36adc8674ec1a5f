// Prices a derived step for the search: what each region costs and holds, and what it saves for its backward
// pass.
#include "compiler/graph/regions.h"
#include "compiler/passes/memory/recompute.h"
#include "compiler/planner/cost.h"

typedef struct {
    double forward_s, backward_s, hidden_s, restored_token_bytes, mixed_token_bytes;
    double dequantize_s, hidden_dequantize_s; // that keeping the weights dequantized spares
    double dequantized_bytes;                 // and adds
    bool reads_codes;
} Totals;

typedef struct {
    const Graph *graph;
    const Conditions *conditions;
    Program usual;   // the graph's, with the counts that an average micro-batch works on
    double *seconds; // by instruction
    Totals *totals;  // by region
    Remaking remaking;
    double remaking_s, dequantize_s; // of the value at hand, and the part of that
} Pricer;

static void add_to(json_object *object, const char *key, double amount) {
    json_object_object_add(object, key, json_object_new_double(json_number(object, key, 0) + amount));
}

static json_object *add_list(json_object *object, const char *key) {
    json_object *list = json_object_new_array();
    json_object_object_add(object, key, list);
    return list;
}

static double row_bytes(const Graph *graph, View view) {
    return (double)(view.columns * dtype_bytes(graph_buffer(graph, view)->dtype));
}

// 0 unless its rows follow the tokens, or the targets, which may be as many.
static double token_bytes(const Graph *graph, View view) {
    CountInfo count = program_count(&graph->program, view.count);
    return count.base == COUNT_TOKENS || count.base == COUNT_TARGETS
               ? (double)count.factor * row_bytes(graph, view)
               : 0;
}

static void add_remaking(void *context, const Instruction *writer) {
    Pricer *pricer = context;
    double seconds = pricer->seconds[writer - pricer->graph->program.instructions.items];
    pricer->remaking_s += seconds;
    pricer->dequantize_s += dequantizes_for_matmul(pricer->graph, writer) ? seconds : 0;
}

// The saved buffers that one instruction begins are kept, offloaded or recomputed together.
static void price_saved(Pricer *pricer, const Region *region, json_object *list) {
    const Graph *graph = pricer->graph;
    const Instruction *last_writer = NULL;
    json_object *entry = NULL, *buffers = NULL;
    FOR_EACH (value, region->saved) {
        const Instruction *writer = uses_writes(&graph->uses, *value).items[0].instruction;
        if (token_bytes(graph, *value) == 0)
            continue;
        if (writer != last_writer) {
            json_object_array_add(list, entry = json_object_new_object());
            buffers = add_list(entry, "buffers");
            pricer->remaking.round++;
        }
        pricer->remaking_s = pricer->dequantize_s = 0;
        remake(&pricer->remaking, *value);
        if (can_remake(graph, *value) && (writer != last_writer || json_number(entry, "recompute_s", 0) > 0))
            add_to(entry, "recompute_s", pricer->remaking_s);
        else
            json_object_object_del(entry, "recompute_s");
        add_to(entry, "dequantize_s", pricer->dequantize_s);
        json_object_array_add(buffers, json_object_new_int(value->buffer));
        add_to(entry, "token_bytes", token_bytes(graph, graph_whole(graph, *value)));
        last_writer = writer;
    }
}

static double parameter_bytes(const Graph *graph, const Parameter *parameter) {
    double bytes = (double)parameter->state_bytes;
    for (int part = 0; part < QUANTIZED_PARTS; part++)
        bytes += row_bytes(graph, parameter->storage.parts[part]);
    return bytes +
           (parameter->value.buffer ? (double)parameter->value.rows * row_bytes(graph, parameter->value) : 0);
}

// A tied table counts on both sides.
static void price_memory(const Graph *graph, const Region *region, json_object *prices) {
    FOR_EACH (index, region->parameters) {
        const Parameter *parameter = graph_parameter(graph, *index);
        add_to(prices, "parameter_bytes", parameter_bytes(graph, parameter));
        if (parameter->role == PARAMETER_EMBEDDING &&
            graph_buffer(graph, parameter->value)->use == USE_WEIGHTS) {
            add_to(prices, "table_bytes", parameter_bytes(graph, parameter));
            add_to(prices, "table_token_bytes", row_bytes(graph, parameter->value));
        }
    }
    FOR_EACH (weight, region->weights)
        add_to(prices, "weight_bytes", (double)buffer_bytes(graph_buffer(graph, *weight)));
}

static json_object *new_memory_prices(void) {
    return json_tokener_parse(
        "{\"parameter_bytes\": 0, \"weight_bytes\": 0, \"table_bytes\": 0, \"table_token_bytes\": 0}");
}

static json_object *price_layer(Pricer *pricer, int32_t index) {
    const Graph *graph = pricer->graph;
    const Conditions *conditions = pricer->conditions;
    const Totals *totals = &pricer->totals[index];
    json_object *layer = new_memory_prices();
    price_memory(graph, &graph->regions.items[index], layer);
    price_saved(pricer, &graph->regions.items[index], add_list(layer, "saved"));
    FOR_EACH (number, graph->regions.items[index].parameters) {
        const Parameter *parameter = graph_parameter(graph, *number);
        if (parameter->experts)
            json_object_object_add(layer, "has_experts", json_object_new_boolean(true));
        if (*parameter->checkpoint.prefix)
            json_object_object_add(layer, "teaches", json_object_new_boolean(true));
        if (parameter->run && parameter->trained)
            add_to(layer, "divided_parameters", (double)(parameter->exact.rows * parameter->exact.columns));
    }
    add_to(layer, "forward_s", totals->forward_s);
    add_to(layer, "backward_s", totals->backward_s);
    add_to(layer, "hidden_s", totals->hidden_s);
    add_to(layer, "mixed_token_bytes", totals->mixed_token_bytes);
    if (totals->reads_codes)
        json_object_object_add(layer, "reads_codes", json_object_new_boolean(true));
    if (totals->dequantized_bytes > 0) {
        add_to(layer, "dequantize_s", totals->dequantize_s);
        add_to(layer, "hidden_dequantize_s", totals->hidden_dequantize_s);
        add_to(layer, "dequantized_bytes", totals->dequantized_bytes);
    }
    if (totals->restored_token_bytes > 0) {
        add_to(layer, "restored_token_bytes", totals->restored_token_bytes);
        add_to(layer, "restore_s",
               totals->restored_token_bytes * (double)conditions->counts[COUNT_TOKENS] /
                   conditions->speeds.bytes_per_s);
    }
    Views crossing = regions_crossing(graph, index + 1);
    add_to(layer, "crossing_token_bytes", 0);
    FOR_EACH (value, crossing)
        add_to(layer, "crossing_token_bytes", row_bytes(graph, *value));
    free(crossing.items);
    return layer;
}

// Each member sends and receives all of the whole but its own share, which is at capacity if it is full.
static double message_seconds(const Pricer *pricer, const Instruction *instruction) {
    const Conditions *conditions = pricer->conditions;
    json_object *link = json_member(conditions->links, instruction_group(instruction), json_type_object);
    double bytes = 0;
    if (!link || !block_loops(&pricer->usual, instruction->block))
        return 0;
    FOR_EACH_OPERAND (view, role, instruction) {
        double rows = (double)view_bind(&pricer->usual, *view, conditions->counts, NULL).rows;
        bool full = program_count(&pricer->graph->program, view->count).full;
        bytes = MAX(bytes, rows * row_bytes(pricer->graph, *view) / (full ? conditions->fill : 1));
    }
    return conditions->message_s +
           bytes * (1 - 1 / json_number(link, "members", 1)) / json_number(link, "bytes_per_s", 1);
}

static Program usual_program(const Program *program) {
    Program usual = *program;
    usual.counts.items = allocate(program->counts.count, sizeof(CountInfo));
    FOR_EACH (count, program->counts)
        usual.counts.items[count - program->counts.items] =
            (CountInfo){count->name, count->base, .factor = count->full ? count->usual : count->factor};
    return usual;
}

static void price_dequantizing(const Graph *graph, const Instruction *instruction, double seconds,
                               double hidden_s, Totals *totals) {
    totals->dequantize_s += seconds;
    totals->hidden_dequantize_s += hidden_s;
    FOR_EACH_OPERAND (view, role, instruction)
        if (instruction->block == BLOCK_FORWARD)
            totals->dequantized_bytes +=
                (role->written ? 1 : -1) * (double)view->rows * row_bytes(graph, *view);
}

// Dequantizing inside a matmul is priced where it would otherwise run. Gives a negative time for anything
// else.
static double fused_dequantizing_seconds(const Pricer *pricer, const Instruction *instruction) {
    const Graph *graph = pricer->graph;
    if (!pricer->conditions->code_reading.rows || !dequantizes_for_matmul(graph, instruction))
        return -1;
    View out = instruction->operands[op_operand_named(instruction->op, "out")];
    double rows = fused_dequantizing_rows(graph, uses_reader(&graph->uses, out, OP_matmul),
                                          pricer->conditions->code_reading);
    return 2 * rows * (double)(out.rows * out.columns) / pricer->conditions->speeds.flops_per_s[WORK_MATMUL];
}

static void price_time(Pricer *pricer, const Instruction *instruction, json_object *prices) {
    const Program *program = &pricer->graph->program;
    Instruction roomy = *instruction; // the graph may have been derived for a smaller capacity
    FOR_EACH_OPERAND (view, role, &roomy)
        view->rows = view->count == COUNT_FIXED ? view->rows : INT64_MAX;
    RegionKind kind = graph_region(pricer->graph, instruction)->kind;
    Conditions conditions = *pricer->conditions;
    if (kind == REGION_LAYER)
        conditions.counts[COUNT_TARGETS] = conditions.layer_targets;
    double fused_s = fused_dequantizing_seconds(pricer, instruction);
    double seconds = fused_s >= 0                     ? fused_s
                     : instruction_group(instruction) ? message_seconds(pricer, &roomy)
                                                      : cost_seconds(&pricer->usual, &roomy, &conditions);
    Totals *totals = &pricer->totals[instruction->region];
    bool forward = instruction->block == BLOCK_FORWARD || instruction->block == BLOCK_SURVEY ||
                   instruction->block == BLOCK_REFERENCE;
    pricer->seconds[instruction - program->instructions.items] = seconds;
    if (block_runs_at(program, instruction->block, TRIGGER_ONCE)) {
        add_to(prices, "reference_s", seconds);
    } else if (!forward && instruction->block != BLOCK_BACKWARD) {
        add_to(prices, "update_s", seconds);
    } else if (kind == REGION_LAYER) {
        *(forward ? &totals->forward_s : &totals->backward_s) += seconds;
        if (instruction->op == OP_combine)
            totals->mixed_token_bytes += row_bytes(pricer->graph, instruction->combine.out);
        double hidden_s = fused_s >= 0 ? 0 : cost_hidden_seconds(instruction, &conditions.speeds);
        if (dequantizes_for_matmul(pricer->graph, instruction))
            price_dequantizing(pricer->graph, instruction, seconds, hidden_s, totals);
        totals->reads_codes |= fused_s >= 0;
        totals->hidden_s += hidden_s;
    } else {
        add_to(prices, kind == REGION_HEAD && instruction->operands[0].count ? "head_s" : "other_s", seconds);
    }
}

json_object *price_step(const Graph *graph, const Conditions *conditions) {
    const Program *program = &graph->program;
    Pricer pricer = {graph,
                     conditions,
                     usual_program(program),
                     allocate(program->instructions.count, sizeof(double)),
                     allocate(graph->regions.count, sizeof(Totals)),
                     .remaking = remaking_begin(graph, add_remaking, &pricer)};
    json_object *prices = json_tokener_parse("{\"head_s\": 0, \"other_s\": 0}");
    json_object *input = new_memory_prices(), *output = new_memory_prices(),
                *layers = add_list(prices, "layers");
    json_object_object_add(prices, "input", input);
    json_object_object_add(prices, "output", output);
    add_to(prices, "gradient_buckets", GRADIENT_BUCKETS);
    FOR_EACH (instruction, program->instructions)
        if (instruction->block != BLOCK_LOAD && instruction->block != BLOCK_EVALUATE &&
            !block_samples(instruction->block))
            price_time(&pricer, instruction, prices);
    FOR_EACH (value, graph->restored)
        pricer.totals[regions_writer(graph, value->again)].restored_token_bytes +=
            token_bytes(graph, value->again);
    FOR_EACH (region, graph->regions)
        if (region->kind == REGION_LAYER)
            json_object_array_add(layers, price_layer(&pricer, (int32_t)(region - graph->regions.items)));
        else
            price_memory(graph, region, region->kind == REGION_INPUT ? input : output);
    FOR_EACH (buffer, program->buffers)
        if (buffer->persistent && buffer->space == SPACE_DEVICE) {
            add_to(prices, "persistent_bytes", (double)buffer_bytes(buffer));
            add_to(prices, "optimizer_bytes",
                   buffer->use == USE_OPTIMIZER ? (double)buffer_bytes(buffer) : 0);
        }
    remaking_end(&pricer.remaking);
    FREE_ALL(pricer.usual.counts.items, pricer.seconds, pricer.totals);
    return prices;
}
