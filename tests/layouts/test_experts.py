"""`parallel.expert` with every family and choice, on CPU ranks, learns what one device does."""

import functools

import pytest
from support import distilling
from support.expert_layouts import EXPERT_LAYOUTS, mixture_for
from support.layouts import JOB, LOSSES, assert_same_training, layout_settings, train
from support.losses import assert_same_run
from support.prefixes import related_rows
from support.programs import ROOT, explain
from support.quantized_model import convert_to_fp8, convert_to_mxfp4
from support.tiny_model import Project, Result, assert_gradients_match, first_step

LATE = {"QLC_DELAY_ASYNC": "1"}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @functools.cache
    def on_one_device(loss, family="qwen3_moe"):
        project = mixture_for(tmp_path_factory.mktemp(loss), loss, family)
        return project, train(project, "alone", LOSSES[loss][0])

    return on_one_device


def assert_matches(alone, name, layout, *pins, loss="sft", family="qwen3_moe"):
    (project, expected), (setting, metrics) = alone(loss, family), LOSSES[loss]
    result = train(project, name.replace(" ", ""), setting, *pins, *layout_settings(layout), env=LATE)
    assert_same_training(result, expected, project.start, metrics)


@pytest.mark.parametrize("loss", ["sft", "dpo"])
def test_four_axes_at_once(alone, loss):
    layout = {"shard": 2, "context": 2, "expert": 2, "pipeline": 2}
    assert_matches(alone, "all", layout, loss=loss, family="qwen3_5_moe")


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4 moe", "gpt_oss", "mixtral", "granitemoe"])
def test_every_family_of_mixtures(alone, family):
    assert_matches(alone, "spread", {"expert": 2}, family=family)


CHOICES = {
    "recomputed": ("shard 2 x expert 2", "execution.recompute=all", "execution.mlp_rows=16"),
    "on the host": ("expert 2 x pipeline 2", "execution.offload=true", "execution.stream_experts=true"),
    "slices on the host": ("shard 2 x expert 2", "execution.stream_experts=true"),
    "unfused": ("expert 4", "execution.fuse=false", "execution.host_optimizer=true"),
    "decoded ahead": ("data 2 x expert 2", "execution.decode_ahead=true"),
}


@pytest.mark.parametrize("name", CHOICES)
def test_the_planners_choices(alone, name):
    layout, *pins = CHOICES[name]
    assert_matches(alone, name, EXPERT_LAYOUTS[layout], *pins)


JOBS = {
    "unquantized": ("quant=none",),
    "int8": ("quant=int8{}",),
    "fp4": ("quant=fp4{double_quant=false}",),
    "a router's loss": ("loss=sft{router_loss=0.5}",),
    "random weights": ("model.weights=random",),
    "attention alone": ('adapters={lora{targets={"self_attn.*"}}}', "train.optimizer.lr=1e-2"),
    "a new adapter over a frozen one": (
        'adapters={lora{name="old",from="start",trainable=false},lora{rank=3}}',
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_other_jobs(tmp_path, name):
    project, settings = mixture_for(tmp_path, "sft"), (*JOBS[name], "train.steps=4")
    expected = train(project, "alone", *settings)
    result = train(project, "spread", *settings, *layout_settings({"expert": 2, "shard": 2}))
    start = train(project, "start", *settings, "train.optimizer.lr=0", "train.steps=1").adapter
    assert_same_training(result, expected, start)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_stored_in_fp8_or_mxfp4(tmp_path, family):
    project = mixture_for(tmp_path, "sft", family)
    convert_to_mxfp4(tmp_path / "model") if family == "gpt_oss" else convert_to_fp8(
        tmp_path / "model", (16, 8)
    )
    assert_gradients_match(first_step(project, *layout_settings({"expert": 4}))[1], first_step(project)[1])


@pytest.mark.parametrize("student", ["llama", "qwen3_moe"])
def test_a_teachers_experts_are_divided_too(tmp_path, student):
    project, _ = distilling.taught_project(
        tmp_path, teacher={"family": "qwen3_moe", "num_experts": 4}, family=student
    )
    spread = project.train(*distilling.JOB, *layout_settings({"expert": 2, "pipeline": 2}), name="spread")
    assert_same_run(spread, project.train(*distilling.JOB), project.start)


@pytest.mark.parametrize("loss", ["sft", "dpo"])
def test_shared_prefixes(tmp_path, loss):
    project = Project(tmp_path, related_rows(loss), family="qwen3_moe")
    job = (f"loss={loss}{{}}", "train.global_batch=6", "train.steps=3", "execution.share_prefixes=true")
    spread = project.train(*job, *layout_settings({"expert": 3}), name="spread")
    assert_same_run(spread, project.train(*job), project.start)


def test_a_resumed_run_repeats_bit_for_bit(alone):
    project, _ = alone("dpo")
    job = (LOSSES["dpo"][0], "train.steps=6", *layout_settings(EXPERT_LAYOUTS["data 2 x expert 2"]))
    project.compile(*JOB, *job, name="resumed")
    project.run("--stop-after", 3, name="resumed", status=75)
    project.run(name="resumed")
    resumed = Result(project.folder / "out/resumed").adapter_file
    assert resumed.read_bytes() == train(project, "whole", *job).adapter_file.read_bytes()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_results_are_summed_in_16_bits(alone, precision):
    project, _ = alone("sft")
    job = (f"precision={precision}", "train.steps=3")
    result = train(project, f"spread-{precision}", *job, *layout_settings({"expert": 4}))
    assert result.series("loss") == pytest.approx(train(project, precision, *job).series("loss"), rel=5e-3)


def test_235_billion_parameters_fit_a_node_and_divided_experts_need_the_least_of_it():
    recipe = ROOT / "recipes/clusters/235b.lua"
    chosen, divided = explain(recipe), explain(recipe, "parallel={expert=8}")
    assert chosen["parameters"]["total"] == 235_093_634_560
    assert chosen["predicted_tokens_per_s"] * 1.01 >= divided["predicted_tokens_per_s"]
    assert explain(recipe, "hardware.memory=20GiB")["layout"]["expert"] > 1
