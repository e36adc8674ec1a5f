// The narrow matmuls of a matrix that lies in memory.
#include "kernels/cuda/matmul.cuh"
#include "kernels/cuda/narrow/sweep.cuh"

namespace {

template <class T> struct Stored {
    using Element = T;
    static constexpr int INPUTS = 1, RESULTS = 1;
    static constexpr bool COMPUTES = false;
    View<T> inputs[INPUTS];
};

using RowsShape = SweepShape<16, 16, 1024>;
using ColumnsShape = SweepShape<8, 64, 256>;
using BothShape = SweepShape<16, 32, 512>;

// With as few of the slices as hold the rank.
template <class Shape, int ROW_SLICES, int COLUMN_SLICES>
const char *sweep_stored(const NarrowMatmuls &matmuls, const Tensor &scratch, const Launch &launch,
                         bool &done) {
    constexpr int SLICES = std::max(ROW_SLICES, COLUMN_SLICES);
    if constexpr (SLICES > 1)
        if (matmuls.rank <= (SLICES - 1) * SLICE_RANKS)
            return sweep_stored<Shape, std::max(ROW_SLICES - 1, 0), std::max(COLUMN_SLICES - 1, 0)>(
                matmuls, scratch, launch, done);
    if (matmuls.rank > SLICES * SLICE_RANKS)
        return nullptr;
    auto start = [&](auto source) {
        return try_sweep<Shape, ROW_SLICES, COLUMN_SLICES>(source, matmuls, scratch, launch, done);
    };
    return matmuls.wide.dtype == DTYPE_BF16 ? start(Stored<bf16>{view<bf16>(matmuls.wide)})
                                            : start(Stored<f16>{view<f16>(matmuls.wide)});
}

Tensor slice_of(const Tensor &t, int64_t rank, int slice) {
    return some_columns(some_columns(t, 0, rank), slice * SLICE_RANKS, SLICE_RANKS);
}

NarrowMatmuls projection_of(const matmul_args &op) {
    NarrowMatmuls matmuls = {op.a, nullptr, op.b.rows};
    matmuls.alpha = op.alpha;
    for (int s = 0; s < MAX_SLICES && s * SLICE_RANKS < matmuls.rank; s++)
        matmuls.by_rows[s] = {some_rows(op.b, s * SLICE_RANKS, SLICE_RANKS),
                              slice_of(op.out, matmuls.rank, s)};
    return matmuls;
}

NarrowMatmuls accumulation_of(const matmul_args &op) {
    NarrowMatmuls matmuls = {op.b, nullptr, op.a.columns};
    for (int s = 0; s < MAX_SLICES && s * SLICE_RANKS < matmuls.rank; s++)
        matmuls.by_columns[s] = {slice_of(op.a, matmuls.rank, s),
                                 some_rows(op.out, s * SLICE_RANKS, SLICE_RANKS), false};
    return matmuls;
}

NarrowMatmuls gradients_of(const narrow_backward_args &op) {
    int64_t rank = op.b.columns;
    NarrowMatmuls matmuls = {op.dy, op.ends, rank};
    matmuls.alpha = op.alpha;
    for (int s = 0; s < MAX_SLICES && s * SLICE_RANKS < rank; s++) {
        matmuls.by_rows[s] = {slice_of(op.b, rank, s), slice_of(op.dnarrow, rank, s)};
        matmuls.by_columns[s] = {slice_of(op.narrow, rank, s), slice_of(op.db, rank, s), true};
    }
    return matmuls;
}

} // namespace

const char *try_narrow_matmul(const matmul_args &op, const Launch &launch, bool &done) {
    constexpr int LEAST_ROWS = 256; // below which a second launch costs more than a sweep saves
    if (op.a.rows < LEAST_ROWS)
        return nullptr;
    if (!op.transpose_a && op.transpose_b && !op.addend.columns && op.out.dtype == op.a.dtype)
        return sweep_stored<RowsShape, MAX_SLICES, 0>(projection_of(op), op.scratch, launch, done);
    bool adds_in_place =
        op.addend.columns && op.addend.data == op.out.data && op.addend.stride == op.out.stride;
    if (op.transpose_a && !op.transpose_b && adds_in_place && op.out.dtype == DTYPE_F32 && op.alpha == 1)
        return sweep_stored<ColumnsShape, 0, MAX_SLICES>(accumulation_of(op), op.scratch, launch, done);
    return nullptr;
}

const char *cuda_narrow_backward(const narrow_backward_args &op, const Launch &launch) {
    bool done = false;
    TRY(sweep_stored<BothShape, 2, 2>(gradients_of(op), op.scratch, launch, done));
    for (int64_t index = 0; !done && index < 2 * op.ends->count; index++)
        TRY(cuda_matmul(narrow_backward_matmul(&op, index), launch));
    return nullptr;
}
