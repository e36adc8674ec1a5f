"""Long examples: their plans, and their tokens divided among CPU ranks. tests/layouts has the whole grid."""

import pytest
from support.contexts import FEATURES, assert_matches_one_device
from support.programs import ROOT, explain


@pytest.mark.parametrize("name", ["router loss", "shared prefixes of pairs", "frugal"])
def test_a_context_matches_one_device(tmp_path, name):
    assert_matches_one_device(tmp_path, FEATURES[name])


def test_a_long_example_on_a_small_card_does_not_attend_twice():
    assert explain(ROOT / "recipes/long/128k.lua")["predicted_tokens_per_s"] >= 3000


def test_a_million_tokens_are_divided_among_a_node():
    assert explain(ROOT / "recipes/long/million-on-8.lua")["layout"]["context"] == 8
