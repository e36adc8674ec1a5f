// The optimizer's state and step. Each kind of state lies end to end, as the parameters and their gradients
// do, so one launch serves all of an optimizer group.
#include "compiler/passes/derive/parameters.h"
#include "kernels/moments.h"

enum { LEAST_8BIT_ELEMENTS = 4096 }; // as in bitsandbytes
enum { MEAN, VARIANCE, MEAN_CODES, VARIANCE_CODES, MEAN_SCALES, VARIANCE_SCALES, STATE_KINDS };

static const char *const SUFFIXES[STATE_KINDS] = {"mean",           "variance",    "mean.codes",
                                                  "variance.codes", "mean.scales", "variance.scales"};

typedef struct {
    Graph *graph;
    const Learning *learning;
    View flats[STATE_KINDS], schedule;
    Views uncleared; // gradients that their step leaves as they are
} Optimizer;

static View add_state(Optimizer *optimizer, Parameter *trained, int kind, View shape) {
    Graph *graph = optimizer->graph;
    Dtype dtype = kind == MEAN_CODES || kind == VARIANCE_CODES ? DTYPE_U8 : DTYPE_F32;
    View state = graph_append(graph, &optimizer->flats[kind], dtype, USE_OPTIMIZER, shape);
    graph_bind(graph, program_text(&graph->program, "%s.%s", trained->name, SUFFIXES[kind]), OPTIMIZER_FILE,
               kind <= VARIANCE ? view_corner(state, trained->exact) : state);
    if (trained->run) {
        Binding *binding = &graph->program.bindings.items[graph->program.bindings.count - 1];
        binding->group = program_text(&graph->program, "%s", optimizer->learning->role.experts_group);
        binding->run = trained->run;
    }
    trained->state_bytes += shape.rows * shape.columns * dtype_bytes(dtype);
    return state;
}

// Blocks of 8-bit moments run over the exact shape, so that padding cannot change what is learned.
static void emit_step(Optimizer *optimizer, Parameter *trained) {
    Graph *graph = optimizer->graph;
    const Learning *learning = optimizer->learning;
    const OptimizerGroup *group = &learning->groups.items[learning->group_of[trained->role]];
    View value = trained->value, gradient = graph_gradient(graph, value), state[STATE_KINDS];
    View schedule = view_rows(optimizer->schedule, learning->group_of[trained->role], 1);
    int64_t count = trained->exact.rows * trained->exact.columns;
    trained->state_bytes = value.rows * value.columns * dtype_bytes(DTYPE_F32);
    if (group->moment_bits != 8 || count < LEAST_8BIT_ELEMENTS) {
        for (int kind = MEAN; kind <= VARIANCE; kind++)
            state[kind] = add_state(optimizer, trained, kind, value);
        COALESCE(graph, adamw, value, gradient, state[MEAN], state[VARIANCE], graph->norm_squared, schedule,
                 learning->beta1, learning->beta2, learning->eps, group->weight_decay, learning->clip);
        return;
    }
    for (int kind = MEAN_CODES; kind < STATE_KINDS; kind++)
        state[kind] = add_state(optimizer, trained, kind,
                                shape_fixed(1, kind < MEAN_SCALES ? count : divide_up(count, MOMENT_BLOCK)));
    COALESCE(graph, adamw_8bit, view_corner(value, trained->exact), view_corner(gradient, trained->exact),
             state[MEAN_CODES], state[VARIANCE_CODES], state[MEAN_SCALES], state[VARIANCE_SCALES],
             graph->norm_squared, schedule, learning->beta1, learning->beta2, learning->eps,
             group->weight_decay, learning->clip);
    LIST_PUSH(optimizer->uncleared, gradient); // with its padding, which an overflow fills with NaN
}

// Of two stages that share a parameter, only the first counts it.
static void emit_squares(Graph *graph, const Role *role, bool divided) {
    FOR_EACH (index, graph->trained) {
        const Parameter *trained = graph_parameter(graph, *index);
        View gradient = graph_gradient(graph, trained->value);
        if ((trained->run > 0) != divided)
            continue;
        graph_bind(graph, program_text(&graph->program, "%s.gradient", trained->name), "", gradient);
        if (!trained->shared || role->stage == 0)
            COALESCE(graph, sum_squares, .x = gradient, .total = graph->norm_squared);
    }
}

static void emit_norm(Graph *graph, const Role *role) {
    graph->norm_squared = graph_temporary(graph, DTYPE_F32, shape_fixed(1, 1));
    EMIT(graph, fill, .out = graph->norm_squared);
    emit_squares(graph, role, true);
    if (role->experts > 1)
        EMIT(graph, all_reduce, .x = graph->norm_squared,
             .group = program_text(&graph->program, "%s", role->experts_group));
    emit_squares(graph, role, false);
    if (role->stages > 1)
        EMIT(graph, all_reduce, .x = graph->norm_squared,
             .group = program_text(&graph->program, "%s", role->stages_group));
}

void add_update(Pass *pass) {
    Graph *graph = pass->graph;
    FOR_EACH (group, pass->learning->groups)
        LIST_PUSH(graph->program.lr_factors, group->lr_factor);
    graph_enter(graph, BLOCK_UPDATE, AT_END);
    Optimizer optimizer = {graph, pass->learning, .schedule = graph_feed(graph, FEED_SCHEDULE)};
    emit_norm(graph, &pass->learning->role);
    FOR_EACH (index, graph->trained)
        emit_step(&optimizer, graph_parameter(graph, *index));
    FOR_EACH (gradient, optimizer.uncleared)
        COALESCE(graph, fill, .out = *gradient);
    EMIT(graph, report, .x = graph->norm_squared, .name = "grad_norm", .root = 1);
    graph_enter(graph, BLOCK_LOAD, AT_END);
    for (int kind = 0; kind < STATE_KINDS; kind++)
        emit_cleared(graph, optimizer.flats[kind],
                     program_text(&graph->program, "trained.%s", SUFFIXES[kind]));
    free(optimizer.uncleared.items);
}
