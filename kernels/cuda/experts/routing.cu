// Choosing experts, weighing them, their gate, and the sum of each token's routed rows. Every result has one
// writer, and every sum a fixed order.
#include "kernels/cuda/grid.cuh"
#include "kernels/experts.h"

namespace {

struct Foremost {
    DEVICE Candidate operator()(Candidate a, Candidate b) const {
        return candidate_precedes(a, b) ? a : b;
    }
};

const float *first_of(const choose_experts_args &op) {
    return op.first.columns ? (const float *)op.first.data : nullptr;
}

// A warp takes a token. Each choice is the foremost of those that come after the last one.
const char *choose(const choose_experts_args &op, const Launch &launch) {
    AnyView logits(op.logits);
    View<int32_t> choices = view<int32_t>(op.choices), places = view<int32_t>(op.places),
                  sources = view<int32_t>(op.sources);
    const float *first = first_of(op);
    int experts = (int)op.offsets.columns - 1;
    return for_each_in_warps(launch, logits.rows, 1, [=] __device__(int64_t token, int64_t, int lane) {
        RowRange own = columns_to_choose(first, experts, (int32_t)logits.columns);
        Candidate last = {INFINITY, -1};
        for (int j = 0; j < choices.columns; j++) {
            Candidate best = {-INFINITY, MAX_EXPERTS};
            for (int expert = own.first + lane; expert < own.end; expert += WARP) {
                Candidate next = candidate_of(logits.get(token, expert), expert);
                bool is_open = candidate_precedes(last, next) && (!first || next.logit != 0);
                best = is_open ? Foremost()(next, best) : best;
            }
            UNROLLED for (int distance = WARP / 2; distance > 0; distance /= 2) {
                best = Foremost()(best, {__shfl_xor_sync(ALL_LANES, best.logit, distance),
                                         __shfl_xor_sync(ALL_LANES, best.expert, distance)});
            }
            last = best;
            if (lane == 0) {
                int64_t row = token * choices.columns + j;
                choices.at(token, j) = best.expert < MAX_EXPERTS ? best.expert : -1;
                places.at(token, j) = sources.at(row, 0) = sources.at(row, 1) = -1;
            }
        }
    });
}

// A counting sort. A block takes an expert, and each of its warps a stretch of the tokens: first to count,
// and then to place. A token chooses an expert once at most.
__global__ void __launch_bounds__(MAX_BLOCK_THREADS)
    sort_kernel(View<int32_t> choices, int32_t *offsets, View<int32_t> sources, View<int32_t> places,
                const float *first_expert, int columns) {
    int expert = columns_to_choose(first_expert, gridDim.x, columns).first + blockIdx.x;
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int tokens = (int)choices.rows, stretch = (int)divide_up(tokens, MAX_BLOCK_THREADS) * WARP;
    int first = warp * stretch, end = min(first + stretch, tokens), lower = 0, own = 0;
    for (int token = first + lane; token < end; token += WARP)
        for (int j = 0; j < choices.columns; j++) {
            lower += choices.at(token, j) >= 0 && choices.at(token, j) < expert;
            own += choices.at(token, j) == expert;
        }
    __shared__ int of_warp[WARP];
    own = warp_reduce(own, Sum());
    if (lane == 0)
        of_warp[warp] = own;
    int start = block_sum(lower); // which also makes of_warp visible
    int next = start + warp_reduce(lane < warp ? of_warp[lane] : 0, Sum());
    int end_row = start + warp_reduce(of_warp[lane], Sum());
    if (threadIdx.x == 0)
        offsets[blockIdx.x + 1] = end_row;
    if (threadIdx.x == 0 && blockIdx.x == 0)
        offsets[0] = 0;
    for (int token = first + lane; token - lane < end; token += WARP) {
        int found = -1;
        for (int j = 0; j < choices.columns && token < end; j++)
            found = choices.at(token, j) == expert ? j : found;
        unsigned finders = __ballot_sync(ALL_LANES, found >= 0);
        int row = next + __popc(finders & ((1u << lane) - 1));
        next += __popc(finders);
        if (found >= 0) {
            places.at(token, found) = row;
            sources.at(row, 0) = token;
            sources.at(row, 1) = expert;
        }
    }
}

// One token's softmax, for the warp that has it.
struct Router {
    AnyView logits;
    View<int32_t> choices;
    const float *factors;
    bool normalize;
    float largest, divisor;

    explicit Router(const route_args &op)
        : logits(op.logits), choices(view<int32_t>(op.choices)),
          factors(op.factors.columns ? (const float *)op.factors.data : nullptr), normalize(op.normalize),
          largest(-INFINITY), divisor(0) {}

    DEVICE bool is_chosen(int64_t token, int expert) const {
        bool chosen = choices.columns == 0;
        for (int j = 0; j < choices.columns; j++)
            chosen |= choices.at(token, j) == expert;
        return chosen;
    }

    DEVICE float logit(int64_t token, int expert) const {
        return !normalize || is_chosen(token, expert) ? logits.get(token, expert) : -INFINITY;
    }

    DEVICE float factor(int64_t token, int expert) const {
        return !is_chosen(token, expert) ? 0 : factors ? factors[expert] : 1;
    }

    DEVICE Router of_token(int64_t token, int lane) const {
        Router own = *this;
        for (int expert = lane; expert < logits.columns; expert += WARP)
            own.largest = fmaxf(own.largest, logit(token, expert));
        own.largest = warp_reduce(own.largest, Maximum());
        for (int expert = lane; expert < logits.columns; expert += WARP)
            own.divisor += expf(logit(token, expert) - own.largest);
        own.divisor = warp_reduce(own.divisor, Sum());
        return own;
    }

    DEVICE float probability(int64_t token, int expert) const {
        return expf(logit(token, expert) - largest) / divisor;
    }
};

// The element of a [tokens, experts] matrix that goes with a routed row, or null.
DEVICE float *source_in(const View<float> &matrix, const View<int32_t> &sources, int64_t row) {
    int token = sources.at(row, 0), expert = sources.at(row, 1);
    bool inside = token >= 0 && token < matrix.rows && expert >= 0 && expert < matrix.columns;
    return inside ? &matrix.at(token, expert) : nullptr;
}

// The two packs of a row that hold the gates and ups of one pack of the result.
template <class T, bool INTERLEAVED> struct Pairs {
    Floats packs[2];

    static DEVICE View<T> part(const View<T> &x, int index) {
        return INTERLEAVED ? x : x.slice(index * (x.columns / 2), x.columns / 2);
    }
    static DEVICE int64_t place(int64_t column, int index) {
        return INTERLEAVED ? 2 * column + index * PACK : column;
    }
    DEVICE Pairs(const View<T> &x, int64_t row, int64_t column) {
        UNROLLED for (int i = 0; i < 2; i++) packs[i] = part(x, i).load(row, place(column, i)).widened();
    }
    DEVICE void store(const View<T> &x, int64_t row, int64_t column) const {
        UNROLLED for (int i = 0; i < 2; i++) part(x, i).store(row, place(column, i), packs[i]);
    }
    // `which` is 0 for the gate and 1 for the up.
    DEVICE float &at(int i, int which) {
        return INTERLEAVED ? packs[2 * i / PACK].values[2 * i % PACK + which] : packs[which].values[i];
    }
};

template <class T, bool INTERLEAVED> const char *gate(const expert_gate_args &op, const Launch &launch) {
    View<T> x = view<T>(op.x), out = view<T>(op.out);
    View<float> weights = view<float>(op.weights);
    View<int32_t> sources = view<int32_t>(op.sources);
    GateForm form = gate_form_of(&op);
    return for_each_pack(launch, op.out, [=] __device__(int64_t row, int64_t column) {
        const float *source = source_in(weights, sources, row);
        if (!source)
            return;
        Pairs<T, INTERLEAVED> pairs(x, row, column);
        float weight = *source;
        out.store(row, column, floats_of([&](int i) {
                      return weight * gate_value(form, pairs.at(i, 0), pairs.at(i, 1)).value;
                  }));
    });
}

// A warp takes a row, whose weight's gradient is a sum over it.
template <class T, bool INTERLEAVED>
const char *gate(const expert_gate_backward_args &op, const Launch &launch) {
    View<T> x = view<T>(op.x), dy = view<T>(op.dy), dx = view<T>(op.dx), out = view<T>(op.out);
    View<float> weights = view<float>(op.weights), dweights = view<float>(op.dweights);
    View<int32_t> sources = view<int32_t>(op.sources);
    expert_gate_args forward = expert_gate_forward_of(&op);
    GateForm form = gate_form_of(&forward);
    TRY(cuda_fill({op.dweights, 0}, launch));
    return for_each_in_warps(launch, x.rows, 1, [=] __device__(int64_t row, int64_t, int lane) {
        const float *source = source_in(weights, sources, row);
        if (!source)
            return;
        float weight = *source, dweight = 0;
        for (int64_t column = lane * PACK; column < dy.columns; column += WARP * PACK) {
            Pairs<T, INTERLEAVED> pairs(x, row, column);
            Pack<T> dys = dy.load(row, column);
            Floats values;
            UNROLLED for (int i = 0; i < PACK; i++) {
                GateValue gated = gate_value(form, pairs.at(i, 0), pairs.at(i, 1));
                values.values[i] = weight * gated.value;
                dweight += dys[i] * gated.value;
                pairs.at(i, 0) = weight * dys[i] * gated.gate_slope;
                pairs.at(i, 1) = weight * dys[i] * gated.up_slope;
            }
            pairs.store(dx, row, column);
            if (out.columns > 0)
                out.store(row, column, values);
        }
        dweight = warp_reduce(dweight, Sum());
        if (lane == 0)
            *source_in(dweights, sources, row) = dweight;
    });
}

template <class T, class Args> const char *gate_of_form(const Args &op, const Launch &launch) {
    return op.limit > 0 ? gate<T, true>(op, launch) : gate<T, false>(op, launch);
}

template <class T> const char *combine(const combine_args &op, const Launch &launch) {
    View<T> x = view<T>(op.x), addend = view<T>(op.addend), out = view<T>(op.out);
    View<int32_t> places = view<int32_t>(op.places);
    return for_each_pack(launch, op.out, [=] __device__(int64_t token, int64_t column) {
        Floats sums = addend.columns > 0 ? addend.load(token, column).widened() : Floats{};
        for (int j = 0; j < places.columns; j++) {
            int row = places.at(token, j);
            Pack<T> values = row >= 0 && row < x.rows ? x.load(row, column) : Pack<T>{};
            sums = floats_of([&](int i) { return sums[i] + values[i]; });
        }
        out.store(token, column, sums);
    });
}

} // namespace

const char *cuda_choose_experts(const choose_experts_args &op, const Launch &launch) {
    int experts = (int)op.offsets.columns - 1;
    int32_t *offsets = (int32_t *)op.offsets.data;
    float *busiest = (float *)op.busiest.data;
    TRY(choose(op, launch));
    sort_kernel<<<experts, MAX_BLOCK_THREADS, 0, launch.stream>>>(
        view<int32_t>(op.choices), offsets, view<int32_t>(op.sources), view<int32_t>(op.places), first_of(op),
        (int)op.logits.columns);
    return for_each_in_warps(launch, 1, op.busiest.columns, [=] __device__(int64_t, int64_t, int lane) {
        float most = 0;
        for (int expert = lane; expert < experts; expert += WARP)
            most = fmaxf(most, (float)(offsets[expert + 1] - offsets[expert]));
        most = warp_reduce(most, Maximum());
        if (lane == 0)
            *busiest = most;
    });
}

const char *cuda_route(const route_args &op, const Launch &launch) {
    Router router(op);
    View<float> weights = view<float>(op.weights);
    return for_each_in_warps(launch, weights.rows, 1, [=] __device__(int64_t token, int64_t, int lane) {
        Router own = router.of_token(token, lane);
        for (int expert = lane; expert < weights.columns; expert += WARP)
            weights.at(token, expert) = own.probability(token, expert) * own.factor(token, expert);
    });
}

const char *cuda_route_backward(const route_backward_args &op, const Launch &launch) {
    Router router({op.logits, op.choices, op.factors, op.dweights, op.normalize});
    View<float> dweights = view<float>(op.dweights);
    AnyView dlogits(op.dlogits);
    return for_each_in_warps(launch, dweights.rows, 1, [=] __device__(int64_t token, int64_t, int lane) {
        Router own = router.of_token(token, lane);
        auto slope = [&](int expert) { return dweights.at(token, expert) * own.factor(token, expert); };
        float mean = 0;
        for (int expert = lane; expert < dweights.columns; expert += WARP)
            mean += own.probability(token, expert) * slope(expert);
        mean = warp_reduce(mean, Sum());
        for (int expert = lane; expert < dweights.columns; expert += WARP)
            dlogits.set(token, expert, own.probability(token, expert) * (slope(expert) - mean));
    });
}

const char *cuda_expert_gate(const expert_gate_args &op, const Launch &launch) {
    return FOR_FLOAT_TYPE(op.x.dtype, gate_of_form, op, launch);
}

const char *cuda_expert_gate_backward(const expert_gate_backward_args &op, const Launch &launch) {
    return FOR_FLOAT_TYPE(op.x.dtype, gate_of_form, op, launch);
}

const char *cuda_combine(const combine_args &op, const Launch &launch) {
    return FOR_FLOAT_TYPE(op.x.dtype, combine, op, launch);
}
