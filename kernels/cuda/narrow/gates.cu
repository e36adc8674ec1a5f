// Gates whose results feed their narrow matmuls on the way out. What no sweep suits runs as the plain ops.
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/narrow/sweep.cuh"

namespace {

template <class T> DEVICE void store(Halves matrix, int row, int column, const Pack<T> &pack) {
    *(Pack<T> *)matrix.at(row, column) = pack;
}

template <class T> struct Gate {
    using Element = T;
    static constexpr int INPUTS = 2, RESULTS = 1;
    static constexpr bool COMPUTES = true;
    Halves inputs[INPUTS], out;
    Curve<T> curve;

    explicit Gate(const gated_args &op)
        : inputs{halves_of(op.gate), halves_of(op.up)}, out(halves_of(op.out)), curve(op.function) {}

    DEVICE void compute(Pack<T> (&packs)[INPUTS], int row, int column, bool inside) const {
        packs[0] = Pack<T>::rounded(floats_of([&](int i) { return curve.value(packs[0][i]) * packs[1][i]; }));
        if (inside)
            store(out, row, column, packs[0]);
    }
};

// gate, up and dy become dgate, dup and out.
template <class T> struct GateGradient {
    using Element = T;
    static constexpr int INPUTS = 3, RESULTS = 3;
    static constexpr bool COMPUTES = true;
    Halves inputs[INPUTS], results[RESULTS];
    Curve<T> curve;

    explicit GateGradient(const gated_backward_args &op)
        : inputs{halves_of(op.gate), halves_of(op.up), halves_of(op.dy)}, results{halves_of(op.dgate),
                                                                                  halves_of(op.dup),
                                                                                  halves_of(op.out)},
          curve(op.function) {}

    DEVICE void compute(Pack<T> (&packs)[INPUTS], int row, int column, bool inside) const {
        Pack<T> gates = packs[0], ups = packs[1], dys = packs[2];
        Floats values = floats_of([&](int i) { return curve.value(gates[i]); });
        packs[0] =
            Pack<T>::rounded(floats_of([&](int i) { return dys[i] * ups[i] * curve.slope(gates[i]); }));
        packs[1] = Pack<T>::rounded(floats_of([&](int i) { return dys[i] * values[i]; }));
        packs[2] = Pack<T>::rounded(floats_of([&](int i) { return values[i] * ups[i]; }));
        UNROLLED for (int i = 0; i < RESULTS; i++) {
            if (inside && (i < 2 || results[i].data))
                store(results[i], row, column, packs[i]);
        }
    }
};

using GateShape = SweepShape<16, 16, 1024>;
using GateGradientShape = SweepShape<16, 16, 512>;

template <class T> const char *sweep_gate(const gated_narrow_args &op, const Launch &launch, bool &done) {
    NarrowMatmuls matmuls = {op.out};
    matmuls.by_rows[0] = {op.a, op.narrow};
    matmuls.alpha = op.alpha;
    if (op.a.rows > SLICE_RANKS || !in_packs(op.gate) || !in_packs(op.up))
        return nullptr;
    return try_sweep<GateShape, 1, 0>(Gate<T>(bare_gate_of(&op)), matmuls, op.scratch, launch, done);
}

template <class T>
const char *sweep_gate_gradient(const gated_narrow_backward_args &op, const Launch &launch, bool &done) {
    int64_t half = op.dy.columns, rank = op.b.columns;
    gated_backward_args gate = gate_gradient_of(&op, 0, op.dy.rows);
    gate.out = op.out;
    bool by_halves =
        !rank || op.ends->count == 1 || (op.ends->count == 2 && op.ends->values[0] == (double)half);
    if (!by_halves || std::max(rank, op.dnext.columns) > SLICE_RANKS || !in_packs(op.x) || !in_packs(op.dx) ||
        !in_packs(op.out))
        return nullptr;
    NarrowMatmuls matmuls = {op.dy};
    matmuls.alpha = op.alpha;
    for (int s = 0; rank && s < 2; s++) {
        int64_t first = s * (op.narrow.columns - rank);
        matmuls.by_rows[s] = {some_rows(op.b, s * half, half), some_columns(op.dnarrow, first, rank)};
        matmuls.by_columns[s] = {some_columns(op.narrow, first, rank), some_rows(op.db, s * half, half),
                                 true};
    }
    matmuls.by_columns[2] = {op.dnext, op.da, false};
    return try_sweep<GateGradientShape, 2, 3>(GateGradient<T>(gate), matmuls, op.scratch, launch, done);
}

} // namespace

const char *cuda_gated_narrow(const gated_narrow_args &op, const Launch &launch) {
    bool done = false;
    TRY((op.out.dtype == DTYPE_BF16 ? sweep_gate<bf16> : sweep_gate<f16>)(op, launch, done));
    if (done)
        return nullptr;
    TRY(cuda_gated(bare_gate_of(&op), launch));
    return cuda_matmul(projecting(op.out, op.a, op.narrow, op.scratch, op.alpha), launch);
}

const char *cuda_gated_narrow_backward(const gated_narrow_backward_args &op, const Launch &launch) {
    bool done = false;
    TRY((op.dy.dtype == DTYPE_BF16 ? sweep_gate_gradient<bf16> : sweep_gate_gradient<f16>)(op, launch, done));
    if (done)
        return nullptr;
    int64_t rows = op.dy.rows, slab_bytes = 0;
    if (restores_in_scratch(&op)) { // which leaves half of it to the matmul
        rows = std::max<int64_t>(op.scratch.columns / 2 / slab_row_bytes(&op), LEAST_SLAB_ROWS);
        slab_bytes = divide_up(rows * slab_row_bytes(&op), 256) * 256;
    }
    Tensor workspace = some_columns(op.scratch, slab_bytes, op.scratch.columns);
    for (int64_t first = 0; first < op.dy.rows; first += rows) {
        gated_backward_args gate = gate_gradient_of(&op, first, rows);
        TRY(cuda_gated_backward(gate, launch));
        if (op.da.columns)
            TRY(cuda_matmul(accumulating(some_rows(op.dnext, first, rows), gate.out, op.da, workspace),
                            launch));
    }
    return op.b.columns ? cuda_narrow_backward(narrow_gradient_of(&op), launch) : nullptr;
}
