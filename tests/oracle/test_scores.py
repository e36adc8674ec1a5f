"""Reward models against TRL, and classifiers against transformers with PEFT. `-s` shows distances."""

import json
import re

import numpy as np
import pytest
import torch
from support.examples import assistant, user
from support.layouts import LAYOUTS, assert_same_training, layout_settings
from support.pairs import assert_metrics_match
from support.reference import UNQUANTIZED, Training, show_and_assert_match
from support.scores import CLASSIFY, HEADS, NAMES, head_project, make_classes, make_margins, scoring_project
from support.serving import export, generate
from support.tiny_families import FAMILIES, MIXTURES
from support.tiny_model import Project, write_rows
from support.tiny_tokenizer import write_tokenizer
from support.trainers import EVAL_EVERY, TrainerRun
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSES
from trl import RewardConfig, RewardTrainer

TRAINING = Training(quant=UNQUANTIZED)
CLASSIFIERS = [name for name, config in (FAMILIES | MIXTURES).items() if config["model_type"] in CLASSES]
EVALUATED = ("data.eval=held_out.jsonl", f"train.eval_every={EVAL_EVERY}")


def run_theirs(project, labels, *arguments, **settings):
    folder = project.folder / "model"
    pad = AutoTokenizer.from_pretrained(folder).pad_token_id
    base = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=labels, pad_token_id=pad)
    return TrainerRun(project, base, *arguments, **settings)


def as_messages(row):
    return {key: [user(row["prompt"]), assistant(row[key].strip())] for key in ("chosen", "rejected")}


def with_empty_answers(row):
    return row | {"rejected": "" if row["margin"] > 0.5 else row["rejected"]}


def without_prompts(row):
    return {key: row[key][row["margin"] > 0.5 :] for key in ("chosen", "rejected")}


# Each has the form of the rows, the tokenizer's settings, `center` and max_length.
REWARDS = {
    "margins": (dict, {}, 0, 1024),
    "messages, centered": (as_messages, {}, 0.05, 1024),
    "EOS as the pad token, long pairs dropped": (with_empty_answers, {"pad_token": None}, 0, 28),
    "no first token in common": (without_prompts, {"add_bos": False}, 0, 1024),
}


@pytest.mark.parametrize("name", REWARDS)
def test_a_reward_model_matches_trl(tmp_path, name):
    form, tokenizer, center, max_length = REWARDS[name]
    rows, held_out = ([form(row) for row in make_margins(count, seed)] for count, seed in ((22, 0), (7, 1)))
    # The adapter has dropout, which both sides must switch off.
    project = scoring_project(tmp_path, rows, 1, adapter={"dropout": 0.2})
    write_tokenizer(tmp_path / "model", **tokenizer)
    write_rows(tmp_path / "held_out.jsonl", held_out)
    loss = f"loss=reward_model {{ center = {center} }}"
    ours = project.train(loss, f"data.max_length={max_length}", *TRAINING.settings(), *EVALUATED)
    settings = {"center_rewards_coefficient": center or None, "max_length": max_length}
    theirs = run_theirs(project, 1, RewardTrainer, RewardConfig, rows, held_out, **settings)

    show_and_assert_match(name, ours, theirs, project.start)
    metrics = ("loss", *HEADS["reward"][3])
    assert_metrics_match(ours.steps, theirs.steps, metrics)
    assert_metrics_match(ours.evaluations[1:], theirs.evaluations, [f"eval_{key}" for key in metrics])


def encoded(tokenizer, row):
    if "text" in row:
        return {"input_ids": tokenizer(row["text"]).input_ids, "label": NAMES.index(row["label"])}
    return {"input_ids": tokenizer.apply_chat_template(row["messages"])["input_ids"], "label": row["label"]}


@pytest.mark.parametrize("name", ["classify", "regress"])
def test_a_classifier_matches_transformers(tmp_path, name):
    loss, make, labels, _ = HEADS[name]
    project, held_out = scoring_project(tmp_path, make(22), labels), make(7, seed=1)
    write_rows(tmp_path / "held_out.jsonl", held_out)
    ours = project.train(loss, *TRAINING.settings(), *EVALUATED)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    splits = ([encoded(tokenizer, row) for row in rows] for rows in (project.rows, held_out))
    theirs = run_theirs(project, labels, Trainer, TrainingArguments, *splits, label_names=["labels"])
    show_and_assert_match(name, ours, theirs, project.start)
    assert_metrics_match(ours.evaluations[1:], theirs.evaluations, ["eval_loss"])


def scores_of(model, tokenizer, rows):
    """In one padded batch."""
    if model.config.model_type == "gemma2":  # the default attention leaves out the cap on scores
        model.set_attn_implementation("eager")
    batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    with torch.no_grad():
        return model.eval()(input_ids=batch.input_ids, attention_mask=batch.attention_mask).logits.numpy()


@pytest.mark.parametrize("family", CLASSIFIERS)
def test_a_saved_classifier_gives_the_same_scores_in_transformers(tmp_path, monkeypatch, family):
    """Through the code in the adapter's card, and merged. The tokenizer has no pad token of its own."""
    rows = [row | {"text": row["text"][:12]} for row in make_classes(6)]  # short of where RoPE may change
    project = Project(tmp_path, rows, family=family)
    write_tokenizer(tmp_path / "model", pad_token=None)
    result = project.train(CLASSIFY, "quant=none", "train.steps=4")
    ours = [line["scores"] for line in generate(project, "--split", "train", subject="plan.bin")]
    merged = export(project, "merged", "--dtype", "fp32", subject="plan.bin")
    tokenizer = AutoTokenizer.from_pretrained(merged)
    model, loading = AutoModelForSequenceClassification.from_pretrained(merged, output_loading_info=True)
    missing = [key for key in loading["missing_keys"] if not re.search("vision|visual|multi_modal", key)]
    assert not missing and not loading["unexpected_keys"]  # no tiny model has the weights for images
    stated = json.loads((merged / "config.json").read_text()).get("architectures", [type(model).__name__])
    assert stated == [type(model).__name__] and list(model.config.id2label.values()) == NAMES
    np.testing.assert_allclose(scores_of(model, tokenizer, rows), ours, atol=1e-5)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "adapter").symlink_to(result.folder / "adapter")
    names = {}
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "adapter/README.md").read_text(), re.S)[1], names)
    np.testing.assert_allclose(scores_of(names["model"], tokenizer, rows), ours, atol=1e-5)


FRUGAL = ("recompute=all", "head_rows=7", "mlp_rows=16", "stream_weights=true", "offload=true")
WAYS = [layout_settings(layout) for layout in LAYOUTS.values()]
WAYS += [["execution.fuse=false"], [f"execution.{pin}" for pin in FRUGAL]]


@pytest.mark.parametrize("name", HEADS)
def test_every_layout_learns_the_same(tmp_path, name):
    project, loss, metrics = head_project(tmp_path, name)
    job = (loss, "data.holdout=3", "train.global_batch=6", "train.steps=20")
    alone = project.train(*job)
    for number, way in enumerate(WAYS):
        ours = project.train(*job, *way, "execution.micro_batch_tokens=90", name=f"way{number}")
        assert_same_training(ours, alone, project.start, metrics)
