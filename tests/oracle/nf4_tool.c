// nf4_tool DTYPE ROWS COLUMNS: quantizes the raw matrix in the file `x` with the CPU kernels, and writes each
// result as a raw file beside it.
#include <string.h>

#include "kernels/cpu/kernels.h"
#include "kernels/moments.h"
#include "runtime/base/file.h"
#include "tests/support/twins/tensors.h"

static bool save(const char *path, Tensor t, Error *error) {
    return file_write(path, t.data, t.rows * t.columns * dtype_bytes(t.dtype), error);
}

static bool save_quantized(Tensor x, Error *error) {
    int64_t count = x.rows * x.columns, blocks = divide_up(count, NF4_BLOCK);
    Tensor codes = tensor_zeros(DTYPE_U8, 1, divide_up(count, 2)),
           scales = tensor_zeros(DTYPE_F32, 1, blocks);
    Tensor scale_codes = tensor_zeros(DTYPE_U8, 1, blocks), offset = tensor_zeros(DTYPE_F32, 1, 1);
    Tensor group_scales = tensor_zeros(DTYPE_F32, 1, divide_up(blocks, NF4_GROUP));
    Tensor once = tensor_zeros(x.dtype, x.rows, x.columns), twice = tensor_zeros(x.dtype, x.rows, x.columns);
    cpu_quantize_nf4(&(quantize_nf4_args){x, codes, scales});
    cpu_quantize_scales(&(quantize_scales_args){scales, scale_codes, group_scales, offset});
    cpu_dequantize_nf4(&(dequantize_nf4_args){codes, scales, .out = once});
    cpu_dequantize_nf4(&(dequantize_nf4_args){codes, scale_codes, group_scales, offset, twice, 0});
    return save("codes", codes, error) && save("scales", scales, error) &&
           save("scale_codes", scale_codes, error) && save("group_scales", group_scales, error) &&
           save("offset", offset, error) && save("dequantized", once, error) &&
           save("dequantized_twice", twice, error);
}

static bool save_other_formats(Tensor x, Error *error) {
    int64_t count = x.rows * x.columns;
    Tensor nibbles = tensor_zeros(DTYPE_U8, 1, divide_up(count, 2)), bytes = tensor_zeros(DTYPE_U8, 1, count);
    Tensor scales = tensor_zeros(DTYPE_F32, 1, divide_up(count, NF4_BLOCK)),
           row_scales = tensor_zeros(DTYPE_F32, 1, x.rows);
    Tensor from_fp4 = tensor_zeros(DTYPE_F32, x.rows, x.columns),
           from_int8 = tensor_zeros(DTYPE_F32, x.rows, x.columns);
    cpu_quantize_fp4(&(quantize_fp4_args){x, nibbles, scales});
    cpu_dequantize_fp4(&(dequantize_fp4_args){nibbles, scales, .out = from_fp4});
    cpu_quantize_int8(&(quantize_int8_args){x, bytes, row_scales});
    cpu_dequantize_int8(&(dequantize_int8_args){bytes, row_scales, from_int8});
    return save("fp4_codes", nibbles, error) && save("fp4_dequantized", from_fp4, error) &&
           save("int8_codes", bytes, error) && save("int8_scales", row_scales, error) &&
           save("int8_dequantized", from_int8, error);
}

static bool save_table(const char *path, float level(int), int count, Error *error) {
    Tensor table = tensor_zeros(DTYPE_F32, 1, count);
    for (int code = 0; code < count; code++)
        ((float *)table.data)[code] = level(code);
    return save(path, table, error);
}

static bool load(Tensor x, Error *error) {
    FILE *file = fopen("x", "rb");
    if (!file)
        return FAIL(error, "x cannot be opened");
    bool loaded =
        file_read_at(fileno(file), "x", x.data, x.rows * x.columns * dtype_bytes(x.dtype), 0, error);
    fclose(file);
    return loaded;
}

int main(int argc, char **argv) {
    Dtype dtype = DTYPE_F32;
    while (argc == 4 && dtype_is_float(dtype) && strcmp(argv[1], DTYPE_NAMES[dtype]) != 0)
        dtype++;
    if (argc != 4 || !dtype_is_float(dtype)) {
        error_print("nf4_tool", "usage: nf4_tool f32|bf16|f16 ROWS COLUMNS");
        return EXIT_USAGE;
    }
    Error error;
    Tensor x = tensor_zeros(dtype, strtoll(argv[2], NULL, 10), strtoll(argv[3], NULL, 10));
    if (load(x, &error) && save_quantized(x, &error) && save_other_formats(x, &error) &&
        save_table("fp4_levels", fp4_level, NF4_LEVELS, &error) &&
        save_table("variance_levels", variance_level, 256, &error) &&
        save_table("levels", nf4_level, NF4_LEVELS, &error) &&
        save_table("scale_levels", scale_level, 256, &error))
        return EXIT_DONE;
    error_print("nf4_tool", error.message);
    return EXIT_FAILED;
}
