// What one device runs: buffers with their places in the arenas, instructions in named blocks, and routines
// that call the blocks. The compiler rewrites this same structure, so one printer and one checker serve both.
#ifndef QLC_FORMAT_PROGRAM_H
#define QLC_FORMAT_PROGRAM_H

#include <string.h>

#include "kernels/backend.h"
#include "runtime/base/error.h"
#include "runtime/base/memory.h"

enum { BUFFER_ALIGNMENT = 256, MIN_STAGING_BYTES = 1 << 16, NO_LAYER = -1, MAX_EVENTS = 1 << 16 };

// The row counts that change from one micro-batch to the next. The host knows them before it launches.
// Packing gives the first few, and those that a program declares are numbered after them.
typedef int32_t Count;
enum { COUNT_FIXED, COUNT_TOKENS, COUNT_TARGETS, COUNT_SEGMENTS, COUNT_EXAMPLES, PACKING_COUNTS };
enum { MAX_COUNT_FACTOR = 1 << 16 };

// It has `factor` rows for each row of `base`, a packing count.
typedef struct {
    const char *name;
    Count base;
    int64_t factor;
    bool full;     // for each that `base` has room for, so that all ranks have as many
    int64_t usual; // the factor that a full one is expected to be worked on by; plans do not keep it
} CountInfo;

typedef enum { USE_WEIGHTS, USE_ADAPTERS, USE_OPTIMIZER, USE_ACTIVATIONS, USE_SCRATCH, USE_KINDS } BufferUse;

extern const char *const COUNT_NAMES[PACKING_COUNTS], *const USE_NAMES[USE_KINDS];
extern const char *const STREAM_NAMES[STREAM_COUNT], *const SPACE_NAMES[SPACE_COUNT];

typedef struct {
    Dtype dtype;
    Space space;
    BufferUse use;
    bool persistent; // keeps its contents for the whole run; the others, until their routine ends at most
    int64_t rows, columns;
    int64_t offset_bytes;
    int32_t extra_slots; // further copies that follow it; micro-batch m uses copy m % (1 + extra_slots)
} Buffer;

// A matrix inside a buffer, in elements. Buffer 0 marks an absent operand.
// With a count, `rows` is the most it can have: it covers rows first_row and up of that count.
typedef struct {
    int32_t buffer;
    Count count;
    int64_t offset, rows, columns, stride, first_row;
} View;

// matmul_fields, rmsnorm_fields and so on.
#define OPERAND_TYPE View
#define FIELDS_NAME(op) op##_fields
#include "kernels/fields.h"

typedef struct {
    Op op;
    Stream stream;
    int32_t block, layer;
    int32_t region;     // of the compiler's graph; plans do not keep it
    const char *module; // the path of the model's module that it serves, or ""
    union {
        View operands[MAX_OPERANDS];
#define OP(name, ...) name##_fields name;
#define RUNTIME_OP OP
#include "kernels/ops.def"
#undef OP
#undef RUNTIME_OP
    };
} Instruction;

typedef LIST(Instruction) Instructions;

// A routine runs its BEFORE calls, then ticks, then its AFTER calls. At tick t each LOOP call runs its
// block on micro-batch t - lag, if there is one.
typedef enum { PHASE_BEFORE, PHASE_LOOP, PHASE_AFTER, PHASE_COUNT } Phase;

// When a routine runs, and with that, which examples its loop meets. Routines of one trigger run in order.
typedef enum {
    TRIGGER_LOAD,       // at each start, with none
    TRIGGER_ONCE,       // before step 1, with every example that the run will meet, a batch at a time
    TRIGGER_STEP,       // with the step's
    TRIGGER_EVALUATION, // with the evaluation split
    TRIGGER_SAMPLING,   // when the generator drives it, as sampling.h describes
    TRIGGER_KINDS
} Trigger;

typedef struct {
    const char *name;
    Trigger when;
} Routine;

typedef struct {
    int32_t routine;
    Phase phase;
    int32_t block, lag;
} Call;

#define ADAPTER_TENSORS_FILE "adapter_model.safetensors" // in a folder named after the adapter
#define OPTIMIZER_FILE "optimizer.safetensors"
#define LOSS_SCALE_FILE "loss_scale.safetensors" // only in checkpoints of plans that scale the loss
// In OPTIMIZER_FILE: the table filled before step 1. It starts as zeros, and each row is written once.
#define REFERENCE_TABLE "reference"

// The metrics of a step whose loss is scaled. The second is 1 if the update was skipped.
#define LOSS_SCALE_METRIC "loss_scale"
#define OVERFLOW_METRIC "overflow"

// A named tensor; any gaps between its rows hold zeros. A checkpoint holds it under that name in `file`,
// unless `file` is "".
typedef struct {
    const char *name, *file;
    View view;
    bool vector; // its one row is saved with one dimension
    // With a group, each member holds a share, and the tensor is a `run` of elements from each in turn, over
    // and over. It has the view's columns if that is a single run, and otherwise the view's rows.
    const char *group;
    int64_t run;
} Binding;

typedef struct {
    int64_t capacity[PACKING_COUNTS];
    LIST(CountInfo) counts;  // the declared ones
    LIST(double) lr_factors; // by optimizer group: see FEED_SCHEDULE
    int64_t arena_bytes[SPACE_COUNT];
    int32_t staging; // the pinned buffer through which load, feed, report and checkpoints move data
    LIST(Buffer) buffers;
    LIST(const char *) blocks;
    Instructions instructions; // in order of block
    LIST(Routine) routines;
    LIST(Call) calls;
    LIST(Binding) bindings;
    LIST(void *) owned;
} Program;

void program_free(Program *program);

// Copies that last as long as the program. `values` are doubles, aligned or not.
const char *program_text(Program *program, const char *format, ...) __attribute__((format(printf, 2, 3)));
const Numbers *program_numbers(Program *program, const void *values, int64_t count);

typedef struct {
    size_t first, end;
} Range;

CountInfo program_count(const Program *program, Count count);
Count program_count_named(const Program *program, const char *name); // -1 if there is none
int64_t program_capacity(const Program *program, Count count);

const Binding *program_binding(const Program *program, const char *name); // or NULL

Range program_block(const Program *program, int32_t block);
int32_t program_event_count(const Program *program);

// Appends a routine, and calls for it. Their own `routine` is not read.
void program_add_routine(Program *program, Routine routine, const Call *calls, size_t count);
#define ADD_ROUTINE(program, name, when, ...)                                                                \
    program_add_routine(program, (Routine){name, when}, (Call[]){__VA_ARGS__},                               \
                        COUNT_OF(((Call[]){__VA_ARGS__})))
#define CALL(when, number)                                                                                   \
    { .phase = PHASE_##when, .block = (number) }

bool program_has_trigger(const Program *program, Trigger when);
bool routine_loops(const Program *program, int32_t routine);
bool block_loops(const Program *program, int32_t block); // it runs for each micro-batch
bool block_runs_at(const Program *program, int32_t block, Trigger when);

// Calls `visit` for each block that a routine runs, in order; `micro_batch` is -1 outside the loop.
typedef bool BlockVisitor(void *context, int32_t block, int64_t micro_batch, Error *error);
bool program_walk(const Program *program, int32_t routine, int64_t micro_batches, BlockVisitor *visit,
                  void *context, Error *error);

static inline int64_t buffer_slot_bytes(const Buffer *buffer) {
    return round_up(buffer->rows * buffer->columns * dtype_bytes(buffer->dtype), BUFFER_ALIGNMENT);
}

static inline int64_t buffer_bytes(const Buffer *buffer) {
    return buffer_slot_bytes(buffer) * (1 + buffer->extra_slots);
}

static inline int32_t buffer_slot(const Buffer *buffer, int64_t micro_batch) {
    return (int32_t)(MAX(micro_batch, 0) % (1 + buffer->extra_slots));
}

static inline int64_t view_end(View view) {
    return view.offset + (view.rows - 1) * view.stride + view.columns;
}

static inline bool view_is_dense(View view) {
    return view.rows == 1 || view.stride == view.columns;
}

bool views_equal(View a, View b);
bool views_overlap(View a, View b); // exact for views of one stride; otherwise it errs toward true

Attribute *instruction_attributes(const Instruction *instruction);

// Whether a load's name stands for many tensors.
#define PIECE_SEPARATOR " | "
static inline bool load_has_pieces(const char *name) {
    return strchr(name, '*');
}

// The group of ranks that it names, or NULL.
const char *instruction_group(const Instruction *instruction);

// The input that this output may be written over, or NULL.
const View *instruction_input_under(const Instruction *instruction, const OperandInfo *output);

// The instruction's arguments for the given counts. With no `arenas`, their data is NULL.
void instruction_bind(const Program *program, const Instruction *instruction,
                      const int64_t counts[PACKING_COUNTS], char *const arenas[SPACE_COUNT], Arguments *args);
// Moves bound arguments from their buffers' first slots to those of this micro-batch.
void instruction_select_slots(const Program *program, const Instruction *instruction, int64_t micro_batch,
                              Arguments *args);
Tensor view_bind(const Program *program, View view, const int64_t counts[PACKING_COUNTS],
                 char *const arenas[SPACE_COUNT]);

// Iterates over the operands that are present: `view` points at each, and `role` at its OperandInfo.
#define FOR_EACH_OPERAND(view, role, instruction)                                                            \
    for (const OperandInfo *role = OPS[(instruction)->op].operands; role->name; role++)                      \
        for (__typeof__(&(instruction)->operands[0]) view =                                                  \
                 &(instruction)->operands[role - OPS[(instruction)->op].operands];                           \
             view && view->buffer; view = NULL)

#endif
