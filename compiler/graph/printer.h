// A program as text, for `qlc dump` and for the dumps between passes.
#ifndef QLC_GRAPH_PRINTER_H
#define QLC_GRAPH_PRINTER_H

#include "runtime/format/program.h"

// Unless `full`, layers that read alike are folded into one, and byte offsets and seeds are left out.
void print_program(const Program *program, bool full, Bytes *text);

#endif
