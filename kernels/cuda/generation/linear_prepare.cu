// The kernels of decode_linear that come before the weights. In `prepare` a block takes 16 rows, a slice of
// the columns and 32 rows of a, and a warp 32 columns of that at a time. Both factors of narrow go from
// memory to the tensor cores as they lie, since any order of the columns gives the same sum.
//
// They are short and run cold, so their time goes with the length of their code.
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/fragments.cuh"
#include "kernels/cuda/generation/linear.cuh"

namespace generation {
namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP, RESIDENT_BLOCKS = 3;
constexpr int TOKENS = FRAGMENT_ROWS, RANKS = 32, WORD_COLUMNS = QUAD * PACK;

enum class Input { PLAIN, NORM, GATE };

template <class T> struct Preparation {
    const T *x, *other, *a; // other is the norm's weight, or up
    T *input;
    float *narrow, *factors;
    int64_t x_stride, other_stride, a_stride;
    int rows, columns, ranks, slice_columns;
    Curve<T> curve;
    float alpha, eps;
    bool plus_one, weights_ready;
};

// The norm's factor for each row.
template <class T>
__global__ void __launch_bounds__(2 * THREADS) measure_kernel(const __grid_constant__ Preparation<T> op) {
    const T *row = op.x + blockIdx.x * op.x_stride;
    float sum = 0;
    admit_next();
    await_earlier();
    ROLLED for (int column = threadIdx.x * PACK; column < op.columns; column += 2 * THREADS * PACK) {
        Pack<T> pack = (const Pack<T> &)row[column];
        UNROLLED for (int i = 0; i < PACK; i++) sum += pack[i] * pack[i];
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        op.factors[blockIdx.x] = rsqrtf(__fdividef(sum, (float)op.columns) + op.eps);
}

template <Input INPUT, class T>
DEVICE Pack<T> input_of(const Preparation<T> &op, Pack<T> x, Pack<T> other, float factor) {
    if constexpr (INPUT == Input::PLAIN)
        return x;
    if constexpr (INPUT == Input::GATE)
        return Pack<T>::rounded(floats_of([&](int i) { return op.curve.value(x[i]) * other[i]; }));
    Floats normalized = floats_of([&](int i) { return x[i] * factor; });
    if (!op.plus_one)
        normalized = Pack<T>::rounded(normalized).widened();
    return Pack<T>::rounded(floats_of([&](int i) { return (op.plus_one + other[i]) * normalized[i]; }));
}

template <class T> DEVICE void store_narrow(const Preparation<T> &op, Fragment<RANKS> &sums) {
    __shared__ __align__(8) float of_warp[WARPS][TOKENS][RANKS + 8];
    sums.for_each([&](float sum, int half, int column) {
        of_warp[threadIdx.x / WARP][fragment_row(half)][column + lane_column()] = sum;
    });
    __syncthreads();
    static_assert(TOKENS * RANKS == 2 * THREADS);
    int token = 2 * threadIdx.x / RANKS, own = 2 * threadIdx.x % RANKS;
    int row = blockIdx.x * TOKENS + token, rank = blockIdx.z * RANKS + own;
    float2 total = {};
    UNROLLED for (int warp = 0; warp < WARPS; warp++) {
        total.x += of_warp[warp][token][own], total.y += of_warp[warp][token][own + 1];
    }
    if (row < op.rows && rank < op.ranks)
        (float2 &)op.narrow[(int64_t)(blockIdx.y * op.rows + row) * op.ranks + rank] = {op.alpha * total.x,
                                                                                        op.alpha * total.y};
}

DEVICE void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Rows past the end of x or a repeat the last, and their results are dropped.
template <class T, Input INPUT>
__global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    prepare_kernel(const __grid_constant__ Preparation<T> op) {
    require_tensor_cores<T>();
    // `multiply` reads the weights and b as soon as it starts, so whatever wrote them must have ended.
    if (op.weights_ready)
        admit_next();
    int first = blockIdx.y * op.slice_columns + threadIdx.x / WARP * WORD_COLUMNS + quad_member() * PACK;
    int end = min((int)(blockIdx.y + 1) * op.slice_columns, op.columns),
        top = blockIdx.x * TOKENS + quad_index();
    const int rows[] = {min(top, op.rows - 1), min(top + 8, op.rows - 1)};
    auto a_at = [&](int i, int column) {
        return op.a +
               min((int)blockIdx.z * RANKS + 8 * i + quad_index(), max(op.ranks - 1, 0)) * op.a_stride +
               column;
    };
    ROLLED for (int column = first; column < end; column += WARPS * WORD_COLUMNS) {
        UNROLLED for (int i = 0; i < RANKS / 8; i++) prefetch(a_at(i, column));
        if (INPUT == Input::NORM)
            prefetch(op.other + column);
    }
    await_earlier();
    admit_next();
    Fragment<RANKS> sums = {};
    ROLLED for (int column = first; column < end; column += WARPS * WORD_COLUMNS) {
        Pack<T> y[2], others[2] = {}, a[RANKS / 8];
        float factors[2] = {};
        UNROLLED for (int half = 0; half < 2; half++) {
            y[half] = (const Pack<T> &)op.x[rows[half] * op.x_stride + column];
            if (INPUT != Input::PLAIN)
                others[half] = (const Pack<T> &)op.other[rows[half] * op.other_stride + column];
            if (INPUT == Input::NORM)
                factors[half] = op.factors[rows[half]];
        }
        UNROLLED for (int i = 0; i < RANKS / 8; i++) a[i] = *(const Pack<T> *)a_at(i, column);
        UNROLLED for (int half = 0; half < 2; half++) {
            Pack<T> transposed = y[half] = input_of<INPUT>(op, y[half], others[half], factors[half]);
            transpose_in_quad(transposed.words);
            if (top + 8 * half < op.rows && blockIdx.z == 0)
                (Pack<T> &)op.input[(int64_t)rows[half] * op.columns + column] = transposed;
        }
        UNROLLED for (int w = 0; w < QUAD; w += 2) {
            auto left = left_square({y[0].words[w], y[1].words[w], y[0].words[w + 1], y[1].words[w + 1]});
            UNROLLED for (int i = 0; i < RANKS / 8; i += 2) {
                multiply_squares<T>(sums.values[i], sums.values[i + 1], left,
                                    transposed_square({a[i].words[w], a[i].words[w + 1], a[i + 1].words[w],
                                                       a[i + 1].words[w + 1]}));
            }
        }
    }
    store_narrow(op, sums);
}

// Few slices leave `multiply` little to add up, and short ones end soon.
int slice_columns_of(const decode_linear_args &op, const Launch &launch) {
    int64_t filling = launch.processors / divide_up(op.x.rows, TOKENS);
    int64_t slices =
        std::clamp(op.x.columns / (2 * WARPS * WORD_COLUMNS), filling, RESIDENT_BLOCKS * filling);
    slices = std::clamp<int64_t>(slices, 1, linear_scratch(&op).slices);
    return (int)divide_up(op.x.columns, slices * WORD_COLUMNS) * WORD_COLUMNS;
}

template <class T> const char *prepare_as(const decode_linear_args &op, const Launch &launch) {
    LinearScratch scratch = linear_scratch(&op);
    // Without adapters, x stands in for a.
    View<T> x = view<T>(op.x), other = view<T>(op.up.columns ? op.up : op.norm),
            a = op.a.columns ? view<T>(op.a) : x;
    Preparation<T> problem = {x.data,
                              other.data,
                              a.data,
                              (T *)scratch.input.data,
                              (float *)scratch.narrow.data,
                              scratch.factors,
                              x.stride,
                              other.stride,
                              a.stride,
                              (int)x.rows,
                              (int)x.columns,
                              (int)scratch.narrow.columns,
                              slice_columns_of(op, launch),
                              Curve<T>(op.function),
                              (float)op.alpha,
                              (float)op.eps,
                              op.plus_one != 0,
                              launch.follows_decoding};
    dim3 grid(divide_up(x.rows, TOKENS), slices_of(op, launch), divide_up(std::max(problem.ranks, 1), RANKS));
    if (op.up.columns)
        return launch_overlapping<prepare_kernel<T, Input::GATE>>(launch, grid, THREADS, 0, problem);
    if (!op.norm.columns)
        return launch_overlapping<prepare_kernel<T, Input::PLAIN>>(launch, grid, THREADS, 0, problem);
    TRY(launch_overlapping<measure_kernel<T>>(launch, x.rows, 2 * THREADS, 0, problem));
    return launch_overlapping<prepare_kernel<T, Input::NORM>>(launch, grid, THREADS, 0, problem);
}

} // namespace

int slices_of(const decode_linear_args &op, const Launch &launch) {
    return (int)divide_up(op.x.columns, slice_columns_of(op, launch));
}

const char *prepare(const decode_linear_args &op, const Launch &launch) {
    return op.x.dtype == DTYPE_BF16 ? prepare_as<bf16>(op, launch) : prepare_as<f16>(op, launch);
}

} // namespace generation
