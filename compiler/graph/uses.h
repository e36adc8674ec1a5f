// Which instructions write and read each buffer, in program order, as of the last commit.
#ifndef QLC_GRAPH_USES_H
#define QLC_GRAPH_USES_H

#include "runtime/format/program.h"

typedef struct {
    Instruction *instruction;
    View *view; // the operand
} Use;

typedef struct {
    Use *items;
    size_t count;
} UseList;

typedef struct {
    size_t buffer_count;
    UseList *writes, *reads; // by buffer
    Use *storage;
} Uses;

void uses_index(Uses *uses, Program *program);
void uses_free(Uses *uses);

// Of the view's whole buffer. One made since the last commit has none.
UseList uses_writes(const Uses *uses, View view);
UseList uses_reads(const Uses *uses, View view);

// The buffer's one writer or one reader if it has that op, or else NULL.
Instruction *uses_writer(const Uses *uses, View view, Op op);
Instruction *uses_reader(const Uses *uses, View view, Op op);

// The first reader in that block with that op, or NULL.
Instruction *uses_reader_in(const Uses *uses, View view, int32_t block, Op op);

// As uses_writer, but only when nothing else reads the value, so that its one reader may absorb it.
Instruction *uses_private_writer(const Uses *uses, View view, Op op);

#endif
