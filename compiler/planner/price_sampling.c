// Prices one pass of each kind of a lowered program's sampling routine, full, and measures its caches.
#include "compiler/planner/cost.h"

json_object *price_sampling(const Program *program, const Conditions *conditions) {
    double seconds[BLOCK_COUNT] = {0};
    int64_t cache_bytes = 0, streamed_bytes = 0;
    FOR_EACH (instruction, program->instructions) {
        const Buffer *first = &program->buffers.items[instruction->operands[0].buffer];
        if (instruction->block == BLOCK_OPEN && instruction->op == OP_fill && first->use == USE_ACTIVATIONS)
            cache_bytes += buffer_bytes(first);
        else if (instruction->block == BLOCK_DECODE && instruction->op == OP_transfer)
            streamed_bytes += buffer_bytes(first);
        else if (block_samples(instruction->block) && OPS[instruction->op].has_kernel)
            seconds[instruction->block] += cost_seconds(program, instruction, conditions);
    }
    json_object *prices = json_object_new_object();
    json_object_object_add(prices, "cache_bytes", json_object_new_int64(cache_bytes));
    json_object_object_add(prices, "streamed_bytes", json_object_new_int64(streamed_bytes));
    json_object_object_add(prices, "prefill_s", json_object_new_double(seconds[BLOCK_PREFILL]));
    json_object_object_add(prices, "decode_s", json_object_new_double(seconds[BLOCK_DECODE]));
    return prices;
}
