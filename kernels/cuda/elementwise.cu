// The elementwise ops other than activations. A thread takes one pack.
#include "kernels/cuda/grid.cuh"
#include "kernels/pads.h"
#include "kernels/random.h"

const char *cuda_fill(const fill_args &op, const Launch &launch) {
    AnyView out(op.out);
    float value = (float)op.value;
    int64_t unit = dtype_bytes(out.dtype);
    if (!dtype_is_float(out.dtype))
        return for_each(launch, out.rows, out.columns * unit, 1, [=] __device__(int64_t row, int64_t byte) {
            ((uint8_t *)out.data)[row * out.stride * unit + byte] = (uint8_t)value;
        });
    return for_each_pack(launch, out, [=] __device__(int64_t row, int64_t column) {
        out.store(row, column, floats_of([&](int) { return value; }));
    });
}

const char *cuda_random(const random_args &op, const Launch &launch) {
    AnyView out(op.out);
    uint64_t seed = op.seed;
    bool normal = op.normal;
    float scale = (float)op.scale;
    return for_each_pack(launch, out, [=] __device__(int64_t row, int64_t column) {
        uint64_t first = row * out.columns + column;
        out.store(row, column,
                  floats_of([&](int i) { return scale * random_value(seed, first + i, normal); }));
    });
}

const char *cuda_copy(const copy_args &op, const Launch &launch) {
    return cuda_scale({op.x, op.out, 1}, launch);
}

namespace {

struct Padding {
    AnyView x, out;
    int64_t top, left;

    explicit Padding(const pad_args &op = {}) : x(op.x), out(op.out), top(op.row), left(op.column) {}

    DEVICE void operator()(int64_t row, int64_t column) const {
        int64_t x_row = row - top, x_column = column - left;
        auto value = [&](int i) {
            bool inside = x_row >= 0 && x_row < x.rows && x_column + i >= 0 && x_column + i < x.columns;
            return inside ? x.get(x_row, x_column + i) : 0;
        };
        bool whole = left % PACK == 0 && x_row >= 0 && x_row < x.rows && x_column >= 0;
        out.store(row, column, whole ? x.load(x_row, x_column) : floats_of(value));
    }
};

// The pads' packs are numbered in turn.
struct Paddings {
    Padding each[MAX_PADS];
    int64_t ends[MAX_PADS];
    int count;
};

__global__ void __launch_bounds__(BLOCK_THREADS) pads_kernel(const __grid_constant__ Paddings pads) {
    int64_t pack = (int64_t)blockIdx.x * BLOCK_THREADS + threadIdx.x, first = 0;
    int index = 0;
    while (index + 1 < pads.count && pack >= pads.ends[index])
        first = pads.ends[index++];
    const Padding &pad = pads.each[index];
    int64_t across = divide_up(pad.out.columns, PACK), row = (pack - first) / across;
    await_earlier();
    admit_next();
    if (row < pad.out.rows)
        pad(row, (pack - first - row * across) * PACK);
}

} // namespace

const char *cuda_pad(const pad_args &op, const Launch &launch) {
    return for_each_pack(launch, op.out, Padding(op));
}

const char *cuda_pads(const pads_args &op, const Launch &launch) {
    Paddings pads;
    int64_t packs = 0;
    for (pads.count = 0; pads.count < op.columns->count; pads.count++) {
        pad_args pad = pad_of(&op, pads.count);
        pads.each[pads.count] = Padding(pad);
        pads.ends[pads.count] = packs += pad.out.rows * divide_up(pad.out.columns, PACK);
    }
    return packs ? launch_early(launch, pads_kernel, {dim3(divide_up(packs, BLOCK_THREADS)), BLOCK_THREADS},
                                pads)
                 : nullptr;
}

const char *cuda_scale(const scale_args &op, const Launch &launch) {
    AnyView x(op.x), out(op.out);
    float factor = (float)op.factor;
    return for_each_pack(launch, out, [=] __device__(int64_t row, int64_t column) {
        Floats values = x.load(row, column);
        out.store(row, column, floats_of([&](int i) { return factor * values[i]; }));
    });
}

template <class T, class Args, class Combine>
static const char *binary(const Args &op, const Launch &launch, Combine combine) {
    View<T> a = view<T>(op.a), b = view<T>(op.b), out = view<T>(op.out);
    return for_each_pack(launch, op.out, [=] __device__(int64_t row, int64_t column) {
        Pack<T> left = a.load(row, column), right = b.load(row, column);
        out.store(row, column, floats_of([&](int i) { return combine(left[i], right[i]); }));
    });
}

const char *cuda_add(const add_args &op, const Launch &launch) {
    return FOR_FLOAT_TYPE(op.out.dtype, binary, op, launch, Sum());
}

const char *cuda_mul(const mul_args &op, const Launch &launch) {
    auto product = [] __device__(float a, float b) { return a * b; };
    return FOR_FLOAT_TYPE(op.out.dtype, binary, op, launch, product);
}

const char *cuda_div(const div_args &op, const Launch &launch) {
    auto quotient = [] __device__(float a, float b) { return a / b; };
    return FOR_FLOAT_TYPE(op.out.dtype, binary, op, launch, quotient);
}
