// Both narrow matmuls of a matrix that lies in memory. cuBLASLt is as fast at either alone.
#include "kernels/cuda/narrow/sweep.cuh"

namespace {

template <class T> struct Stored {
    using Element = T;
    using Shape = SweepShape<8, 32, 512>;
    static constexpr int INPUTS = 1, RESULTS = 1;
    static constexpr SourceKind KIND = SourceKind::STORED;
    ByteRows inputs[INPUTS];
};

template <class T>
const char *sweep_stored(const narrow_backward_args &op, const Launch &launch, bool &done) {
    int64_t rank = op.b.columns;
    if (rank > MAX_SHARED_RANK)
        return nullptr;
    NarrowMatmuls matmuls = {op.dy, op.ends, rank};
    matmuls.alpha = op.alpha;
    for (int s = 0; s * SLICE_RANKS < rank; s++) {
        auto slice = [&](const Tensor &t) {
            return some_columns(some_columns(t, 0, rank), s * SLICE_RANKS, SLICE_RANKS);
        };
        matmuls.by_rows[s] = {slice(op.b), slice(op.dnarrow)};
        matmuls.by_columns[s] = {slice(op.narrow), slice(op.db), true};
    }
    return (rank > SLICE_RANKS ? try_sweep<2, 2, Stored<T>> : try_sweep<1, 1, Stored<T>>)({byte_rows(op.dy)},
                                                                                          matmuls, op.scratch,
                                                                                          launch, done);
}

} // namespace

const char *cuda_narrow_backward(const narrow_backward_args &op, const Launch &launch) {
    bool done = false;
    TRY((op.dy.dtype == DTYPE_BF16 ? sweep_stored<bf16> : sweep_stored<f16>)(op, launch, done));
    for (int64_t index = 0; !done && index < 2 * op.ends->count; index++)
        TRY(cuda_matmul(narrow_backward_matmul(&op, index), launch));
    return nullptr;
}
