"""GRPO's loss against float64 numpy, and its runs. test_rewards.py has the rewards, and tests/oracle TRL."""

import json

import numpy as np
import pytest
from support.examples import DataProject, assistant, user
from support.grpo import GAP, GROUP, MAX_NEW_TOKENS, grpo_project, letters, read_samples, size
from support.kills import check_kills
from support.programs import assert_one_message, qlc
from support.reference_llama import ReferenceLlama
from support.tiny_model import Result, assert_runs_match, make_weights, read_checkpoint, write_rows

JOB = ("quant=none", "loss.beta=0.5", "loss.temperature=0.8", "data.holdout=2", "train.save_every=1")
PROMPTS = {"recipe": 'loss = grpo { rewards = { reward "r" }, max_new_tokens = 4 }'}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return grpo_project(tmp_path_factory.mktemp("grpo"))


@pytest.fixture(scope="module")
def trained(project):
    return project.train(*JOB, "train.keep=3", "train.eval_every=1", "train.best=eval_reward")


def expected_loss(project, samples, adapter, variant, temperature=0.8, beta=0.5):
    """And the mean divergence. It leaves out answers that are masked."""
    model = ReferenceLlama(project.config, make_weights(project.config), 2)

    def logprobs(sample, tensors):
        prompt, answer = sample["prompt_ids"], sample["answer_ids"]
        logits = model.logits(prompt + answer, tensors)[len(prompt) - 1 : -1] / temperature
        return logits[range(len(answer)), answer] - np.log(np.exp(logits).sum(-1))

    kept = [each for each in samples if variant != "grpo" or each["answer_ids"][-1] in project.stops]
    shortfalls = [logprobs(each, project.start) - logprobs(each, adapter) for each in kept]
    kls = [np.exp(shortfall) - shortfall - 1 for shortfall in shortfalls]
    terms = [beta * kl - each["advantage"] for kl, each in zip(kls, kept, strict=True)]
    loss = {
        "dapo": np.concatenate(terms).mean(),
        "grpo": sum(each.mean() for each in terms) / len(samples),
        "dr_grpo": np.concatenate(terms).sum() / len(samples) / MAX_NEW_TOKENS,
    }
    return loss[variant], np.concatenate(kls).mean()


@pytest.mark.parametrize(("variant", "scale"), [("dapo", "group"), ("grpo", "batch"), ("dr_grpo", "none")])
def test_a_step_has_the_advantages_and_the_loss_of_its_variant(project, trained, variant, scale):
    changes = (f"loss.variant={variant}", f"loss.scale={scale}", f"loss.mask_truncated={variant == 'grpo'}")
    changes = (*map(str.lower, changes), "train.steps=2")
    run = trained if variant == "dapo" else project.train(*JOB, *changes, name=variant)
    samples, line = [each for each in read_samples(run.folder) if each["step"] == 2], run.steps[1]
    texts = [each["answer"] for each in samples]
    digits = {project.ids[str(number)]: row for number, row in enumerate(project.rows)}
    worth = [digits[each["prompt_ids"][1]]["worth"] for each in samples]
    assert [each["rewards"]["size"] for each in samples] == size(texts)
    assert [each["rewards"]["letters"] for each in samples] == letters(texts, worth)
    totals = np.array(
        [each["rewards"]["letters"] - 0.25 * (each["rewards"]["size"] or 0) for each in samples]
    )
    groups = totals.reshape(-1, GROUP)
    divisor = {"group": groups.std(1, ddof=1, keepdims=True) + 1e-4, "batch": totals.std(ddof=1) + 1e-4}
    advantages = (groups - groups.mean(1, keepdims=True)) / divisor.get(scale, 1)
    np.testing.assert_allclose([each["advantage"] for each in samples], advantages.ravel(), atol=1e-9)

    loss, kl = expected_loss(project, samples, read_checkpoint(run.folder, 1)[0], variant)
    assert kl > 1e-4 and (line["loss"], line["kl"]) == pytest.approx((loss, kl), rel=1e-4, abs=1e-6)
    assert run.steps[0]["kl"] == 0 and line[GAP] < 1e-4
    cut_off = [each["answer_ids"][-1] not in project.stops for each in samples]
    assert 0 < line["completions/clipped_ratio"] == pytest.approx(np.mean(cut_off)) and not all(cut_off)
    assert (line["reward"], line["reward_std"]) == pytest.approx((totals.mean(), totals.std(ddof=1)))
    assert line["tokens"] == sum(len(each["prompt_ids"] + each["answer_ids"]) for each in samples)


def test_the_held_out_reward_chooses_the_result(trained):
    held_out = read_samples(trained.folder, "eval_samples.jsonl")
    assert [each["step"] for each in held_out] == [step for step in range(4) for _ in range(2 * GROUP)]
    best = max(trained.evaluations[1:], key=lambda line: line["eval_reward"])
    stamp = json.loads((trained.folder / "run.json").read_text())
    assert stamp["best"] == {"step": best["step"], "value": best["eval_reward"]}


def test_ranks_and_micro_batches_smaller_than_a_group_change_only_rounding(project, trained):
    split = ("hardware=cpu { count = 2 }", "execution.micro_batch_tokens=52")
    other = project.train(*JOB, "train.eval_every=1", "train.best=eval_reward", *split, name="split")
    assert read_samples(other.folder) == read_samples(trained.folder)
    assert_runs_match(other, trained, project.start)


def test_an_extended_run_is_the_longer_one(project):
    job = (*JOB, "data.holdout=0", "train.schedule=constant")
    whole = project.train(*job, name="whole")
    project.train(*job, "train.steps=1", name="extended")
    project.compile(*job, name="extended")
    project.run("--extend", name="extended")
    extended = Result(project.folder / "out/extended")
    assert extended.adapter_file.read_bytes() == whole.adapter_file.read_bytes()
    assert read_samples(extended.folder) == read_samples(whole.folder)
    project.compile(*job, "train.steps=1", "train.seed=1", name="extended")
    project.run("--restart", name="extended")
    assert {each["step"] for each in read_samples(extended.folder)} == {1}


def test_killed_runs_end_as_one_that_was_left_alone(tmp_path):
    check_kills(
        grpo_project(tmp_path, num_hidden_layers=1), 2, "train.steps=8", "loss.beta=0.1", "data.holdout=1"
    )


def test_the_report_shows_answers_as_text(project, trained, tmp_path):
    for name in ("metrics.jsonl", "samples.jsonl"):
        (tmp_path / name).write_bytes((trained.folder / name).read_bytes())
    hostile = {**read_samples(trained.folder)[-1], "example": 99, "answer": "<script>\x1b[2J%s"}
    with (tmp_path / "samples.jsonl").open("a") as file:
        file.write(json.dumps(hostile, separators=(",", ":")) + '\n{"step":3,"exam')
    qlc("report", tmp_path, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "step 1, example 0" in page and "&lt;script&gt;\ufffd[2J%s" in page and "<script" not in page


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.overlong=truncate"], "would cut off the end of a prompt"),
        (["loss.max_new_tokens=100000"], "and its answer up to 100000, but the model has only"),
        (["hardware=cpu { count = 2 }", "parallel.pipeline=2"], "pipeline 2 cannot be"),
        (["hardware=cpu { count = 2 }", "parallel.context=2"], "context 2 cannot be"),
        (["data.max_length=99", "loss.group=1000", "loss.max_new_tokens=1000000"], "past the limit of"),
        (["data.holdout=2", "train.best=eval_rewards/size/men"], "eval_rewards/size/mean"),
    ],
)
def test_what_cannot_be_sampled_is_refused(project, settings, message):
    assert_one_message(project.compile(*settings, name="refused", status=1), message)


@pytest.mark.parametrize("column", ["prompt_ids", "input_ids"])
def test_a_bad_id_is_reported_in_its_own_column(tmp_path, column):
    project = grpo_project(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [{column: [5, 10**6]}])
    assert_one_message(project.compile(status=1), "rows.jsonl:1", f"item 2 of {column}")


def test_generate_answers_the_held_out_prompts_and_eval_points_to_the_metrics(project, trained):
    lines = qlc("generate", "plan.bin", "--split", "eval", "--max-new-tokens", 1, cwd=project.folder).stdout
    prompts = [
        each["prompt_ids"] for each in read_samples(trained.folder, "eval_samples.jsonl")[: 2 * GROUP : GROUP]
    ]
    assert [json.loads(line)["prompt_ids"] for line in lines.splitlines()] == prompts
    assert_one_message(qlc("eval", "plan.bin", cwd=project.folder, status=1), "samples", "metrics.jsonl")


def test_every_shape_of_row_gives_its_prompt(tmp_path):
    data = DataProject(tmp_path).with_tokenizer()
    rows = [
        {"prompt": [user("Q")], "answer": "4", "context": "for the rewards"},
        {"messages": [user("Q"), assistant("A")]},
        {"instruction": "Q", "output": "A"},
        {"prompt": "Q"},
        {"prompt_ids": [5, 6]},
        {"prompt": ""},
    ]
    examples = data.examples(rows, data="shuffle = false", **PROMPTS)
    chat, *others, plain, ids = (example["input_ids"] for example in examples)
    assert data.decode(chat).endswith("Q<|im_end|>\n<|im_start|>assistant\n") and others == [chat, chat]
    assert data.decode(plain[1:]) == "Q" and ids == [5, 6]
    assert {label for example in examples for label in example["labels"]} == {-100}
    data.refuses([{"question": "Why?"}], 'columns = { prompt = "question" }', **PROMPTS)


def test_a_row_s_template_variables_come_before_the_loss_s(tmp_path):
    data = DataProject(tmp_path).with_tokenizer(
        chat_template="{{ messages[0].content }}{{ think }}{{ tone }}"
    )
    rows = [{"prompt": [user("Q")]}, {"prompt": [user("Q")], "chat_template_kwargs": {"tone": "y"}}]
    loss = 'loss = grpo { rewards = { reward "r" }, chat_template_kwargs = { think = false, tone = "x" } }'
    examples = data.examples(rows, data="shuffle = false", recipe=loss)
    assert [data.decode(example["input_ids"]) for example in examples] == ["QFalsex", "QFalsey"]


def test_init_writes_grpo_for_rows_without_answers(project):
    qlc("init", "model", "rows.jsonl", "-o", "first.lua", cwd=project.folder)
    assert 'grpo { rewards = { reward "task" } }' in (project.folder / "first.lua").read_text()
