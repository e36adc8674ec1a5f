// Dynamic loss scaling, which keeps fp16 gradients from vanishing. The scale seeds the backward pass, and is
// divided out before the norm is taken. An overflow leaves that norm not finite, so the optimizer takes no
// step, and the scale is halved.
#include "compiler/passes/passes.h"

enum { FIRST_SCALE = 65536, GROWTH_INTERVAL = 2000 }; // PyTorch's

// The head's slope is rounded before the loss scale reaches it, and most of a large vocabulary's
// probabilities are below fp16's range. This much lifts them, and leaves room for a head whose weights are up
// to 127.
enum { SLOPE_EXPONENT = 8 };

static View add_scalar(Graph *graph, const char *name, double value) {
    View scalar = graph_persistent(graph, DTYPE_F32, USE_OPTIMIZER, shape_fixed(1, 1));
    graph_bind(graph, name, LOSS_SCALE_FILE, scalar);
    graph_enter(graph, BLOCK_LOAD, AT_END);
    EMIT(graph, fill, .out = scalar, .value = value);
    return scalar;
}

static void magnify_slope(Graph *graph, Instruction *pick) {
    Instruction *scaling = uses_reader_in(&graph->uses, *slope_of(pick), BLOCK_BACKWARD, OP_scale_rows);
    View factors = scaling->scale_rows.factors;
    instruction_attributes(pick)[op_attribute_named(pick->op, "slope_exponent")].integer = SLOPE_EXPONENT;
    scaling->scale_rows.factors = graph_temporary_like(graph, factors);
    graph_follow(graph, scaling - 1);
    EMIT(graph, scale, .x = factors, .out = scaling->scale_rows.factors,
         .factor = 1.0 / (1 << SLOPE_EXPONENT));
}

// Just before their squares are summed, and so after any sum over ranks.
static void unscale_gradients(Graph *graph, View scale) {
    const Instruction *clearing = uses_writes(&graph->uses, graph->norm_squared).items[0].instruction;
    graph_follow(graph, clearing);
    if (graph->gradients.buffer) // a pipeline's stage may train nothing
        EMIT(graph, unscale, .x = graph->gradients, .scale = scale);
}

// Every rank sees the same norm, so each keeps a scale of its own and they stay equal.
void scale_loss(Pass *pass) {
    Graph *graph = pass->graph;
    pass->idle = graph->compute != DTYPE_F16;
    if (pass->idle)
        return;
    View scale = add_scalar(graph, "loss_scale", FIRST_SCALE);
    View streak = add_scalar(graph, "loss_scale.streak", 0), overflowed = graph_temporary_like(graph, scale);
    if (graph->loss_gradient.buffer)
        REPLACE(uses_writer(pass->uses, graph->loss_gradient, OP_fill), copy, .x = scale,
                .out = graph->loss_gradient);
    FOR_EACH (instruction, graph->program.instructions)
        if (slope_of(instruction))
            magnify_slope(graph, instruction);
    unscale_gradients(graph, scale);
    graph_enter(graph, BLOCK_UPDATE, AT_END);
    EMIT(graph, report, .x = scale, .name = LOSS_SCALE_METRIC);
    EMIT(graph, adjust_scale, .norm_squared = graph->norm_squared, .scale = scale, .streak = streak,
         .overflowed = overflowed, .interval = GROWTH_INTERVAL);
    EMIT(graph, report, .x = overflowed, .name = OVERFLOW_METRIC);
}
