#include "runtime/format/example.h"

Tree tree_measure(const ExampleSegment *segments, int32_t count, int32_t *positions) {
    if (count < 1 || count > TREE_MAX_SEGMENTS)
        return (Tree){0};
    struct {
        int32_t end;
        bool is_leaf;
    } paths[count];
    Tree tree = {0};
    for (int32_t i = 0; i < count; i++) {
        int32_t parent = segments[i].parent, length = segments[i].length;
        if ((i ? parent < 0 || parent >= i : parent != NO_PARENT) || segments[i].group < 0 ||
            length < (i || count == 1) || length > EXAMPLE_MAX_TOKENS - tree.length)
            return (Tree){0};
        int32_t position = i ? paths[parent].end : 0;
        paths[i].end = position + length;
        paths[i].is_leaf = true;
        if (i)
            paths[parent].is_leaf = false;
        if (positions)
            positions[i] = position;
        tree.length += length;
    }
    for (int32_t i = 0; i < count; i++) {
        tree.longest_path = MAX(tree.longest_path, paths[i].end);
        tree.path_tokens += paths[i].is_leaf ? paths[i].end : 0;
    }
    return tree;
}

bool example_size(const Example *example, ExampleSize *size, Error *error) {
    int32_t length = tree_measure(example->segments, example->segment_count, NULL).length;
    *size = (ExampleSize){example->segments, example->segment_count, length, .targets = 0};
    for (int32_t i = 1; i < length; i++)
        size->targets += example->labels[i] != LABEL_IGNORED;
    return length || FAIL(error, "an example must have 1 to %d tokens, in a tree of 1 to %d segments",
                          EXAMPLE_MAX_TOKENS, TREE_MAX_SEGMENTS);
}

int32_t prompt_length(const int32_t *labels, int32_t length) {
    int32_t first = length - 1;
    while (first > 1 && (labels[first] == LABEL_IGNORED || labels[first - 1] != LABEL_IGNORED))
        first--;
    return first > 0 && labels[first] != LABEL_IGNORED ? first : length;
}
