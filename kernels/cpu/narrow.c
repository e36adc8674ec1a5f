// The ops that hold an adapter's narrow matmuls. Fusing them gains nothing here, so each runs its plain ops.
#include "kernels/narrow.h"

#include "kernels/cpu/kernels.h"

static void multiply(matmul_args matmul) {
    cpu_matmul(&matmul);
}

void cpu_narrow_backward(const narrow_backward_args *args) {
    for (int64_t index = 0; index < 2 * args->ends->count; index++)
        multiply(narrow_backward_matmul(args, index));
}

void cpu_rope_narrow_backward(const rope_narrow_backward_args *args) {
    rope_args rope = bare_rope_of(args);
    narrow_backward_args narrow = narrow_after_rope(args);
    cpu_rope(&rope);
    cpu_narrow_backward(&narrow);
}

static void encode_blocks(Tensor slab, Tensor codes, Tensor scales, int64_t first) {
    for (int64_t block = 0; block < scales.columns; block++) {
        quantize_fp8_args encoding = encoding_block(slab, codes, scales, first, block);
        cpu_quantize_fp8(&encoding);
    }
}

void cpu_gated_narrow(const gated_narrow_args *args) {
    int64_t rows = slab_rows(args->gate.rows, gate_slab_row_bytes(args), args->scratch);
    for (int64_t first = 0; first < args->gate.rows; first += rows) {
        gated_narrow_args slab = gate_slab(*args, first, rows);
        gated_args gate = bare_gate_of(&slab);
        cpu_gated(&gate);
        multiply(projecting(slab.out, slab.a, slab.narrow, no_tensor(), slab.alpha));
        encode_blocks(slab.out, args->out, args->scales, first);
    }
}

void cpu_gated_narrow_backward(const gated_narrow_backward_args *args) {
    int64_t rows = slab_rows(args->dy.rows, gradient_slab_row_bytes(args), args->scratch);
    for (int64_t first = 0; first < args->dy.rows; first += rows) {
        gated_narrow_backward_args slab = gradient_slab(*args, first, rows);
        gated_backward_args gate = bare_gradient_of(&slab);
        narrow_backward_args narrow = narrow_gradient_of(&slab);
        cpu_gated_backward(&gate);
        if (slab.da.columns)
            multiply(accumulating(slab.dnext, slab.out, slab.da, no_tensor()));
        if (slab.b.columns)
            cpu_narrow_backward(&narrow);
        encode_blocks(slab.dx, args->dx, args->scales, first);
    }
}

void cpu_rmsnorm_narrow(const rmsnorm_narrow_args *args) {
    rmsnorm_args norm = bare_norm_of(args);
    cpu_rmsnorm(&norm);
    multiply(projecting(args->out, args->a, args->narrow, no_tensor(), args->alpha));
}

void cpu_rmsnorm_narrow_backward(const rmsnorm_narrow_backward_args *args) {
    int64_t rows = slab_rows(args->x.rows, norm_slab_row_bytes(args), args->scratch);
    for (int64_t first = 0; first < args->x.rows; first += rows) {
        NormSlab slab = norm_slab(*args, first, rows);
        cpu_rmsnorm_backward(&slab.norm);
        if (args->da.columns)
            multiply(slab.matmul);
    }
    narrow_backward_args narrow = narrow_after_norm(args);
    if (args->b.columns)
        cpu_narrow_backward(&narrow);
}
