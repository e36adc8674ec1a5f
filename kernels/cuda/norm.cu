// RMS norm and its gradient, in fp32. A block takes a row, which stays in registers between the pass that
// sums and the pass that writes; only columns past 8,192 are read twice.
//
// With r = 1 / sqrt(mean(x^2) + eps) and g = dy * weight:  dx = r * (g - x * r^2 * mean(g * x)).
#include "kernels/cuda/grid.cuh"

namespace {

constexpr int HELD_PACKS = 2, MAX_ROW_THREADS = 512;

// Both kernels divide a row alike, so the backward one's `out` has the forward one's bits.
int row_threads(int64_t columns) {
    return (int)std::min<int64_t>(divide_up(columns, HELD_PACKS * PACK * WARP) * WARP, MAX_ROW_THREADS);
}

// Calls first(load(column)) on this thread's packs, then between(), then second(load(column), column).
template <class Load, class First, class Between, class Second>
DEVICE void two_passes(int64_t columns, Load load, First first, Between between, Second second) {
    int start = threadIdx.x * PACK, step = blockDim.x * PACK;
    decltype(load(0)) held[HELD_PACKS];
    UNROLLED for (int i = 0; i < HELD_PACKS; i++) held[i] = load(start + i * step);
    UNROLLED for (int i = 0; i < HELD_PACKS; i++) first(held[i]);
#pragma unroll 1
    for (int64_t column = start + HELD_PACKS * step; column < columns; column += step)
        first(load(column));
    between();
    UNROLLED for (int i = 0; i < HELD_PACKS; i++) second(held[i], start + i * step);
#pragma unroll 1
    for (int64_t column = start + HELD_PACKS * step; column < columns; column += step)
        second(load(column), column);
}

template <class T> DEVICE float add_squares(float total, const Pack<T> &x) {
    UNROLLED for (int i = 0; i < PACK; i++) total = fmaf(x[i], x[i], total);
    return total;
}

DEVICE float inverse_rms(float squares, int64_t columns, float eps) {
    return 1 / sqrtf(block_sum(squares) / (float)columns + eps);
}

template <class T> DEVICE Floats normalized(const Pack<T> &x, const Pack<T> &weight, float inverse) {
    Pack<T> unit = Pack<T>::rounded(floats_of([&](int i) { return x[i] * inverse; }));
    return floats_of([&](int i) { return weight[i] * unit[i]; });
}

template <class T>
__global__ void __launch_bounds__(MAX_ROW_THREADS)
    rmsnorm_kernel(View<T> x, View<T> weight, View<T> out, float eps) {
    int64_t row = blockIdx.x;
    float squares = 0, inverse = 0;
    two_passes(
        x.columns, [&](int64_t column) { return x.load(row, column); },
        [&](const Pack<T> &xs) { squares = add_squares(squares, xs); },
        [&] { inverse = inverse_rms(squares, x.columns, eps); },
        [&](const Pack<T> &xs, int64_t column) {
            out.store(row, column, normalized(xs, weight.load(0, column), inverse));
        });
}

template <class T> struct BackwardPacks { Pack<T> x, weight, dy, addend; };

// An absent addend reads as zeros, since it has no columns.
template <class T>
__global__ void __launch_bounds__(MAX_ROW_THREADS)
    rmsnorm_backward_kernel(View<T> x, View<T> weight, View<T> dy, View<T> addend, View<T> dx, View<T> out,
                            float eps) {
    using Packs = BackwardPacks<T>;
    int64_t row = blockIdx.x;
    float squares = 0, dot = 0, inverse = 0, projection = 0;
    auto load = [&](int64_t column) {
        return Packs{x.load(row, column), weight.load(0, column), dy.load(row, column),
                     addend.load(row, column)};
    };
    auto accumulate = [&](const Packs &packs) {
        squares = add_squares(squares, packs.x);
        UNROLLED for (int i = 0; i < PACK; i++) dot += packs.dy[i] * packs.weight[i] * packs.x[i];
    };
    auto reduce = [&] {
        inverse = inverse_rms(squares, x.columns, eps);
        projection = block_sum(dot) / (float)x.columns * inverse * inverse;
    };
    auto write = [&](const Packs &packs, int64_t column) {
        auto gradient = [&](int i) {
            return packs.addend[i] + inverse * (packs.dy[i] * packs.weight[i] - packs.x[i] * projection);
        };
        dx.store(row, column, floats_of(gradient));
        if (out.columns > 0)
            out.store(row, column, normalized(packs.x, packs.weight, inverse));
    };
    two_passes(x.columns, load, accumulate, reduce, write);
}

template <class T> const char *rmsnorm(const rmsnorm_args &op, const Launch &launch) {
    rmsnorm_kernel<<<op.x.rows, row_threads(op.x.columns), 0, launch.stream>>>(
        view<T>(op.x), view<T>(op.weight), view<T>(op.out), (float)op.eps);
    return nullptr;
}

template <class T> const char *rmsnorm_backward(const rmsnorm_backward_args &op, const Launch &launch) {
    rmsnorm_backward_kernel<<<op.x.rows, row_threads(op.x.columns), 0, launch.stream>>>(
        view<T>(op.x), view<T>(op.weight), view<T>(op.dy), view<T>(op.addend), view<T>(op.dx),
        view<T>(op.out), (float)op.eps);
    return nullptr;
}

} // namespace

const char *cuda_rmsnorm(const rmsnorm_args &op, const Launch &launch) {
    return op.x.rows == 0 ? nullptr : FOR_FLOAT_TYPE(op.x.dtype, rmsnorm, op, launch);
}

const char *cuda_rmsnorm_backward(const rmsnorm_backward_args &op, const Launch &launch) {
    return op.x.rows == 0 ? nullptr : FOR_FLOAT_TYPE(op.x.dtype, rmsnorm_backward, op, launch);
}
