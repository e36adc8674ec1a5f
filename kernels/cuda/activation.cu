// Activations, alone and gated. A thread takes one pack, or a block a row if that needs an FP8 scale.
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/fp8/codes.cuh"

namespace {

template <class T> const char *activation(const activation_args &op, const Launch &launch) {
    View<T> x = view<T>(op.x), out = view<T>(op.out);
    Curve<T> curve(op.function);
    return for_each_pack(launch, op.x, [=] __device__(int64_t row, int64_t column) {
        Pack<T> xs = x.load(row, column);
        out.store(row, column, floats_of([&](int i) { return curve.value(xs[i]); }));
    });
}

template <class T> const char *activation_backward(const activation_backward_args &op, const Launch &launch) {
    View<T> x = view<T>(op.x), dy = view<T>(op.dy), dx = view<T>(op.dx), out = view<T>(op.out);
    Curve<T> curve(op.function);
    return for_each_pack(launch, op.x, [=] __device__(int64_t row, int64_t column) {
        Pack<T> xs = x.load(row, column), dys = dy.load(row, column);
        dx.store(row, column, floats_of([&](int i) { return dys[i] * curve.slope(xs[i]); }));
        if (out.columns > 0)
            out.store(row, column, floats_of([&](int i) { return curve.value(xs[i]); }));
    });
}

// Each gives a pack of its results to `emit`, after storing it.
template <class T> struct Gated {
    static constexpr int RESULTS = 1;
    View<T> gate, up, results[RESULTS];
    Curve<T> curve;

    explicit Gated(const gated_args &op)
        : gate(view<T>(op.gate)), up(view<T>(op.up)), results{view<T>(op.out)}, curve(op.function) {}

    template <class Emit> DEVICE void run(int64_t row, int64_t column, Emit emit) const {
        Pack<T> gates = gate.load(row, column), ups = up.load(row, column);
        Floats products = floats_of([&](int i) { return curve.value(gates[i]) * ups[i]; });
        results[0].store(row, column, products);
        emit(0, products);
    }
};

template <class T> struct GatedBackward {
    static constexpr int RESULTS = 2;
    View<T> gate, up, dy, out, results[RESULTS];
    Curve<T> curve;

    explicit GatedBackward(const gated_backward_args &op)
        : gate(view<T>(op.gate)), up(view<T>(op.up)), dy(view<T>(op.dy)),
          out(view<T>(op.out)), results{view<T>(op.dgate), view<T>(op.dup)}, curve(op.function) {}

    template <class Emit> DEVICE void run(int64_t row, int64_t column, Emit emit) const {
        Pack<T> gates = gate.load(row, column), ups = up.load(row, column), dys = dy.load(row, column);
        Floats values = floats_of([&](int i) { return curve.value(gates[i]); });
        Floats dgates = floats_of([&](int i) { return dys[i] * ups[i] * curve.slope(gates[i]); });
        results[0].store(row, column, dgates);
        emit(0, dgates);
        Floats dups = floats_of([&](int i) { return dys[i] * values[i]; });
        results[1].store(row, column, dups);
        emit(1, dups);
        if (out.columns > 0)
            out.store(row, column, floats_of([&](int i) { return values[i] * ups[i]; }));
    }
};

template <class Gate> const char *run_packs(Gate op, const Tensor &shape, const Launch &launch) {
    return for_each_pack(launch, shape, [=] __device__(int64_t row, int64_t column) {
        op.run(row, column, [](int, const Floats &) {});
    });
}

constexpr int ROW_THREADS = 384;

// A processor's blocks: more would spill, and Turing's holds only 1,024 threads.
template <class Gate> constexpr int ROW_BLOCKS = COMPILED_CAPABILITY == TURING ? 2 : 5 - Gate::RESULTS;

// A row's results wait in shared memory for their scale, if they fit there, and are else read back. Each
// thread encodes the packs that it made.
template <class Gate>
__global__ void __launch_bounds__(ROW_THREADS, ROW_BLOCKS<Gate>)
    encoding_kernel(Gate op, View<uint8_t> codes, View<float> scales, bool fits) {
    extern __shared__ Pack<bf16> waiting[];
    int64_t row = blockIdx.x, columns = op.gate.columns;
    int packs = (int)divide_up(columns, PACK);
    Largest largest;
    for (int pack = threadIdx.x; pack < packs; pack += ROW_THREADS)
        op.run(row, (int64_t)pack * PACK, [&](int result, const Floats &values) {
            Pack<bf16> rounded = Pack<bf16>::rounded(values);
            largest.include(rounded);
            if (fits)
                waiting[result * packs + pack] = rounded;
        });
    float scale = fp8_scale(block_reduce(largest.value(), Maximum(), 0.0f));
    if (threadIdx.x == 0)
        scales.at(row) = scale;
    UNROLLED for (int result = 0; result < Gate::RESULTS; result++) {
        for (int pack = threadIdx.x; pack < packs; pack += ROW_THREADS) {
            int64_t column = (int64_t)pack * PACK;
            store_fp8(codes, row, result * columns + column, (result + 1) * columns,
                      fits ? waiting[result * packs + pack] : op.results[result].load(row, column),
                      fp8_normalizer(scale));
        }
    }
}

template <template <class> class Gate, class Args>
const char *run_gate(const Args &op, const Launch &launch) {
    if (op.codes.columns == 0)
        return op.gate.dtype == DTYPE_BF16  ? run_packs(Gate<bf16>(op), op.gate, launch)
               : op.gate.dtype == DTYPE_F16 ? run_packs(Gate<f16>(op), op.gate, launch)
                                            : run_packs(Gate<float>(op), op.gate, launch);
    if (op.gate.rows == 0)
        return nullptr;
    int64_t row_bytes = Gate<bf16>::RESULTS * divide_up(op.gate.columns, PACK) * sizeof(Pack<bf16>);
    bool fits = 2 * row_bytes < launch.shared_bytes_limit; // a lone block would leave its processor waiting
    return launch_with_shared(launch, encoding_kernel<Gate<bf16>>, op.gate.rows, ROW_THREADS,
                              fits ? (int)row_bytes : 0, Gate<bf16>(op), view<uint8_t>(op.codes),
                              view<float>(op.scales), fits);
}

} // namespace

const char *cuda_activation(const activation_args &op, const Launch &launch) {
    return FOR_FLOAT_TYPE(op.x.dtype, activation, op, launch);
}

const char *cuda_activation_backward(const activation_backward_args &op, const Launch &launch) {
    return FOR_FLOAT_TYPE(op.x.dtype, activation_backward, op, launch);
}

const char *cuda_gated(const gated_args &op, const Launch &launch) {
    return run_gate<Gated>(op, launch);
}

const char *cuda_gated_backward(const gated_backward_args &op, const Launch &launch) {
    return run_gate<GatedBackward>(op, launch);
}
