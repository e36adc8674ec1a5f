"""Every way to divide tokens among CPU ranks learns what one device does."""

import pytest
from support.contexts import TRIALS, assert_matches_one_device


@pytest.mark.parametrize("name", TRIALS)
def test_a_context_matches_one_device(tmp_path, name):
    assert_matches_one_device(tmp_path, TRIALS[name])
