"""200 kills at random moments lose nothing. `pytest -s` shows how many fell during saves."""

import pytest
from support.grpo import grpo_project, python_reward
from support.kills import check_kills, project_for
from support.layouts import layout_settings
from support.pairs import DPO
from support.programs import ROOT

BEST = ("train.best=eval_loss", "train.patience=4", "train.optimizer.lr=0.003", "train.keep=1")
JOBS = {
    "one rank": (200,),
    "dpo": (200, DPO),
    "two ranks": (200, *layout_settings({"data": 2})),
    "fp16 with 8-bit moments": (50, "precision=fp16", "train.optimizer.bits=8"),
    "dpo in a pipeline": (25, DPO, *layout_settings({"pipeline": 2})),
    "the best step": (100, *BEST),
    "the best step on two ranks": (25, *BEST, *layout_settings({"data": 2})),
    "shards": (25, *layout_settings({"shard": 2})),
}


@pytest.mark.parametrize("name", JOBS)
def test_kills_lose_nothing(tmp_path, name):
    kills, *settings = JOBS[name]
    counts = check_kills(project_for(tmp_path, pairs=DPO in settings), kills, *settings)
    assert counts["during saves"] > 0


SLOW_REWARD = """import time
def slow(completions, **_):
    time.sleep(0.001)
    return [len(text) for text in completions]
"""


@pytest.mark.parametrize(("kills", "ranks"), [(50, 1), (15, 2)])
def test_kills_in_sampling_scoring_and_training_lose_nothing(tmp_path, kills, ranks):
    """The reward is slowed, so that each of the three takes a good share of a step."""
    project = grpo_project(tmp_path)
    (tmp_path / "slow.py").write_text(SLOW_REWARD)
    flags = python_reward("size", ROOT / "recipes/trl-reward.py", "slow.py", "slow")
    job = (
        "loss.rewards.size.score=nil",
        "loss.beta=0.1",
        "loss.max_new_tokens=24",
        f"hardware.count={ranks}",
    )
    check_kills(project, kills, *job, flags=flags)
