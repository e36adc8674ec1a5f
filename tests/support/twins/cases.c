// Gathers an op's cases from the files of each subject, and varies their placements.
#include "tests/support/twins/cases.h"

#include "tests/support/twins/families.h"

// A shape this large is there to fill a GPU's grid more than once, which one case of it does.
enum { LARGE_ELEMENTS = 1 << 19 };

static const struct {
    Placement placement;
    bool in_place;
} VARIANTS[] = {{PACKED, true},      {RAGGED, false}, {PADDED, true},        {FIRST_REPEATED, false},
                {ONE_RAGGED, false}, {RAGGED, true},  {LAST_REPEATED, false}};

void cases_add(Cases *cases, Case added) {
    added.number = (int)cases->count;
    LIST_PUSH(*cases, added);
}

void cases_add_varied(Cases *cases, Case added) {
    size_t turn = 0;
    FOR_EACH (earlier, *cases)
        turn += earlier->placement != PACKED || earlier->in_place;
    added.placement = VARIANTS[turn % COUNT_OF(VARIANTS)].placement;
    added.in_place = VARIANTS[turn % COUNT_OF(VARIANTS)].in_place;
    cases_add(cases, added);
}

static void add_shape(Cases *cases, const Family *family, Shape shape) {
    if (shape.rows * shape.columns >= LARGE_ELEMENTS) {
        Case large = family->build(MIN(DTYPE_BF16, family->last_type), shape, 0);
        large.gpu_only = true;
        cases_add(cases, large);
        return;
    }
    for (Dtype type = DTYPE_F32; type <= family->last_type; type++)
        for (int option = 0; option < family->options; option++) {
            Case built = family->build(type, shape, option);
            cases_add(cases, built);
            for (int i = 0; i < divide_up(COUNT_OF(VARIANTS), family->options); i++)
                cases_add_varied(cases, built);
        }
}

void cases_add_family(Cases *cases, const Family *family) {
    for (size_t i = 0; i < family->shape_count; i++)
        add_shape(cases, family, family->shapes[i]);
}

Cases cases_of(Op op) {
    Cases cases = {0};
    if (op == OP_attention || op == OP_attention_backward)
        cases_add_attention(&cases, op);
    cases_add_elementwise(&cases, op);
    cases_add_rows(&cases, op);
    cases_add_quantized(&cases, op);
    cases_add_matmuls(&cases, op);
    cases_add_dense(&cases, op);
    cases_add_norms(&cases, op);
    cases_add_head(&cases, op);
    cases_add_optimizer(&cases, op);
    cases_add_narrow(&cases, op);
    cases_add_fp8(&cases, op);
    cases_add_generation(&cases, op);
    cases_add_recurrent(&cases, op);
    cases_add_experts(&cases, op);
    FOR_EACH (added, cases)
        added->op = op;
    return cases;
}
