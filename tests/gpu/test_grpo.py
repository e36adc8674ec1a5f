"""GRPO on the GPU. QLC_TEST_ON_CPU=1 rehearses on the CPU."""

import os

import pytest
from support.grpo import GAP, grpo_project, read_samples
from support.kills import check_kills
from support.programs import BUILD, HAS_GPU
from support.tiny_model import Result, assert_runs_match

ON_CPU = os.environ.get("QLC_TEST_ON_CPU") == "1"
HARDWARE = "hardware=cpu" if ON_CPU else "hardware=local"
JOB = ("loss.beta=0.1", "loss.temperature=0.8", "data.holdout=2")
pytestmark = pytest.mark.skipif(not (HAS_GPU or ON_CPU), reason="needs a GPU and qlc-cuda.so")


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5", "qwen3_moe"])
def test_fp32_samples_and_learns_as_the_cpu_does(tmp_path, family):
    project = grpo_project(tmp_path, family=family)
    ours, theirs = project.train(*JOB, HARDWARE, "precision=fp32"), project.train(*JOB, name="cpu")
    assert read_samples(ours.folder) == read_samples(theirs.folder)
    assert_runs_match(ours, theirs, project.start)
    assert max(ours.series(GAP)) < 1e-4


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_sampler_stays_near_the_trainer(tmp_path, precision):
    run = grpo_project(tmp_path).train(*JOB, HARDWARE, f"precision={precision}")
    assert run.series(GAP).mean() < 0.02 and run.steps[0]["kl"] == 0 < run.steps[-1]["kl"]


@pytest.mark.skipif(ON_CPU, reason="only a GPU measures its memory")
def test_answers_that_all_run_to_their_limit_take_the_planned_memory(tmp_path):
    longest = ("data=synthetic { examples = 16, length = 40 }", "loss.max_new_tokens=60", "loss.beta=0.1")
    reward = "loss.rewards={ reward { 'size', score = function(answer) return #answer end } }"
    run = grpo_project(tmp_path).train(HARDWARE, *longest, reward, "train.global_batch=8")
    assert set(run.series("completions/min_length")) == {60}
    assert all(line["device_bytes"] <= line["planned_bytes"] for line in run.steps)


def test_kills_lose_nothing(tmp_path):
    check_kills(grpo_project(tmp_path), 3, HARDWARE, "train.steps=10", "loss.beta=0.1")


@pytest.mark.skipif(not (BUILD / "qlc-nccl.so").exists(), reason="needs qlc-nccl.so")
def test_two_ranks_learn_what_one_does(tmp_path):
    project = grpo_project(tmp_path)
    alone = project.train(*JOB, HARDWARE, "precision=fp32", name="alone")
    project.compile(*JOB, 'hardware=gpus { "A100-80GB", count = 2 }', "precision=fp32")
    project.run("--rehearse")
    assert_runs_match(Result(tmp_path / "out/plan"), alone, project.start)
