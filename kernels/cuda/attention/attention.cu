// The two attention ops: each describes its problem and picks a family of kernels by a fixed rule.
#include "kernels/attention_scratch.h"
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/sm90/target.cuh"

using namespace attention;

namespace {

// Kernels add up to three row numbers in an int, and count a launch's jobs in one.
constexpr int64_t MAX_ROWS = 1 << 29, MAX_ROWS_TIMES_HEADS = 1 << 30;

// Forward is described as a backward without gradients.
Problem describe(const attention_backward_args &op) {
    auto side = [&](Tensor scored, Tensor weighed, Tensor scored_gradient, Tensor weighed_gradient) {
        return Operands{AnyView(scored), AnyView(weighed), AnyView(scored_gradient),
                        AnyView(weighed_gradient), (int)(scored.columns / op.head_size)};
    };
    Problem problem = {{side(op.q, op.dout, op.dq, {}), side(op.k, op.v, op.dk, op.dv)},
                       AnyView(op.out),
                       op.segments,
                       op.lse};
    problem.sides[QUERIES].list = static_cast<TileList *>(op.scratch.data);
    problem.head_size = op.head_size;
    problem.group = op.q.columns / op.k.columns;
    problem.window = op.window > 0 && op.window < op.k.rows ? op.window : op.k.rows;
    problem.scale = op.scale;
    problem.scale_log2 = op.scale * M_LOG2E;
    problem.cap = op.cap;
    if (op.rate > 0)
        problem.dropout = {view<uint32_t>(op.keys), (uint64_t)op.site, dropout_threshold(op.rate),
                           (float)(1 / (1 - op.rate))};
    return problem;
}

const char *check_size(const Problem &problem) {
    int64_t rows = problem.sides[KEYS].scored.rows;
    bool fits = rows <= MAX_ROWS && rows * problem.sides[QUERIES].heads <= MAX_ROWS_TIMES_HEADS;
    return fits ? nullptr : "attention: too many rows for one launch; use smaller micro-batches";
}

bool suits_tensor_cores(const Problem &problem, const Launch &launch) {
    for (const Operands &side : problem.sides)
        if (!side.scored.aligned || !side.weighed.aligned || !side.scored_gradient.aligned ||
            !side.weighed_gradient.aligned)
            return false;
    return problem.out.aligned && has_tensor_cores_for(problem.out.dtype, launch) && problem.scale > 0;
}

bool suits_hopper(const Problem &problem, const Launch &launch) {
    for (const Operands &side : problem.sides)
        if (side.scored.stride < side.scored.columns || side.weighed.stride < side.weighed.columns)
            return false;
    return !portable_kernels_forced() && problem.cap == 0 && !problem.dropout.active() &&
           sm90::available(launch);
}

} // namespace

const char *cuda_attention(const attention_args &op, const Launch &launch) {
    if (op.q.rows == 0 || op.segments.rows == 0)
        return nullptr;
    Problem problem = describe({op.q,
                                op.k,
                                op.v,
                                op.segments,
                                op.out,
                                op.lse,
                                {},
                                {},
                                {},
                                {},
                                op.keys,
                                op.scratch,
                                op.head_size,
                                op.scale,
                                op.window,
                                op.cap,
                                op.rate,
                                op.site});
    TRY(check_size(problem));
    if (!suits_tensor_cores(problem, launch))
        return plain_forward(problem, launch);
    if (suits_hopper(problem, launch))
        return (problem.head_size <= HOPPER_HEAD_SIZE ? hopper_forward : hopper_wide_forward)(problem,
                                                                                              launch);
    return (problem.head_size <= PORTABLE_FORWARD_HEAD_SIZE ? portable_forward : wide_forward)(problem,
                                                                                               launch);
}

const char *cuda_attention_backward(const attention_backward_args &op, const Launch &launch) {
    if (op.q.rows == 0 || op.segments.rows == 0)
        return nullptr;
    Problem problem = describe(op);
    TRY(check_size(problem));
    AttentionScratch layout = attention_backward_scratch(&op);
    char *scratch = static_cast<char *>(op.scratch.data);
    problem.sides[KEYS].list = reinterpret_cast<TileList *>(scratch + layout.key_tiles);
    problem.log_sums = reinterpret_cast<float *>(scratch + layout.log_sums);
    problem.deltas = reinterpret_cast<float *>(scratch + layout.deltas);
    if (!suits_tensor_cores(problem, launch))
        return plain_backward(problem, launch);
    if (suits_hopper(problem, launch) && op.scratch.columns >= layout.end &&
        arrange_one_pass(problem, layout, scratch, launch))
        return hopper_one_pass(problem, launch);
    if (suits_hopper(problem, launch))
        return (problem.head_size <= HOPPER_HEAD_SIZE ? hopper_backward : hopper_wide_backward)(problem,
                                                                                                launch);
    return (problem.head_size <= PORTABLE_BACKWARD_HEAD_SIZE ? portable_backward : wide_backward)(problem,
                                                                                                  launch);
}
