"""No pass depends on a family's shape. QLC_RANDOM_FAMILIES=200 tries that many; a failure shows its file."""

import os

import numpy as np
import pytest
from support.pairs import make_pairs
from support.programs import qlc
from support.random_families import (
    EMBEDDINGS,
    EXECUTIONS,
    FAMILY,
    PEFT,
    FamilyFile,
    RandomFamilyJob,
    assert_same_update,
    family_project,
    train,
)
from support.random_jobs import PLAIN
from support.tiny_model import Project, flatten, save_tensors, write_rows

COUNT = os.environ.get("QLC_RANDOM_FAMILIES")
SEEDS = range(int(COUNT or 4))


@pytest.fixture
def job(tmp_path, seed):
    job = RandomFamilyJob(tmp_path, seed)
    print(job.describe())
    return job


@pytest.mark.parametrize("seed", SEEDS)
def test_every_execution_gives_the_plain_update(job):
    plain = job.train(PLAIN)
    for settings in job.executions.values():
        assert_same_update(job.train(*settings), plain, job.start)


@pytest.mark.parametrize("seed", SEEDS[: max(2, len(SEEDS) // 5)])
def test_the_gradient_is_the_slope_of_the_loss(job, seed):
    """Along a random direction, which also shows a part that is missing.

    DoRA's gradient takes the weight's norm for a constant, so only its magnitudes move.
    """

    def loss_at(distance):
        for name, saved in job.stack.starts.items():
            job.stack.save(name, {key: saved[key] + distance * way[name, key] for key in saved})
        return job.train().series("loss")[0]

    gradient, random, way = job.train().gradient, np.random.default_rng(seed), {}
    for (name, key), values in gradient.items():
        moves = not job.stack.configs[name].get("use_dora") or key.endswith("magnitude_vector")
        way[name, key] = random.standard_normal(values.shape, np.float32) * moves
    terms = flatten(gradient) * flatten(way)
    step = 5e-4 / np.linalg.norm(terms)  # which moves an fp32 loss by a thousand roundings
    slope = (loss_at(step) - loss_at(-step)) / (2 * step)
    assert slope == pytest.approx(terms.sum(), abs=0.01 * np.linalg.norm(terms))


def by_hand(folder, layer, first=lambda family, x: x, layers=3):
    """A project of width 32 whose layers are `layer(family, x, index)`, and a start for all their linears."""
    family = FamilyFile(0)
    x = first(family, family.result(f"g:embed({family.table(EMBEDDINGS, 320, 32, 1)})", 32))
    hidden = family.layers(layers, x, lambda x, index: layer(family, x, index))
    family.line(f"return {family.norm(hidden, 'rmsnorm').lua}, {family.table('lm_head', 320, 32, 0.2)}")
    project = family_project(folder, family.text(), family.weights)
    start = {}
    for module, (outputs, inputs) in family.linears.items():
        start[f"{PEFT}{module}.lora_A.weight"] = family.normal(inputs**-0.5, 4, inputs)
        start[f"{PEFT}{module}.lora_B.weight"] = family.normal(0.05, outputs, 4)
    save_tensors(folder / "start/adapter_model.safetensors", start)
    return project, family, {("adapter", key): values for key, values in start.items()}


def assert_trains_as_the_plain_plan(project, start, *executions):
    plain = train(project, ["adapter"], FAMILY, PLAIN)
    assert all(values.any() for values in plain.gradient.values())
    for name in executions:
        assert_same_update(train(project, ["adapter"], FAMILY, *EXECUTIONS[name]), plain, start)


def gated_mlp(family, x):
    gate, up = family.linear(x, 64), family.linear(x, 64)
    return family.linear(family.mul(family.unary('g:activation("silu", {})', gate), up), 32)


def test_two_gated_mlps_on_one_input_train(tmp_path):
    def layer(family, x, _):
        normed = family.norm(x, "rmsnorm")
        return family.add(x, family.add(gated_mlp(family, normed), gated_mlp(family, normed)))

    project, _, start = by_hand(tmp_path, layer)
    assert_trains_as_the_plain_plan(project, start, "fused", "recomputed")


def test_later_layers_may_reuse_the_first_ones_keys(tmp_path):
    shared = []

    def layer(family, x, index):
        normed = family.norm(x, "rmsnorm")
        q = family.linear(normed, 32)
        if index == 0:
            shared.extend(family.linear(normed, 16).lua for _ in "kv")
        attended = family.result(f"g:attention({q.lua}, {', '.join(shared)}, {{ head_size = 8 }})", 32)
        return family.add(x, family.linear(attended, 32))

    project, _, start = by_hand(tmp_path, layer)
    assert_trains_as_the_plain_plan(project, start, "recomputed", "on the host", "in stages")


def test_train_tokens_trains_the_first_table(tmp_path):
    """The second table counts for nothing, so its rows would get no gradient."""

    def add_second_table(family, x):
        rows = family.result(f"g:embed({family.table('model.second', 320, 32, 1)})", 32)
        return family.add(x, family.unary("g:scale({}, 0)", rows))

    project, family, _ = by_hand(tmp_path, lambda family, x, _: gated_mlp(family, x), add_second_table, 1)
    result = train(project, ["adapter"], FAMILY, "adapters={ lora { train_tokens = { 200 } } }")
    key = ("adapter", f"{PEFT}{EMBEDDINGS}.token_adapter.trainable_tokens_delta")
    assert result.gradient[key].any() and not any("second" in name for _, name in result.adapter)
    np.testing.assert_allclose(
        result.adapter[key], family.weights[f"{EMBEDDINGS}.weight"][200:201], atol=3e-3
    )


@pytest.mark.parametrize("trained", ["train_tokens = { 5, 200 }", 'modules_to_save = { "lm_head" }'])
def test_an_untied_head_may_be_looked_up_too(tmp_path, trained):
    """An adapter's rows start as the table has them, so the first loss is that of the base."""
    family = FamilyFile(0)
    x = family.result(f"g:embed({family.table(EMBEDDINGS, 320, 32, 1)})", 32)
    family.line(f"local head = {family.table('lm_head', 320, 32, 0.2)}")
    x = family.add(x, family.result("g:embed(head)", 32))
    family.line(f"return {family.layers(1, x, lambda x, _: family.linear(x, 32)).lua}, head")
    project = family_project(tmp_path, family.text(), family.weights)
    base, ours = (train(project, [], FAMILY, f"adapters={{ lora {{ {keys} }} }}") for keys in ("", trained))
    assert ours.series("loss")[0] == pytest.approx(base.series("loss")[0], rel=1e-6)
    write_rows(tmp_path / "rows.jsonl", make_pairs(3))
    project.compile(FAMILY, "adapters={ lora {} }", "loss=reward_model{}")  # whose head is another


def test_32_adapters_of_one_scale_take_8_matmuls_a_layer(tmp_path):
    """For q, k and v together, o, gate and up together, and down: all the As, then W beside the Bs."""
    project = Project(tmp_path, num_hidden_layers=2)
    stack = ", ".join(f'lora {{ name = "a{index}", rank = 4, alpha = 8 }}' for index in range(32))
    project.compile(f"adapters={{ {stack} }}", "execution.recompute=none")
    listing = qlc("dump", "--full", tmp_path / "plan.bin").stdout
    first_layer = listing.split("\nblock forward")[1].split("  layer 0\n")[1].split("  layer 1\n")[0]
    assert first_layer.count("matmul ") + first_layer.count("matmul_gated ") == 8
