#include "tests/support/twins/image.h"

#include <string.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/span.h"
#include "kernels/parts.h"
#include "kernels/random.h"

enum { SEEDS_PER_CASE = 11 }; // fixed, so that a new operand of one op does not redraw every op's inputs

static bool is_float_input(const Case *source, int index) {
    Tensor t = source->args.operands[index];
    return t.columns && dtype_is_float(t.dtype) && !OPS[source->op].operands[index].written;
}

// The operand that the placement singles out, or -1.
static int chosen_operand(const Case *source) {
    int count = OPS[source->op].operand_count, chosen = -1;
    if (source->placement == ONE_RAGGED) {
        // The placements take turns, so the plain number would keep picking the same few operands.
        chosen = (int)(philox(0, source->number, 0, 0, 0).words[0] % count);
        while (!source->args.operands[chosen].columns)
            chosen = (chosen + 1) % count;
    }
    count = source->op == OP_matmul_nf4 && source->placement == LAST_REPEATED ? FIRST_PART_OPERAND
                                                                              : count; // no scale
    for (int i = 0; i < count && !source->gapless; i++)
        if (is_float_input(source, i) &&
            (source->placement == LAST_REPEATED || (source->placement == FIRST_REPEATED && chosen < 0)))
            chosen = i;
    return chosen;
}

// Places operands `first` to `end - 1` side by side in a new buffer.
static void place_buffer(Layout *layout, int first, int end) {
    const Case *source = layout->source;
    Tensor *operands = layout->args.operands;
    int chosen = chosen_operand(source);
    bool singled_out = chosen >= first && chosen < end;
    bool ragged = source->placement == RAGGED || (source->placement == ONE_RAGGED && singled_out);
    int64_t element_bytes = dtype_bytes(operands[first].dtype), rows = 0, width = 0;
    for (int i = first; i < end; i++) {
        layout->offsets[i] = layout->bytes + (width + ragged) * element_bytes;
        width += operands[i].columns;
        rows = MAX(rows, operands[i].rows);
    }
    int64_t stride = width;
    if (ragged && !source->gapless)
        stride = (width + 2) | 1;
    if (source->placement == PADDED && !source->gapless)
        stride = round_up(width + 1, 64 / element_bytes);
    for (int i = first; i < end; i++)
        operands[i].stride = i == chosen && source->placement != ONE_RAGGED ? 0 : stride;
    layout->bytes += round_up(rows * stride * element_bytes + GUARD_BYTES, IMAGE_ALIGNMENT_BYTES);
}

Layout image_layout(const Case *source) {
    const OpInfo *info = &OPS[source->op];
    Layout layout = {source, source->args, .bytes = GUARD_BYTES};
    for (int first = 0, end; first < info->operand_count; first = end) {
        for (end = first + 1; source->beside >> end & 1;)
            end++;
        place_buffer(&layout, first, end);
    }
    for (int i = 0; i < info->operand_count && source->in_place; i++) {
        int input = info->operands[i].over ? op_operand_named(source->op, info->operands[i].over) : -1;
        if (input >= 0 && source->args.operands[i].columns && source->args.operands[input].columns) {
            layout.args.operands[i] = layout.args.operands[input];
            layout.offsets[i] = layout.offsets[input];
        }
    }
    return layout;
}

Arguments image_arguments(const Layout *layout, uint8_t *image) {
    Arguments args = layout->args;
    for (int i = 0; i < OPS[layout->source->op].operand_count; i++)
        if (args.operands[i].columns)
            args.operands[i].data = image + layout->offsets[i];
        else
            args.operands[i] = (Tensor){0};
    return args;
}

static void fill_input(Tensor t, int64_t seed) {
    if (t.stride == 0)
        t.rows = MIN(t.rows, 1);
    if (dtype_is_float(t.dtype)) {
        cpu_random(&(random_args){t, seed, .normal = 1, .scale = 1});
        return;
    }
    int64_t row_bytes = t.columns * dtype_bytes(t.dtype);
    for (int64_t row = 0; row < t.rows; row++)
        for (int64_t done = 0; done < row_bytes; done += sizeof(RandomBlock)) {
            RandomBlock block = philox(seed, row, done, 0, 0);
            memcpy((char *)element_at(&t, row, 0) + done, &block,
                   MIN(row_bytes - done, (int64_t)sizeof block));
        }
}

uint8_t *image_create(const Layout *layout) {
    const Case *source = layout->source;
    uint8_t *image = memset(allocate(layout->bytes, 1), POISON, layout->bytes);
    Arguments args = image_arguments(layout, image);
    for (int i = 0; i < OPS[source->op].operand_count; i++)
        if (OPS[source->op].operands[i].read && args.operands[i].columns)
            fill_input(args.operands[i], source->number * SEEDS_PER_CASE + i);
    if (source->prepare)
        source->prepare(source, &args);
    return image;
}

static char *describe_byte(const Layout *layout, int64_t offset) {
    const OpInfo *info = &OPS[layout->source->op];
    int nearest = 0;
    for (int i = 0; i < info->operand_count; i++)
        if (layout->args.operands[i].columns && layout->offsets[i] <= offset + GUARD_BYTES / 2 &&
            layout->offsets[i] > layout->offsets[nearest])
            nearest = i;
    return text_format("wrote outside its outputs, %ld bytes from the start of %s",
                       offset - layout->offsets[nearest], info->operands[nearest].name);
}

char *image_stray_write(const Layout *layout, uint8_t *before, uint8_t *after) {
    const OpInfo *info = &OPS[layout->source->op];
    uint8_t *allowed = memcpy(allocate(layout->bytes, 1), before, layout->bytes);
    Arguments from = image_arguments(layout, after), to = image_arguments(layout, allowed);
    for (int i = 0; i < info->operand_count; i++)
        for (int64_t row = 0; info->operands[i].written && row < to.operands[i].rows; row++)
            memcpy(element_at(&to.operands[i], row, 0), element_at(&from.operands[i], row, 0),
                   to.operands[i].columns * dtype_bytes(to.operands[i].dtype));
    char *complaint = NULL;
    if (memcmp(allowed, after, layout->bytes) != 0) {
        int64_t offset = 0;
        while (allowed[offset] == after[offset])
            offset++;
        complaint = describe_byte(layout, offset);
    }
    free(allowed);
    return complaint;
}
