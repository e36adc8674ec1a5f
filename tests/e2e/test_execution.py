"""Fusion, recomputation and packing change results only by rounding, and dropout follows its seed alone."""

import numpy as np
import pytest
from support.programs import qlc
from support.tiny_model import (
    Project,
    assert_gradients_match,
    assert_runs_match,
    first_step,
    flatten,
    make_rows,
    save_tensors,
)

PLAIN = ("execution.fuse=false", "execution.recompute=none")
CHOICES = [
    ("execution.recompute=none",),
    ("execution.recompute=all", "execution.micro_batch_tokens=60"),
    ("execution.recompute=all", "execution.micro_batch_tokens=97", "execution.fuse=false"),
]
ADAPTERS = [
    {"rank": 4},
    {"rank": 1, "modules": ("q_proj", "v_proj")},
    {"rank": 3, "modules": ("k_proj", "up_proj")},
    {"rank": 5, "modules": ("o_proj", "gate_proj", "down_proj")},
    {"rank": 17, "modules": ("down_proj",)},
    {"rank": 70, "modules": ("v_proj", "gate_proj", "up_proj")},
]


def assert_choices_agree(project, *settings):
    expected_line, expected = first_step(project, *settings, *PLAIN)
    for choices in CHOICES:
        line, gradient = first_step(project, *settings, *choices)
        assert line["loss"] == pytest.approx(expected_line["loss"], rel=1e-5), choices
        assert_gradients_match(gradient, expected)


@pytest.mark.parametrize("dropout", [0, 0.25])
@pytest.mark.parametrize("adapter", ADAPTERS, ids=str)
def test_choices_give_one_gradient(tmp_path, adapter, dropout):
    assert_choices_agree(Project(tmp_path, adapter={**adapter, "dropout": dropout}))


@pytest.mark.parametrize("dropout", [0, 0.25])
@pytest.mark.parametrize("kept", [("layers.1.",), ("2.self_attn.k_proj", "0.mlp.up_proj", "2.mlp.down_proj")])
def test_choices_give_one_gradient_when_layers_differ(tmp_path, kept, dropout):
    project = Project(tmp_path, adapter={"dropout": dropout})
    tensors = {name: values for name, values in project.start.items() if any(part in name for part in kept)}
    save_tensors(project.folder / "start/adapter_model.safetensors", tensors)
    assert_choices_agree(project, "quant=none")


def test_a_head_in_chunks_gives_the_same_gradient(tmp_path):
    project = Project(tmp_path, make_rows(24, 50, 60), num_hidden_layers=1)
    assert_choices_agree(project, "train.global_batch=24")


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_twenty_steps_match_and_repeat_bit_for_bit(tmp_path, dropout):
    project = Project(tmp_path, adapter={"dropout": dropout})
    plain = project.train("train.steps=20", *PLAIN, name="plain")
    fused, again = (project.train("train.steps=20", *CHOICES[1], name=name) for name in ("fused", "again"))
    assert_runs_match(fused, plain, project.start)
    assert fused.adapter_file.read_bytes() == again.adapter_file.read_bytes()
    assert list(fused.series("loss")) == list(again.series("loss"))


def test_bf16_is_near_fp32_whether_fused_or_not(tmp_path):
    project = Project(tmp_path, adapter={"dropout": 0.1})
    exact = flatten(first_step(project)[1])
    for choices in (PLAIN, *CHOICES[:2]):
        rounded = flatten(first_step(project, "precision=bf16", *choices)[1])
        # Two correct bf16 runs differ by about 3%.
        assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.05


def test_a_new_adapter_depends_on_the_seed_and_not_on_the_plan(project):
    fresh = ("adapters={ lora { rank = 3 } }", "train.steps=1", "train.optimizer.lr=0")
    fused, plain, reseeded = (
        project.train(*fresh, *settings, name=f"plan-{number}").adapter
        for number, settings in enumerate([(), PLAIN, ("train.seed=1",)])
    )
    drawn = [name for name in fused if "lora_A" in name]
    assert np.array_equal(flatten(fused), flatten(plain))
    assert len({adapter[name].tobytes() for adapter in (fused, reseeded) for name in drawn}) == 2 * len(drawn)
    for name in drawn:  # PEFT draws A uniformly within 1 / sqrt(inputs)
        assert 0.9 < abs(fused[name]).max() * np.sqrt(fused[name].shape[1]) <= 1
        assert not fused[name.replace("lora_A", "lora_B")].any()


def test_masks_differ_between_steps_and_seeds_and_evaluation_has_none(tmp_path):
    still = ("train.steps=3", "train.optimizer.lr=0", "data.eval=rows.jsonl", "train.eval_every=1")
    without = Project(tmp_path / "without", make_rows(4)).train(*still)
    project = Project(tmp_path / "with", make_rows(4), adapter={"dropout": 0.5})
    runs = [project.train(*still, f"train.seed={seed}", name=f"seed-{seed}") for seed in (0, 1)]
    assert len({loss for run in (without, *runs) for loss in run.series("loss")}) == 1 + 3 + 3
    evaluated = [line["eval_loss"] for run in runs for line in run.evaluations]
    np.testing.assert_allclose(evaluated, [without.steps[0]["loss"]] * 8, rtol=1e-6)


def test_the_gradient_under_dropout_is_the_slope_of_the_loss(tmp_path):
    project = Project(tmp_path, adapter={"dropout": 0.5})
    _, gradient = first_step(project)

    def loss_at(direction, distance):
        moved = {name: start + distance * direction.get(name, 0) for name, start in project.start.items()}
        save_tensors(project.folder / "start/adapter_model.safetensors", moved)
        return first_step(project)[0]["loss"]

    for letter in "AB":
        direction = {name: values for name, values in gradient.items() if f"lora_{letter}" in name}
        norm = np.linalg.norm(flatten(direction))
        slope = (loss_at(direction, 1e-3 / norm) - loss_at(direction, -1e-3 / norm)) / 2e-3
        assert slope == pytest.approx(norm, rel=5e-3)  # the logged losses are fp32


def listed_ops(project, *settings, flags=()):
    project.compile(*settings)
    listing = qlc("dump", project.folder / "plan.bin", *flags).stdout
    return [word for line in listing.splitlines() if line.startswith(" ") for word in line.split()]


def test_a_fused_plan_stores_no_mask_and_updates_in_one_launch(tmp_path):
    project = Project(tmp_path, adapter={"dropout": 0.1})
    fused, plain = (listed_ops(project, *settings, flags=["--full"]) for settings in ((), PLAIN))
    assert fused.count("adamw") == 1 and "dropout" not in fused and "dropout_matmul" in fused
    assert "dropout" in plain and plain.count("matmul") > fused.count("matmul")


def test_a_dump_folds_repeated_layers(tmp_path):
    shallow, deep = (Project(tmp_path / str(layers), num_hidden_layers=layers) for layers in (8, 12))
    assert listed_ops(deep, flags=["--full"]).count("attention_backward") == 12
    assert len(listed_ops(deep)) == len(listed_ops(shallow))
