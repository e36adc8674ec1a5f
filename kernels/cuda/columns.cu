// Ops that scale, sum or move whole columns, and the row norms that DoRA turns into their factors.
#include "kernels/cuda/grid.cuh"

const char *cuda_scale_columns(const scale_columns_args &op, const Launch &launch) {
    AnyView x(op.x), out(op.out);
    View<float> factors = view<float>(op.factors), divisors = view<float>(op.divisors);
    return for_each_pack(launch, out, [=] __device__(int64_t row, int64_t column) {
        Floats values = x.load(row, column), ratios = factors.load(0, column).widened();
        if (divisors.columns) {
            Pack<float> below = divisors.load(0, column);
            ratios = floats_of([&](int i) { return ratios[i] / below[i]; });
        }
        out.store(row, column, floats_of([&](int i) { return values[i] * ratios[i]; }));
    });
}

template <class T>
static const char *move_columns(Tensor whole_tensor, Tensor blocks_tensor, bool dealing,
                                const Launch &launch) {
    View<T> whole = view<T>(whole_tensor), blocks = view<T>(blocks_tensor);
    return for_each_pack(launch, blocks_tensor, [=] __device__(int64_t row, int64_t column) {
        int64_t first = row / whole.rows * blocks.columns;
        View<T> own = whole.slice(first, min(blocks.columns, whole.columns - first));
        if (dealing)
            blocks.store(row, column, own.load(row % whole.rows, column).widened());
        else
            own.store(row % whole.rows, column, blocks.load(row, column).widened());
    });
}

const char *cuda_deal_columns(const deal_columns_args &op, const Launch &launch) {
    return FOR_FLOAT_TYPE(op.x.dtype, move_columns, op.x, op.out, true, launch);
}

const char *cuda_collect_columns(const collect_columns_args &op, const Launch &launch) {
    return FOR_FLOAT_TYPE(op.x.dtype, move_columns, op.out, op.x, false, launch);
}

// A block takes this many packs of every row, and so reads whole 32-byte sectors.
constexpr int PACKS_ACROSS = 2, ROWS_AT_ONCE = BLOCK_THREADS / PACKS_ACROSS,
              BLOCK_COLUMNS = PACKS_ACROSS * PACK;

static __global__ void __launch_bounds__(BLOCK_THREADS)
    sum_columns_kernel(AnyView x, AnyView weights, View<float> divisors, View<float> total) {
    __shared__ float partial[ROWS_AT_ONCE][BLOCK_COLUMNS];
    int64_t first = (int64_t)blockIdx.x * BLOCK_COLUMNS, column = first + threadIdx.x * PACK;
    Floats sums = {};
    for (int64_t row = threadIdx.y; row < x.rows && column < x.columns; row += ROWS_AT_ONCE) {
        Floats values = x.load(row, column);
        Floats factors = weights.columns ? weights.load(row, column) : floats_of([](int) { return 1.0f; });
        sums = floats_of([&](int i) { return sums[i] + values[i] * factors[i]; });
    }
    UNROLLED for (int i = 0; i < PACK; i++) partial[threadIdx.y][threadIdx.x * PACK + i] = sums[i];
    __syncthreads();
    int own = threadIdx.y * PACKS_ACROSS + threadIdx.x;
    if (own >= BLOCK_COLUMNS || first + own >= x.columns)
        return;
    double sum = 0;
    for (int row = 0; row < ROWS_AT_ONCE; row++)
        sum += partial[row][own];
    total.at(0, first + own) += (float)(divisors.columns ? sum / divisors.at(0, first + own) : sum);
}

const char *cuda_sum_columns(const sum_columns_args &op, const Launch &launch) {
    sum_columns_kernel<<<divide_up(op.x.columns, BLOCK_COLUMNS), dim3(PACKS_ACROSS, ROWS_AT_ONCE), 0,
                         launch.stream>>>(AnyView(op.x), AnyView(op.weights), view<float>(op.divisors),
                                          view<float>(op.total));
    return nullptr;
}

const char *cuda_row_norms(const row_norms_args &op, const Launch &launch) {
    AnyView x(op.x);
    View<float> out = view<float>(op.out);
    return for_each_in_warps(launch, x.rows, 1, [=] __device__(int64_t row, int64_t, int lane) {
        float squares = 0;
        for (int64_t column = lane * PACK; column < x.columns; column += WARP * PACK) {
            Floats values = x.load(row, column);
            UNROLLED for (int i = 0; i < PACK; i++) squares += values[i] * values[i];
        }
        squares = warp_reduce(squares, Sum());
        if (lane == 0)
            out.at(0, row) = sqrtf(squares);
    });
}
