"""Mixtures of experts without torch: every way to run one agrees, however its tokens are routed."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.layouts import LAYOUTS, layout_settings
from support.pairs import make_pairs
from support.programs import assert_one_message, qlc
from support.quantized_model import convert_to_fp8, convert_to_mxfp4
from support.tiny_model import Project, Result, assert_gradients_match, first_step, make_rows, save_tensors

PLAIN = ("execution.fuse=false", "execution.recompute=none")
THRIFTY = tuple(
    f"execution.{pin}"
    for pin in (
        "recompute=all",
        "micro_batch_tokens=64",
        "mlp_rows=24",
        "offload=true",
        "stream_experts=true",
        "host_optimizer=true",
    )
)


def assert_first_steps_match(project, expected, *settings):
    line, gradient = first_step(project, *settings)
    assert line["loss"] == pytest.approx(expected[0]["loss"], rel=1e-5)
    assert_gradients_match(gradient, expected[1])
    return line


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "gemma4 moe", "gpt_oss"])
def test_fusion_and_the_planners_choices_give_one_gradient(tmp_path, family):
    project = Project(tmp_path, make_rows(8), family=family)
    expected = first_step(project, *PLAIN)
    for choices in (("execution.recompute=none",), THRIFTY):
        assert_first_steps_match(project, expected, *choices)


@pytest.mark.parametrize(("layout", "quant"), [("data 2", "nf4"), ("shard 2 x pipeline 2", "none")])
def test_a_layout_gives_one_devices_gradient(tmp_path, layout, quant):
    project, job = (
        Project(tmp_path, make_rows(8), family="mixtral"),
        (f"quant={quant}", "execution.micro_batch_tokens=64", "loss=sft{router_loss=0.5}"),
    )
    line = assert_first_steps_match(
        project, first_step(project, *job), *job, *layout_settings(LAYOUTS[layout])
    )
    assert 1 / 5 <= line["busiest_expert"] <= 1 / 2


@pytest.mark.parametrize("module", ["down_proj", "gate_up_proj"])
def test_one_stack_can_be_adapted_alone(tmp_path, module):
    project = Project(tmp_path, make_rows(8), {"modules": (module,), "rank": 8}, family="mixtral")
    assert_first_steps_match(project, first_step(project, *PLAIN), "execution.offload=true")


def test_dpo_starts_from_its_reference(tmp_path):
    line, _ = first_step(Project(tmp_path, make_pairs(4), family="granitemoe"), "loss=dpo{}")
    assert line["loss"] == pytest.approx(np.log(2), abs=1e-6)


def test_when_every_logit_ties_the_first_experts_take_every_token(tmp_path):
    project = Project(tmp_path, make_rows(8), family="mixtral")
    path = tmp_path / "model/model.safetensors"
    save_tensors(path, {name: values * ("moe.gate" not in name) for name, values in load_file(path).items()})
    line, gradient = expected = first_step(project, *PLAIN)
    assert line["busiest_expert"] == 1 / 2
    by_expert = gradient["base_model.model.model.layers.0.mlp.experts.lora_A.weight"].reshape(5, -1)
    assert by_expert.any(axis=1).tolist() == [True, True, False, False, False]
    assert_first_steps_match(project, expected, *THRIFTY)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_stored_in_fp8_or_mxfp4_act_as_they_dequantize(tmp_path, family):
    stored, plain = (Project(tmp_path / name, make_rows(8), family=family) for name in ("stored", "plain"))
    folder = stored.folder / "model"
    weights = convert_to_mxfp4(folder) if family == "gpt_oss" else convert_to_fp8(folder, (16, 8))
    save_tensors(plain.folder / "model/model.safetensors", weights)
    assert_first_steps_match(stored, first_step(plain, "quant=none"), *THRIFTY)


def test_moments_on_the_host_resume_and_learn_the_same(tmp_path):
    project, job = (
        Project(tmp_path, make_rows(8), family="qwen3_moe"),
        ("train.steps=3", "train.optimizer.bits=8"),
    )
    pins = ("execution.host_optimizer=true", "execution.stream_experts=true")
    choices = project.explain(*job, *pins)["choices"]
    assert choices["host_optimizer"] and choices["streamed_layers"] == "0, 2"
    project.compile(*job, *pins, name="host")
    project.run("--stop-after", 1, name="host", status=75)
    project.run(name="host")
    assert (
        Result(tmp_path / "out/host").adapter_file.read_bytes()
        == project.train(*job).adapter_file.read_bytes()
    )


def test_all_linear_takes_experts_but_no_router(tmp_path):
    project = Project(tmp_path, family="mixtral")

    def trained(targets):
        return project.explain(f"adapters={{ lora {{ rank = 2, targets = {targets} }} }}")["parameters"][
            "trainable"
        ]

    experts, routers = 2 * 5 * 2 * (64 + 192 + 96 + 64), 2 * 2 * (64 + 5)
    assert trained('"all-linear"') == trained('{ "self_attn.*" }') + experts
    assert (trained('{ "mlp.*" }'), trained('{ "mlp.gate" }')) == (experts, routers)


def test_a_dense_mlps_names_warn_that_they_take_half_of_each_expert(tmp_path):
    project = Project(tmp_path, family="qwen3_5_moe")
    for rest, count in (('"down_proj"', 1), ('"down_proj", "gate_up_proj"', 0), ('"shared_expert.*"', 0)):
        adapters = f'adapters={{ lora {{ targets = {{ "gate_proj", "up_proj", {rest} }} }} }}'
        cramped = ['hardware=cpu { memory = "1MiB" }'] * count  # so that advice opens the job again
        result = project.compile(adapters, *cramped, status=3 * count)
        assert result.stderr.count("add 'gate_up_proj'") == count


def test_explain_says_that_dropout_skips_the_experts(tmp_path):
    Project(tmp_path, family="mixtral")
    for targets in ("mlp.*", "self_attn.*"):
        adapters = f'adapters={{ lora {{ dropout = 0.1, targets = {{ "{targets}" }} }} }}'
        report = qlc("explain", "recipe.lua", "--set", adapters, cwd=tmp_path).stdout
        assert ("dropout skips the routed experts" in report) == (targets == "mlp.*")


def test_what_cannot_be_done_is_refused_by_name(tmp_path):
    project = Project(tmp_path, family="mixtral")
    assert_one_message(
        project.compile("adapters={ lora { dora = true } }", status=1), "DoRA", "experts.gate_up_proj"
    )
    assert_one_message(
        Project(tmp_path / "dense").compile("loss=sft{router_loss=1}", status=1), "router_loss", "dense"
    )
    refused = qlc("export", "recipe.lua", "a.gguf", "--adapter", "adapter=start", cwd=tmp_path, status=1)
    assert_one_message(refused, "GGUF adapter", "routed experts", "merged model")


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_windows_that_transformers_would_not_vary_by_layer_are_refused(tmp_path, family):
    project = Project(tmp_path, family=family, sliding_window=8, use_sliding_window=True)
    types = ["full_attention"] * project.config["num_hidden_layers"]
    (tmp_path / "model/config.json").write_text(json.dumps(project.config | {"layer_types": types}))
    assert_one_message(project.compile(status=1), "layer_types")


def test_the_card_does_not_promise_the_same_loss_from_bitsandbytes(tmp_path):
    result = Project(tmp_path, make_rows(4), family="mixtral").train()
    card = (result.folder / "adapter/README.md").read_text()
    assert "in nf4, its experts included" in card and "BitsAndBytesConfig" not in card
