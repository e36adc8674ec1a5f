// Gives the model's parameters their values, and keeps the chosen ones in 4 or 8 bits. Such a weight is
// loaded into a temporary and quantized in the arena, unless the files hold its parts already.
#include <math.h>
#include <string.h>

#include "compiler/passes/derive/parameters.h"
#include "kernels/experts.h"
#include "kernels/fp8.h"
#include "kernels/nf4.h"
#include "runtime/base/hash.h"

const char *const FORMAT_NAMES[FORMAT_KINDS] = {"nf4", "fp4", "int8", "fp8", "mxfp4"};

static View add_matrix(Graph *graph, const Parameter *weight, const char *suffix, Dtype dtype, View shape) {
    if (weight->quantization.dequantized_once)
        return graph_temporary(graph, dtype, shape);
    View part = graph_persistent(graph, dtype, USE_WEIGHTS, shape);
    graph_bind(graph, program_text(&graph->program, "%s.%s", weight->name, suffix), "", part);
    return part;
}

static View add_part(Graph *graph, const Parameter *weight, const char *suffix, Dtype dtype, int64_t length) {
    return add_matrix(graph, weight, suffix, dtype, shape_fixed(1, length));
}

static View fp8_block(const Parameter *weight) {
    const Quantization *how = &weight->quantization;
    return how->block_rows ? shape_fixed(how->block_rows, how->block_columns) : weight->exact;
}

static Storage add_fp8_parts(Graph *graph, const Parameter *weight) {
    View exact = weight->exact, block = fp8_block(weight);
    View grid = shape_fixed(divide_up(exact.rows, block.rows), divide_up(exact.columns, block.columns));
    Storage parts = {.codes = add_part(graph, weight, "codes", DTYPE_U8, exact.rows * exact.columns)};
    parts.scales = add_matrix(graph, weight, "scales", DTYPE_F32, grid);
    return parts;
}

static Storage add_parts(Graph *graph, const Parameter *weight) {
    if (weight->quantization.format == FORMAT_FP8)
        return add_fp8_parts(graph, weight);
    int64_t elements = weight->exact.rows * weight->exact.columns;
    bool by_rows = weight->quantization.format == FORMAT_INT8, twice = weight->quantization.double_quant;
    bool exponents = weight->quantization.format == FORMAT_MXFP4;
    int64_t blocks = by_rows ? weight->exact.rows : divide_up(elements, exponents ? MXFP4_BLOCK : NF4_BLOCK);
    Storage parts = {.codes =
                         add_part(graph, weight, "codes", DTYPE_U8, divide_up(elements, by_rows ? 1 : 2))};
    parts.scales = add_part(graph, weight, "scales", twice || exponents ? DTYPE_U8 : DTYPE_F32, blocks);
    if (twice) {
        parts.group_scales = add_part(graph, weight, "group_scales", DTYPE_F32, divide_up(blocks, NF4_GROUP));
        parts.offset = add_part(graph, weight, "offset", DTYPE_F32, 1);
    }
    return parts;
}

void quantize(Pass *pass) {
    Graph *graph = pass->graph;
    pass->idle = true;
    FOR_EACH (weight, graph->parameters)
        FOR_EACH (choice, pass->learning->quantized)
            if (weight->role != PARAMETER_BIAS && strcmp(choice->module, weight->module) == 0) {
                weight->quantized = true;
                weight->quantization = choice->quantization;
                if (!weight->quantization.dequantized_once)
                    weight->storage = add_parts(graph, weight);
            }
}

static const char *in_files(const Parameter *weight, const char *name) {
    return name + strlen(weight->checkpoint.prefix);
}

// Fills `out`, a matrix or a list, in equal parts from the weight's tensors, or from those with their names
// and a suffix.
static void load_pieces(Graph *graph, const Parameter *weight, const char *suffix, View out) {
    const Pieces *pieces = &weight->pieces;
    load_fields load = {out, weight->checkpoint.source, .name = ""};
    for (int i = 0; i < pieces->count; i++)
        load.name = program_text(&graph->program, "%s%s%s%s", load.name, i ? PIECE_SEPARATOR : "",
                                 pieces->names[i], suffix);
    int64_t elements = out.rows * out.columns / MAX(weight->experts, 1); // of each expert
    bool is_bytes = graph_buffer(graph, out)->dtype == DTYPE_U8;
    load.height = (is_bytes ? weight->exact.rows : out.rows) / MAX(weight->experts, 1) / pieces->count;
    if (load_has_pieces(load.name)) {
        load.columns = out.rows == 1 ? elements / pieces->count : out.columns;
        load.rows = elements / pieces->count / load.columns;
    } else if (weight->stored_experts) {
        load.columns = is_bytes ? elements : out.columns;
        load.rows = weight->stored_experts * elements / load.columns;
    }
    load.first = weight->first_expert * elements;
    graph_emit(graph, (Instruction){.op = OP_load, .load = load});
}

static void load_transposed_stack(Graph *graph, const Parameter *weight, View out) {
    int64_t outputs = out.rows / weight->experts, inputs = out.columns;
    View stored = graph_temporary(graph, graph_buffer(graph, out)->dtype,
                                  shape_fixed(weight->experts * inputs, outputs));
    load_pieces(graph, weight, "", stored);
    for (int64_t expert = 0; expert < weight->experts; expert++)
        EMIT(graph, transpose, view_rows(stored, expert * inputs, inputs),
             view_rows(out, expert * outputs, outputs));
}

static void emit_origin(Graph *graph, const Parameter *weight, View out) {
    if (weight->origin == ORIGIN_CONSTANT)
        EMIT(graph, fill, .out = out, .value = weight->number);
    else if (weight->origin == ORIGIN_NORMAL)
        EMIT(graph, random, .out = out, .normal = 1, .scale = weight->number,
             .seed = (int64_t)(hash_bytes(weight->name, strlen(weight->name), 0) >> 16));
    else if (weight->origin == ORIGIN_NEW)
        EMIT(graph, random, .out = out, .normal = 1, .scale = weight->number,
             .seed = graph_seed_for(graph, weight->name));
    else if (weight->experts && weight->origin == ORIGIN_TRANSPOSED)
        load_transposed_stack(graph, weight, out);
    else if (weight->pieces.count)
        load_pieces(graph, weight, "", out);
    else
        EMIT(graph, load, .out = out, .source = weight->checkpoint.source,
             .name = in_files(weight, weight->name), .transposed = weight->origin == ORIGIN_TRANSPOSED);
}

static void quantize_on_loading(Graph *graph, const Parameter *weight, const Storage *parts) {
    static const Op QUANTIZE[FORMAT_KINDS] = {OP_quantize_nf4, OP_quantize_fp4, OP_quantize_int8};
    View exact = graph_temporary(graph, weight->checkpoint.stored, weight->exact);
    View scales = parts->offset.buffer ? graph_temporary(graph, DTYPE_F32, parts->scales) : parts->scales;
    emit_origin(graph, weight, exact);
    graph_emit(graph, (Instruction){.op = QUANTIZE[weight->quantization.format],
                                    .operands = {exact, parts->codes, scales}});
    if (parts->offset.buffer)
        EMIT(graph, quantize_scales, .x = scales, .scales = parts->scales,
             .group_scales = parts->group_scales, .offset = parts->offset);
}

// Only a checkpoint is ever in FP8, so this is a rehearsal of one, whose blocks can all have one scale.
static void make_random_fp8(Graph *graph, const Parameter *weight, const Storage *parts) {
    enum { LARGEST_IN_DEVIATIONS = 4 };
    View values = graph_temporary(graph, DTYPE_BF16, parts->codes);
    View scale = graph_temporary(graph, DTYPE_F32, shape_fixed(1, 1));
    float shared = fp8_scale((float)(LARGEST_IN_DEVIATIONS * weight->number));
    emit_origin(graph, weight, values);
    EMIT(graph, fill, .out = scale, .value = shared);
    EMIT(graph, encode_fp8, .x = values, .scales = scale, .out = parts->codes);
    EMIT(graph, fill, .out = parts->scales, .value = shared);
}

// Likewise. FP4's codes have their sign where MXFP4's do, and their magnitudes there are about 3.
static void make_random_mxfp4(Graph *graph, const Parameter *weight, const Storage *parts) {
    View values = graph_temporary(graph, DTYPE_BF16, weight->exact);
    View unused =
        graph_temporary(graph, DTYPE_F32, shape_fixed(1, divide_up(values.rows * values.columns, NF4_BLOCK)));
    emit_origin(graph, weight, values);
    EMIT(graph, quantize_fp4, values, parts->codes, unused);
    EMIT(graph, fill, .out = parts->scales,
         .value = fmax(0, fmin(254, 127 + round(log2(weight->number / 3)))));
}

static void load_part(Graph *graph, const Parameter *weight, const char *suffix, View part) {
    QuantFormat format = weight->quantization.format;
    bool is_matrix = (format == FORMAT_INT8 || format == FORMAT_FP8) && strcmp(suffix, "weight") == 0;
    EMIT(graph, load, .out = part, .height = is_matrix ? weight->exact.rows : 0,
         .source = weight->checkpoint.source,
         .name = program_text(&graph->program, "%s.%s", in_files(weight, weight->module), suffix));
}

// Under the names that transformers saves them by.
static void load_parts(Graph *graph, const Parameter *weight, const Storage *parts) {
    static const char *const SCALES[FORMAT_KINDS] = {"weight.absmax", "weight.absmax", "SCB",
                                                     "weight_scale_inv"};
    QuantFormat format = weight->quantization.format;
    if (weight->experts) { // only FP8 and MXFP4 are stored for them
        load_pieces(graph, weight, format == FORMAT_FP8 ? "" : "_blocks", parts->codes);
        load_pieces(graph, weight, format == FORMAT_FP8 ? "_scale_inv" : "_scales", parts->scales);
        return;
    }
    load_part(graph, weight, "weight", parts->codes);
    load_part(graph, weight, SCALES[format], parts->scales);
    if (!parts->offset.buffer)
        return;
    load_part(graph, weight, "weight.nested_absmax", parts->group_scales);
    const char *state = program_text(&graph->program, "%s.quant_state.bitsandbytes__%s",
                                     in_files(weight, weight->name), FORMAT_NAMES[format]);
    EMIT(graph, load_number, .out = parts->offset, .source = weight->checkpoint.source, .name = state,
         .key = "nested_offset");
}

static void dequantize(Graph *graph, const Parameter *weight, const Storage *parts, View out) {
    QuantFormat format = weight->quantization.format;
    View block = fp8_block(weight);
    if (format == FORMAT_FP8)
        EMIT(graph, dequantize_fp8, parts->codes, parts->scales, out, block.rows, block.columns);
    else if (format == FORMAT_MXFP4)
        EMIT(graph, dequantize_mxfp4, parts->codes, parts->scales, out);
    else if (format == FORMAT_INT8)
        EMIT(graph, dequantize_int8, parts->codes, parts->scales, out);
    else if (format == FORMAT_FP4)
        EMIT(graph, dequantize_fp4, parts->codes, parts->scales, parts->group_scales, parts->offset,
             .out = out);
    else
        EMIT(graph, dequantize_nf4, parts->codes, parts->scales, parts->group_scales, parts->offset,
             .out = out);
}

void emit_loading(Graph *graph, const Parameter *weight, View out) {
    if (!weight->quantized) {
        emit_origin(graph, weight, out);
        return;
    }
    bool once = weight->quantization.dequantized_once;
    Storage parts = once ? add_parts(graph, weight) : weight->storage;
    if (weight->quantization.stored)
        load_parts(graph, weight, &parts);
    else if (weight->quantization.format == FORMAT_FP8)
        make_random_fp8(graph, weight, &parts);
    else if (weight->quantization.format == FORMAT_MXFP4)
        make_random_mxfp4(graph, weight, &parts);
    else
        quantize_on_loading(graph, weight, &parts);
    if (once)
        dequantize(graph, weight, &parts, out);
}

// Any double quantization is left out.
static Parameter part_of_stack(const StackReader *reader, int32_t first) {
    Parameter part = *reader->stack;
    part.first_expert = first;
    part.stored_experts = part.experts;
    part.experts = MIN(reader->step, part.stored_experts - first);
    part.exact.rows = part.exact.rows / part.stored_experts * part.experts;
    part.quantization.double_quant = false;
    return part;
}

// What the part has of a list with a number for every so many elements of the stack.
static View share_of(const Parameter *stack, const Parameter *part, View list, int64_t period) {
    int64_t each = stack->exact.rows / stack->experts * stack->exact.columns;
    return view_columns(list, each * part->first_expert / period, divide_up(each * part->experts, period));
}

StackReader stack_reader_open(Graph *graph, const Parameter *stack) {
    const Quantization *how = &stack->quantization;
    int64_t elements = stack->exact.rows / stack->experts * stack->exact.columns;
    bool has_blocks = stack->quantized && how->format <= FORMAT_FP4, twice = has_blocks && how->double_quant;
    int64_t period = twice ? NF4_BLOCK * NF4_GROUP : has_blocks ? NF4_BLOCK : 1;
    StackReader reader = {.stack = stack, .step = stack->origin <= ORIGIN_TRANSPOSED ? 1 : stack->experts};
    while (reader.step < stack->experts && reader.step * elements % period)
        reader.step++;
    if (!twice)
        return reader;
    reader.shared = add_parts(graph, stack);
    View scales = graph_temporary(graph, DTYPE_F32, reader.shared.scales);
    for (int32_t first = 0; first < stack->experts; first += reader.step) {
        Parameter part = part_of_stack(&reader, first);
        Storage parts = add_parts(graph, &part);
        parts.scales = share_of(stack, &part, scales, NF4_BLOCK);
        quantize_on_loading(graph, &part, &parts);
    }
    EMIT(graph, quantize_scales, scales, reader.shared.scales, reader.shared.group_scales,
         reader.shared.offset);
    return reader;
}

View stack_reader_emit(Graph *graph, const StackReader *reader, int32_t first_expert) {
    Parameter part = part_of_stack(reader, first_expert);
    View out = graph_temporary(graph, graph->compute, part.exact);
    if (!reader->shared.offset.buffer) {
        emit_loading(graph, &part, out);
        return out;
    }
    Storage parts = add_parts(graph, &part);
    quantize_on_loading(graph, &part, &parts);
    parts.scales = share_of(reader->stack, &part, reader->shared.scales, NF4_BLOCK);
    parts.group_scales = share_of(reader->stack, &part, reader->shared.group_scales, NF4_BLOCK * NF4_GROUP);
    parts.offset = reader->shared.offset;
    dequantize(graph, &part, &parts, out);
    return out;
}

void stage_parameter(Graph *graph, const Parameter *parameter, View out) {
    if (parameter->storage.codes.buffer)
        dequantize(graph, parameter, &parameter->storage, out);
    else
        EMIT(graph, copy, .x = parameter->value, .out = out);
}

View emit_dense(Graph *graph, const Parameter *parameter) {
    if (!parameter->storage.codes.buffer && !parameter->trained)
        return parameter->value;
    View dense = graph_temporary(graph, graph->compute, parameter->value);
    stage_parameter(graph, parameter, dense);
    return dense;
}

void load_weights(Pass *pass) {
    FOR_EACH (weight, pass->graph->parameters)
        if (weight->origin < ORIGIN_PASS) {
            pass->graph->site = (Site){BLOCK_LOAD, weight->region, weight->module, AT_START};
            emit_loading(pass->graph, weight, weight->value);
        }
}
