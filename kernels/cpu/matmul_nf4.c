// matmul_nf4. A thread sums whole tiles of the result, and dequantizes only the tile of b at hand.
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/nf4_reader.h"
#include "kernels/cpu/tile.h"
#include "kernels/parts.h"

enum { TOKEN_TILE = MAX_HEAD_SIZE }; // with NF4_BLOCK columns, a whole buffer

typedef struct {
    dequantize_nf4_args parts[MAX_PARTS];
    Nf4Reader readers[MAX_PARTS];
} Weights;

static Tensor square_of(const Weights *weights, int64_t row, int64_t column, TileBuffer *buffer) {
    int part = 0;
    while (row >= weights->parts[part].out.rows)
        row -= weights->parts[part++].out.rows;
    Tensor square = tile_over(NF4_BLOCK, NF4_BLOCK, buffer);
    for (int64_t i = 0; i < NF4_BLOCK; i++) {
        nf4_read_span(&weights->readers[part], (Span){row + i, column, NF4_BLOCK}, f32_row(&square, i));
        span_round(weights->parts[part].out.dtype, f32_row(&square, i), NF4_BLOCK);
    }
    return square;
}

static void multiply_tile(const matmul_nf4_args *args, const Weights *weights, int64_t row, int64_t column) {
    TileBuffer a_buffer, b_buffer, sum_buffer;
    Tensor out = tensor_part(&args->out, row, column, TOKEN_TILE, NF4_BLOCK);
    Tensor sums = args->addend.columns
                      ? tile_load(tensor_part(&args->addend, row, column, out.rows, out.columns), &sum_buffer)
                      : tile_zeros(out.rows, out.columns, &sum_buffer);
    for (int64_t inner = 0, wide = nf4_wide_columns(args); inner < args->a.columns; inner += NF4_BLOCK) {
        Tensor a = tile_read(tensor_part(&args->a, row, inner, out.rows, NF4_BLOCK), &a_buffer);
        int64_t within = inner < wide ? inner : inner - wide;
        int64_t top = args->transpose ? column : within, left = args->transpose ? within : column;
        Tensor b = inner < wide
                       ? square_of(weights, top, left, &b_buffer)
                       : tile_read(tensor_part(&args->factor, top, left, NF4_BLOCK, NF4_BLOCK), &b_buffer);
        tile_matmul(1, a, PLAIN, b, args->transpose ? TRANSPOSED : PLAIN, 1, sums);
    }
    tile_write(out, &sums);
}

void cpu_matmul_nf4(const matmul_nf4_args *args) {
    Weights weights;
    for (int part = 0; part < MAX_PARTS; part++) {
        weights.parts[part] = nf4_part(args, part);
        nf4_reader_init(&weights.readers[part], &weights.parts[part], args->fp4 ? LEVELS_FP4 : LEVELS_NF4);
    }
#pragma omp parallel for collapse(2) schedule(static)
    for (int64_t row = 0; row < args->out.rows; row += TOKEN_TILE)
        for (int64_t column = 0; column < args->out.columns; column += NF4_BLOCK)
            multiply_tile(args, &weights, row, column);
}
