// The two attention ops: each describes its problem and picks a family of kernels by a fixed rule.
#include <stdlib.h>

#include "kernels/attention_scratch.h"
#include "kernels/cuda/attention/problem.cuh"

using namespace attention;

namespace {

// Kernels add up to three row numbers in an int, and count a launch's jobs in one.
constexpr int64_t MAX_ROWS = 1 << 29, MAX_ROWS_TIMES_HEADS = 1 << 30;

template <typename Args> const char *describe(const Args &op, Problem &problem) {
    if (op.k.rows > MAX_ROWS || op.k.rows * op.lse.columns > MAX_ROWS_TIMES_HEADS)
        return "attention: too many rows for one launch; use smaller micro-batches";
    Operands &queries = problem.sides[QUERIES], &keys = problem.sides[KEYS];
    queries.scored = op.q;
    queries.heads = op.q.columns / op.head_size;
    queries.list = static_cast<TileList *>(op.scratch.data);
    keys.scored = op.k;
    keys.weighed = op.v;
    keys.heads = op.k.columns / op.head_size;
    problem.segments = op.segments;
    problem.out = op.out;
    problem.lse = op.lse;
    problem.head_size = op.head_size;
    problem.group = queries.heads / keys.heads;
    problem.window = op.window > 0 && op.window < op.k.rows ? op.window : op.k.rows;
    problem.scale = op.scale;
    problem.scale_log2 = op.scale * M_LOG2E;
    return nullptr;
}

bool suits_tensor_cores(const Problem &problem) {
    bool aligned = rows_aligned(problem.out);
    for (const Operands &side : problem.sides)
        aligned = aligned && rows_aligned(side.scored) && rows_aligned(side.weighed) &&
                  rows_aligned(side.scored_gradient) && rows_aligned(side.weighed_gradient);
    return aligned && problem.out.dtype != DTYPE_F32 && problem.scale > 0;
}

} // namespace

const char *cuda_attention(const attention_args &op, const Launch &launch) {
    if (op.q.rows == 0 || op.segments.rows == 0)
        return nullptr;
    Problem problem = {};
    TRY(describe(op, problem));
    if (!suits_tensor_cores(problem))
        return plain_forward(problem, launch);
    return portable_forward(problem, launch);
}

const char *cuda_attention_backward(const attention_backward_args &op, const Launch &launch) {
    if (op.q.rows == 0 || op.segments.rows == 0)
        return nullptr;
    Problem problem = {};
    TRY(describe(op, problem));
    Operands &queries = problem.sides[QUERIES], &keys = problem.sides[KEYS];
    queries.weighed = op.dout;
    queries.scored_gradient = op.dq;
    keys.scored_gradient = op.dk;
    keys.weighed_gradient = op.dv;
    AttentionScratch layout = attention_backward_scratch(&op);
    char *scratch = static_cast<char *>(op.scratch.data);
    keys.list = reinterpret_cast<TileList *>(scratch + layout.key_tiles);
    problem.log_sums = reinterpret_cast<float *>(scratch + layout.log_sums);
    problem.deltas = reinterpret_cast<float *>(scratch + layout.deltas);
    if (!suits_tensor_cores(problem))
        return plain_backward(problem, launch);
    return portable_backward(problem, launch);
}
