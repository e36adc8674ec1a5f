"""The families without torch: every way to run one agrees, and what we cannot honour is refused."""

import json
import re

import pytest
from support.pairs import ORPO, make_pairs
from support.programs import ROOT, assert_one_message, explain, qlc
from support.tiny_families import DROPOUTS, FAMILIES, MIXTURES
from support.tiny_model import (
    Project,
    assert_gradients_match,
    first_step,
    make_rows,
    make_weights,
    save_tensors,
)

PLAIN = ("execution.fuse=false", "execution.recompute=none")
THRIFTY = tuple(
    f"execution.{pin}"
    for pin in (
        "recompute=all",
        "micro_batch_tokens=64",
        "head_rows=24",
        "mlp_rows=24",
        "offload=true",
        "stream_weights=true",
    )
)


@pytest.mark.parametrize(
    "family",
    [
        *("llama with biases", "qwen3", "phi", "phi3", "gemma2", "gemma3", "gpt2", "qwen3_5", "lfm2"),
        *("smollm3", "granite4", "olmo3", "mistral3", "gemma4"),
    ],
)
def test_fusion_packing_and_the_planners_choices_give_one_gradient(tmp_path, family):
    """The first step has rows on both sides of Phi-3's original length."""
    dropouts = DROPOUTS.get(family, {})
    project = Project(tmp_path, adapter={"dropout": 0.1 if dropouts else 0}, family=family, **dropouts)
    lengths = [len(row["input_ids"]) for row in project.rows[:4]]
    assert min(lengths) < FAMILIES["phi3"]["original_max_position_embeddings"] < max(lengths)
    expected_line, expected = first_step(project, *PLAIN)
    for choices in (("execution.recompute=none",), THRIFTY):
        line, gradient = first_step(project, *choices)
        assert line["loss"] == pytest.approx(expected_line["loss"], rel=1e-5)
        assert_gradients_match(gradient, expected)


@pytest.mark.parametrize("key", ["resid_pdrop", "attn_pdrop"])
def test_a_models_own_dropout_acts_in_training_alone(tmp_path, key):
    projects = (
        Project(tmp_path / str(rate), make_rows(4), family="gpt2", **{key: rate}) for rate in (0, 0.3)
    )
    whole, dropped = (project.train("data.eval=rows.jsonl") for project in projects)
    assert dropped.evaluations[0]["eval_loss"] == pytest.approx(whole.evaluations[0]["eval_loss"], rel=1e-6)
    assert dropped.steps[0]["loss"] != pytest.approx(whole.steps[0]["loss"], rel=1e-4)


def test_a_preference_loss_switches_it_off(tmp_path):
    whole, dropping = (
        first_step(Project(tmp_path / str(len(rates)), make_pairs(4), family="gpt2", **rates), ORPO)[1]
        for rates in ({}, DROPOUTS["gpt2"])
    )
    assert_gradients_match(dropping, whole)


@pytest.mark.parametrize(("rejected", "is_long"), [(22, False), (23, True)])
def test_a_pair_takes_long_rope_by_its_prompt_and_longer_answer(tmp_path, rejected, is_long):
    pair = {"prompt_ids": [*range(10)], "chosen_ids": [*range(20, 40)], "rejected_ids": [*range(rejected)]}
    scaling = FAMILIES["phi3"]["rope_scaling"]
    never_long = scaling | {"long_factor": scaling["short_factor"]}
    ours, short = (
        first_step(Project(tmp_path / name, [pair], family="phi3", rope_scaling=rope), ORPO)[0][
            "logps/chosen"
        ]
        for name, rope in (("ours", scaling), ("short", never_long))
    )
    assert (ours != short) == is_long


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "phi", "phi3", "gemma2", "gpt2"])
def test_fusion_leaves_no_pass_that_only_adds_or_moves_activations(tmp_path, family):
    project = Project(tmp_path, family=family, **DROPOUTS.get(family, {}))
    listing = qlc("dump", "recipe.lua", "--full", cwd=project.folder).stdout
    passes = re.findall(r"\[f32 tokens x (\d+)\]\S* = (add|copy|pad) .*# \S+\.\d\.", listing)
    assert "attention_backward" in listing
    assert [op for columns, op in passes if int(columns) >= 32] == []


def test_a_dump_shows_alternating_layers_once(tmp_path):
    project = Project(tmp_path, family="gemma2", num_hidden_layers=8)
    listing = qlc("dump", "recipe.lua", "--set", "execution.recompute=none", cwd=project.folder).stdout
    assert "  layer 4, as layer 2\n  layer 5, as layer 3\n  layer 6, as layer 2\n" in listing
    assert "  layer 3, as layer 5\n" in listing, "the backward pass"


def test_gpt2_loads_with_or_without_its_prefix(tmp_path):
    project = Project(tmp_path, family="gpt2")
    bare = first_step(project)[0]["loss"]
    weights = {f"transformer.{name}": values for name, values in make_weights(project.config).items()}
    save_tensors(tmp_path / "model/model.safetensors", weights)
    assert first_step(project)[0]["loss"] == bare


def test_a_tensor_of_the_language_model_that_is_not_read_is_refused(tmp_path):
    project = Project(tmp_path, family="qwen2_5_vl")
    path, weights = tmp_path / "model/model.safetensors", make_weights(project.config)
    spare = ("visual.merger.ln_q.weight", "v_head.summary.weight", "model.layers.3.mlp.up_proj.weight")
    weights |= dict.fromkeys(spare, weights["model.norm.weight"])
    save_tensors(path, weights)
    project.train("train.steps=1")
    for name in ("layers.1.self_attn.o_proj.bias", "lm_head.bias"):
        save_tensors(path, weights | {name.replace("layers", "model.layers"): weights["model.norm.weight"]})
        for refusal in (project.run("--check", status=1), project.compile(status=1)):
            assert_one_message(refusal, name, "family")


def test_an_example_beyond_the_learned_positions_is_refused(tmp_path):
    project = Project(tmp_path, family="gpt2", n_positions=40)
    assert_one_message(project.compile(status=1), "only 40 positions", "overlong = ")
    assert_one_message(project.compile("data.max_length=1024", status=1), "max_length = 40")
    project.compile("data.max_length=40")


@pytest.mark.parametrize(
    ("family", "change", "parts"),
    [
        (
            "llama",
            {"model_type": "falcon", "architectures": ["FalconForCausalLM"]},
            ["Falcon", "nearest family is llama", "docs/reference/families.md", "architecture ="],
        ),
        ("olmo2", {"model_type": "olmo_hybrid"}, ["nearest family is olmo2"]),
        ("qwen3_vl", {"model_type": "qwen3_vl_moe"}, ["qwen3_vl_moe", "not supported"]),
        ("smollm3", {"no_rope_layers": [1, 0]}, ["no_rope_layers"]),
        ("granite4", {"layer_types": ["attention", "mamba", "attention"]}, ["layer_types", "Mamba"]),
        ("granite4", {"num_local_experts": 4}, ["num_local_experts", "mixture of experts"]),
        ("olmo3", {"rope_parameters": {"rope_type": "yarn"}}, ["rope_parameters.rope_type"]),
        ("ministral3", {"rope_parameters": {}}, ["rope_parameters.llama_4_scaling_beta"]),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, ["text_config.model_type"]),
        ("qwen2", {"architectures": ["Qwen2ForSequenceClassification"]}, ["has a score head", "classify"]),
        ("qwen3_moe", {"num_experts_per_tok": 7}, ["num_experts_per_tok", "6 experts"]),
        ("mixtral", {"router_jitter_noise": 0.1}, ["router_jitter_noise"]),
        ("llama", {"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ("qwen2", {"use_mrope": True}, ["use_mrope"]),
        ("qwen3", {"layer_types": ["linear_attention"] * 3}, ["layer_types"]),
        ("phi", {"qk_layernorm": True}, ["qk_layernorm"]),
        ("phi", {"partial_rotary_factor": 0.2}, ["partial_rotary_factor", "even"]),
        ("phi3", {"lm_head_bias": True}, ["lm_head_bias"]),
        ("phi3", {"partial_rotary_factor": 1}, ["rope_scaling.short_factor", "8 numbers"]),
        ("gemma3", {"use_bidirectional_attention": True}, ["use_bidirectional_attention"]),
        (
            "gemma3 multimodal",
            {"text_config": {"hidden_activation": "relu"}},
            ["text_config.hidden_activation"],
        ),
        ("gpt2", {"add_cross_attention": True}, ["add_cross_attention"]),
        ("gpt2", {"n_head": 5}, ["n_head"]),
    ],
    ids=str,
)
def test_what_we_cannot_honour_is_refused_by_name(project, family, change, parts):
    (project.folder / "model/config.json").write_text(json.dumps((FAMILIES | MIXTURES)[family] | change))
    assert_one_message(project.compile(status=1), "config.json", *parts)


@pytest.mark.parametrize(
    ("family", "targets", "parts"),
    [
        (
            "phi3",
            '"q_proj", "o_proj", "fc2"',
            ["'q_proj' and 'fc2'", "q_proj is part of qkv_proj", "fc2 is down_proj"],
        ),
        ("phi", '"Wqkv", "out_proj"', ["Wqkv is q_proj, k_proj and v_proj", "out_proj is dense", "mlp.fc1"]),
        ("gpt2", '"o_proj", "gate_proj"', ["o_proj is attn.c_proj", "has no gate", "h[0:3]"]),
    ],
)
def test_targets_of_another_family_are_translated(tmp_path, family, targets, parts):
    refused = Project(tmp_path, family=family).compile(
        f"adapters={{ lora {{ targets = {{ {targets} }} }} }}", status=1
    )
    assert_one_message(refused, *parts)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama-2-7b", 6738415616),
        ("llama-3-8b", 8030261248),
        ("phi-2", 2779683840),
        ("phi-4-mini", 3836021760),
        ("qwen3-8b", 8190735360),
    ],
)
def test_our_configs_have_the_real_models_sizes(name, parameters):
    bench = ROOT / "recipes/bench"
    settings = (
        f"model=model {{ '{bench / name}', weights = 'random' }}",
        "train.global_batch=1",
        "hardware.memory=70GiB",
    )
    assert explain(bench / "fast.lua", *settings)["parameters"]["total"] == parameters
