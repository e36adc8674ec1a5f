// Gates whose results feed their narrow matmuls on the way out. What no sweep suits runs as the plain ops.
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/fp8/codes.cuh"
#include "kernels/cuda/narrow/sweep.cuh"

namespace {

// Where a result goes as it is.
template <class T> struct FloatTarget {
    using Element = T;
    ByteRows values;

    FloatTarget(const Tensor &result, const Tensor &) : values(byte_rows(result)) {}

    DEVICE void store(int row, int column, const Pack<T> &pack, bool inside) const {
        if (inside)
            *values.at<Pack<T>>(row, 2 * column) = pack;
    }
};

// Or in FP8. No block of threads sees a whole row, but a warp holds one FP8_BLOCK of it.
struct Fp8Target {
    using Element = bf16;
    ByteRows codes, scales;

    Fp8Target(const Tensor &codes, const Tensor &scales)
        : codes(byte_rows(codes)), scales(byte_rows(scales)) {}

    DEVICE void store(int row, int column, const Pack<bf16> &pack, bool inside) const {
        static_assert(FP8_BLOCK == WARP * PACK);
        Largest own;
        own.include(pack);
        float largest = own.value();
#if __CUDA_ARCH__ >= 800 // where the sweeps run. Magnitudes are in the order of their bits.
        largest = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(fmaxf(largest, 0))));
#endif
        float scale = fp8_scale(largest);
        if (inside)
            *codes.at<uint2>(row, column) = fp8_pack(pack, fp8_normalizer(scale));
        if (inside && threadIdx.x % WARP == 0)
            *scales.at<float>(row, column / FP8_BLOCK * 4) = scale;
    }
};

template <class Target> struct Gate {
    using Element = typename Target::Element;
    using Shape = SweepShape<16, 16, 1024>;
    static constexpr int INPUTS = 2, RESULTS = 1;
    static constexpr SourceKind KIND = SourceKind::COMPUTED;
    ByteRows inputs[INPUTS];
    Target out;
    Curve<Element> curve;

    DEVICE void compute(Pack<Element> (&packs)[INPUTS], int row, int column, bool inside) const {
        packs[0] =
            Pack<Element>::rounded(floats_of([&](int i) { return curve.value(packs[0][i]) * packs[1][i]; }));
        out.store(row, column, packs[0], inside);
    }
};

// gate, up and dy become dgate, dup and out.
template <class Target> struct GateGradient {
    using Element = typename Target::Element;
    using Shape = SweepShape<16, 16, 512>;
    static constexpr int INPUTS = 3, RESULTS = 3;
    static constexpr SourceKind KIND = SourceKind::COMPUTED;
    ByteRows inputs[INPUTS];
    Target dx;
    FloatTarget<Element> out;
    int half;
    Curve<Element> curve;

    DEVICE void compute(Pack<Element> (&packs)[INPUTS], int row, int column, bool inside) const {
        Pack<Element> gates = packs[0], ups = packs[1], dys = packs[2];
        Floats values = floats_of([&](int i) { return curve.value(gates[i]); });
        packs[0] =
            Pack<Element>::rounded(floats_of([&](int i) { return dys[i] * ups[i] * curve.slope(gates[i]); }));
        packs[1] = Pack<Element>::rounded(floats_of([&](int i) { return dys[i] * values[i]; }));
        packs[2] = Pack<Element>::rounded(floats_of([&](int i) { return values[i] * ups[i]; }));
        dx.store(row, column, packs[0], inside);
        dx.store(row, half + column, packs[1], inside);
        out.store(row, column, packs[2], inside && out.values.data);
    }
};

template <class Target>
const char *sweep_gate(const gated_narrow_args &op, const Launch &launch, bool &done) {
    if (op.a.rows > SLICE_RANKS || !in_packs(op.up) || !in_packs(op.out))
        return nullptr;
    NarrowMatmuls matmuls = {op.gate};
    matmuls.by_rows[0] = {op.a, op.narrow};
    matmuls.alpha = op.alpha;
    Gate<Target> gate = {{byte_rows(op.gate), byte_rows(op.up)},
                         {op.out, op.scales},
                         Curve<typename Target::Element>(op.function)};
    return try_sweep<1, 0>(gate, matmuls, op.scratch, launch, done);
}

template <class Target>
const char *sweep_gate_gradient(const gated_narrow_backward_args &op, const Launch &launch, bool &done) {
    int64_t half = op.dy.columns, rank = op.b.columns;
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
    GateGradient<Target> gradient = {
        {byte_rows(op.x), byte_rows(some_columns(op.x, half, half)), byte_rows(op.dy)},
        {op.dx, op.scales},
        {op.out, {}},
        (int)half,
        Curve<typename Target::Element>(op.function)};
    return try_sweep<2, 3>(gradient, matmuls, op.scratch, launch, done);
}

#define FOR_TARGET(function, type, op)                                                                       \
    (op.scales.columns    ? function<Fp8Target>                                                              \
     : type == DTYPE_BF16 ? function<FloatTarget<bf16>>                                                      \
                          : function<FloatTarget<f16>>)

const char *encode_blocks(Tensor slab, Tensor codes, Tensor scales, int64_t first, const Launch &launch) {
    for (int64_t block = 0; block < scales.columns; block++)
        TRY(cuda_quantize_fp8(encoding_block(slab, codes, scales, first, block), launch));
    return nullptr;
}

} // namespace

const char *cuda_gated_narrow(const gated_narrow_args &op, const Launch &launch) {
    bool done = false;
    TRY(FOR_TARGET(sweep_gate, op.gate.dtype, op)(op, launch, done));
    int64_t rows = slab_rows(op.gate.rows, gate_slab_row_bytes(&op), op.scratch);
    for (int64_t first = 0; !done && first < op.gate.rows; first += rows) {
        gated_narrow_args slab = gate_slab(op, first, rows);
        TRY(cuda_gated(bare_gate_of(&slab), launch));
        TRY(cuda_matmul(projecting(slab.out, slab.a, slab.narrow, slab.scratch, slab.alpha), launch));
        TRY(encode_blocks(slab.out, op.out, op.scales, first, launch));
    }
    return nullptr;
}

const char *cuda_gated_narrow_backward(const gated_narrow_backward_args &op, const Launch &launch) {
    bool done = false;
    TRY(FOR_TARGET(sweep_gate_gradient, op.dy.dtype, op)(op, launch, done));
    int64_t rows = slab_rows(op.dy.rows, gradient_slab_row_bytes(&op), op.scratch);
    for (int64_t first = 0; !done && first < op.dy.rows; first += rows) {
        gated_narrow_backward_args slab = gradient_slab(op, first, rows);
        TRY(cuda_gated_backward(bare_gradient_of(&slab), launch));
        if (slab.da.columns)
            TRY(cuda_matmul(accumulating(slab.dnext, slab.out, slab.da, slab.scratch), launch));
        if (slab.b.columns)
            TRY(cuda_narrow_backward(narrow_gradient_of(&slab), launch));
        TRY(encode_blocks(slab.dx, op.dx, op.scales, first, launch));
    }
    return nullptr;
}
