"""Each size of `context` and `expert`, alone and beside each other axis, learns what one device does."""

import pytest
from support.contexts import GRID, assert_matches_one_device


@pytest.mark.parametrize("name", GRID)
def test_a_layout_matches_one_device(tmp_path, name):
    assert_matches_one_device(tmp_path, GRID[name])
