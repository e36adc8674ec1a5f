#include "runtime/format/layout.h"

#include <string.h>

static size_t length_of(json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

static bool is_index(int64_t value, size_t count) {
    return value >= 0 && (uint64_t)value < count;
}

static Group *add_group(Layout *layout, const char *name, size_t size) {
    LIST_PUSH(layout->groups, (Group){name, (int32_t)size, allocate(layout->ranks.count, sizeof(Seat))});
    return &layout->groups.items[layout->groups.count - 1];
}

static bool read_ranks(json_object *ranks, size_t programs, Layout *layout, Error *error) {
    if (length_of(ranks) > MAX_RANKS)
        return FAIL(error, "it has more than %d ranks", MAX_RANKS);
    for (size_t i = 0; i < MAX(1, length_of(ranks)); i++) {
        json_object *entry = length_of(ranks) ? json_object_array_get_idx(ranks, i) : NULL;
        int64_t program = json_integer(entry, "program", 0), replica = json_integer(entry, "replica", 0);
        int64_t least_gpu = i > 0 ? layout->ranks.items[i - 1].gpu + 1 : 0;
        int64_t gpu = json_integer(entry, "gpu", least_gpu);
        int64_t part = json_integer(entry, "part", 0);
        if (!is_index(program, programs) || !is_index(replica, layout->replicas + 1) ||
            !is_index(part, layout->parts + 1))
            return FAIL(error, "rank %zu has no such program or replica", i);
        if (gpu < least_gpu || gpu >= MAX_RANKS)
            return FAIL(error, "rank %zu has no GPU of its own", i);
        LIST_PUSH(layout->ranks, (Rank){(int32_t)program, (int32_t)replica, (int32_t)part, (int32_t)gpu});
        layout->replicas = MAX(layout->replicas, (int32_t)replica + 1);
        layout->parts = MAX(layout->parts, (int32_t)part + 1);
    }
    return true;
}

static bool read_subgroup(json_object *members, int32_t subgroup, const Layout *layout, Group *group) {
    if (length_of(members) != (size_t)group->size)
        return false;
    for (int32_t member = 0; member < group->size; member++) {
        int64_t rank = json_object_get_int64(json_object_array_get_idx(members, member));
        if (!is_index(rank, layout->ranks.count) || group->seats[rank].subgroup != NO_SUBGROUP)
            return false;
        group->seats[rank] = (Seat){subgroup, member};
    }
    return true;
}

static bool read_group(const char *name, json_object *subgroups, Layout *layout, Error *error) {
    size_t size = length_of(subgroups) ? length_of(json_object_array_get_idx(subgroups, 0)) : 0;
    bool ok = size > 0 && !layout_group(layout, name);
    Group *group = add_group(layout, name, size);
    for (size_t rank = 0; rank < layout->ranks.count; rank++)
        group->seats[rank].subgroup = NO_SUBGROUP;
    for (size_t subgroup = 0; ok && subgroup < length_of(subgroups); subgroup++)
        ok = read_subgroup(json_object_array_get_idx(subgroups, subgroup), (int32_t)subgroup, layout, group);
    return ok || FAIL(error, "its group %s is not made of disjoint subgroups of one size", name);
}

bool layout_read(json_object *manifest, size_t programs, Layout *layout, Error *error) {
    json_object *given = json_member(manifest, "layout", json_type_object);
    *layout = (Layout){0};
    if (!read_ranks(json_member(given, "ranks", json_type_array), programs, layout, error))
        return false;
    int64_t per_node = json_integer(given, "per_node", 1);
    if (per_node < 1 || layout->ranks.count % (size_t)per_node != 0)
        return FAIL(error, "its ranks do not fill its nodes");
    layout->per_node = (int32_t)per_node;
    Group *world = add_group(layout, WORLD_GROUP, layout->ranks.count);
    for (int32_t rank = 0; rank < world->size; rank++)
        world->seats[rank].member = rank;
    json_object *groups = json_member(given, "groups", json_type_object);
    if (!groups)
        return true;
    json_object_object_foreach (groups, name, subgroups) {
        if (!read_group(name, subgroups, layout, error))
            return false;
    }
    return true;
}

void layout_free(Layout *layout) {
    FOR_EACH (group, layout->groups)
        free(group->seats);
    free(layout->groups.items);
    free(layout->ranks.items);
    *layout = (Layout){0};
}

const Group *layout_group(const Layout *layout, const char *name) {
    FOR_EACH (group, layout->groups)
        if (strcmp(group->name, name) == 0)
            return group;
    return NULL;
}
