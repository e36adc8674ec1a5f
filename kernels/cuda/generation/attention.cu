// decode_attention: on tensor cores where they can take the operands, and else a warp to each query head.
#include "kernels/cuda/generation/attention.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace generation {
namespace {

constexpr int LANE_PACKS = MAX_HEAD_SIZE / (WARP * PACK);

// The pack at `column` of a head of q or k.
template <class T>
DEVICE Pack<T> rotated(const Attention<T> &op, const View<T> &x, int64_t row, int head, int column) {
    int n = (int)op.table.columns / 2;
    const T *values = &x.at(row, head * op.head_size);
    return Pack<T>::rounded(floats_of([&](int i) {
        int j = column + i, angle = j < n ? j : j - n;
        return j >= 2 * n ? (float)values[j]
                          : op.turned(values[j], values[j < n ? j + n : angle], op.table.at(row, angle),
                                      op.table.at(row, n + angle), j < n);
    }));
}

template <class T> DEVICE void attend(const Attention<T> &op, int64_t row, int head, int lane) {
    Runs runs = op.runs_of(row);
    int size = op.head_size;
    View<T> keys = op.k_cache.slice(head / op.group * size, size),
            values = op.v_cache.slice(head / op.group * size, size);
    Pack<T> q[LANE_PACKS];
    Floats sums[LANE_PACKS] = {};
    auto column = [&](int p) { return (p * WARP + lane) * PACK; };
    UNROLLED for (int p = 0; p < LANE_PACKS; p++) q[p] =
        column(p) < size ? rotated(op, op.q, row, head, column(p)) : Pack<T>{};
    float largest = -INFINITY, total = 0;
    for (int64_t index = 0; index < runs_length(runs); index++) {
        float product = 0;
        UNROLLED for (int p = 0; p < LANE_PACKS; p++) {
            Pack<T> k = keys.load(runs_row(runs, index), column(p));
            UNROLLED for (int i = 0; i < PACK; i++) product += q[p][i] * k[i];
        }
        float score = op.scale * warp_reduce(product, Sum());
        score = op.cap > 0 ? op.cap * tanhf(score / op.cap) : score;
        float raised = fmaxf(largest, score);
        float fade = expf(largest - raised), weight = expf(score - raised);
        largest = raised, total = total * fade + weight;
        UNROLLED for (int p = 0; p < LANE_PACKS; p++) {
            Pack<T> v = values.load(runs_row(runs, index), column(p));
            sums[p] = floats_of([&](int i) { return sums[p][i] * fade + weight * v[i]; });
        }
    }
    UNROLLED for (int p = 0; p < LANE_PACKS; p++) {
        op.out.slice(head * size, size).store(row, column(p), floats_of([&](int i) {
                                                  return runs.own_length ? sums[p][i] / total : 0;
                                              }));
    }
    if (op.lse.columns && lane == 0)
        op.lse.at(row, head) = runs.own_length ? largest + logf(total) : 0;
}

template <class T> const char *plain(const decode_attention_args &args, const Launch &launch) {
    Attention<T> op(args);
    TRY(for_each_pack(launch, args.k, [=] __device__(int64_t row, int64_t column) {
        Runs runs = op.runs_of(row);
        if (runs.own_length == 0)
            return;
        int64_t latest = runs_row(runs, runs_length(runs) - 1);
        op.k_cache.store(latest, column,
                         rotated(op, op.k, row, column / op.head_size, column % op.head_size).widened());
        op.v_cache.store(latest, column, op.v.load(row, column).widened());
    }));
    return for_each_in_warps(
        launch, args.q.rows, args.q.columns / args.head_size,
        [=] __device__(int64_t row, int64_t head, int lane) { attend(op, row, head, lane); });
}

} // namespace
} // namespace generation

const char *cuda_decode_attention(const decode_attention_args &op, const Launch &launch) {
    if (op.q.rows == 0)
        return nullptr;
    bool suits = has_tensor_cores_for(op.q.dtype, launch) && op.table.columns % (2 * PACK) == 0;
    for (const Tensor &floats : {op.q, op.k, op.v, op.table, op.k_cache, op.v_cache, op.out})
        suits &= rows_aligned(floats);
    if (suits)
        return generation::attend_in_tiles(op, launch);
    return FOR_FLOAT_TYPE(op.q.dtype, generation::plain, op, launch);
}
