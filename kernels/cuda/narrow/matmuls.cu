// Both narrow matmuls of a matrix that lies in memory, or is rotated there on the way. cuBLASLt is as fast at
// either alone.
#include "kernels/cuda/narrow/sweep.cuh"

namespace {

template <class T> struct Stored {
    using Element = T;
    using Shape = SweepShape<8, 32, 512>;
    static constexpr int INPUTS = 1, RESULTS = 1;
    static constexpr SourceKind KIND = SourceKind::STORED;
    ByteRows inputs[INPUTS];
};

// A warp holds whole heads of one row, and as its second input that row of the table, four floats a lane. So
// other lanes have all that a pack needs.
template <class T> struct Rotated {
    using Element = T;
    using Shape = SweepShape<8, 16, 512, 2>;
    static constexpr int INPUTS = 2, RESULTS = 1;
    static constexpr SourceKind KIND = SourceKind::COMPUTED;
    ByteRows inputs[INPUTS];
    int rotated, head_size, angles;

    friend DEVICE int input_byte(const Rotated &source, int input, int column) {
        return input ? min((int)threadIdx.x % WARP, source.angles / 2 - 1) * CHUNK_BYTES : 2 * column;
    }

    DEVICE void compute(Pack<T> *packs, int row, int column, bool inside) const {
        int place = column & (head_size - 1), distance = place < angles ? angles : -angles;
        auto table = [&](int first, int i) {
            int lane = (first + min(place, place + distance)) / 4 + i / 4;
            return __uint_as_float(__shfl_sync(ALL_LANES, packs[1].words[i % 4], lane));
        };
        Pack<T> partner;
        UNROLLED for (int i = 0; i < PACK / 2; i++) {
            uint32_t signs = distance < 0 ? 0x80008000 : 0;
            partner.words[i] =
                __shfl_sync(ALL_LANES, packs[0].words[i], threadIdx.x + distance / PACK) ^ signs;
        }
        Pack<T> result = Pack<T>::rounded(
            floats_of([&](int i) { return packs[0][i] * table(0, i) + partner[i] * table(angles, i); }));
        if (inside && column < rotated && place < 2 * angles)
            *inputs[0].template at<Pack<T>>(row, 2 * column) = packs[0] = result;
    }
};

NarrowMatmuls matmuls_of(const narrow_backward_args &op) {
    int64_t rank = op.b.columns;
    NarrowMatmuls matmuls = {op.dy, op.ends, rank};
    matmuls.alpha = op.alpha;
    for (int s = 0; s * SLICE_RANKS < rank; s++) {
        auto slice = [&](const Tensor &t) {
            return some_columns(some_columns(t, 0, rank), s * SLICE_RANKS, SLICE_RANKS);
        };
        matmuls.by_rows[s] = {slice(op.b), slice(op.dnarrow)};
        matmuls.by_columns[s] = {slice(op.narrow), slice(op.db), true};
    }
    return matmuls;
}

template <class T>
const char *sweep_stored(const narrow_backward_args &op, const Launch &launch, bool &done) {
    if (op.b.columns > MAX_SHARED_RANK)
        return nullptr;
    auto sweep = op.b.columns > SLICE_RANKS ? try_sweep<2, 2, Stored<T>> : try_sweep<1, 1, Stored<T>>;
    return sweep({byte_rows(op.dy)}, matmuls_of(op), op.scratch, launch, done);
}

template <class T>
const char *sweep_rotated(const rope_narrow_backward_args &op, const Launch &launch, bool &done) {
    int angles = (int)op.table.columns / 2;
    bool can = op.b.columns <= SLICE_RANKS && WARP * PACK % op.head_size == 0 && angles % PACK == 0 &&
               angles <= 2 * WARP && in_packs(op.table);
    for (int64_t part = 0; part < op.ends->count; part++)
        can &= (int64_t)op.ends->values[part] % (WARP * PACK) == 0;
    Rotated<T> rotated = {
        {byte_rows(op.dy), byte_rows(op.table)}, (int)op.rotated, (int)op.head_size, angles};
    return can ? try_sweep<1, 1>(rotated, matmuls_of(narrow_after_rope(&op)), op.scratch, launch, done)
               : nullptr;
}

} // namespace

const char *cuda_narrow_backward(const narrow_backward_args &op, const Launch &launch) {
    bool done = false;
    TRY((op.dy.dtype == DTYPE_BF16 ? sweep_stored<bf16> : sweep_stored<f16>)(op, launch, done));
    for (int64_t index = 0; !done && index < 2 * op.ends->count; index++)
        TRY(cuda_matmul(narrow_backward_matmul(&op, index), launch));
    return nullptr;
}

const char *cuda_rope_narrow_backward(const rope_narrow_backward_args &op, const Launch &launch) {
    bool done = false;
    TRY((op.dy.dtype == DTYPE_BF16 ? sweep_rotated<bf16> : sweep_rotated<f16>)(op, launch, done));
    if (done)
        return nullptr;
    TRY(cuda_rope(bare_rope_of(&op), launch));
    return cuda_narrow_backward(narrow_after_rope(&op), launch);
}
