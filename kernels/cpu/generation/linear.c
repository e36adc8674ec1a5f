// decode_linear. A thread takes some rows of a part, and dequantizes only the tile of them at hand.
#include "kernels/generation/linear.h"

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/nf4_reader.h"
#include "kernels/cpu/tile.h"

enum { TOKEN_TILE = MAX_HEAD_SIZE / 4 }; // with TILE_LONG columns, a whole buffer

typedef struct {
    Nf4Reader reader;
    Tensor y, narrow;
    int64_t first_column; // of out
} Part;

static Tensor starting_sums(const decode_linear_args *args, int64_t row, int64_t column, Tensor out,
                            TileBuffer *buffer) {
    Tensor sums = args->addend.columns
                      ? tile_load(tensor_part(&args->addend, row, column, out.rows, out.columns), buffer)
                      : tile_zeros(out.rows, out.columns, buffer);
    if (!args->bias.columns)
        return sums;
    float bias[TILE_SHORT];
    span_load(&args->bias, (Span){0, column, out.columns}, bias);
    for (int64_t i = 0; i < sums.rows * sums.columns; i++)
        buffer->values[i] += bias[i % sums.columns];
    return sums;
}

static void multiply_tile(const decode_linear_args *args, const Part *part, int64_t row, int64_t first) {
    TileBuffer left_buffer, right_buffer, sum_buffer;
    int64_t column = part->first_column + first,
            count = smaller(TILE_SHORT, part->reader.args->out.rows - first);
    Tensor out = tensor_part(&args->out, row, column, TOKEN_TILE, count);
    Tensor sums = starting_sums(args, row, column, out, &sum_buffer);
    for (int64_t inner = 0; inner < part->y.columns; inner += TILE_LONG) {
        Tensor left = tile_read(tensor_part(&part->y, row, inner, out.rows, TILE_LONG), &left_buffer);
        Tensor right = tile_over(count, left.columns, &right_buffer);
        for (int64_t i = 0; i < count; i++) {
            nf4_read_span(&part->reader, (Span){first + i, inner, right.columns}, f32_row(&right, i));
            span_round(args->x.dtype, f32_row(&right, i), right.columns);
        }
        tile_matmul(1, left, PLAIN, right, TRANSPOSED, 1, sums);
    }
    for (int64_t inner = 0; inner < args->b.columns; inner += TILE_LONG) {
        Tensor left = tile_read(tensor_part(&part->narrow, row, inner, out.rows, TILE_LONG), &left_buffer);
        Tensor right = tile_read(tensor_part(&args->b, column, inner, count, TILE_LONG), &right_buffer);
        tile_matmul(1, left, PLAIN, right, TRANSPOSED, 1, sums);
    }
    tile_write(out, &sums);
}

void cpu_decode_linear(const decode_linear_args *args) {
    if (args->x.rows == 0)
        return;
    const rmsnorm_args norm = linear_norm_of(args);
    const gated_args gate = linear_gate_of(args);
    if (args->norm.columns)
        cpu_rmsnorm(&norm);
    if (args->up.columns)
        cpu_gated(&gate);
    Part part = {.y = args->norm.columns || args->up.columns ? norm.out : args->x};
    const matmul_args narrow = linear_narrow_of(args, part.y);
    if (args->a.columns)
        cpu_matmul(&narrow);
    for (int index = 0; index < linear_parts(args); index++) {
        const dequantize_nf4_args source = linear_part(args, index);
        nf4_reader_init(&part.reader, &source, args->fp4 ? LEVELS_FP4 : LEVELS_NF4);
        part.narrow = tensor_part(&narrow.out, 0, index * args->b.columns, args->x.rows, args->b.columns);
#pragma omp parallel for collapse(2) schedule(static)
        for (int64_t row = 0; row < args->x.rows; row += TOKEN_TILE)
            for (int64_t first = 0; first < source.out.rows; first += TILE_SHORT)
                multiply_tile(args, &part, row, first);
        part.first_column += source.out.rows;
    }
}
