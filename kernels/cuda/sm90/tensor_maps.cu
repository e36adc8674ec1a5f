// Encodes tensor maps through a driver function that is looked up, so that the module needs no libcuda to
// link.
#include "kernels/cuda/sm90/tensor_maps.cuh"

#include "kernels/cuda/shared_tile.cuh"

namespace sm90 {
namespace {

using Encode = decltype(&cuTensorMapEncodeTiled);

Encode find_encoder() {
    void *function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    return reinterpret_cast<Encode>(function);
}

template <class... Values> const char *encode(Values... values) {
    static const Encode function = find_encoder();
    if (!function)
        return "the driver lacks cuTensorMapEncodeTiled";
    return function(values...) == CUDA_SUCCESS ? nullptr : "cuTensorMapEncodeTiled refused an operand";
}

} // namespace

const char *make_head_map(const Tensor &tensor, int head_size, int box_rows, CUtensorMap &map) {
    if (tensor.columns == 0)
        return nullptr;
    cuuint64_t element_bytes = dtype_bytes(tensor.dtype);
    cuuint64_t stride = tensor.rows > 1 ? tensor.stride : tensor.columns; // a lone row's may be anything
    cuuint64_t sizes[] = {(cuuint64_t)head_size, (cuuint64_t)(tensor.columns / head_size),
                          (cuuint64_t)tensor.rows};
    cuuint64_t strides_bytes[] = {head_size * element_bytes, stride * element_bytes};
    cuuint32_t box[] = {PANEL_COLUMNS, 1, (cuuint32_t)box_rows}, steps[] = {1, 1, 1};
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, tensor.data, sizes, strides_bytes, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

const char *make_byte_map(const Tensor &tensor, int box_rows, int box_bytes, CUtensorMap &map) {
    cuuint64_t element_bytes = dtype_bytes(tensor.dtype), stride_bytes = tensor.stride * element_bytes;
    cuuint64_t sizes[] = {tensor.columns * element_bytes, (cuuint64_t)tensor.rows};
    cuuint32_t box[] = {(cuuint32_t)box_bytes, (cuuint32_t)box_rows}, steps[] = {1, 1};
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, tensor.data, sizes, &stride_bytes, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE,
                  box_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                  : box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                    : CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

} // namespace sm90
