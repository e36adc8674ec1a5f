"""precision = "fp8", whose rounding the CPU imitates."""

import json

import pytest
from support import fp8_runs
from support.fp8_runs import FP8, MODEL, check_gradient_is_near_fp32s, distance
from support.layouts import layout_settings
from support.programs import assert_one_message, qlc
from support.tiny_model import Project, first_step

CPU = "hardware=cpu"


@pytest.mark.parametrize("settings", fp8_runs.VARIANTS, ids=str)
def test_the_gradient_is_near_fp32s(tmp_path, settings):
    check_gradient_is_near_fp32s(Project(tmp_path, **MODEL), CPU, *settings)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_biases_dropout_and_partial_adapters(tmp_path, family):
    adapter = {"dropout": 0.1, "modules": ("k_proj", "up_proj", "c_attn")}
    check_gradient_is_near_fp32s(Project(tmp_path, adapter=adapter, family=family), CPU)


@pytest.mark.parametrize("recompute", ["none", "all"])
def test_gates_of_whole_blocks_encode_their_own_results(tmp_path, recompute):
    project = Project(tmp_path, **MODEL | {"intermediate_size": 512})
    gradient = first_step(project, FP8, f"execution.recompute={recompute}", "execution.mlp_rows=64")[1]
    assert distance(gradient, first_step(project, "precision=fp32", name="exact")[1]) < fp8_runs.FP8_DISTANCE
    assert "merge_fp8" in qlc("dump", tmp_path / "plan.bin").stdout.partition("block backward")[2]


def test_a_recomputed_gate_gives_the_same_codes(tmp_path):
    """Gemma's last norm makes the backward pass run the whole MLP again."""
    project = Project(tmp_path, family="gemma2", num_hidden_layers=2)
    kept, again = (first_step(project, FP8, f"execution.recompute={what}")[1] for what in ("none", "all"))
    assert distance(again, kept) < 1e-4


def test_dora(tmp_path):
    project = Project(tmp_path, **MODEL)
    eighth, exact = [
        project.train(f"precision={name}", "adapters={ lora { dora = true, dropout = 0.1 } }", name=name)
        for name in ("fp8", "fp32")
    ]
    assert eighth.series("loss") == pytest.approx(exact.series("loss"), rel=1e-2)


def test_adapters_keep_bf16s_precision(tmp_path):
    fp8_runs.check_adapters_keep_bf16s_precision(tmp_path, CPU)


def test_packing_changes_no_scale(tmp_path):
    assert fp8_runs.distance_between_packings(tmp_path, CPU) < 1e-4


@pytest.mark.parametrize("layout", [{"shard": 2}, {"pipeline": 2}], ids=str)
def test_a_layout_changes_no_scale(tmp_path, layout):
    project = Project(tmp_path, **MODEL)
    one, two = (first_step(project, FP8, *settings)[1] for settings in ((), layout_settings(layout)))
    assert distance(two, one) < 1e-4


def test_a_resumed_run_repeats(tmp_path):
    fp8_runs.check_a_resumed_run_repeats(tmp_path, CPU)


def test_eval_and_generate_take_the_plans_precision(tmp_path):
    project = Project(tmp_path, **MODEL)
    trained = project.train(FP8, "data.holdout=2")
    report = qlc("eval", "plan.bin", "--json", cwd=tmp_path).stdout
    assert json.loads(report)["eval_loss"] == pytest.approx(trained.evaluations[-1]["eval_loss"], rel=1e-6)
    qlc("generate", "plan.bin", "-p", "a", "--max-new-tokens", 3, cwd=tmp_path)


def test_widths_that_fp8_cannot_take_stay_in_bf16(tmp_path):
    project = Project(tmp_path, hidden_size=64, intermediate_size=104)
    check_gradient_is_near_fp32s(project, CPU)
    matmuls = [
        line for line in qlc("dump", tmp_path / "plan.bin").stdout.splitlines() if "matmul_fp8" in line
    ]
    assert not any("mlp" in line for line in matmuls)


@pytest.mark.parametrize("card", ["A100-80GB", "T4"])
def test_cards_without_it_are_refused_by_name(tmp_path, card):
    result = Project(tmp_path).compile(FP8, f'hardware=gpus {{ "{card}" }}', status=1)
    assert_one_message(result, '"fp8" needs an Ada GPU', card)


@pytest.mark.parametrize("card", ["L40S", "RTX 5090"])
def test_ada_and_blackwell_have_it(tmp_path, card):
    Project(tmp_path, **MODEL).compile(FP8, f'hardware=gpus {{ "{card}" }}')
    assert "matmul_fp8" in qlc("dump", tmp_path / "plan.bin").stdout
