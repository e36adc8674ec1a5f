// RMS norms whose results feed their narrow matmuls on the way out; norm.cu has the formulas. What no sweep
// suits runs as the plain ops.
#include "kernels/cuda/narrow/sweep.cuh"

namespace {

template <class T> struct Normalizing {
    using Element = T;
    static constexpr SourceKind KIND = SourceKind::MEASURED;
    const T *weight;
    float eps, share; // of one column in a mean
    bool plus_one;
    Pack<T> weights = {};

    template <class Args>
    explicit Normalizing(const Args &op)
        : weight((const T *)op.weight.data), eps((float)op.eps), share(1 / (float)op.x.columns),
          plus_one(op.plus_one) {}

    DEVICE void begin(int column) {
        weights = *(const Pack<T> *)(weight + column);
    }

    DEVICE float factor(int i) const {
        return weights[i] + (plus_one ? 1 : 0);
    }

    static DEVICE float dot(const Floats &left, const Floats &right) {
        float sum = 0;
        UNROLLED for (int i = 0; i < PACK; i++) sum = fmaf(left[i], right[i], sum);
        return sum;
    }

    // What lies outside must give zeros, even if eps is 0.
    DEVICE float inverse_of(float squares, bool inside) const {
        return inside ? rsqrtf(fmaf(squares, share, eps)) : 0;
    }

    DEVICE Pack<T> normalized(const Pack<T> &x, float inverse) const {
        Floats unit = floats_of([&](int i) { return x[i] * inverse; });
        if (plus_one)
            return Pack<T>::rounded(floats_of([&](int i) { return fmaf(weights[i], unit[i], unit[i]); }));
        using Pair = std::conditional_t<IS_BF16<T>, __nv_bfloat162, __half2>;
        Pack<T> result = Pack<T>::rounded(unit);
        UNROLLED for (int i = 0; i < PACK / 2; i++) result.words[i] =
            word_of(__hmul2(*(Pair *)&result.words[i], *(const Pair *)&weights.words[i]));
        return result;
    }
};

template <class T> struct Norm : Normalizing<T> {
    using Shape = SweepShape<8, 16, 512, 2>;
    static constexpr int INPUTS = 1, RESULTS = 1, MEASURES = 1;
    ByteRows inputs[INPUTS], out;

    explicit Norm(const rmsnorm_narrow_args &op)
        : Normalizing<T>(op), inputs{byte_rows(op.x)}, out(byte_rows(op.out)) {}

    DEVICE void measure(const Pack<T> *packs, float *sums) const {
        sums[0] = this->dot(packs[0].widened(), packs[0].widened());
    }

    DEVICE void compute(Pack<T> *packs, int row, int column, bool inside, const float *sums) const {
        packs[0] = this->normalized(packs[0], this->inverse_of(sums[0], inside));
        if (inside)
            *out.at<Pack<T>>(row, 2 * column) = packs[0];
    }
};

// x, dy and the addend become dx, if it has matmuls, and the norm's result. dy stands in for an absent
// addend.
template <class T, bool WITH_B> struct NormGradient : Normalizing<T> {
    using Shape = SweepShape<16, 16, 512>;
    static constexpr int INPUTS = 3, RESULTS = 1 + WITH_B, MEASURES = 2;
    ByteRows inputs[INPUTS], dx;
    bool adds;

    explicit NormGradient(const rmsnorm_narrow_backward_args &op)
        : Normalizing<T>(op), inputs{byte_rows(op.x), byte_rows(op.dy),
                                     byte_rows(op.addend.columns ? op.addend : op.dy)},
          dx(byte_rows(op.dx)), adds(op.addend.columns) {}

    DEVICE Floats weighted(const Pack<T> &dy) const {
        return floats_of([&](int i) { return dy[i] * this->factor(i); });
    }

    DEVICE void measure(const Pack<T> *packs, float *sums) const {
        Floats x = packs[0].widened();
        sums[0] = this->dot(x, x), sums[1] = this->dot(weighted(packs[1]), x);
    }

    DEVICE void compute(Pack<T> *packs, int row, int column, bool inside, const float *sums) const {
        Pack<T> x = packs[0], addend = adds ? packs[2] : Pack<T>{};
        float inverse = this->inverse_of(sums[0], inside),
              projection = sums[1] * this->share * inverse * inverse;
        Floats g = weighted(packs[1]);
        packs[0] = Pack<T>::rounded(
            floats_of([&](int i) { return addend[i] + inverse * (g[i] - x[i] * projection); }));
        if (inside)
            *dx.at<Pack<T>>(row, 2 * column) = packs[0];
        packs[WITH_B] = this->normalized(x, inverse);
    }
};

template <class T> const char *sweep_norm(const rmsnorm_narrow_args &op, const Launch &launch, bool &done) {
    if (op.a.rows > MAX_NORMED_RANKS || !in_packs(op.weight) || !in_packs(op.out))
        return nullptr;
    NarrowMatmuls matmuls = {op.x};
    matmuls.alpha = op.alpha;
    for (int s = 0, first = 0; first < op.a.rows; s++, first += SLICE_RANKS)
        matmuls.by_rows[s] = {some_rows(op.a, first, SLICE_RANKS),
                              some_columns(op.narrow, first, SLICE_RANKS)};
    auto sweep = op.a.rows > 2 * SLICE_RANKS ? try_sweep<3, 0, Norm<T>> : try_sweep<2, 0, Norm<T>>;
    return sweep(Norm<T>(op), matmuls, op.scratch, launch, done);
}

template <class T, bool WITH_B>
const char *sweep_norm_gradient(const rmsnorm_narrow_backward_args &op, const Launch &launch, bool &done) {
    if (op.b.columns > SLICE_RANKS || op.dnext.columns + WITH_B * SLICE_RANKS > MAX_NORMED_RANKS ||
        (WITH_B && op.ends->count > 1) || !in_packs(op.weight) || !in_packs(op.dy) || !in_packs(op.addend) ||
        !in_packs(op.dx))
        return nullptr;
    NarrowMatmuls matmuls = {op.x};
    matmuls.alpha = op.alpha;
    matmuls.by_rows[0] = {op.b, op.dnarrow};
    matmuls.by_columns[0] = {op.narrow, op.db, true};
    for (int s = WITH_B, first = 0; first < op.dnext.columns; s++, first += SLICE_RANKS)
        matmuls.by_columns[s] = {some_columns(op.dnext, first, SLICE_RANKS),
                                 some_rows(op.da, first, SLICE_RANKS), false};
    return try_sweep<WITH_B, MAX_SLICES>(NormGradient<T, WITH_B>(op), matmuls, op.scratch, launch, done);
}

template <class T> auto gradient_sweep_of(const rmsnorm_narrow_backward_args &op) {
    return op.b.columns ? sweep_norm_gradient<T, true> : sweep_norm_gradient<T, false>;
}

} // namespace

const char *cuda_rmsnorm_narrow(const rmsnorm_narrow_args &op, const Launch &launch) {
    bool done = false;
    TRY((op.x.dtype == DTYPE_BF16 ? sweep_norm<bf16> : sweep_norm<f16>)(op, launch, done));
    if (done)
        return nullptr;
    TRY(cuda_rmsnorm(bare_norm_of(&op), launch));
    return cuda_matmul(projecting(op.out, op.a, op.narrow, op.scratch, op.alpha), launch);
}

const char *cuda_rmsnorm_narrow_backward(const rmsnorm_narrow_backward_args &op, const Launch &launch) {
    bool done = false;
    TRY((op.x.dtype == DTYPE_BF16 ? gradient_sweep_of<bf16>(op) : gradient_sweep_of<f16>(op))(op, launch,
                                                                                              done));
    int64_t rows = slab_rows(op.x.rows, norm_slab_row_bytes(&op), op.scratch);
    for (int64_t first = 0; !done && first < op.x.rows; first += rows) {
        NormSlab slab = norm_slab(op, first, rows);
        TRY(cuda_rmsnorm_backward(slab.norm, launch));
        if (op.da.columns)
            TRY(cuda_matmul(slab.matmul, launch));
    }
    return !done && op.b.columns ? cuda_narrow_backward(narrow_after_norm(&op), launch) : nullptr;
}
