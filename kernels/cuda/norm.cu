// RMS norm, LayerNorm and their gradients, in fp32. A subgroup of threads takes one run of columns, which
// stays in registers between the passes that sum and the pass that writes; only columns past 8,192 are read
// again.
//
// With c = x less its mean if centered, r = 1 / sqrt(mean(c^2) + eps) and g = dy * weight, also less its mean
// if centered:  dx = r * (g - c * r^2 * mean(g * c)).
#include "kernels/cuda/grid.cuh"

namespace {

constexpr int MAX_SUBGROUP_THREADS = 512;

// A block takes a whole row.
struct RowSubgroup {
    static constexpr int HELD_PACKS = 2;

    static dim3 threads(const rmsnorm_args &op) {
        return std::min<int64_t>(divide_up(op.x.columns, HELD_PACKS * PACK * WARP) * WARP,
                                 MAX_SUBGROUP_THREADS);
    }

    static int64_t blocks(const rmsnorm_args &op) {
        return op.x.rows;
    }

    int64_t row;

    DEVICE RowSubgroup(int64_t, int64_t, int64_t) : row(blockIdx.x) {}

    template <class T> DEVICE View<T> own(const View<T> &matrix) const {
        return matrix;
    }

    DEVICE float sum(float value) const {
        return block_sum(value);
    }
};

// Part of a warp takes one head. Subgroups past the last row have no columns, but still join in the shuffles.
struct HeadSubgroup {
    static constexpr int HELD_PACKS = 1;

    static dim3 threads(const rmsnorm_args &op) {
        int lanes = 1;
        while (lanes < WARP && lanes * PACK < op.weight.columns)
            lanes *= 2;
        return dim3(lanes, BLOCK_THREADS / lanes);
    }

    static int64_t blocks(const rmsnorm_args &op) {
        return divide_up(op.x.rows * (op.x.columns / op.weight.columns), threads(op).y);
    }

    int64_t row, first, width;

    DEVICE HeadSubgroup(int64_t rows, int64_t columns, int64_t head_size) {
        int64_t head = (int64_t)blockIdx.x * blockDim.y + threadIdx.y, heads = columns / head_size;
        row = head / heads;
        first = (head - row * heads) * head_size;
        width = row < rows ? head_size : 0;
    }

    template <class T> DEVICE View<T> own(const View<T> &matrix) const {
        return matrix.slice(first, matrix.columns > 0 ? width : 0);
    }

    DEVICE float sum(float value) const {
        for (int distance = blockDim.x / 2; distance > 0; distance /= 2)
            value += __shfl_xor_sync(ALL_LANES, value, distance);
        return value;
    }
};

// One thread's packs of a run: load(column) of each.
template <int HELD_PACKS, class Load> struct Share {
    Load load;
    int64_t columns;
    decltype(load(0)) held[HELD_PACKS];

    DEVICE Share(int64_t columns, Load load) : load(load), columns(columns) {
        UNROLLED for (int i = 0; i < HELD_PACKS; i++) held[i] = load(column_of(i));
    }

    static DEVICE int column_of(int pack) {
        return (threadIdx.x + pack * blockDim.x) * PACK;
    }

    template <class Visit> DEVICE void each(Visit visit) const {
        UNROLLED for (int i = 0; i < HELD_PACKS; i++) visit(held[i], column_of(i));
#pragma unroll 1
        for (int64_t column = column_of(HELD_PACKS); column < columns; column += blockDim.x * PACK)
            visit(load(column), column);
    }
};

// X is the type of x, dx and addend, and Y that of out, shift and dy. The weight has the narrower one.
template <class X, class Y> using WeightOf = std::conditional_t<(sizeof(X) < sizeof(Y)), X, Y>;

// Both kernels go through this, so the backward one's `out` has the forward one's bits.
template <class X, class Y, bool CENTERED> struct Norm {
    using W = WeightOf<X, Y>;

    View<X> x;
    View<W> weight;
    View<Y> out, shift;
    float eps;
    bool plus_one;
    float mean = 0, inverse = 0;

    explicit Norm(const rmsnorm_args &op)
        : x(view<X>(op.x)), weight(view<W>(op.weight)), out(view<Y>(op.out)), shift(view<Y>(op.shift)),
          eps((float)op.eps), plus_one(op.plus_one) {}

    // Zeros past the run's end.
    DEVICE Floats centered(const Pack<X> &xs, int64_t column) const {
        if constexpr (!CENTERED)
            return xs.widened();
        else
            return floats_of([&, count = x.count_at(column)](int i) { return i < count ? xs[i] - mean : 0; });
    }

    DEVICE float factor(const Pack<W> &weights, int i) const {
        return plus_one ? 1 + weights[i] : weights[i];
    }

    template <class Subgroup> DEVICE void narrow_to(const Subgroup &subgroup) {
        x = subgroup.own(x), out = subgroup.own(out), shift = subgroup.own(shift);
    }

    template <class Subgroup> DEVICE float average(const Subgroup &subgroup, float value) const {
        return subgroup.sum(value) / (float)weight.columns;
    }

    template <class Subgroup, class Packs> DEVICE void measure(const Subgroup &subgroup, const Packs &share) {
        float total = 0, squares = 0;
        if constexpr (CENTERED) {
            share.each([&](const auto &packs, int64_t) {
                UNROLLED for (int i = 0; i < PACK; i++) total += packs.x[i];
            });
            mean = average(subgroup, total);
        }
        share.each([&](const auto &packs, int64_t column) {
            Floats values = centered(packs.x, column);
            UNROLLED for (int i = 0; i < PACK; i++) squares = fmaf(values[i], values[i], squares);
        });
        inverse = 1 / sqrtf(average(subgroup, squares) + eps);
    }

    DEVICE void write(int64_t row, int64_t column, const Pack<X> &xs, const Pack<W> &weights) const {
        Floats values = centered(xs, column), unit = floats_of([&](int i) { return values[i] * inverse; });
        if (!CENTERED && !plus_one && !(std::is_same_v<X, float> && std::is_same_v<Y, bf16>))
            unit = Pack<Y>::rounded(unit).widened();
        Pack<Y> shifts = shift.columns > 0 ? shift.load(row, column) : Pack<Y>{};
        out.store(row, column,
                  floats_of([&](int i) { return fmaf(factor(weights, i), unit[i], shifts[i]); }));
    }
};

template <class X> struct ForwardPacks { Pack<X> x; };

template <class X, class Y> struct BackwardPacks {
    Pack<X> x;
    Pack<WeightOf<X, Y>> weight;
    Pack<Y> dy;
    Pack<X> addend;
};

template <class X, class Y, bool CENTERED, class Subgroup>
__global__ void __launch_bounds__(MAX_SUBGROUP_THREADS) rmsnorm_kernel(Norm<X, Y, CENTERED> norm) {
    Subgroup subgroup(norm.x.rows, norm.x.columns, norm.weight.columns);
    norm.narrow_to(subgroup);
    auto load = [&](int64_t column) { return ForwardPacks<X>{norm.x.load(subgroup.row, column)}; };
    Share<Subgroup::HELD_PACKS, decltype(load)> share(norm.x.columns, load);
    norm.measure(subgroup, share);
    share.each([&](const ForwardPacks<X> &packs, int64_t column) {
        norm.write(subgroup.row, column, packs.x, norm.weight.load(0, column));
    });
}

// An absent addend reads as zeros, since it has no columns.
template <class X, class Y, bool CENTERED, class Subgroup>
__global__ void __launch_bounds__(MAX_SUBGROUP_THREADS)
    rmsnorm_backward_kernel(Norm<X, Y, CENTERED> norm, View<Y> dy, View<X> addend, View<X> dx) {
    using Packs = BackwardPacks<X, Y>;
    Subgroup subgroup(norm.x.rows, norm.x.columns, norm.weight.columns);
    norm.narrow_to(subgroup);
    dy = subgroup.own(dy), addend = subgroup.own(addend), dx = subgroup.own(dx);
    auto load = [&](int64_t column) {
        return Packs{norm.x.load(subgroup.row, column), norm.weight.load(0, column),
                     dy.load(subgroup.row, column), addend.load(subgroup.row, column)};
    };
    auto weighted = [&](const Packs &packs) {
        return floats_of([&](int i) { return packs.dy[i] * norm.factor(packs.weight, i); });
    };
    Share<Subgroup::HELD_PACKS, decltype(load)> share(norm.x.columns, load);
    norm.measure(subgroup, share);
    float total = 0, dot = 0;
    share.each([&](const Packs &packs, int64_t column) {
        Floats g = weighted(packs), values = norm.centered(packs.x, column);
        UNROLLED for (int i = 0; i < PACK; i++) total += g[i], dot += g[i] * values[i];
    });
    float mean = CENTERED ? norm.average(subgroup, total) : 0;
    float projection = norm.average(subgroup, dot) * norm.inverse * norm.inverse;
    share.each([&](const Packs &packs, int64_t column) {
        Floats g = weighted(packs), values = norm.centered(packs.x, column);
        dx.store(subgroup.row, column, floats_of([&](int i) {
                     return packs.addend[i] + norm.inverse * (g[i] - mean - values[i] * projection);
                 }));
        if (norm.out.columns > 0)
            norm.write(subgroup.row, column, packs.x, packs.weight);
    });
}

// `gradient` is NULL going forward.
template <class X, class Y, bool CENTERED, class Subgroup>
void start(const rmsnorm_args &op, const rmsnorm_backward_args *gradient, const Launch &launch) {
    Norm<X, Y, CENTERED> norm(op);
    dim3 blocks(Subgroup::blocks(op)), threads = Subgroup::threads(op);
    if (gradient)
        rmsnorm_backward_kernel<X, Y, CENTERED, Subgroup><<<blocks, threads, 0, launch.stream>>>(
            norm, view<Y>(gradient->dy), view<X>(gradient->addend), view<X>(gradient->dx));
    else
        rmsnorm_kernel<X, Y, CENTERED, Subgroup><<<blocks, threads, 0, launch.stream>>>(norm);
}

template <class T>
const char *normalize(const rmsnorm_args &op, const rmsnorm_backward_args *gradient, const Launch &launch) {
    if (op.x.rows == 0)
        return nullptr;
    if (op.x.dtype != (gradient ? gradient->dy : op.out).dtype)
        (op.x.dtype == DTYPE_F32 ? start<float, T, false, RowSubgroup>
                                 : start<T, float, false, RowSubgroup>)(op, gradient, launch);
    else if (op.centered)
        start<T, T, true, RowSubgroup>(op, gradient, launch);
    else if (op.weight.columns < op.x.columns)
        start<T, T, false, HeadSubgroup>(op, gradient, launch);
    else
        start<T, T, false, RowSubgroup>(op, gradient, launch);
    return nullptr;
}

} // namespace

const char *cuda_rmsnorm(const rmsnorm_args &op, const Launch &launch) {
    return FOR_FLOAT_TYPE(op.weight.dtype, normalize, op, nullptr, launch);
}

const char *cuda_rmsnorm_backward(const rmsnorm_backward_args &op, const Launch &launch) {
    return FOR_FLOAT_TYPE(op.weight.dtype, normalize, rmsnorm_forward_of(&op), &op, launch);
}
