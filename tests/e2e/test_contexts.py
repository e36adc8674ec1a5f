"""An example's tokens divided among CPU ranks. tests/cluster has the whole grid."""

import pytest
from support.contexts import FEATURES, assert_matches_one_device


@pytest.mark.parametrize("name", ["router loss", "shared prefixes of pairs", "frugal"])
def test_a_context_matches_one_device(tmp_path, name):
    assert_matches_one_device(tmp_path, FEATURES[name])
