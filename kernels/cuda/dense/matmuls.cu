// The endings of a large matmul: a plain store, and a gate with its narrow matmul.
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/dense/pipeline.cuh"
#include "kernels/cuda/narrow/sums.cuh"
#include "kernels/cuda/sm90/target.cuh"

namespace dense {

// As a piece leaves the registers, the next tile's addend takes its place.
template <bool ADDS> struct Store {
    using Held = Weights<bf16, TILE>;
    static constexpr int PANELS = TILE / PANEL_COLUMNS, PIECES = PANELS + ADDS;
    CUtensorMap out, addend;

    static DEVICE int first_column(int across, int half) {
        return across * TILE + half * HALF;
    }

    DEVICE void hold(const Fragment<TILE> &sums, Held &held) const {
        UNROLLED for (int s = 0; s < TILE / 16; s++) {
            held.squares[s] = Pack<bf16>::rounded(floats_of([&](int i) {
                float sum = sums.values[2 * s + i / 4][i % 4];
                return ADDS ? sum + held.squares[s][i] : sum;
            }));
        }
    }

    template <class Port> DEVICE void end(int piece, Held &held, Place place, Place next, Port &port) const {
        if (ADDS && piece > 0 && next.row >= 0) {
            const Piece added = port.receive();
            UNROLLED for (int i = 0; i < PANEL_SQUARES; i++) {
                const auto square = square_at<SquareUse::LEFT>(added, 0, 16 * i);
                memcpy(&held.squares[(piece - 1) * PANEL_SQUARES + i], &square, sizeof(Pack<bf16>));
            }
        }
        if (piece < PANELS && place.row >= 0)
            port.store(out, place.row, place.across * TILE + piece * PANEL_COLUMNS,
                       [&](int i) { return held.squares[piece * PANEL_SQUARES + i]; });
        if (ADDS && piece < PANELS && next.row >= 0)
            port.request(addend, next.row, next.across * TILE + piece * PANEL_COLUMNS);
    }
};

// A tile has HALF columns of gate, and then the same of up. A strip's narrow sums go to scratch.
struct Gate {
    struct Held : Weights<bf16, TILE> {
        float narrow[2][4];
    };
    static constexpr int PANELS = HALF / PANEL_COLUMNS, PIECES = 3 * PANELS;
    CUtensorMap halves[2], out, factor;
    float4 *squares; // [strips, squares_down]; null without a narrow matmul
    int squares_down, strip;
    Curve<bf16> curve;

    static DEVICE int first_column(int across, int) {
        return across * HALF;
    }

    DEVICE void hold(const Fragment<TILE> &sums, Held &held) const {
        held.pack(sums);
    }

    template <class Port> DEVICE void end(int piece, Held &held, Place place, Place, Port &port) const {
        if (place.row < 0)
            return;
        int panel = piece / 3, part = piece % 3, column = place.across * HALF + panel * PANEL_COLUMNS;
        auto square = [&](int half, int i) {
            return held.squares[(half * PANELS + panel) * PANEL_SQUARES + i];
        };
        if (part == 0 && squares)
            port.request(factor, 0, column);
        if (part < 2)
            return port.store(halves[part], place.row, column, [&](int i) { return square(part, i); });
        const Piece factors = squares ? port.receive() : Piece{};
        port.store(out, place.row, column, [&](int i) {
            const Pack<bf16> gates = square(0, i), ups = square(1, i);
            auto gated =
                Pack<bf16>::rounded(floats_of([&](int j) { return curve.value(gates[j]) * ups[j]; }));
            if (squares)
                multiply_squares<bf16>(held.narrow[0], held.narrow[1], left_square(gated.words),
                                       square_at<SquareUse::RIGHT_TRANSPOSED>(factors, 0, 16 * i));
            return gated;
        });
        if (piece < PIECES - 1 || !squares || (place.across + 1) % strip)
            return;
        int index = place.across / strip * squares_down + place.row / FRAGMENT_ROWS;
        UNROLLED for (int i = 0; i < 2; i++) {
            float(&sums)[4] = held.narrow[i];
            squares[index * SQUARE_VECTORS + i * WARP + threadIdx.x % WARP] = {sums[0], sums[1], sums[2],
                                                                               sums[3]};
            sums[0] = sums[1] = sums[2] = sums[3] = 0;
        }
    }
};

namespace {

// A shorter matmul has few steps to hide its ending behind.
constexpr int LEAST_INNER = 1024, LONGEST_STRIP = 8;

// cuBLASLt has tiles of many sizes, and so wins where these would leave more of the card idle.
constexpr double LEAST_PLAIN_SHARE = 0.94, LEAST_GATED_SHARE = 0.88;

bool mappable(const Tensor &t) {
    return t.dtype == DTYPE_BF16 && rows_aligned(t) && t.columns % PACK == 0 && t.rows > 1 && t.columns > 0 &&
           t.stride >= t.columns && std::max(t.rows, t.stride) < 1 << 24;
}

bool suits(const matmul_args &op, const Launch &launch) {
    return !op.transpose_a && op.alpha == 1 && op.a.columns >= LEAST_INNER && mappable(op.a) &&
           mappable(op.b) && mappable(op.out) && !portable_kernels_forced() && sm90::available(launch);
}

// Of the processors' time, the share that goes to rows and columns that exist.
double useful_share(const Tensor &out, const Schedule &schedule, const Launch &launch) {
    double tiles = (double)rounds_of(schedule, launch) * schedule.strip * (launch.processors / PAIR);
    return (double)out.rows * (double)out.columns / (tiles * TILE * TILE);
}

// Longer strips leave fewer sums, of which scratch holds those of `most_strips`.
Schedule schedule_gate(const Tensor &out, int64_t most_strips, const Launch &launch) {
    int64_t tiles = divide_up(out.columns, HALF);
    Schedule best = schedule_of(out.rows, tiles, (int)divide_up(tiles, most_strips));
    for (int strip = best.strip + 1; strip <= LONGEST_STRIP; strip++) {
        Schedule longer = schedule_of(out.rows, tiles, strip);
        if (rounds_of(longer, launch) * strip <= rounds_of(best, launch) * best.strip)
            best = longer;
    }
    return best;
}

template <bool ADDS>
const char *launch_plain(const matmul_args &op, const Schedule &schedule, const Launch &launch) {
    Store<ADDS> store = {};
    TRY(map_pieces(op.out, store.out));
    if (ADDS)
        TRY(map_pieces(op.addend, store.addend));
    return op.transpose_b ? launch_pairs<true>(op.a, {op.b, op.b}, schedule, store, launch)
                          : launch_pairs<false>(op.a, {op.b, op.b}, schedule, store, launch);
}

} // namespace

const char *try_matmul(const matmul_args &op, const Launch &launch, bool &done) {
    bool adds = op.addend.columns > 0;
    if (!suits(op, launch) || (adds && !mappable(op.addend)))
        return nullptr;
    Schedule schedule = schedule_of(op.out.rows, divide_up(op.out.columns, TILE), 1);
    if (useful_share(op.out, schedule, launch) < LEAST_PLAIN_SHARE)
        return nullptr;
    done = true;
    return (adds ? launch_plain<true> : launch_plain<false>)(op, schedule, launch);
}

const char *try_gated(const matmul_args &op, const gated_narrow_args &gate, const Launch &launch,
                      bool &done) {
    bool projects = gate.a.columns > 0;
    if (!suits(op, launch) || !mappable(gate.out) ||
        (projects && (!mappable(gate.a) || gate.a.rows > SLICE_RANKS)))
        return nullptr;
    int squares_down = (int)divide_up(op.a.rows, TILE) * TILE / FRAGMENT_ROWS;
    int64_t width = gate.out.columns,
            most_strips = projects ? gate.scratch.columns / SQUARE_BYTES / squares_down : width;
    if (most_strips == 0)
        return nullptr;
    Schedule schedule = schedule_gate(gate.out, most_strips, launch);
    if (useful_share(op.out, schedule, launch) < LEAST_GATED_SHARE)
        return nullptr;
    done = true;

    Gate ending = {{}, {}, {}, nullptr, squares_down, schedule.strip, Curve<bf16>(gate.function)};
    Sums sums((float)gate.alpha);
    TRY(map_pieces(gate.gate, ending.halves[0]));
    TRY(map_pieces(gate.up, ending.halves[1]));
    TRY(map_pieces(gate.out, ending.out));
    if (projects) {
        ending.squares = (float4 *)gate.scratch.data;
        sums.add(gate.narrow, true, ending.squares, schedule.across, squares_down);
        TRY(map_pieces(gate.a, ending.factor));
    }
    TRY(launch_pairs<true>(op.a, {some_rows(op.b, 0, width), some_rows(op.b, width, width)}, schedule, ending,
                           launch));
    return add_up(sums, launch);
}

} // namespace dense
