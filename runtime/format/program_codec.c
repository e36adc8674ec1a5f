// Integers are zigzag LEB128, reals are 8 little-endian bytes, and text ends with a NUL. A buffer number is
// stored as its difference from the last one, so that the layers of a model compress to little.
#include "runtime/format/program_codec.h"

#include <string.h>

// Sizes stay low enough that a product of two, in bytes, cannot overflow unnoticed.
static const int64_t MAX_SIZE = (int64_t)1 << 44;
enum { MAX_LAG = 1024, MAX_LAYER = 1 << 20, MAX_ROUTINES = 64 };
enum { BINDING_MATRIX, BINDING_VECTOR, BINDING_DIVIDED };

typedef struct {
    Bytes *bytes;
    int32_t last_buffer;
} Writer;

static void put_integer(Writer *writer, int64_t value) {
    uint64_t rest = ((uint64_t)value << 1) ^ (uint64_t)(value >> 63);
    for (; rest >= 0x80; rest >>= 7)
        LIST_PUSH(*writer->bytes, (char)(rest | 0x80));
    LIST_PUSH(*writer->bytes, (char)rest);
}

static void put_text(Writer *writer, const char *text) {
    bytes_append(writer->bytes, text, strlen(text) + 1);
}

static void put_view(Writer *writer, View view) {
    const int64_t fields[] = {view.buffer - writer->last_buffer,
                              view.count,
                              view.offset,
                              view.rows,
                              view.columns,
                              view.stride,
                              view.first_row};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        put_integer(writer, fields[i]);
    writer->last_buffer = view.buffer;
}

static void put_attribute(Writer *writer, const AttributeInfo *info, Attribute value) {
    put_text(writer, info->name);
    put_integer(writer, info->kind);
    switch (info->kind) {
    case ATTRIBUTE_INT:
        put_integer(writer, value.integer);
        break;
    case ATTRIBUTE_REAL:
        bytes_append(writer->bytes, &value.real, sizeof(double));
        break;
    case ATTRIBUTE_TEXT:
        put_text(writer, value.text ? value.text : "");
        break;
    case ATTRIBUTE_NUMBERS:
        put_integer(writer, value.numbers->count);
        bytes_append(writer->bytes, value.numbers->values, value.numbers->count * sizeof(double));
        break;
    }
}

static void put_instruction(Writer *writer, const Instruction *instruction) {
    const OpInfo *info = &OPS[instruction->op];
    put_integer(writer, instruction->layer);
    put_text(writer, instruction->module);
    put_text(writer, info->name);
    put_integer(writer, instruction->stream);
    put_integer(writer, instruction->block);
    FOR_EACH_OPERAND (view, role, instruction) {
        put_text(writer, role->name);
        put_view(writer, *view);
    }
    put_text(writer, "");
    for (int i = 0; i < info->attribute_count; i++)
        put_attribute(writer, &info->attributes[i], instruction_attributes(instruction)[i]);
    put_text(writer, "");
}

static void put_integers(Writer *writer, const int64_t *values, int count) {
    put_integer(writer, count);
    for (int i = 0; i < count; i++)
        put_integer(writer, values[i]);
}

static void put_declarations(Writer *writer, const Program *program) {
    put_integer(writer, (int64_t)program->counts.count);
    FOR_EACH (count, program->counts) {
        put_text(writer, count->name);
        put_integer(writer, count->base);
        put_integer(writer, count->factor);
        put_integer(writer, count->full);
    }
    put_integer(writer, (int64_t)program->lr_factors.count);
    FOR_EACH (factor, program->lr_factors)
        bytes_append(writer->bytes, factor, sizeof *factor);
    put_integer(writer, (int64_t)program->routines.count);
    FOR_EACH (routine, program->routines) {
        put_text(writer, routine->name);
        put_integer(writer, routine->when);
    }
}

void program_encode(const Program *program, Bytes *bytes) {
    Writer *writer = &(Writer){bytes, 0};
    put_declarations(writer, program);
    put_integers(writer, program->capacity, PACKING_COUNTS);
    put_integers(writer, program->arena_bytes, SPACE_COUNT);
    put_integer(writer, (int64_t)program->buffers.count);
    FOR_EACH (buffer, program->buffers) {
        const int64_t fields[] = {buffer->dtype, buffer->space,   buffer->use,        buffer->persistent,
                                  buffer->rows,  buffer->columns, buffer->extra_slots};
        for (size_t i = 0; i < COUNT_OF(fields); i++)
            put_integer(writer, fields[i]);
    }
    FOR_EACH (buffer, program->buffers) // apart, because only these differ from layer to layer
        put_integer(writer, buffer->offset_bytes / BUFFER_ALIGNMENT);
    put_integer(writer, program->staging);
    put_integer(writer, (int64_t)program->blocks.count);
    FOR_EACH (name, program->blocks)
        put_text(writer, *name);
    put_integer(writer, (int64_t)program->calls.count);
    FOR_EACH (call, program->calls) {
        const int64_t fields[] = {call->routine, call->phase, call->block, call->lag};
        for (size_t i = 0; i < COUNT_OF(fields); i++)
            put_integer(writer, fields[i]);
    }
    put_integer(writer, (int64_t)program->bindings.count);
    FOR_EACH (binding, program->bindings) {
        put_text(writer, binding->name);
        put_text(writer, binding->file);
        put_view(writer, binding->view);
        put_integer(writer, binding->group ? BINDING_DIVIDED : binding->vector);
        if (binding->group) {
            put_text(writer, binding->group);
            put_integer(writer, binding->run);
        }
    }
    put_integer(writer, (int64_t)program->instructions.count);
    FOR_EACH (instruction, program->instructions)
        put_instruction(writer, instruction);
}

// After its first failure a reader gives only harmless values, so callers check once at the end.
typedef struct {
    const char *at, *end;
    Program *program;
    int32_t last_buffer;
    bool ok;
    Error *error;
} Reader;

static void reject(Reader *reader, const char *what, const char *name) {
    if (reader->ok)
        error_set(reader->error, "%s%s", what, name);
    reader->ok = false;
    reader->at = reader->end;
}

static int64_t get_integer(Reader *reader, int64_t least, int64_t most) {
    uint64_t bits = 0;
    for (int shift = 0; shift < 64 && reader->at < reader->end; shift += 7) {
        unsigned char byte = (unsigned char)*reader->at++;
        bits |= (uint64_t)(byte & 0x7F) << shift;
        if (byte & 0x80)
            continue;
        int64_t value = (int64_t)(bits >> 1) ^ -(int64_t)(bits & 1);
        if (value >= least && value <= most)
            return value;
        break;
    }
    reject(reader, "a number is missing or out of range", "");
    return least;
}

static int64_t get_index(Reader *reader, size_t count) {
    return get_integer(reader, 0, (int64_t)count - 1);
}

static int64_t get_size(Reader *reader) {
    return get_integer(reader, 0, MAX_SIZE);
}

// The length of a list whose items take at least `item_bytes` each.
static int64_t get_length(Reader *reader, int64_t item_bytes) {
    return get_integer(reader, 0, (reader->end - reader->at) / item_bytes);
}

static const char *take(Reader *reader, size_t length) {
    const char *start = reader->at;
    if (length <= (size_t)(reader->end - start)) {
        reader->at += length;
        return start;
    }
    reject(reader, "it ends too soon", "");
    return NULL;
}

static const char *peek_text(Reader *reader) {
    const char *text = take(reader, strnlen(reader->at, reader->end - reader->at) + 1);
    return text ? text : "";
}

static const char *get_text(Reader *reader) {
    return program_text(reader->program, "%s", peek_text(reader));
}

static double get_real(Reader *reader) {
    double real = 0;
    const char *bytes = take(reader, sizeof real);
    if (bytes)
        memcpy(&real, bytes, sizeof real);
    return real;
}

static View get_view(Reader *reader) {
    View view;
    int64_t last = reader->last_buffer, buffers = (int64_t)reader->program->buffers.count;
    view.buffer = reader->last_buffer = (int32_t)(last + get_integer(reader, 1 - last, buffers - 1 - last));
    view.count = (Count)get_index(reader, PACKING_COUNTS + reader->program->counts.count);
    int64_t *sizes[] = {&view.offset, &view.rows, &view.columns, &view.stride, &view.first_row};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        *sizes[i] = get_size(reader);
    return view;
}

static Attribute get_attribute(Reader *reader, AttributeKind kind) {
    Attribute value = {0};
    get_integer(reader, kind, kind);
    if (kind == ATTRIBUTE_INT) {
        value.integer = get_integer(reader, INT64_MIN, INT64_MAX);
    } else if (kind == ATTRIBUTE_TEXT) {
        value.text = get_text(reader);
    } else if (kind == ATTRIBUTE_REAL) {
        value.real = get_real(reader);
    } else {
        int64_t count = get_length(reader, sizeof(double));
        const char *reals = take(reader, count * sizeof(double));
        value.numbers = program_numbers(reader->program, reals, reals ? count : 0);
    }
    return value;
}

static void get_attributes(Reader *reader, Instruction *instruction) {
    static const Numbers NO_NUMBERS = {0};
    const OpInfo *info = &OPS[instruction->op];
    Attribute *attributes = instruction_attributes(instruction);
    for (int i = 0; i < info->attribute_count; i++)
        if (info->attributes[i].kind == ATTRIBUTE_TEXT)
            attributes[i].text = "";
        else if (info->attributes[i].kind == ATTRIBUTE_NUMBERS)
            attributes[i].numbers = &NO_NUMBERS;
    for (const char *name; *(name = peek_text(reader));) {
        int index = op_attribute_named(instruction->op, name);
        if (index < 0)
            reject(reader, "this version does not know the attribute ", name);
        else
            attributes[index] = get_attribute(reader, info->attributes[index].kind);
    }
}

static void get_instruction(Reader *reader) {
    Instruction instruction;
    memset(&instruction, 0, sizeof instruction);
    instruction.layer = (int32_t)get_integer(reader, NO_LAYER, MAX_LAYER);
    instruction.module = get_text(reader);
    const char *name = peek_text(reader);
    instruction.op = op_named(name);
    if (instruction.op == OP_COUNT) {
        reject(reader, "this version does not know the op ", name);
        return;
    }
    instruction.stream = (Stream)get_index(reader, STREAM_COUNT);
    instruction.block = (int32_t)get_index(reader, reader->program->blocks.count);
    while (*(name = peek_text(reader))) {
        int index = op_operand_named(instruction.op, name);
        if (index < 0)
            reject(reader, "this version does not know the operand ", name);
        else
            instruction.operands[index] = get_view(reader);
    }
    get_attributes(reader, &instruction);
    LIST_PUSH(reader->program->instructions, instruction);
}

static void get_sizes(Reader *reader, int64_t *sizes, int most) {
    for (int64_t i = 0, count = get_integer(reader, 0, most); i < count; i++)
        sizes[i] = get_size(reader);
}

static void get_buffers(Reader *reader) {
    for (int64_t left = get_length(reader, 7); left > 0 && reader->ok; left--) {
        Buffer buffer = {.dtype = (Dtype)get_index(reader, DTYPE_COUNT)};
        buffer.space = (Space)get_index(reader, SPACE_COUNT);
        buffer.use = (BufferUse)get_index(reader, USE_KINDS);
        buffer.persistent = get_index(reader, 2);
        buffer.rows = get_size(reader);
        buffer.columns = get_integer(reader, 0, MAX_SIZE / MAX(buffer.rows, 1));
        buffer.extra_slots = (int32_t)get_integer(reader, 0, buffer.persistent ? 0 : MAX_LAG);
        LIST_PUSH(reader->program->buffers, buffer);
    }
    FOR_EACH (buffer, reader->program->buffers)
        buffer->offset_bytes = get_size(reader) * BUFFER_ALIGNMENT;
}

static void get_declarations(Reader *reader) {
    Program *program = reader->program;
    for (int64_t left = get_length(reader, 3); left > 0 && reader->ok; left--) {
        CountInfo count = {.name = get_text(reader)};
        count.base = (Count)get_integer(reader, COUNT_TOKENS, PACKING_COUNTS - 1);
        count.factor = get_integer(reader, 1, MAX_COUNT_FACTOR);
        count.full = get_index(reader, 2);
        LIST_PUSH(program->counts, count);
    }
    for (int64_t left = get_length(reader, sizeof(double)); left > 0 && reader->ok; left--)
        LIST_PUSH(program->lr_factors, get_real(reader));
    for (int64_t left = get_integer(reader, 0, MAX_ROUTINES); left > 0 && reader->ok; left--) {
        Routine routine = {.name = get_text(reader)};
        routine.when = (Trigger)get_index(reader, TRIGGER_KINDS);
        LIST_PUSH(program->routines, routine);
    }
}

static Reader reader_of(const char *data, size_t length, Program *program, Error *error) {
    return (Reader){.at = data, .end = data + length, .program = program, .ok = true, .error = error};
}

bool program_decode(const char *data, size_t length, Program *program, Error *error) {
    Reader reader = reader_of(data, length, program, error);
    *program = (Program){0};
    get_declarations(&reader);
    return reader.ok && program_decode_body(reader.at, reader.end - reader.at, program, error);
}

bool program_decode_body(const char *data, size_t length, Program *program, Error *error) {
    Reader start = reader_of(data, length, program, error), *reader = &start;
    get_sizes(reader, program->capacity, PACKING_COUNTS);
    get_sizes(reader, program->arena_bytes, SPACE_COUNT);
    get_buffers(reader);
    program->staging = (int32_t)get_index(reader, program->buffers.count);
    for (int64_t left = get_length(reader, 1); left > 0 && reader->ok; left--)
        LIST_PUSH(program->blocks, get_text(reader));
    for (int64_t left = get_length(reader, 4); left > 0 && reader->ok; left--) {
        Call call = {.routine = (int32_t)get_index(reader, program->routines.count)};
        call.phase = (Phase)get_index(reader, PHASE_COUNT);
        call.block = (int32_t)get_index(reader, program->blocks.count);
        call.lag = (int32_t)get_integer(reader, 0, MAX_LAG);
        LIST_PUSH(program->calls, call);
    }
    for (int64_t left = get_length(reader, 9); left > 0 && reader->ok; left--) {
        Binding binding = {.name = get_text(reader)};
        binding.file = get_text(reader);
        binding.view = get_view(reader);
        int64_t form = get_integer(reader, BINDING_MATRIX, BINDING_DIVIDED);
        binding.vector = form == BINDING_VECTOR;
        binding.group = form == BINDING_DIVIDED ? get_text(reader) : NULL;
        binding.run = binding.group ? get_integer(reader, 1, MAX_SIZE) : 0;
        LIST_PUSH(program->bindings, binding);
    }
    for (int64_t left = get_length(reader, 7); left > 0 && reader->ok; left--)
        get_instruction(reader);
    if (reader->at != reader->end)
        reject(reader, "bytes follow its end", "");
    return reader->ok;
}
