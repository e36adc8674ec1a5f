"""GRPO learns a checkable task on real weights. `pytest -s` shows the held-out rewards."""

from support.grpo import GAP
from support.programs import ROOT, qlc
from support.tiny_model import Result


def test_the_held_out_reward_rises_from_under_a_third_to_over_two(tmp_path):
    qlc("train", ROOT / "recipes/demo-grpo.lua", "--set", "hardware=cpu", "--output", tmp_path, timeout=3600)
    run = Result(tmp_path)
    rewards = {line["step"]: line["eval_reward"] for line in run.evaluations}
    print(f"\nheld-out reward by step: {rewards}; largest gap {max(run.series(GAP)):.1e}")
    assert rewards[0] < 0.3 and rewards[len(run.steps)] > 0.7
