// The causal convolution. One launch slides down all the rows as if they were one sequence, and a second
// makes again the few at each segment's edges.
#include "kernels/cuda/grid.cuh"
#include "kernels/recurrent/sequences.h"

namespace {

constexpr int HISTORY = MAX_TAPS - 1, RUN_ROWS = 16;

// For a pack of columns.
template <class T> struct Filter {
    Floats weights[MAX_TAPS]; // by how far back they reach
    bool silu;

    DEVICE Filter(const View<T> &weight, int64_t column, bool silu) : silu(silu) {
        if (weight.columns == MAX_TAPS && weight.stride == MAX_TAPS && (uintptr_t)weight.data % 16 == 0 &&
            column + PACK <= weight.rows) {
            const Pack<T> *packs = (const Pack<T> *)&weight.at(column);
            Pack<T> flat[MAX_TAPS] = {packs[0], packs[1], packs[2], packs[3]};
            UNROLLED for (int back = 0; back < MAX_TAPS; back++) {
                weights[back] = floats_of([&](int i) {
                    int place = i * MAX_TAPS + HISTORY - back;
                    return flat[place / PACK][place % PACK];
                });
            }
            return;
        }
        UNROLLED for (int back = 0; back < MAX_TAPS; back++) {
            weights[back] = floats_of([&](int i) {
                bool present = back < weight.columns && column + i < weight.rows;
                return present ? (float)weight.at(column + i, weight.columns - 1 - back) : 0;
            });
        }
    }

    // `recent` is the row itself, and then those before it.
    DEVICE float sum(const Pack<T> (&recent)[MAX_TAPS], int i) const {
        float total = 0;
        UNROLLED for (int back = 0; back < MAX_TAPS; back++) total =
            fmaf(weights[back][i], recent[back][i], total);
        return total;
    }

    static DEVICE float sigmoid(float x) {
        return std::is_same_v<T, float> ? 1 / (1 + expf(-x)) : __fdividef(1, 1 + __expf(-x));
    }

    DEVICE Floats result(const Pack<T> (&recent)[MAX_TAPS]) const {
        return floats_of([&](int i) {
            float x = sum(recent, i);
            return silu ? x * sigmoid(x) : x;
        });
    }

    DEVICE Floats sum_gradient(const Pack<T> (&recent)[MAX_TAPS], const Pack<T> &dy) const {
        return floats_of([&](int i) {
            float x = sum(recent, i), s = sigmoid(x);
            return silu ? dy[i] * fmaf(x * s, 1 - s, s) : dy[i];
        });
    }
};

template <class T> DEVICE Pack<T> load_or_zeros(const View<T> &x, int64_t row, int64_t column) {
    return row >= 0 && row < x.rows ? x.load(row, column) : Pack<T>{};
}

template <class Item, int COUNT> DEVICE void push(Item (&recent)[COUNT], const Item &latest) {
    UNROLLED for (int i = COUNT - 1; i > 0; i--) recent[i] = recent[i - 1];
    recent[0] = latest;
}

template <class T> struct Source {
    convolution_args op;
    View<T> x, cache;

    explicit Source(const convolution_args &op) : op(op), x(view<T>(op.x)), cache(view<T>(op.cache)) {}

    DEVICE Pack<T> before(int64_t segment, int64_t row, int back, int64_t column) const {
        int64_t source = row_before(&op.segments, segment, row, back);
        return source >= 0
                   ? x.load(source, column)
                   : load_or_zeros(cache, history_row(&op, segment_numbered(&op.segments, segment), source),
                                   column);
    }

    DEVICE void read(Pack<T> (&recent)[MAX_TAPS], int64_t segment, int64_t row, int64_t column) const {
        UNROLLED for (int back = 0; back < MAX_TAPS; back++) recent[back] =
            before(segment, row, back, column);
    }

    // Leaves the window one row short of `row`.
    DEVICE void start(Pack<T> (&recent)[MAX_TAPS], int64_t row, int64_t column) const {
        UNROLLED for (int back = 0; back < HISTORY; back++) recent[back] =
            load_or_zeros(x, row - 1 - back, column);
    }
};

// Of segments that are each one token and go on from a cache, in one launch.
template <class T> const char *one_token(const convolution_args &op, const Launch &launch) {
    Source<T> source(op);
    View<T> weight = view<T>(op.weight), out = view<T>(op.out);
    return for_each_pack(launch, op.x, [=] __device__(int64_t row, int64_t column) {
        Pack<T> recent[MAX_TAPS];
        source.read(recent, row, row, column);
        out.store(row, column, Filter<T>(weight, column, source.op.silu).result(recent));
        int64_t end = history_end(&source.op, segment_numbered(&source.op.segments, row));
        UNROLLED for (int back = 0; back < HISTORY; back++)
            source.cache.store(end - 1 - back, column, recent[back].widened());
    });
}

template <class T> const char *forward(const convolution_args &op, const Launch &launch) {
    if (op.cache.columns && op.x.rows == op.segments.rows)
        return one_token<T>(op, launch);
    Source<T> source(op);
    View<T> weight = view<T>(op.weight), out = view<T>(op.out);
    int64_t columns = op.x.columns, segments = op.segments.rows;
    TRY(for_each(launch, divide_up(op.x.rows, RUN_ROWS), columns, PACK,
                 [=] __device__(int64_t run, int64_t column) {
                     Filter<T> filter(weight, column, source.op.silu);
                     Pack<T> recent[MAX_TAPS];
                     source.start(recent, run * RUN_ROWS, column);
                     ROLLED for (int64_t row = run * RUN_ROWS; row < (run + 1) * RUN_ROWS; row += MAX_TAPS) {
                         Pack<T> next[MAX_TAPS];
                         UNROLLED for (int i = 0; i < MAX_TAPS; i++) next[i] =
                             load_or_zeros(source.x, row + i, column);
                         UNROLLED for (int i = 0; i < MAX_TAPS; i++) {
                             push(recent, next[i]);
                             if (row + i < out.rows)
                                 out.store(row + i, column, filter.result(recent));
                         }
                     }
                 }));
    TRY(for_each(launch, segments * HISTORY, columns, PACK, [=] __device__(int64_t edge, int64_t column) {
        Segment segment = segment_numbered(&source.op.segments, edge / HISTORY);
        int64_t row = segment.query_start + edge % HISTORY;
        if (row >= segment_end(segment))
            return;
        Pack<T> recent[MAX_TAPS];
        source.read(recent, edge / HISTORY, row, column);
        out.store(row, column, Filter<T>(weight, column, source.op.silu).result(recent));
    }));
    // Oldest first, since a short segment moves the others up.
    return for_each(launch, segments, op.cache.columns, PACK, [=] __device__(int64_t index, int64_t column) {
        Segment segment = segment_numbered(&source.op.segments, index);
        for (int back = HISTORY; back > 0; back--)
            source.cache.store(history_end(&source.op, segment) - back, column,
                               source.before(index, segment_end(segment), back, column).widened());
    });
}

template <class T> const char *backward(const convolution_backward_args &op, const Launch &launch) {
    constexpr int ROWS = 2 * RUN_ROWS - HISTORY; // a run also reads the next one's first rows
    Source<T> source(convolution_forward_of(&op));
    View<T> weight = view<T>(op.weight), dy = view<T>(op.dy), dx = view<T>(op.dx);
    TRY(for_each(launch, divide_up(op.x.rows, ROWS), op.x.columns, PACK,
                 [=] __device__(int64_t run, int64_t column) {
                     Filter<T> filter(weight, column, source.op.silu);
                     Pack<T> recent[MAX_TAPS];
                     Floats gradients[MAX_TAPS] = {};
                     int64_t first = run * ROWS;
                     source.start(recent, first, column);
                     ROLLED for (int64_t row = first; row < first + ROWS + HISTORY; row += MAX_TAPS) {
                         Pack<T> xs[MAX_TAPS], dys[MAX_TAPS];
                         UNROLLED for (int i = 0; i < MAX_TAPS; i++) {
                             xs[i] = load_or_zeros(source.x, row + i, column);
                             dys[i] = load_or_zeros(dy, row + i, column);
                         }
                         UNROLLED for (int i = 0; i < MAX_TAPS; i++) {
                             push(recent, xs[i]);
                             push(gradients, filter.sum_gradient(recent, dys[i]));
                             int64_t done = row + i - HISTORY;
                             if (done >= first && done < dx.rows)
                                 dx.store(done, column, floats_of([&](int c) {
                                              float total = 0;
                                              UNROLLED for (int back = 0; back < MAX_TAPS; back++) {
                                                  total = fmaf(filter.weights[back][c],
                                                               gradients[HISTORY - back][c], total);
                                              }
                                              return total;
                                          }));
                         }
                     }
                 }));
    return for_each(launch, op.segments.rows * 2 * HISTORY, op.x.columns, PACK,
                    [=] __device__(int64_t edge, int64_t column) {
                        const Tensor *segments = &source.op.segments;
                        int64_t index = edge / (2 * HISTORY), place = edge % (2 * HISTORY);
                        Segment segment = segment_numbered(segments, index);
                        if (place >= segment.query_length)
                            return;
                        int64_t row = segment.query_start + place +
                                      (place < HISTORY ? 0 : max(0, segment.query_length - 2 * HISTORY));
                        Filter<T> filter(weight, column, source.op.silu);
                        Floats total = {};
                        for (Follower later = before_followers(index, row);
                             next_follower(segments, index, row, &later);) {
                            Pack<T> recent[MAX_TAPS];
                            source.read(recent, later.segment, later.row, column);
                            Floats gradient = filter.sum_gradient(recent, dy.load(later.row, column));
                            UNROLLED for (int back = 0; back < MAX_TAPS; back++) {
                                if (back == later.back)
                                    total = floats_of([&](int i) {
                                        return fmaf(filter.weights[back][i], gradient[i], total[i]);
                                    });
                            }
                        }
                        dx.store(row, column, total);
                    });
}

} // namespace

const char *cuda_convolution(const convolution_args &op, const Launch &launch) {
    return FOR_FLOAT_TYPE(op.x.dtype, forward, op, launch);
}

const char *cuda_convolution_backward(const convolution_backward_args &op, const Launch &launch) {
    return FOR_FLOAT_TYPE(op.x.dtype, backward, op, launch);
}
