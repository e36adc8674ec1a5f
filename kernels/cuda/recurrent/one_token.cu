// A block holds one head's state in registers, so it is read once and written once: a warp has some rows, and
// a lane four columns. With S the state before the token and u what it writes, out = decay S^T q + (q . k) u.
#include "kernels/cuda/recurrent/one_token.cuh"

#include "kernels/cuda/grid.cuh"

namespace {

constexpr int WARPS = BLOCK_THREADS / WARP, WARP_ROWS = MAX_STATE_SIZE / WARPS,
              LANE_COLUMNS = MAX_STATE_SIZE / WARP;

struct alignas(16) Columns {
    float values[LANE_COLUMNS];
};

struct Token {
    Delta delta;
    AnyView qkv, a, b, out;
};

__global__ void __launch_bounds__(BLOCK_THREADS, 2) one_token_kernel(const __grid_constant__ Token token) {
    __shared__ float q[MAX_STATE_SIZE], k[MAX_STATE_SIZE], v[MAX_STATE_SIZE];
    __shared__ Columns by_query[WARPS][WARP], by_key[WARPS][WARP];
    const Delta *delta = &token.delta;
    int row = blockIdx.x, head = blockIdx.y, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int column = lane * LANE_COLUMNS, top = warp * WARP_ROWS, width = delta->value_size;
    Segment segment = segment_numbered(&delta->segments, row);
    float *corner = cached_state(delta, segment, head) + top * width + column;
    int rows = column < width ? delta->key_size - top : 0;
    Columns state[WARP_ROWS];
    UNROLLED for (int r = 0; r < WARP_ROWS; r++) state[r] =
        r < rows && cached_tokens(segment) ? (Columns &)corner[r * width] : Columns{};
    if (int i = threadIdx.x; i < MAX_STATE_SIZE) {
        q[i] = i < delta->key_size ? token.qkv.get(row, query_column(delta, head) + i) : 0;
        k[i] = i < delta->key_size ? token.qkv.get(row, key_column(delta, head) + i) : 0;
        v[i] = i < width ? token.qkv.get(row, value_column(delta, head) + i) : 0;
    }
    Gate gate = gate_of(delta, head, token.a.get(row, head), token.b.get(row, head));
    __syncthreads();
    auto dot = [&](const float *left, const float *right) {
        float sum = 0;
        UNROLLED for (int i = 0; i < MAX_STATE_SIZE; i += WARP) sum += left[i + lane] * right[i + lane];
        return warp_reduce(sum, Sum());
    };
    float q_factor = delta->scale / sqrtf(dot(q, q) + delta->eps),
          k_factor = 1 / sqrtf(dot(k, k) + delta->eps);
    float overlap = k_factor * dot(q, k), decay = expf(gate.log_decay);
    auto read_state = [&](const float *key) {
        Columns sums = {};
        UNROLLED for (int i = 0; i < WARP_ROWS * LANE_COLUMNS; i++) sums.values[i % LANE_COLUMNS] +=
            state[i / LANE_COLUMNS].values[i % LANE_COLUMNS] * key[top + i / LANE_COLUMNS];
        return sums;
    };
    by_query[warp][lane] = read_state(q), by_key[warp][lane] = read_state(k);
    __syncthreads();
    UNROLLED for (int c = 0; c < LANE_COLUMNS; c++) {
        float at_query = 0, at_key = 0;
        UNROLLED for (int w = 0; w < WARPS; w++) at_query += by_query[w][lane].values[c],
            at_key += by_key[w][lane].values[c];
        float u = gate.beta * (v[column + c] - decay * k_factor * at_key);
        UNROLLED for (int r = 0; r < WARP_ROWS; r++) state[r].values[c] =
            decay * state[r].values[c] + k_factor * u * k[top + r];
        if (warp == 0 && column < width)
            token.out.set(row, head * width + column + c, q_factor * (decay * at_query + overlap * u));
    }
    UNROLLED for (int r = 0; r < WARP_ROWS; r++) {
        if (r < rows)
            (Columns &)corner[r * width] = state[r];
    }
}

} // namespace

const char *delta_one_token(const Delta &delta, const Launch &launch) {
    Token token = {delta, AnyView(delta.qkv), AnyView(delta.a), AnyView(delta.b), AnyView(delta.values)};
    one_token_kernel<<<dim3(delta.qkv.rows, delta.heads), BLOCK_THREADS, 0, launch.stream>>>(token);
    return nullptr;
}
