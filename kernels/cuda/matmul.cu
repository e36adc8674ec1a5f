// The matmuls that dense/ does not take, through cuBLASLt, accumulating in fp32, with a plain kernel for what
// cuBLASLt cannot express.
//
// cuBLASLt is column-major, so it is asked for out^T = b^T a^T. The algorithm is the first that its heuristic
// offers for a problem of about that size, which depends on nothing else; nothing is timed, so runs repeat.
#include "kernels/cuda/matmul.cuh"

#include <cublasLt.h>
#include <stdlib.h>

#include <string_view>

#include "kernels/cuda/dense/dense.cuh"
#include "kernels/cuda/grid.cuh"
#include "kernels/fp8.h"
#include "kernels/matmul_gated.h"

namespace {

// All fields are 64 bits wide, so that a Problem has no padding and compares as bytes.
struct Layout {
    int64_t dtype, rows, columns, stride, alignment_bytes;
};

struct Problem {
    Layout a, b, addend, out;
    int64_t transpose_a, transpose_b, workspace_bytes, has_bias, fast;
};

struct Choice {
    Problem problem;
    bool supported;
    cublasLtMatmulAlgo_t algorithm;
};

// Of an FP8 matmul's rows; null for any other.
struct Scales {
    const float *a, *b;
    bool fast;
};

struct Descriptors {
    Scales scales;
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t a, b, addend, out;
};

// A step has a few dozen problems for each row count. A new one pushes out the oldest of its set.
constexpr int CHOICE_SETS = 1024, CHOICE_WAYS = 8;

} // namespace

struct MatmulLibrary {
    cublasLtHandle_t handle;
    Choice choices[CHOICE_SETS][CHOICE_WAYS];
};

static const char *cublas_failure(cublasStatus_t status, const char *call) {
    return status == CUBLAS_STATUS_SUCCESS ? nullptr : failure_message(call, cublasLtGetStatusString(status));
}

#define CUBLAS_TRY(...) TRY(cublas_failure((__VA_ARGS__), #__VA_ARGS__))

const char *matmul_open(MatmulLibrary **library) {
    *library = (MatmulLibrary *)calloc(1, sizeof(MatmulLibrary));
    if (!*library)
        return "out of host memory";
    CUBLAS_TRY(cublasLtCreate(&(*library)->handle));
    return nullptr;
}

void matmul_close(MatmulLibrary *library) {
    if (library && library->handle)
        cublasLtDestroy(library->handle);
    free(library);
}

static Layout layout_of(const Tensor &tensor) {
    uintptr_t address = (uintptr_t)tensor.data | 256; // cuBLASLt asks for no more
    int64_t stride = tensor.rows == 1 ? std::max(tensor.stride, tensor.columns) : tensor.stride;
    return {tensor.dtype, tensor.rows, tensor.columns, stride, (int64_t)(address & -address)};
}

static const char *describe_layout(const Layout &layout, cublasLtMatrixLayout_t descriptor) {
    cudaDataType type = layout.dtype == DTYPE_BF16  ? CUDA_R_16BF
                        : layout.dtype == DTYPE_U8  ? CUDA_R_8F_E4M3
                        : layout.dtype == DTYPE_F16 ? CUDA_R_16F
                                                    : CUDA_R_32F;
    CUBLAS_TRY(cublasLtMatrixLayoutInit(descriptor, type, layout.columns, layout.rows, layout.stride));
    return nullptr;
}

// The heuristic wants the pointers too.
static const char *describe_scales([[maybe_unused]] Descriptors &descriptors) {
#if CUDART_VERSION >= 12090
    auto set = [&](cublasLtMatmulDescAttributes_t key, auto value) {
        return cublasLtMatmulDescSetAttribute(&descriptors.operation, key, &value, sizeof value);
    };
    CUBLAS_TRY(set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F));
    CUBLAS_TRY(set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F));
    CUBLAS_TRY(set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, descriptors.scales.b));
    CUBLAS_TRY(set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, descriptors.scales.a));
#endif
    return nullptr;
}

static const char *describe(const Problem &problem, Scales scales, Descriptors &descriptors) {
    descriptors.scales = scales;
    cublasLtMatmulDesc_t operation = &descriptors.operation;
    cublasOperation_t first = problem.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N;
    cublasOperation_t second = problem.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N;
    CUBLAS_TRY(cublasLtMatmulDescInit(operation, CUBLAS_COMPUTE_32F, CUDA_R_32F)); // which rules out TF32
    CUBLAS_TRY(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &first, sizeof first));
    CUBLAS_TRY(
        cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSB, &second, sizeof second));
    cublasLtEpilogue_t last = problem.has_bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    CUBLAS_TRY(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &last, sizeof last));
    int8_t fast = scales.fast;
    if (fast)
        CUBLAS_TRY(
            cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, &fast, sizeof fast));
    if (scales.a)
        TRY(describe_scales(descriptors));
    TRY(describe_layout(problem.a, &descriptors.a));
    TRY(describe_layout(problem.b, &descriptors.b));
    TRY(describe_layout(problem.addend, &descriptors.addend));
    return describe_layout(problem.out, &descriptors.out);
}

template <class T>
static const char *prefer(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t key,
                          T value) {
    CUBLAS_TRY(cublasLtMatmulPreferenceSetAttribute(preference, key, &value, sizeof value));
    return nullptr;
}

static const char *ask_heuristic(cublasLtHandle_t handle, Descriptors &descriptors, Choice &choice) {
    const Problem &problem = choice.problem;
    cublasLtMatmulPreferenceOpaque_t wishes;
    CUBLAS_TRY(cublasLtMatmulPreferenceInit(&wishes));
    TRY(prefer<uint64_t>(&wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, problem.workspace_bytes));
    // The other schemes add the parts of a split inner dimension in out's type.
    TRY(prefer<uint32_t>(&wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                         CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    TRY(prefer<uint32_t>(&wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.b.alignment_bytes));
    TRY(prefer<uint32_t>(&wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.a.alignment_bytes));
    TRY(prefer<uint32_t>(&wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                         problem.addend.alignment_bytes));
    TRY(prefer<uint32_t>(&wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.out.alignment_bytes));
    cublasLtMatmulHeuristicResult_t result = {};
    int found = 0;
    cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle, &descriptors.operation, &descriptors.b, &descriptors.a,
                                       &descriptors.addend, &descriptors.out, &wishes, 1, &result, &found);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_ARCH_MISMATCH)
        TRY(cublas_failure(status, "cublasLtMatmulAlgoGetHeuristic"));
    choice.supported = status == CUBLAS_STATUS_SUCCESS && found > 0;
    choice.algorithm = result.algo;
    return nullptr;
}

// Completes a choice whose problem is set.
static const char *choose(MatmulLibrary &library, Descriptors &descriptors, Choice &choice) {
    std::string_view key((const char *)&choice.problem, sizeof(Problem));
    Choice *set = library.choices[std::hash<std::string_view>()(key) % CHOICE_SETS];
    for (int way = 0; way < CHOICE_WAYS; way++) {
        if (memcmp(&set[way].problem, &choice.problem, sizeof(Problem)) == 0) {
            choice = set[way];
            return nullptr;
        }
    }
    TRY(ask_heuristic(library.handle, descriptors, choice));
    std::copy_backward(set, set + CHOICE_WAYS - 1, set + CHOICE_WAYS);
    set[0] = choice;
    return nullptr;
}

// Up to one of four sizes in each octave.
static void round_rows(Layout &layout) {
    int64_t step = 1;
    while (layout.rows > 8 * step)
        step *= 2;
    layout.rows = divide_up(layout.rows, step) * step;
}

// Asking the heuristic takes the host up to a millisecond, and packed micro-batches all differ in their token
// counts. Those are the rows of a and, after a transposition, of b, or otherwise of out.
static Problem with_tokens_rounded(Problem problem) {
    round_rows(problem.a);
    if (problem.transpose_a) {
        round_rows(problem.b);
    } else {
        round_rows(problem.addend);
        round_rows(problem.out);
    }
    return problem;
}

// Gives the algorithm of the rounded problem if that can do the exact one, and else the exact one's own.
static const char *choose_nearby(MatmulLibrary &library, const Problem &exact, Descriptors &descriptors,
                                 Choice &choice) {
    choice.problem = exact.transpose_a && exact.transpose_b ? exact : with_tokens_rounded(exact);
    if (memcmp(&choice.problem, &exact, sizeof exact) != 0) {
        Descriptors rounded;
        cublasLtMatmulHeuristicResult_t needs = {};
        TRY(describe(choice.problem, descriptors.scales, rounded));
        TRY(choose(library, rounded, choice));
        if (choice.supported &&
            cublasLtMatmulAlgoCheck(library.handle, &descriptors.operation, &descriptors.b, &descriptors.a,
                                    &descriptors.addend, &descriptors.out, &choice.algorithm,
                                    &needs) == CUBLAS_STATUS_SUCCESS &&
            needs.workspaceSize <= (size_t)exact.workspace_bytes)
            return nullptr;
    }
    choice.problem = exact;
    return choose(library, descriptors, choice);
}

// A thread takes one element of out.
static const char *matmul_plain(const matmul_args &op, const Launch &launch) {
    AnyView a(op.a), b(op.b), addend(op.addend), out(op.out);
    bool transpose_a = op.transpose_a, transpose_b = op.transpose_b;
    int64_t inner = transpose_a ? a.rows : a.columns;
    float alpha = (float)op.alpha;
    return for_each(launch, out.rows, out.columns, 1, [=] __device__(int64_t row, int64_t column) {
        float total = 0;
        for (int64_t k = 0; k < inner; k++)
            total += (transpose_a ? a.get(k, row) : a.get(row, k)) *
                     (transpose_b ? b.get(column, k) : b.get(k, column));
        out.set(row, column, alpha * total + (addend.columns > 0 ? addend.get(row, column) : 0));
    });
}

// Given a factor of exactly 1 and an addend in place, some of cuBLASLt's Hopper kernels round the product to
// out's type before they add it. The next float down avoids them, and costs no more than one fp32 rounding.
static float addend_factor(Dtype dtype) {
    return dtype == DTYPE_F32 ? 1 : nextafterf(1, 0);
}

// A repeated addend is cuBLASLt's bias. Nothing is launched, and `done` stays false, if it has no algorithm.
static const char *matmul_by_library(const matmul_args &op, Scales scales, const Launch &launch, bool &done) {
    bool has_bias = repeats_row(op.addend), has_addend = op.addend.columns > 0 && !has_bias;
    Tensor addend = has_addend ? op.addend : op.out;
    Problem problem = {layout_of(op.a),    layout_of(op.b), layout_of(addend),
                       layout_of(op.out),  op.transpose_a,  op.transpose_b,
                       op.scratch.columns, has_bias,        scales.fast};
    Descriptors descriptors;
    Choice choice = {};
    TRY(describe(problem, scales, descriptors));
    TRY(choose_nearby(*launch.matmul, problem, descriptors, choice));
    if (!(done = choice.supported))
        return nullptr;
    if (has_bias)
        CUBLAS_TRY(cublasLtMatmulDescSetAttribute(&descriptors.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                                                  &op.addend.data, sizeof op.addend.data));
    float alpha = (float)op.alpha, beta = has_addend ? addend_factor(op.out.dtype) : 0;
    CUBLAS_TRY(cublasLtMatmul(launch.matmul->handle, &descriptors.operation, &alpha, op.b.data,
                              &descriptors.b, op.a.data, &descriptors.a, &beta, addend.data,
                              &descriptors.addend, op.out.data, &descriptors.out, &choice.algorithm,
                              op.scratch.data, op.scratch.columns, launch.stream));
    return nullptr;
}

// Likewise, but it adds a repeated addend in place if cuBLASLt will not take it as a bias.
static const char *try_library(const matmul_args &op, Scales scales, const Launch &launch, bool &done) {
    if (op.a.rows == 0 || op.b.rows == 0 || repeats_row(op.a) || repeats_row(op.b))
        return nullptr;
    bool repeated = repeats_row(op.addend);
    // The heuristic cannot be told of a bias's alignment.
    if (!repeated || (rows_aligned(op.addend) && (op.out.dtype == op.a.dtype || scales.a)))
        TRY(matmul_by_library(op, scales, launch, done));
    if (done || !repeated)
        return nullptr;
    matmul_args in_place = op;
    in_place.addend = op.out;
    TRY(cuda_copy({op.addend, op.out}, launch));
    return matmul_by_library(in_place, scales, launch, done);
}

const char *cuda_matmul(const matmul_args &op, const Launch &launch) {
    bool done = false;
    TRY(dense::try_matmul(op, launch, done));
    if (!done)
        TRY(try_library(op, {}, launch, done));
    return done ? nullptr : matmul_plain(op, launch);
}

const char *cuda_matmul_gated(const matmul_gated_args &op, const Launch &launch) {
    bool done = false;
    gated_narrow_args gate = gate_after(&op);
    TRY(dense::try_gated(bare_matmul_of(&op), gate, launch, done));
    if (done)
        return nullptr;
    TRY(cuda_matmul(bare_matmul_of(&op), launch));
    return op.next.columns ? cuda_gated_narrow(gate, launch) : cuda_gated(bare_gate_of(&gate), launch);
}

// Beyond this many multiplications, a refusal is kinder than the plain kernel's speed.
constexpr double MAX_PLAIN_FP8_WORK = 0x1p31;

static const char *matmul_fp8_plain(const matmul_fp8_args &op, const Launch &launch) {
    if ((double)op.a.rows * (double)op.a.columns * (double)op.b.rows > MAX_PLAIN_FP8_WORK)
        return "cuBLASLt has no such FP8 matmul here: it takes an Ada, Hopper or Blackwell GPU; use "
               "precision = \"bf16\"";
    View<uint8_t> a = view<uint8_t>(op.a), b = view<uint8_t>(op.b);
    AnyView a_scales(op.a_scales), b_scales(op.b_scales), addend(op.addend), out(op.out);
    float alpha = (float)op.alpha;
    return for_each(launch, out.rows, out.columns, 1, [=] __device__(int64_t row, int64_t column) {
        float total = 0;
        for (int64_t k = 0; k < a.columns; k++)
            total += fp8_decode(a.at(row, k)) * fp8_decode(b.at(column, k));
        total = alpha * total * a_scales.get(row, 0) * b_scales.get(0, column);
        out.set(row, column, total + (addend.columns > 0 ? addend.get(row, column) : 0));
    });
}

static const char *apply_scales(const Tensor &unscaled, const matmul_fp8_args &op, const Launch &launch) {
    AnyView sums(unscaled);
    View<bf16> addend = view<bf16>(op.addend), out = view<bf16>(op.out);
    View<float> a_scales = view<float>(op.a_scales), b_scales = view<float>(op.b_scales);
    return for_each_pack(launch, op.out, [=] __device__(int64_t row, int64_t column) {
        Floats values = sums.load(row, column);
        Pack<float> scales = b_scales.load(0, column);
        Pack<bf16> added = addend.load(row, column);
        float scale = a_scales.at(row);
        out.store(row, column, floats_of([&](int i) { return values[i] * scale * scales[i] + added[i]; }));
    });
}

// Only Hopper's cuBLASLt takes a scale for each row, so elsewhere they are applied afterwards. They are
// powers of two, and round nothing. Sums that have yet to gain an addend wait in fp32, a block at a time, in
// half of the scratch.
static const char *try_scaling_afterwards(const matmul_fp8_args &op, const Launch &launch, bool &done) {
    constexpr int64_t BLOCK_COLUMNS = 4096, TILE_ROWS = 256;
    bool waits = op.addend.columns > 0;
    int64_t width = waits ? std::min(op.out.columns, BLOCK_COLUMNS) : op.out.columns;
    int64_t height = waits ? op.scratch.columns / 2 / (width * 4) / TILE_ROWS * TILE_ROWS : op.out.rows;
    Tensor workspace = some_columns(op.scratch, waits ? height * width * 4 : 0, op.scratch.columns);
    for (int64_t top = 0; height > 0 && top < op.out.rows; top += height) {
        for (int64_t left = 0; left < op.out.columns; left += width) {
            auto block = [&](const Tensor &t) {
                return some_columns(some_rows(t, top, height), left, width);
            };
            matmul_fp8_args part = {some_rows(op.a, top, height),
                                    some_rows(op.a_scales, top, height),
                                    some_rows(op.b, left, width),
                                    some_columns(op.b_scales, left, width),
                                    block(op.addend),
                                    block(op.out),
                                    workspace,
                                    op.alpha,
                                    op.fast};
            Tensor sums =
                waits ? Tensor{op.scratch.data, part.out.rows, part.out.columns, width, DTYPE_F32} : part.out;
            done = false;
            TRY(try_library({part.a, part.b, {}, sums, workspace, false, true, op.alpha}, {}, launch, done));
            if (!done)
                return top + left > 0 ? "cuBLASLt has no algorithm for the end of an FP8 matmul" : nullptr;
            TRY(apply_scales(sums, part, launch));
        }
    }
    return nullptr;
}

// cuBLASLt takes FP8 only in this layout, and only in whole 16-byte vectors.
const char *cuda_matmul_fp8(const matmul_fp8_args &op, const Launch &launch) {
    Scales scales = {(const float *)op.a_scales.data, (const float *)op.b_scales.data, op.fast != 0};
    bool in_vectors = op.a.columns % 16 == 0 && op.out.columns % PACK == 0 && rows_aligned(op.a) &&
                      rows_aligned(op.b) && rows_aligned(op.out) && rows_aligned(op.addend) &&
                      (op.a.rows == 1 || op.a_scales.stride == 1) &&
                      ((uintptr_t)scales.a | (uintptr_t)scales.b) % 16 == 0;
    bool done = false;
    if (in_vectors && CUDART_VERSION >= 12090 && launch.capability == HOPPER && !portable_kernels_forced())
        TRY(try_library({op.a, op.b, op.addend, op.out, op.scratch, false, true, op.alpha}, scales, launch,
                        done));
    if (in_vectors && !done)
        TRY(try_scaling_afterwards(op, launch, done));
    return done ? nullptr : matmul_fp8_plain(op, launch);
}
