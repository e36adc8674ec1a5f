"""Classifiers and reward models: their rows, layouts, saved heads, and the commands that use them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.layouts import assert_same_training, layout_settings
from support.programs import assert_one_message, qlc, set_flags
from support.scores import CLASSIFY, HEAD, NAMES, REGRESS, REWARD, head_project, make_classes, make_margins
from support.serving import evaluate, export, generate
from support.tiny_model import Project, Result, write_rows

JOB = ("data.holdout=3", "train.global_batch=6", "train.steps=4")
FRUGAL = [f"execution.{pin}" for pin in ("recompute=all", "mlp_rows=16", "micro_batch_tokens=70")]


def trained(factory, name):
    """An epoch has 13 rows, so it ends with a step of one."""
    project, loss, metrics = head_project(factory.mktemp(name), name)
    return project, (loss, *JOB), project.train(loss, *JOB), metrics


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return trained(tmp_path_factory, "classify")


@pytest.fixture(scope="module")
def reward(tmp_path_factory):
    return trained(tmp_path_factory, "reward")


@pytest.fixture
def plain(tmp_path):
    """Its starting adapter has no head."""
    return Project(tmp_path, make_classes(6))


def examples(project, rows, *settings):
    write_rows(project.folder / "rows.jsonl", rows)
    lines = qlc("data", "recipe.lua", "--json", *set_flags(settings), cwd=project.folder).stdout
    return [json.loads(line) for line in lines.splitlines()]


@pytest.mark.parametrize(
    ("name", "layout"), [("classifier", {"data": 2, "pipeline": 2}), ("reward", {"shard": 2, "pipeline": 2})]
)
def test_a_layout_changes_only_rounding(request, name, layout):
    project, job, alone, metrics = request.getfixturevalue(name)
    ours = project.train(*job, *layout_settings(layout), *FRUGAL, name="spread")
    assert_same_training(ours, alone, project.start, metrics)
    assert np.linalg.norm(alone.adapter[HEAD] - project.start[HEAD]) > 0


def test_a_new_head_resumes_bit_for_bit_in_fp16(plain):
    job = (CLASSIFY, "precision=fp16", "train.steps=6")
    whole = plain.train(*job, name="whole")
    plain.compile(*job)
    plain.run("--stop-after", 4, status=75)
    plain.run()
    assert Result(plain.folder / "out/plan").adapter_file.read_bytes() == whole.adapter_file.read_bytes()
    assert whole.steps[-1]["skipped_steps"] < 4 and whole.adapter[HEAD].std() == pytest.approx(0.02, rel=0.25)
    config = json.loads((whole.folder / "adapter/adapter_config.json").read_text())
    assert (config["task_type"], config["modules_to_save"]) == ("SEQ_CLS", ["classifier", "score"])


def test_a_classifier_can_stand_on_the_result_of_sft(plain):
    """That run loaded lm_head, and this one does not."""
    first = '{ model = "./model", data = dataset { "rows.jsonl", ignore = "label" }, hardware = cpu {} }'
    (plain.folder / "sft.lua").write_text(f"return recipe {first}")
    qlc("compile", "sft.lua", "-o", "sft.bin", cwd=plain.folder)
    plain.run(name="sft")
    stack = 'adapters={ lora { name = "old", from = result "sft.lua", trainable = false }, lora {} }'
    result = plain.train(CLASSIFY, stack)
    assert np.array_equal(Result(result.folder, "stack").adapter[HEAD], result.adapter[HEAD])


def test_labels_from_generate_give_the_metrics_of_eval(classifier):
    project, _, result, _ = classifier
    metrics, lines = (
        evaluate(project, subject="plan.bin"),
        generate(project, "--split", "eval", subject="plan.bin"),
    )
    loss = -np.mean([np.log(line["probabilities"][line["reference"]]) for line in lines])
    assert metrics["eval_loss"] == pytest.approx(loss, rel=1e-5) == result.evaluations[-1]["eval_loss"]
    accuracy = np.mean([line["label"] == line["reference"] for line in lines])
    assert metrics["eval_accuracy"] == pytest.approx(accuracy)
    text = lines[0]["text"].removeprefix("<s>")
    assert generate(project, "-p", text, subject="plan.bin")[0]["scores"] == pytest.approx(
        lines[0]["scores"], abs=1e-5
    )
    assert qlc("generate", "plan.bin", "-p", text, cwd=project.folder).stdout == lines[0]["label"] + "\n"


def test_a_reward_model_scores_pairs_and_answers(reward):
    project, _, result, _ = reward
    lines = generate(project, "--split", "eval", subject="plan.bin")
    margin = np.mean([line["chosen_score"] - line["rejected_score"] for line in lines])
    assert margin == pytest.approx(result.evaluations[-1]["eval_margin"], abs=1e-5)
    prompt, answer = lines[0]["prompt"].removeprefix("<s>"), lines[0]["chosen"].removesuffix("</s>")
    score = qlc("generate", "plan.bin", "-p", prompt, "--answer", answer, cwd=project.folder).stdout
    assert float(score) == pytest.approx(lines[0]["chosen_score"], abs=1e-5)


def test_the_merged_model_has_the_head_in_place_of_lm_head(classifier):
    project, job, result, _ = classifier
    folder = export(project, "merged", "--dtype", "fp32", subject="plan.bin")
    tensors, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    assert "lm_head.weight" not in tensors and np.array_equal(tensors["score.weight"], result.adapter[HEAD])
    assert config["architectures"] == ["LlamaForSequenceClassification"]
    assert list(config["id2label"].values()) == NAMES
    again = evaluate(project, "--base", "--model", "merged", settings=(*job, "quant=none"))
    assert again["eval_loss"] == pytest.approx(result.evaluations[-1]["eval_loss"], rel=1e-4)


def test_a_trained_head_keeps_the_order_of_its_labels(classifier):
    project = classifier[0]
    export(project, "ordered", subject="plan.bin")
    swapped = 'loss=classify { labels = { "hot", "mild", "cold" } }'
    (project.folder / "first.lua").write_text(f'return (include "recipe.lua"):with {{ {CLASSIFY} }}')
    for start in (
        ['adapters={ lora { from = result "first.lua" } }'],
        ['adapters={ lora { from = "out/plan/checkpoints/step-4/adapter" } }'],
        ['adapters={ lora { from = "out/plan/adapter" } }'],
        ["adapters={ lora {} }", "model.source=./ordered"],
    ):
        assert_one_message(project.compile(swapped, *start, name="no", status=1), '["cold","mild","hot"]')
    assert_one_message(
        project.compile("model.source=./ordered", name="no", status=1), "model has a score head"
    )
    assert CLASSIFY[5:] in qlc("init", "ordered", "rows.jsonl", "-o", "on.lua", cwd=project.folder).stdout


def test_what_a_head_cannot_do_is_refused(classifier):
    project = classifier[0]
    for command, cause in (
        (("eval", "plan.bin", "--base"), "needs a trained score head"),
        (("export", "plan.bin", "head.gguf"), "no GGUF"),
        (("explain", "recipe.lua"), "needs the loss classify or reward_model"),
        (("explain", "recipe.lua", "--set", REGRESS), "scores for 3 labels"),
        (("explain", "recipe.lua", "--set", 'loss=classify { labels = { "a", "a" } }'), "listed twice"),
    ):
        assert_one_message(qlc(*command, cwd=project.folder, status=1), cause)


@pytest.mark.parametrize(
    ("labels", "cells", "expected"),
    [
        ('{ "no", "yes" }', ["yes", 0, "1", True], ["yes", "no", "yes", "yes"]),
        ("{ 1, 2, 5 }", [1, 5.0, "2"], ["1", "5", "2"]),
        ("2", ["False", 1], ["LABEL_0", "LABEL_1"]),
        ("1", [0.5, "-2", 0], [0.5, -2, 0]),
    ],
)
def test_a_label_is_a_name_an_index_or_a_number(plain, labels, cells, expected):
    rows = [{"text": "a", "label": cell} for cell in cells]
    assert [
        line["label"] for line in examples(plain, rows, f"loss=classify {{ labels = {labels} }}")
    ] == expected


def test_a_wrong_label_is_refused_with_its_row(plain):
    for loss, label, cause in ((CLASSIFY, 3, '("cold", "mild", "hot")'), (REGRESS, "hot", "a number")):
        write_rows(plain.folder / "rows.jsonl", [{"text": "a", "label": 0}, {"text": "b", "label": label}])
        assert_one_message(plain.compile(loss, status=1), "rows.jsonl:2", cause)
    write_rows(plain.folder / "rows.jsonl", [{"sentence": "a b", "label": 0}])
    assert_one_message(plain.compile(CLASSIFY, status=1), 'columns = { text = "sentence" }')


def test_the_scored_token_is_the_last_that_is_kept_and_is_not_padding(plain):
    rows = [{"text": text, "label": 0} for text in ("XY", "XY<pad>", "XY<pad>Z", "XYZW")]
    ids = [line["input_ids"] for line in examples(plain, rows, CLASSIFY, "data.max_length=4")]
    assert ids[0] == ids[1] == ids[2] == ids[3][:3] and len(ids[3]) == 4
    pairs = [{"prompt": "Q", "chosen": chosen, "rejected": "B"} for chosen in ("A", "AAAA")]
    assert len(examples(plain, pairs, REWARD, "data.max_length=5")) == 1


@pytest.mark.parametrize(
    ("rows", "loss"),
    [
        (make_classes(12), 'classify { labels = { "cold", "hot", "mild" } }'),
        ([{"sentence": "a" * i, "Label": i // 3} for i in range(1, 7)], "classify { labels = 3 }"),
        ([{"text": "a" * i, "label": i / 4} for i in range(1, 5)], "classify { labels = 1 }"),
        (make_margins(4), "reward_model {},"),
    ],
)
def test_init_recognises_the_rows(plain, rows, loss):
    write_rows(plain.folder / "rows.jsonl", rows)
    qlc("init", "model", "rows.jsonl", "-o", "new.lua", cwd=plain.folder)
    assert f"loss     = {loss}" in (plain.folder / "new.lua").read_text()


@pytest.mark.parametrize(
    "names", [("Premise", "Hypothesis"), ("sentence1", "sentence2"), ("text", "text_pair")]
)
def test_init_joins_two_texts_that_share_a_label(plain, names):
    write_rows(plain.folder / "rows.jsonl", [{names[0]: "X", names[1]: "YZ"[n], "label": n} for n in (0, 1)])
    qlc("init", "model", "rows.jsonl", "-o", "new.lua", cwd=plain.folder)
    shown = qlc("data", "new.lua", cwd=plain.folder).stdout
    assert 'label "LABEL_1"\n<s>X\n\nZ' in shown


def test_only_a_lora_on_the_head_is_pointed_to_modules_to_save(tmp_path):
    project = Project(tmp_path, make_classes(8))
    for setting, is_pointed in (("targets", True), ("modules_to_save", False)):
        job = ("loss=classify { labels = 3 }", f'adapters={{ lora {{ {setting} = {{ "lm_head" }} }} }}')
        result = project.compile(*job, status=1)
        assert_one_message(result, "'lm_head' matches no module")
        assert ("train it with modules_to_save" in result.stderr) == is_pointed
