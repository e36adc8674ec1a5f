// The first kernel of decode_linear. A block takes 16 rows and a slice of the columns, and a warp 32 columns
// of that at a time. Both factors of narrow go from memory to the tensor cores as they lie, since any order
// of the columns gives the same sum.
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/fragments.cuh"
#include "kernels/cuda/generation/linear.cuh"

namespace generation {
namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP, TOKENS = FRAGMENT_ROWS, RANKS = 48, RESIDENT_BLOCKS = 3;

constexpr int WORD_COLUMNS = QUAD * PACK;

template <class T> struct Preparation {
    View<T> x, norm, up, a;
    T *input;
    float *narrow;
    Curve<T> curve;
    float alpha, eps;
    bool plus_one;
};

DEVICE void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <class T> DEVICE Pack<T> pack_or_zeros(const View<T> &x, int row, int column, bool present) {
    return present ? *(const Pack<T> *)&x.at(row, column) : Pack<T>{};
}

// The norm's factor for each of the lane's two rows. With few rows, several warps share each.
template <class T> DEVICE void measure(const Preparation<T> &op, int first_row, float (&factors)[2]) {
    constexpr int LOADS = 8;
    __shared__ float squares[TOKENS];
    int rows = min(TOKENS, (int)op.x.rows - first_row), pieces = max(WARPS / rows, 1),
        columns = (int)op.x.columns;
    int step = pieces * WARP * PACK;
    for (int unit = threadIdx.x / WARP; unit < rows * pieces; unit += WARPS) {
        float sum = 0;
        for (int column = (unit % pieces * WARP + threadIdx.x % WARP) * PACK; column < columns;
             column += LOADS * step) {
            Pack<T> packs[LOADS];
            UNROLLED for (int i = 0; i < LOADS; i++) packs[i] = pack_or_zeros(
                op.x, first_row + unit / pieces, column + i * step, column + i * step < columns);
            UNROLLED for (int i = 0; i < LOADS * PACK; i++) sum +=
                packs[i / PACK][i % PACK] * packs[i / PACK][i % PACK];
        }
        sum = warp_reduce(sum, Sum());
        if (threadIdx.x % WARP == 0)
            squares[unit] = sum;
    }
    __syncthreads();
    UNROLLED for (int half = 0; half < 2; half++) {
        float sum = 0;
        for (int piece = 0; piece < pieces; piece++)
            sum += squares[min(fragment_row(half), rows - 1) * pieces + piece];
        factors[half] = rsqrtf(sum / (float)columns + op.eps);
    }
}

// `other` is the norm's weight, or up.
template <class T> DEVICE Pack<T> input_of(const Preparation<T> &op, Pack<T> x, Pack<T> other, float factor) {
    if (op.up.columns)
        return Pack<T>::rounded(floats_of([&](int i) { return op.curve.value(x[i]) * other[i]; }));
    if (!op.norm.columns)
        return x;
    if (op.plus_one)
        return Pack<T>::rounded(floats_of([&](int i) { return (1 + other[i]) * (x[i] * factor); }));
    Pack<T> normalized = Pack<T>::rounded(floats_of([&](int i) { return x[i] * factor; }));
    return Pack<T>::rounded(floats_of([&](int i) { return other[i] * normalized[i]; }));
}

template <class T>
DEVICE void add_columns(const Preparation<T> &op, int first_row, int column, int first_rank,
                        const float (&factors)[2], Fragment<RANKS> &sums) {
    const View<T> &second = op.up.columns ? op.up : op.norm; // the norm has stride 0
    int ranks = (int)op.a.rows - first_rank;
    Pack<T> y[2], others[2], a[RANKS / 8];
    UNROLLED for (int half = 0; half < 2; half++) {
        int row = first_row + fragment_row(half);
        y[half] = pack_or_zeros(op.x, row, column, row < op.x.rows);
        others[half] = pack_or_zeros(second, row, column, row < op.x.rows && second.columns);
    }
    UNROLLED for (int i = 0; i < RANKS / 8; i++) a[i] =
        pack_or_zeros(op.a, first_rank + 8 * i + quad_index(), column, 8 * i < ranks);
    UNROLLED for (int half = 0; half < 2; half++) {
        int row = first_row + fragment_row(half);
        Pack<T> transposed = y[half] = input_of(op, y[half], others[half], factors[half]);
        transpose_in_quad(transposed.words);
        if (row < op.x.rows && first_rank == 0)
            *(Pack<T> *)(op.input + row * op.x.columns + column) = transposed;
    }
    UNROLLED for (int w = 0; w < QUAD; w += 2) {
        auto left = left_square({y[0].words[w], y[1].words[w], y[0].words[w + 1], y[1].words[w + 1]});
        UNROLLED for (int i = 0; i < RANKS / 8; i += 2) {
            if (8 * i < ranks)
                multiply_squares<T>(sums.values[i], sums.values[i + 1], left,
                                    transposed_square({a[i].words[w], a[i].words[w + 1], a[i + 1].words[w],
                                                       a[i + 1].words[w + 1]}));
        }
    }
}

template <class T>
DEVICE void store_narrow(const Preparation<T> &op, int first_row, int first_rank, Fragment<RANKS> &sums) {
    __shared__ float of_warp[WARPS][TOKENS][RANKS + 8];
    int ranks = min(RANKS, (int)op.a.rows - first_rank), rows = min(TOKENS, (int)op.x.rows - first_row);
    if (first_rank > 0)
        __syncthreads();
    sums.for_each([&](float sum, int half, int column) {
        if (column < ranks)
            of_warp[threadIdx.x / WARP][fragment_row(half)][column + lane_column()] = sum;
    });
    __syncthreads();
    for (int i = threadIdx.x; i < rows * ranks; i += THREADS) {
        float total = 0;
        UNROLLED for (int warp = 0; warp < WARPS; warp++) total += of_warp[warp][i / ranks][i % ranks];
        op.narrow[(blockIdx.y * op.x.rows + first_row + i / ranks) * op.a.rows + first_rank + i % ranks] =
            op.alpha * total;
    }
}

template <class T>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    prepare_kernel(const __grid_constant__ Preparation<T> op) {
    require_tensor_cores<T>();
    int words = (int)op.x.columns / WORD_COLUMNS, first_row = blockIdx.x * TOKENS;
    int first = blockIdx.y * words / gridDim.y + threadIdx.x / WARP,
        end = (blockIdx.y + 1) * words / gridDim.y;
    for (int word = first; word < end && blockIdx.x == 0; word += WARPS) {
        for (int rank = threadIdx.x % WARP; rank < op.a.rows; rank += WARP)
            prefetch(&op.a.at(rank, word * WORD_COLUMNS));
        if (op.norm.columns)
            prefetch(&op.norm.at(0, word * WORD_COLUMNS));
    }
    await_earlier();
    admit_next(); // no sooner, so that `multiply` can read the weights at once
    float factors[2] = {};
    if (op.norm.columns)
        measure(op, first_row, factors);
    for (int first_rank = 0; first_rank == 0 || first_rank < op.a.rows; first_rank += RANKS) {
        Fragment<RANKS> sums = {};
        for (int word = first; word < end; word += WARPS)
            add_columns(op, first_row, word * WORD_COLUMNS + quad_member() * PACK, first_rank, factors, sums);
        store_narrow(op, first_row, first_rank, sums);
    }
}

template <class T> const char *prepare_as(const decode_linear_args &op, int slices, const Launch &launch) {
    LinearScratch scratch = linear_scratch(&op);
    Preparation<T> preparation = {view<T>(op.x),           view<T>(op.norm),
                                  view<T>(op.up),          view<T>(op.a),
                                  (T *)scratch.input.data, (float *)scratch.narrow.data,
                                  Curve<T>(op.function),   (float)op.alpha,
                                  (float)op.eps,           op.plus_one != 0};
    preparation.a.rows = scratch.narrow.columns;
    return launch_overlapping<prepare_kernel<T>>(launch, dim3(divide_up(op.x.rows, TOKENS), slices), THREADS,
                                                 0, preparation);
}

} // namespace

// Under a norm each slice reads whole rows, so there are fewer.
int slices_of(const decode_linear_args &op, const Launch &launch) {
    int64_t blocks = (op.norm.columns ? 1 : RESIDENT_BLOCKS) * launch.processors;
    return (int)std::clamp<int64_t>(blocks / divide_up(op.x.rows, TOKENS), 1, linear_scratch(&op).slices);
}

const char *prepare(const decode_linear_args &op, int slices, const Launch &launch) {
    return op.x.dtype == DTYPE_BF16 ? prepare_as<bf16>(op, slices, launch)
                                    : prepare_as<f16>(op, slices, launch);
}

} // namespace generation
