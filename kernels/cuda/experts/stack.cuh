// A grouped matmul as its tensor-core kernels see it, and how they dequantize its stack into shared memory.
#ifndef QLC_KERNELS_CUDA_EXPERTS_STACK_CUH
#define QLC_KERNELS_CUDA_EXPERTS_STACK_CUH

#include "kernels/cuda/experts/grouped.cuh"
#include "kernels/cuda/nf4.cuh"

namespace experts {

// A job has TILE columns of the result, and goes through the inner columns in steps of DEPTH: first a's with
// the stack, then narrow's with the factor.
constexpr int TILE = 128, DEPTH = PANEL_COLUMNS;

struct alignas(16) Job {
    int expert, first_row, rows, first_column;
};

enum Scales { NO_CODES, FLOAT_SCALES, CODED_SCALES, EXPONENTS };

template <class T> struct Problem {
    View<T> a, stack, narrow, factor, biases, addend, out;
    RoutedRows routed;
    Quantized codes;
    float levels[NF4_LEVELS];
    const int32_t *offsets;
    Scales scales;
    int experts, wide_steps, steps;
    float alpha;

    explicit Problem(const grouped_matmul_args &op)
        : a(view<T>(op.a)), stack(view<T>(op.stack)), narrow(view<T>(op.narrow)), factor(view<T>(op.factor)),
          biases(view<T>(op.biases)), addend(view<T>(op.addend)), out(view<T>(op.out)),
          routed(op.indices, op.a),
          codes(stack_source_of(&op), op.format == STACK_FP4 ? LEVELS_FP4 : LEVELS_NF4),
          offsets((const int32_t *)op.offsets.data), scales(op.format == STACK_FLOATS  ? NO_CODES
                                                            : op.format == STACK_MXFP4 ? EXPONENTS
                                                            : codes.group_scales       ? CODED_SCALES
                                                                                       : FLOAT_SCALES),
          experts((int)op.offsets.columns - 1), wide_steps((int)divide_up(a.columns, DEPTH)),
          steps(wide_steps + (int)divide_up(narrow.columns, DEPTH)), alpha((float)op.alpha) {
        for (int code = 0; code < NF4_LEVELS; code++)
            levels[code] = op.format == STACK_MXFP4 ? mxfp4_level(code) : four_bit_level(codes.levels, code);
    }
};

// A step's weights take TILE lines of a panel: a line for each column of the result if TRANSPOSE, and else
// two squares with a line for each inner column. Each of THREADS threads dequantizes one piece of them.
//
// A piece outside the matrix is read from elsewhere in it: it meets zeros, or makes results that nobody
// stores. `scales` is the problem's; where it is a constant, the other kinds cost nothing.
template <class T, bool TRANSPOSE, int THREADS> class Dequantizer {
  public:
    static constexpr int WEIGHTS = TILE * DEPTH / THREADS, PARTS = WEIGHTS / MXFP4_BLOCK;
    static_assert(NF4_BLOCK % WEIGHTS == 0 && PARTS > 0, "a piece is whole blocks of MXFP4, in one of NF4");

    struct Piece {
        uint4 codes[PARTS];
        uint32_t scale; // a float's bits, or codes
        float group_scale;
    };

    static bool suits(const grouped_matmul_args &op) {
        return op.format == STACK_FLOATS ||
               ((uintptr_t)op.stack.data % sizeof(uint4) == 0 && (uintptr_t)op.scales.data % PARTS == 0 &&
                stack_source_of(&op).out.columns % WEIGHTS == 0);
    }

    DEVICE Dequantizer(const Problem<T> &problem, const Job &job, Scales scales)
        : problem(problem), scales(scales) {
        uint32_t rows = (TRANSPOSE ? problem.out : problem.a).columns;
        uint32_t across = (uint32_t)(TRANSPOSE ? problem.a : problem.out).columns / WEIGHTS;
        uint32_t row = TRANSPOSE ? job.first_column + line() : line() % DEPTH;
        uint32_t column = (TRANSPOSE ? 0 : job.first_column + line() / DEPTH * DEPTH) + first_column();
        first = (job.expert * rows + row) * across + column / WEIGHTS;
        last = (job.expert + 1) * rows * across - 1;
        stride = TRANSPOSE ? DEPTH / WEIGHTS : DEPTH * across;
    }

    DEVICE Piece fetch(int step) const {
        const Quantized &from = problem.codes;
        uint32_t number = min(first + step * stride, last), block = number / (NF4_BLOCK / WEIGHTS);
        Piece piece = {};
        UNROLLED for (int part = 0; part < PARTS && scales != NO_CODES; part++) {
            piece.codes[part] = __ldg((const uint4 *)from.codes + (uint64_t)number * PARTS + part);
        }
        if (scales == EXPONENTS)
            piece.scale =
                __ldg((const std::conditional_t<PARTS == 1, uint8_t, uint16_t> *)from.scales + number);
        if (scales == FLOAT_SCALES)
            piece.scale = __ldg((const uint32_t *)from.scales + block);
        if (scales == CODED_SCALES) {
            piece.scale = __ldg((const uint8_t *)from.scales + block);
            piece.group_scale = __ldg(from.group_scales + block / NF4_GROUP);
        }
        return piece;
    }

    // decode(code, group_scale) is scale_decode with the stack's offset.
    template <class Decode> DEVICE void write(const Piece &piece, uint32_t panel, Decode decode) const {
        auto scale_of = [&](int part) {
            return scales == EXPONENTS      ? mxfp4_scale(piece.scale >> 8 * part & 0xFF)
                   : scales == CODED_SCALES ? decode(piece.scale, piece.group_scale)
                                            : __uint_as_float(piece.scale);
        };
        ScaledLevels<T> levels(problem.levels, scale_of(0));
        uint32_t start = panel + SharedTile<TILE, DEPTH>::offset(line(), first_column());
        UNROLLED for (int part = 0; part < PARTS; part++) {
            if (part > 0 && scales == EXPONENTS)
                levels = ScaledLevels<T>(problem.levels, scale_of(part));
            const uint4 &codes = piece.codes[part];
            const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
            UNROLLED for (int word = 0; word < 4; word++) {
                shared_at<uint4>(start ^ (4 * part + word) * CHUNK_BYTES) =
                    levels.look_up(words[word], scales == EXPONENTS);
            }
        }
    }

  private:
    static DEVICE int line() {
        return threadIdx.x % THREADS / (DEPTH / WEIGHTS);
    }
    static DEVICE int first_column() {
        return threadIdx.x % (DEPTH / WEIGHTS) * WEIGHTS;
    }

    const Problem<T> &problem;
    const Scales scales;
    uint32_t first, last, stride; // in pieces
};

// Starts to copy a step's weights for COLUMNS columns of the result, from a stack of floats that goes with a
// left factor of `depth` columns.
template <bool TRANSPOSE, int COLUMNS, int THREADS, class T>
DEVICE void start_weights(uint32_t panel, const Problem<T> &problem, const Job &job, const View<T> &stack,
                          int depth, int inner) {
    int rows = TRANSPOSE ? (int)problem.out.columns : depth, first = TRANSPOSE ? job.first_column : inner;
    auto row_of = [&](int pass) {
        int row = first + panel_row<THREADS>(pass);
        return row < rows ? job.expert * rows + row : -1;
    };
    if constexpr (TRANSPOSE) {
        start_panel<COLUMNS, THREADS>(panel, stack, inner, row_of);
    } else {
        UNROLLED for (int column = 0; column < COLUMNS; column += PANEL_COLUMNS) {
            start_panel<DEPTH, THREADS>(panel + column * PANEL_ROW_BYTES, stack, job.first_column + column,
                                        row_of);
        }
    }
}

// Copies the rows of a job, as one of THREADS threads. The rest of a tile holds the last row again, or
// what it held before: those results are not stored.
template <class T, int ROWS, int THREADS> class RowCopier {
  public:
    DEVICE RowCopier(const Problem<T> &problem, const Job &job) : problem(problem), job(job) {
        uint32_t sources[PASSES], largest = 0;
        UNROLLED for (int pass = 0; pass < PASSES; pass++) sources[pass] = own_row(pass);
        if (problem.routed.indices.columns > 0) {
            const View<int32_t> &indices = problem.routed.indices;
            UNROLLED for (uint32_t &source : sources) source =
                __ldg(indices.data + (uint64_t)source * (uint32_t)indices.stride);
        }
        UNROLLED for (int pass = 0; pass < PASSES; pass++) {
            largest = max(largest, sources[pass]);
            chunks[pass] = sources[pass] * (uint32_t)(problem.a.stride / CHUNK_COLUMNS);
        }
        bool reachable =
            largest < problem.a.rows && problem.a.rows * problem.a.stride / CHUNK_COLUMNS < INT32_MAX;
        whole_steps = __all_sync(ALL_LANES, reachable) ? (int)problem.a.columns / DEPTH : 0;
    }

    // Starts to copy all that a step takes as it is: its rows, and its weights unless they are codes.
    template <bool TRANSPOSE, int COLUMNS>
    DEVICE void start(int step, uint32_t rows, uint32_t weights, Scales scales) const {
        if (step >= problem.wide_steps) {
            int inner = (step - problem.wide_steps) * DEPTH;
            start_panel<ROWS, THREADS>(
                rows, problem.narrow, inner, [&](int pass) { return own_row(pass); }, job.rows);
            start_weights<TRANSPOSE, COLUMNS, THREADS>(weights, problem, job, problem.factor,
                                                       (int)problem.narrow.columns, inner);
            return;
        }
        if (step < whole_steps)
            start_whole(step, rows);
        else
            start_panel<ROWS, THREADS>(rows, problem.a, step * DEPTH,
                                       [&](int pass) { return problem.routed(own_row(pass)); });
        if (scales == NO_CODES)
            start_weights<TRANSPOSE, COLUMNS, THREADS>(weights, problem, job, problem.stack,
                                                       (int)problem.a.columns, step * DEPTH);
    }

  private:
    static constexpr int PASS_ROWS = THREADS / ROW_CHUNKS, PASSES = ROWS / PASS_ROWS;

    DEVICE int own_row(int pass) const {
        return job.first_row + min(panel_row<THREADS>(pass), job.rows - 1);
    }

    // Nearly every step has no zeros to fill in, and then a copy takes three instructions.
    DEVICE void start_whole(int step, uint32_t panel) const {
        uint32_t own = threadIdx.x % ROW_CHUNKS, chunk = step * ROW_CHUNKS + own;
        panel += SharedTile<ROWS, DEPTH>::offset(panel_row<THREADS>(0), own * CHUNK_COLUMNS);
        UNROLLED for (int down = 0; down < ROWS; down += PASS_ROWS) {
            if (down / 32 * 32 < job.rows)
                start_copy(panel + down * PANEL_ROW_BYTES,
                           (const uint4 *)problem.a.data + (chunks[down / PASS_ROWS] + chunk), true);
        }
    }

    const Problem<T> &problem;
    const Job &job;
    uint32_t chunks[PASSES]; // where each row starts in a
    int whole_steps;
};

inline bool takes_packs(const grouped_matmul_args &op, const Launch &launch) {
    return has_tensor_cores_for(op.a.dtype, launch) && is_in_packs(op.a) && is_in_packs(op.narrow) &&
           is_in_packs(op.factor) && is_in_packs(op.out) &&
           (op.format != STACK_FLOATS || is_in_packs(op.stack));
}

} // namespace experts

#endif
