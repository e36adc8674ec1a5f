"""qlc eval and qlc generate on the GPU, against the CPU. QLC_TEST_ON_CPU=1 rehearses on the CPU."""

import os

import pytest
from support.draws import assert_draws_are_fair
from support.pairs import pair_project
from support.programs import HAS_GPU
from support.serving import START, answers, evaluate, generate, least_memory
from support.tiny_families import FAMILIES, MIXTURES, STATEFUL
from support.tiny_model import Project, make_rows

ON_CPU = os.environ.get("QLC_TEST_ON_CPU") == "1"
pytestmark = pytest.mark.skipif(not (HAS_GPU or ON_CPU), reason="needs a GPU and qlc-cuda.so")

HERE, CPU = (*START, "--device", "cpu" if ON_CPU else "gpu"), (*START, "--device", "cpu")
FP32, BF16 = ("--precision", "fp32"), ("--precision", "bf16")
ROWS = ("--split", "train", "--limit", 7, "--batch", 3, "--max-new-tokens", 24)
HELD_OUT = ["data.holdout=6"]


@pytest.fixture
def wide(tmp_path):
    """Its heads and rank are those that the tensor-core kernels serve."""
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 5, "dtype": "bfloat16"}
    return Project(tmp_path, make_rows(14, shortest=30, longest=450), {"rank": 16, "alpha": 32}, **sizes)


def agreement(ours, theirs):
    """How many tokens the answers share before they part."""
    return sum(len(os.path.commonprefix([a, b])) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("capped", [False, True])
def test_fp32_gives_the_cpus_tokens(wide, capped):
    cap = least_memory(wide, "generate", "recipe.lua", *HERE, *FP32, *ROWS) if capped else ()
    assert generate(wide, *HERE, *FP32, *ROWS, *cap) == generate(wide, *CPU, *ROWS)


@pytest.mark.parametrize("capped", [False, True])
def test_fp32_gives_the_cpus_loss(wide, capped):
    cap = least_memory(wide, "eval", "recipe.lua", *HERE, *FP32, "--set", *HELD_OUT) if capped else ()
    ours, expected = (evaluate(wide, *flags, settings=HELD_OUT) for flags in ((*HERE, *FP32, *cap), CPU))
    assert ours["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("family", ["gemma2", "phi3"])
def test_caps_windows_and_long_rope_give_the_cpus_draws(tmp_path, family):
    project, flags = Project(tmp_path, family=family), (*ROWS, "--temperature", 0.5, "--top-k", 4)
    assert generate(project, *HERE, *FP32, *flags) == generate(project, *CPU, *flags)


@pytest.mark.parametrize("family", STATEFUL)
def test_prompts_in_pieces_and_slots_used_again_give_the_cpus_tokens(tmp_path, family):
    """Two of these prompts do not fit one pass."""
    rows = [
        {"input_ids": row["input_ids"], "labels": [-100] * 1099 + row["input_ids"][-1:]}
        for row in make_rows(4, 1100, 1100)
    ]
    project = Project(tmp_path, rows, family=family, max_position_embeddings=2048)
    flags = ("--split", "train", "--batch", 2, "--max-new-tokens", 8)
    exact = answers(generate(project, *CPU, *flags))
    assert answers(generate(project, *HERE, *FP32, *flags)) == exact
    assert agreement(answers(generate(project, *HERE, *BF16, *flags)), exact) > sum(map(len, exact)) / 4


def test_bf16_stays_close_and_repeats(wide):
    """Rounding may tip a close choice, after which two answers part for good, so their starts compare."""
    ours, exact = (answers(generate(wide, *flags, *ROWS)) for flags in ((*HERE, *BF16), CPU))
    agreed = agreement(ours, exact)
    print(f"\nbf16 follows fp32 for {agreed} of {sum(map(len, exact))} tokens")
    assert agreed > sum(map(len, exact)) / 4
    assert answers(generate(wide, *HERE, *BF16, *ROWS)) == ours
    short, full = (evaluate(wide, *flags, settings=HELD_OUT) for flags in ((*HERE, *BF16), CPU))
    assert short["eval_loss"] == pytest.approx(full["eval_loss"], rel=5e-3)


def test_dpo_finds_its_reference(tmp_path):
    project = pair_project(tmp_path)
    logged = project.train("loss=dpo {}", "train.optimizer.lr=0.05", *HELD_OUT).evaluations[-1]
    line = evaluate(project, *HERE[2:], *FP32, subject="plan.bin")
    assert line["eval_rewards/chosen"] == pytest.approx(logged["eval_rewards/chosen"], abs=1e-4)
    assert abs(logged["eval_rewards/chosen"]) > 1e-2


@pytest.mark.parametrize("family", [*FAMILIES, *MIXTURES])
def test_every_family_gives_the_cpus_tokens(tmp_path, family):
    """tests/oracle compares the CPU's with transformers'."""
    project = Project(tmp_path, family=family)
    assert generate(project, *HERE, *FP32, *ROWS) == generate(project, *CPU, *ROWS)


def test_bf16_draws_follow_the_models_distribution(tmp_path):
    assert_draws_are_fair(tmp_path, *HERE[2:], *BF16)
