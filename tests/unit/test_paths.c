#include "runtime/base/file.h"
#include "tests/support/check.h"

static void check_relative(const char *path, const char *from, const char *expected) {
    char *found = path_relative(path, from);
    CHECK_THAT(strcmp(found, expected) == 0, "%s from %s is %s, not %s", path, from, found, expected);
    free(found);
}

TEST(relative_paths_need_not_exist) {
    check_relative("a/b/c", "a", "b/c");
    check_relative("a/b", "a/bc/d", "../../b");
    check_relative("a/./b/..", "a", ".");
    check_relative(".", "plans", "..");
}

TEST(joining_a_dot_adds_nothing) {
    char *joined = path_join("build/demo", ".");
    CHECK(strcmp(joined, "build/demo") == 0);
    free(joined);
}

TEST(a_discarded_draft_leaves_the_old_file) {
    Error error;
    Draft draft;
    Bytes contents = {0};
    CHECK(file_write("file", "old", 3, &error) && draft_open(&draft, "file", &error));
    fputs("new", draft.stream);
    draft_discard(&draft);
    CHECK(file_read("file", 100, &contents, &error) && strcmp(contents.items, "old") == 0);
    free(contents.items);
}
