// How kernels read and write float matrices: in packs of eight consecutive columns. A whole pack of an
// aligned matrix moves as 16-byte vectors; any other moves by elements, and reads as zeros past the row's
// end.
#ifndef QLC_KERNELS_CUDA_VALUES_CUH
#define QLC_KERNELS_CUDA_VALUES_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <type_traits>

#include "kernels/cuda/launch.cuh"

#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using bf16 = __nv_bfloat16;
using f16 = __half;

constexpr int PACK = 8, WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;

struct Floats {
    float values[PACK];

    DEVICE float operator[](int i) const {
        return values[i];
    }
};

// Gives {value(0), ..., value(7)}.
template <class Function> DEVICE Floats floats_of(Function value) {
    Floats result;
    UNROLLED for (int i = 0; i < PACK; i++) result.values[i] = value(i);
    return result;
}

template <class Pair> DEVICE uint32_t word_of(Pair pair) {
    uint32_t word;
    memcpy(&word, &pair, sizeof word);
    return word;
}

// Holds raw words and converts on use, so that a thread can have several loads in flight.
template <class T> struct alignas(16) Pack {
    static constexpr int VECTORS = PACK * sizeof(T) / 16;
    uint32_t words[VECTORS * 4];

    DEVICE float operator[](int i) const {
        if constexpr (std::is_same_v<T, float>)
            return __uint_as_float(words[i]);
        else if constexpr (std::is_same_v<T, bf16>)
            return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
        else
            return __half2float(__ushort_as_half((uint16_t)(words[i / 2] >> (i % 2 * 16))));
    }

    DEVICE Floats widened() const {
        return floats_of([&](int i) { return (*this)[i]; });
    }

    static DEVICE Pack rounded(const Floats &x) {
        Pack pack;
        UNROLLED for (int i = 0; i < VECTORS * 4; i++) {
            if constexpr (std::is_same_v<T, float>)
                pack.words[i] = __float_as_uint(x[i]);
            else if constexpr (std::is_same_v<T, bf16>)
                pack.words[i] = word_of(__floats2bfloat162_rn(x[2 * i], x[2 * i + 1]));
            else
                pack.words[i] = word_of(__floats2half2_rn(x[2 * i], x[2 * i + 1]));
        }
        return pack;
    }
};

// A matrix whose element type is known when the kernel is compiled.
template <class T> struct View {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
    T *data;
    int64_t rows, columns, stride;
    bool aligned;

    DEVICE T &at(int64_t row, int64_t column = 0) const {
        return data[row * stride + column];
    }

    DEVICE View slice(int64_t first_column, int64_t count) const {
        return {data + first_column, rows, count, stride, aligned && first_column * sizeof(T) % 16 == 0};
    }

    // How many elements of the pack at `column`, a multiple of PACK, lie inside the row.
    DEVICE int count_at(int64_t column) const {
        return (int)min(max(columns - column, (int64_t)0), (int64_t)PACK);
    }

    DEVICE Pack<T> load(int64_t row, int64_t column) const {
        const T *source = &at(row, column);
        if (aligned && column + PACK <= columns)
            return *(const Pack<T> *)source;
        int count = count_at(column);
        auto bits = [&](int i) -> uint32_t { return i < count ? ((const Bits *)source)[i] : 0; };
        Pack<T> pack;
        UNROLLED for (int i = 0; i < pack.VECTORS * 4; i++) {
            pack.words[i] = sizeof(T) == 4 ? bits(i) : bits(2 * i) | bits(2 * i + 1) << 16;
        }
        return pack;
    }

    DEVICE void store(int64_t row, int64_t column, const Floats &values) const {
        T *target = &at(row, column);
        Pack<T> pack = Pack<T>::rounded(values);
        if (aligned && column + PACK <= columns) {
            // In assembly, because nvcc may split an assignment to share code with the loop below.
            UNROLLED for (int i = 0; i < pack.VECTORS; i++) {
                const uint32_t *words = pack.words + 4 * i;
                asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"((uint4 *)target + i),
                             "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                             : "memory");
            }
            return;
        }
        int count = count_at(column);
        UNROLLED for (int i = 0; i < PACK; i++) {
            if (i < count)
                ((Bits *)target)[i] = sizeof(T) == 4 ? pack.words[i] : pack.words[i / 2] >> (i % 2 * 16);
        }
    }
};

template <class T> View<T> view(const Tensor &tensor) {
    int64_t stride = tensor.rows > 1 ? tensor.stride : 0; // so that even rows past the end are aligned
    return {(T *)tensor.data, tensor.rows, tensor.columns, stride, rows_aligned(tensor)};
}

// A matrix of any float type, for kernels that can afford a branch on each access and so need no template.
struct AnyView : Tensor {
    bool aligned;

    explicit AnyView(const Tensor &tensor) : Tensor(tensor), aligned(rows_aligned(tensor)) {}

    template <class Function> DEVICE auto visit(Function function) const {
        if (dtype == DTYPE_BF16)
            return function(View<bf16>{(bf16 *)data, rows, columns, stride, aligned});
        if (dtype == DTYPE_F16)
            return function(View<f16>{(f16 *)data, rows, columns, stride, aligned});
        return function(View<float>{(float *)data, rows, columns, stride, aligned});
    }

    DEVICE float get(int64_t row, int64_t column) const {
        return visit([&](auto typed) { return (float)typed.at(row, column); });
    }

    DEVICE void set(int64_t row, int64_t column, float value) const {
        visit([&](auto typed) { typed.at(row, column) = value; });
    }

    DEVICE Floats load(int64_t row, int64_t column) const {
        return visit([&](auto typed) { return typed.load(row, column).widened(); });
    }

    DEVICE void store(int64_t row, int64_t column, const Floats &values) const {
        visit([&](auto typed) { typed.store(row, column, values); });
    }
};

// Calls function<T>(...) for the float type that `dtype` names.
#define FOR_FLOAT_TYPE(dtype, function, ...)                                                                 \
    ((dtype) == DTYPE_BF16  ? function<bf16>(__VA_ARGS__)                                                    \
     : (dtype) == DTYPE_F16 ? function<f16>(__VA_ARGS__)                                                     \
                            : function<float>(__VA_ARGS__))

#endif
