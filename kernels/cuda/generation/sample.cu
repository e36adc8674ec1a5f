// sample, a row to a block. Thresholds are found a digit at a time, from sums of integers, which no order of
// atomic additions can change.
#include "kernels/cuda/grid.cuh"
#include "kernels/generation/sampling.h"

namespace {

constexpr int THREADS = MAX_BLOCK_THREADS;
constexpr float WEIGHT_UNITS = 0x1p31f; // in the whole softmax

// The larger of two is the one with the higher value, and then the lower token.
DEVICE unsigned long long ranked(float value, int token) {
    return (unsigned long long)order_of(value) << 32 | (uint32_t)~token;
}

DEVICE int best_token(unsigned long long own) {
    return ~(int)block_reduce(
        own, [](auto a, auto b) { return a > b ? a : b; }, 0ull);
}

template <class T> struct Row {
    View<T> logits; // of one row
    uint32_t *seen;
    float cap, penalty, factor, largest;

    DEVICE void mark_seen(const sample_args &op) const {
        Runs runs = visible_runs(&op.runs, blockIdx.x, op.history.rows, 0);
        for (int word = threadIdx.x; word < seen_words(&op); word += THREADS)
            seen[word] = 0;
        __syncthreads();
        for (int64_t i = threadIdx.x; i < runs_length(runs); i += THREADS) {
            int32_t token = ((const int32_t *)op.history.data)[runs_row(runs, i) * op.history.stride];
            if (token >= 0 && token < logits.columns)
                atomicOr(seen + token / 32, 1u << token % 32);
        }
        __syncthreads();
    }

    DEVICE uint32_t seen_from(int token) const {
        return seen ? __ldcg(seen + token / 32) >> token % 32 : 0;
    }

    DEVICE float value_at(int token) const {
        return adjusted_logit((float)logits.at(0, token), cap, seen_from(token) & 1, penalty);
    }

    DEVICE float score_of(float value) const {
        return (value - largest) * factor;
    }

    // Calls visit(first token, adjusted logits) in whole warps. Past the end they are -inf, and one that was
    // not finite is +inf.
    template <class Visit> DEVICE void walk(Visit visit) const {
        int columns = (int)logits.columns, first = threadIdx.x * PACK;
        Pack<T> upcoming = logits.load(0, first);
        for (int done = 0; done < columns; done += THREADS * PACK, first += THREADS * PACK) {
            Floats values = upcoming.widened();
            upcoming = logits.load(0, first + THREADS * PACK);
            Floats adjusted = values;
            if (cap > 0 || seen) {
                uint32_t flags = first < columns ? seen_from(first) : 0;
                adjusted =
                    floats_of([&](int i) { return adjusted_logit(values[i], cap, flags >> i & 1, penalty); });
            }
            visit(first, floats_of([&](int i) {
                      return first + i >= columns ? -INFINITY : isfinite(values[i]) ? adjusted[i] : INFINITY;
                  }));
        }
    }

    // The highest order from which on the tokens' weights reach `wanted`. Each lane has its own bank of sums.
    template <class Weight> DEVICE uint32_t threshold(uint32_t *sums, uint32_t wanted, Weight weight) const {
        __shared__ uint32_t totals[DIGITS];
        uint32_t found = 0, lane = threadIdx.x % WARP;
        for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
            for (int i = threadIdx.x; i < DIGITS * WARP; i += THREADS)
                sums[i] = 0;
            __syncthreads();
            walk([&](int, const Floats &values) {
                UNROLLED for (int i = 0; i < PACK; i++) {
                    uint32_t digit = (order_of(values[i]) ^ found) >> shift;
                    if (digit < DIGITS)
                        atomicAdd(sums + digit * WARP + lane, weight(values[i]));
                }
            });
            __syncthreads();
            for (int i = threadIdx.x; i < DIGITS * WARP; i += THREADS) {
                uint32_t total = warp_reduce(sums[i], Sum());
                if (lane == 0)
                    totals[i / WARP] = total;
            }
            __syncthreads();
            uint32_t digit = DIGITS - 1;
            for (; digit > 0 && totals[digit] < wanted; digit--)
                wanted -= totals[digit];
            found |= digit << shift;
        }
        return found;
    }

    DEVICE float total_weight(uint32_t lowest) const {
        float total = 0;
        walk([&](int, const Floats &values) {
            UNROLLED for (int i = 0; i < PACK; i++) total +=
                order_of(values[i]) >= lowest ? __expf(score_of(values[i])) : 0;
        });
        return block_sum(total);
    }

    // The order below which top_k and top_p drop tokens.
    DEVICE uint32_t lowest_kept(const sample_args &op, float total) const {
        __shared__ uint32_t sums[DIGITS * WARP];
        uint32_t lowest = 0;
        if (op.top_k > 0 && op.top_k < logits.columns) {
            lowest = threshold(sums, (uint32_t)op.top_k, [](float) { return 1u; });
            total = op.top_p < 1 ? total_weight(lowest) : total;
        }
        if (op.top_p >= 1)
            return lowest;
        float units = WEIGHT_UNITS / total;
        return max(lowest, threshold(sums, max((uint32_t)(op.top_p * WEIGHT_UNITS), 1u), [&](float value) {
                       return order_of(value) >= lowest ? __float2uint_rn(__expf(score_of(value)) * units)
                                                        : 0;
                   }));
    }

    DEVICE int draw(const int32_t *keys, uint32_t lowest) const {
        const int32_t key[] = {keys[0], keys[1]};
        float best = -INFINITY, of_warp = -INFINITY;
        int token = 0;
        walk([&](int first, const Floats &values) {
            RandomBlock blocks[] = {draw_block(key, first), draw_block(key, first + DRAW_TOKENS)};
            UNROLLED for (int i = 0; i < PACK; i++) {
                uint32_t word = blocks[i / DRAW_TOKENS].words[i % DRAW_TOKENS];
                float score = score_of(values[i]);
                if (score + gumbel_bound(word) < of_warp || order_of(values[i]) < lowest)
                    continue;
                float noisy = score + gumbel_noise(word);
                if (noisy > best)
                    best = noisy, token = first + i;
            }
            of_warp = warp_reduce(best, Maximum());
        });
        return best_token(ranked(best, token));
    }
};

template <class T>
__global__ void __launch_bounds__(THREADS)
    sample_kernel(const __grid_constant__ sample_args op, View<T> logits) {
    int64_t number = blockIdx.x;
    logits.data += number * logits.stride;
    Row<T> row = {logits,
                  op.history.columns ? (uint32_t *)op.scratch.data + number * seen_words(&op) : nullptr,
                  (float)op.cap,
                  (float)op.penalty,
                  inverse_temperature(&op),
                  -INFINITY};
    if (row.seen)
        row.mark_seen(op);
    int token = 0;
    row.walk([&](int first, const Floats &values) {
        UNROLLED for (int i = 0; i < PACK; i++) {
            if (values[i] > row.largest)
                row.largest = values[i], token = first + i;
        }
    });
    token = best_token(ranked(row.largest, token));
    row.largest = block_reduce(row.largest, Maximum(), -INFINITY);
    bool finite = isfinite(row.largest);
    float total = finite ? row.total_weight(0) : 1;
    if (finite && op.temperature > 0)
        token = row.draw((const int32_t *)op.keys.data + number * op.keys.stride, row.lowest_kept(op, total));
    if (threadIdx.x > 0)
        return;
    ((int32_t *)op.tokens.data)[number * op.tokens.stride] = finite ? token : -1;
    ((float *)op.logprobs.data)[number * op.logprobs.stride] =
        finite ? row.score_of(row.value_at(token)) - logf(total) : 0;
}

template <class T> const char *sample(const sample_args &op, const Launch &launch) {
    if (op.logits.rows > 0)
        sample_kernel<<<op.logits.rows, THREADS, 0, launch.stream>>>(op, view<T>(op.logits));
    return nullptr;
}

} // namespace

const char *cuda_sample(const sample_args &op, const Launch &launch) {
    return FOR_FLOAT_TYPE(op.logits.dtype, sample, op, launch);
}
