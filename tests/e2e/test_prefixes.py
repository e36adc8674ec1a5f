"""Examples that begin alike share those tokens, and learn what they would apart."""

import math

import pytest
from support.layouts import layout_settings
from support.losses import assert_resumes, assert_same_run
from support.prefixes import SHARED, UNSHARED, related_project
from support.programs import assert_one_message, explain, qlc
from support.tiny_model import Project, make_rows, write_rows

SYNTHETIC = "data=synthetic { examples = 8, length = 40, prompt_length = 32, shared_length = %d }"


@pytest.mark.parametrize(
    ("family", "loss"),
    [
        *((family, loss) for family in ("gemma2", "qwen3_5_moe") for loss in ("sft", "orpo", "dpo")),
        *(("lfm2", "kto"), ("gpt2", "classify"), ("llama", "reward_model")),
    ],
)
def test_sharing_changes_only_rounding(tmp_path, family, loss):
    project, job = related_project(tmp_path, loss, family=family)
    shared, apart = project.train(*job), project.train(*job, UNSHARED, name="apart")
    assert explain(tmp_path / "plan.bin")["data"]["saved_tokens"] > 0
    assert_same_run(
        shared, apart, {name: project.start.get(name, 0 * own) for name, own in apart.adapter.items()}
    )
    if loss == "dpo":
        assert shared.steps[0]["loss"] == pytest.approx(math.log(2), rel=1e-6)
        assert shared.steps[0]["rewards/chosen"] == 0


def test_replicas_divide_a_tree_and_a_run_resumes_bit_for_bit(tmp_path):
    project, job = related_project(tmp_path, "dpo")
    ours = project.train(*job, *layout_settings({"data": 2, "pipeline": 2}))
    assert_same_run(ours, project.train(*job, UNSHARED, name="apart"), project.start)
    assert_resumes(project, ours, "plan")


def test_trees_that_outgrow_every_sampled_step_are_split(tmp_path):
    """Of 33 steps, the planner sees every other one. Step 2 has more targets, and step 4 more segments."""
    (long,) = (row["input_ids"] for row in make_rows(1, 100, 100))
    seen = [{"input_ids": long[:99] + [last], "labels": [-100] * 99 + [last]} for last in range(6)]
    forks = [{"input_ids": long[: 16 * depth] + [depth]} for depth in range(1, 7)]
    project = Project(tmp_path, seen + [{"input_ids": long}] * 6 + seen + forks + seen * 29)
    job = ("precision=fp32", "train.global_batch=6", "train.steps=4")
    assert_same_run(project.train(*job), project.train(*job, UNSHARED, name="apart"), project.start)
    choices = explain(tmp_path / "plan.bin")["choices"]
    assert choices["share_prefixes"] and 100 < choices["micro_batch_tokens"] < 200


def test_router_loss_is_named_as_the_reason_not_to_share(tmp_path):
    summary = Project(tmp_path, family="mixtral").explain(SYNTHETIC % 32, "loss=sft { router_loss = 1 }")
    assert "router_loss" in summary["data"]["unshared_because"]


def test_the_plan_counts_the_tokens_saved_and_learns_the_same(tmp_path):
    project = Project(tmp_path)
    shared, apart = project.explain(SYNTHETIC % 32), project.explain(SYNTHETIC % 32, UNSHARED)
    assert shared["choices"]["share_prefixes"] and shared["choices"]["micro_batch_tokens"] == 32 + 4 * 8
    assert shared["data"]["saved_tokens"] == 2 * 3 * 32 and "saved_tokens" not in apart["data"]
    assert shared["predicted_tokens_per_s"] > apart["predicted_tokens_per_s"]
    assert shared["fingerprints"]["learning"] == apart["fingerprints"]["learning"]
    assert shared["fingerprints"]["execution"] != apart["fingerprints"]["execution"]
    text = qlc("explain", "recipe.lua", "--set", SYNTHETIC % 32, cwd=tmp_path).stdout
    assert "shared  (saves about 192 tokens an epoch, 60%)" in text


def test_equal_examples_that_train_every_token_take_one_micro_batch(tmp_path):
    summary = Project(tmp_path).explain("data=synthetic { examples = 8, length = 40, shared_length = 40 }")
    assert summary["choices"]["micro_batches"] == 1 and summary["data"]["saved_tokens"] == 2 * 3 * 40


@pytest.mark.parametrize(("prompt", "skips"), [(8, False), (36, True)])
def test_the_last_layer_runs_on_the_targets_only_if_they_are_fewer_than_its_rows(tmp_path, prompt, skips):
    data = f"data=synthetic {{ examples = 8, length = 40, shared_length = 32, prompt_length = {prompt} }}"
    Project(tmp_path).compile(data)
    lines = qlc("dump", tmp_path / "plan.bin").stdout.splitlines()
    assert any("down_proj" in line and "[f32 targets x" in line for line in lines) == skips


def test_a_sample_of_a_long_mix_keeps_its_proportions(tmp_path):
    """A quarter of the rows begin alike, so a step of 8 has 2, and 0.9 of the steps have any."""
    project = Project(tmp_path, make_rows(1000, 20, 20))
    write_rows(tmp_path / "alike.jsonl", [{"input_ids": [7] * 20}] * 1000)
    mix = (
        'data=mix { dataset { "rows.jsonl", name = "a", weight = 3 }, dataset { "alike.jsonl", name = "b" } }'
    )
    saved = project.explain(mix, "train.global_batch=8")["data"]["saved_tokens"]
    assert saved == pytest.approx(500 * (2 - 0.9) * 20, rel=0.15)


def test_a_prefix_too_short_to_pay_leaves_the_plan_alone(tmp_path):
    project = Project(tmp_path)
    assert project.explain(SYNTHETIC % 15) == project.explain(SYNTHETIC % 15, UNSHARED)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"adapter": {"dropout": 0.1}}, "dropout"),
        ({"family": "gpt2", "attn_pdrop": 0.1}, "dropout"),
        ({"family": "phi3"}, "beyond 32 tokens"),
    ],
)
def test_rows_that_depend_on_more_than_their_prefix_are_not_shared(tmp_path, options, cause):
    project = Project(tmp_path, **options)
    summary = project.explain(SYNTHETIC % 32)
    assert not summary["choices"]["share_prefixes"] and cause in summary["data"]["unshared_because"]
    assert_one_message(project.compile(SYNTHETIC % 32, SHARED, status=1), "share_prefixes", cause)
    short = "data=synthetic { examples = 8, length = 24, prompt_length = 20, shared_length = 20 }"
    assert project.explain(short, "loss=orpo {}")["choices"]["share_prefixes"]
