"""Distillation on the CPU, against TRL's GKDTrainer and on real weights. `pytest -s` shows the figures."""

import json

import pytest
import torch
from support import reference
from support.distilling import JOB, taught_project
from support.pairs import assert_metrics_match
from support.programs import DEMO_MODEL, ROOT, qlc, set_flags
from support.reference import Training, show_and_assert_match
from support.tiny_families import FAMILIES, MIXTURES
from support.tiny_model import Result, first_step, make_rows, write_rows
from support.tiny_tokenizer import write_tokenizer
from support.trainers import EVAL_EVERY, TrainerRun
from torch.nn.utils.rnn import pad_sequence
from trl.experimental.gkd import GKDConfig, GKDTrainer

WIDER = {"hidden_size": 96, "num_hidden_layers": 2}


def collate(rows):
    def padded(columns, filler):
        return pad_sequence([torch.tensor(each) for each in columns], batch_first=True, padding_value=filler)

    ids, labels = ([row[key] for row in rows] for key in ("input_ids", "labels"))
    mask = [[1] * len(each) for each in ids]
    return {"input_ids": padded(ids, 0), "labels": padded(labels, -100), "attention_mask": padded(mask, 0)}


# Gemma caps its logits, Granite scales them, and Phi's head has a bias.
@pytest.mark.parametrize(
    ("beta", "student", "teacher"),
    [(0, "llama", "gemma2"), (0.5, "llama", "llama"), (1, "gemma2", "granite"), (0.1, "granite", "phi")],
)
def test_training_matches(tmp_path, beta, student, teacher):
    model = WIDER | {"family": teacher} | ({"partial_rotary_factor": 0.5} if teacher == "phi" else {})
    project, _ = taught_project(tmp_path, make_rows(22), model, family=student)
    held_out = make_rows(7, seed=5)
    write_rows(tmp_path / "eval.jsonl", held_out)
    settings = ("data.eval=eval.jsonl", f"train.eval_every={EVAL_EVERY}", *Training().settings())
    ours = project.train(*JOB[:2], f"loss.beta={beta}", *settings)

    def trainer(**arguments):
        return GKDTrainer(
            teacher_model=reference.load_base(tmp_path / "teacher"), data_collator=collate, **arguments
        )

    base = reference.load_base(tmp_path / "model")
    theirs = TrainerRun(project, base, trainer, GKDConfig, project.rows, held_out, beta=beta, lmbda=0)
    show_and_assert_match(f"beta {beta}, {teacher} to {student}", ours, theirs, project.start)
    assert_metrics_match(ours.evaluations[1:], theirs.evaluations, ["eval_loss"])


@pytest.mark.parametrize("family", FAMILIES | MIXTURES)
def test_every_family_teaches(tmp_path, family):
    project, _ = taught_project(tmp_path, make_rows(4, longest=30), {"family": family}, num_hidden_layers=1)
    for name in ("model", "teacher"):  # Qwen's tokenizers would add it on one side alone
        write_tokenizer(tmp_path / name, extra_tokens=["<|endoftext|>"])
    line, _ = first_step(project, *JOB[:2], "loss.beta=0")
    student = reference.load_adapter(reference.load_base(tmp_path / "model"), tmp_path / "start")
    batch = collate(project.rows)
    with torch.no_grad():
        models = (student, reference.load_base(tmp_path / "teacher"))
        logits = [model(input_ids=batch["input_ids"], use_cache=False).logits[:, :-1] for model in models]
    expected = GKDTrainer.generalized_jsd_loss(*logits, batch["labels"][:, 1:], beta=0)
    assert line["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_the_base_model_learns_from_a_fine_tuned_one(tmp_path):
    """The teacher is the demo model after a short run on the demo's rows, merged."""
    shared = (
        f"model={DEMO_MODEL}",
        "hardware=cpu",
        "train.steps=8",
        "train.global_batch=2",
        "data.holdout=4",
    )

    def train(recipe, name, *settings):
        flags = set_flags((*shared, "train.eval_every=8", *settings))
        qlc("train", ROOT / "recipes" / recipe, "--output", tmp_path / name, *flags)
        return Result(tmp_path / name)

    train("demo.lua", "tuned")
    export = ("--format", "merged", "--output", tmp_path / "tuned")
    qlc("export", tmp_path / "tuned/plan.bin", tmp_path / "teacher", *export)
    distilled = train(
        "demo.lua",
        "distilled",
        f"loss=distill {{ teacher = {json.dumps(str(tmp_path / 'teacher'))} }}",
        "loss.teacher_quant=none",
    )
    before, after = (distilled.evaluations[index]["eval_loss"] for index in (0, -1))
    print(f"\nheld-out divergence: {before:.4f} before, {after:.4f} after")
    assert after < 0.6 * before
