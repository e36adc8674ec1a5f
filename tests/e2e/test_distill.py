"""Distillation from a teacher in the same plan. tests/oracle/test_distill.py compares it with TRL."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.distilling import JOB, TEACHER, taught_project
from support.grpo import read_samples
from support.layouts import layout_settings
from support.losses import assert_resumes, assert_same_run
from support.mock_hub import MODEL, MockHub
from support.pairs import assert_metrics_match
from support.programs import ROOT, assert_one_message, explain, qlc, run, set_flags
from support.quantized_model import quantize_folder
from support.reference_llama import ReferenceLlama
from support.tiny_families import DROPOUTS, make_weights
from support.tiny_model import contents_of, first_step, flatten, make_rows, save_tensors, write_rows
from support.tiny_tokenizer import write_tokenizer

UNQUANTIZED = ("quant=none", "loss.teacher_quant=none")
PLAIN = ("execution.fuse=false", "execution.share_prefixes=false")
THRIFTY = (
    *("execution.recompute=all", "execution.stream_weights=true", "execution.host_embeddings=true"),
    *("execution.head_rows=17", "execution.mlp_rows=32"),
)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """The project, with a plain run as out/plain."""
    project, _ = taught_project(tmp_path_factory.mktemp("taught"))
    return project, project.train(*JOB, *PLAIN, name="plain")


def divergence(p, q, beta):
    def kl(a, b):
        return (a * np.log(a / b)).sum(-1)

    m = beta * p + (1 - beta) * q
    return kl(p, q) if beta == 0 else kl(q, p) if beta == 1 else beta * kl(p, m) + (1 - beta) * kl(q, m)


@pytest.mark.parametrize(("beta", "sizes"), [(0, (320, 325)), (0.3, (333, 320)), (1, (320, 320))])
def test_the_loss_and_its_gradient_follow_the_formula(tmp_path, beta, sizes):
    """Over the tokens that both heads have."""
    rows = make_rows(4, longest=12)
    project, config = taught_project(tmp_path, rows, TEACHER | {"vocab_size": sizes[1]}, vocab_size=sizes[0])
    student, teacher = (ReferenceLlama(each, make_weights(each), 2) for each in (project.config, config))

    def predicted(model, adapter):
        targets = [np.array(row["labels"][1:]) != -100 for row in rows]
        logits = [model.logits(row["input_ids"], adapter)[:-1, : min(sizes)] for row in rows]
        powers = np.exp(np.concatenate(logits)[np.concatenate(targets)])
        return powers / powers.sum(-1, keepdims=True)

    def loss_at(step):
        moved = {name: values + step * gradient[name] for name, values in project.start.items()}
        return divergence(predicted(teacher, {}), predicted(student, moved), beta).mean()

    line, gradient = first_step(project, *JOB[:2], *UNQUANTIZED, f"loss.beta={beta}")
    assert line["loss"] == pytest.approx(loss_at(0), rel=1e-5)
    assert (loss_at(1e-4) - loss_at(-1e-4)) / 2e-4 == pytest.approx((flatten(gradient) ** 2).sum(), rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        THRIFTY,
        ("execution.offload=true", "execution.decode_ahead=true"),
        layout_settings({"data": 2, "shard": 2}),
        (*layout_settings({"pipeline": 4}), *THRIFTY),
        (*layout_settings({"context": 2}), "execution.share_prefixes=false"),
    ],
    ids=["thrifty", "offloaded", "sharded", "pipeline", "context"],
)
def test_execution_changes_only_rounding(taught, settings, request):
    project, plain = taught
    ours = project.train(*JOB, "execution.share_prefixes=true", *settings, name=request.node.callspec.id)
    assert_same_run(ours, plain, project.start)


@pytest.mark.parametrize("family", ["gpt2", "gemma4 text", "qwen3_5_moe"])
def test_a_model_has_nothing_to_learn_from_itself(tmp_path, family):
    """Its dropout is never on, and its stored quantization holds."""
    model = {"family": family} | DROPOUTS.get(family, {})
    project, _ = taught_project(tmp_path, teacher=model, **model)
    job = (*JOB, "adapters={lora{}}", "train.steps=1", "train.optimizer.lr=0", "loss.dropout=true")
    ours = project.train(*job, "loss.beta=0", "execution.head_rows=40")
    assert abs(ours.evaluations[-1]["eval_loss"]) < 1e-6
    assert (ours.steps[0]["loss"] > 1e-4) == (family in DROPOUTS)
    plain = project.train(*job, "loss=sft{}", name="sft")
    assert ours.steps[0].get("busiest_expert") == plain.steps[0].get("busiest_expert")


def test_a_quantized_checkpoint_teaches_as_its_own_copy_predicts(tmp_path):
    project, _ = taught_project(tmp_path, teacher={})
    for name in ("model", "teacher"):
        quantize_folder(project.folder / name, "nf4", nested=True)
    line, _ = first_step(project, *JOB[:2], "adapters={lora{}}", "loss.teacher_quant=int8{}")
    assert abs(line["loss"]) < 1e-6


def test_a_trained_head_and_fp16_have_the_same_gradient(taught):
    project, _ = taught
    job = (*JOB[:2], 'adapters={lora{modules_to_save={"lm_head"}}}', "loss.beta=1")
    whole = flatten(first_step(project, *job, *PLAIN, name="head")[1])
    for settings, tolerance in ((THRIFTY, 1e-5), (("precision=fp16",), 1e-2)):
        other = flatten(first_step(project, *job, *settings, name="head")[1])
        assert np.linalg.norm(other - whole) < tolerance * np.linalg.norm(whole)


def test_full_logits_never_exist(taught):
    project, _ = taught
    listing = qlc("dump", "--full", "recipe.lua", *set_flags(JOB + THRIFTY), cwd=project.folder).stdout
    lines = [
        line for line in listing.splitlines() if "targets" in line and ("x 320]" in line or "x 384]" in line)
    ]
    assert lines and not any("targets x 3" in line for line in lines)


def test_it_resumes_only_under_the_same_teacher(taught, tmp_path):
    project, plain = taught
    shutil.rmtree(project.folder / "resumed", ignore_errors=True)
    assert_resumes(project, plain, "plain")
    other = shutil.copytree(project.folder / "teacher", tmp_path / "other")
    weights = make_weights(json.loads((other / "config.json").read_text()))
    weights["lm_head.weight"][0, 0] += 1
    save_tensors(other / "model.safetensors", weights)
    project.run("--output", "stopped", "--stop-after", 1, name="plain", status=75)
    for refusal in (
        project.run("--output", "stopped", "--teacher", other, name="plain", status=1),
        qlc("eval", "plain.bin", "--teacher", other, cwd=project.folder, status=1),
    ):
        assert_one_message(refusal, "other weights than the teacher's folder", "lm_head.weight differs")


def test_only_training_and_scoring_need_the_teacher(taught, tmp_path):
    folder = shutil.copytree(taught[0].folder, tmp_path / "copy")
    (folder / "teacher").rename(folder / "moved")
    check = ("qlrun", "plain.bin", "--check")
    assert_one_message(run(*check, cwd=folder, status=1), "the teacher's folder is missing", "--teacher")
    run(*check, "--teacher", "moved", cwd=folder)
    qlc("generate", "plain.bin", "-p", "Hello", "--max-new-tokens", 2, cwd=folder)
    qlc("export", "plain.bin", "merged", "--format", "merged", "--dtype", "fp32", cwd=folder)
    assert sorted(load_file(folder / "merged/model.safetensors")) == sorted(make_weights(taught[0].config))
    qlc("report", "out/plain", "-o", "report.html", cwd=folder)


def test_a_hub_teacher_is_fetched(taught, tmp_path):
    project, _ = taught
    with MockHub(contents_of(project.folder / "teacher")) as hub:
        cache = hub.environment(tmp_path)
        project.compile(*JOB, f"loss.teacher={MODEL}", name="hub", env=cache)
        assert_one_message(project.run("--check", name="hub", env=cache, status=1), "qlc fetch", "--teacher")
        qlc("fetch", "hub.bin", cwd=project.folder, env=cache)
    project.run("--check", name="hub", env=cache)


def test_the_students_own_answers_are_trained_as_the_datas_would_be(tmp_path):
    """At the least temperature it answers as qlc generate does."""
    rows = make_rows(6, longest=20)
    project, _ = taught_project(tmp_path, rows)
    job = (*JOB[:2], "data.eval=rows.jsonl", "train.global_batch=6", "train.steps=1", "train.optimizer.lr=0")
    sampled = project.train(*job, "loss.on_policy=1", "loss.temperature=0.01", "loss.max_new_tokens=3")
    flags = ("--split", "eval", "--max-new-tokens", 3)
    answers = map(json.loads, qlc("generate", "plan.bin", *flags, cwd=tmp_path).stdout.splitlines())
    own = [
        {
            "input_ids": line["prompt_ids"] + line["answer_ids"],
            "labels": [-100] * len(line["prompt_ids"]) + line["answer_ids"],
        }
        for line in answers
    ]
    write_rows(tmp_path / "own.jsonl", own)
    logged = [each["prompt_ids"] + each["answer_ids"] for each in read_samples(sampled.folder)]
    assert sorted(logged) == sorted(row["input_ids"] for row in own)
    assert not (sampled.folder / "eval_samples.jsonl").exists()
    qlc("report", sampled.folder, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(
        f">{each['answer']}</td>\n<td>{each['example']}<" in page for each in read_samples(sampled.folder)
    )
    stored = project.train(*job, "data.files=own.jsonl", name="stored")
    assert_metrics_match(sampled.steps, stored.steps, ("loss", "grad_norm", "tokens"))
    assert_metrics_match(sampled.evaluations, stored.evaluations, ("eval_loss",))


def test_a_share_of_own_answers_is_the_same_on_any_ranks_and_resumes(taught):
    project, plain = taught
    job = (*JOB, "loss.on_policy=0.5", "loss.max_new_tokens=5")
    alone = project.train(*job, name="mixed")
    assert alone.evaluations[0]["eval_loss"] == pytest.approx(plain.evaluations[0]["eval_loss"], rel=1e-5)
    assert alone.series("tokens").sum() != plain.series("tokens").sum()
    ranks = project.train(*job, *THRIFTY, *layout_settings({"data": 2}), name="mixed-ranks")
    assert_same_run(ranks, alone, project.start)
    samples = read_samples(alone.folder)
    assert read_samples(ranks.folder) == samples and 0 < len(samples) < 6 * len(alone.steps)
    shutil.rmtree(project.folder / "resumed", ignore_errors=True)
    assert_resumes(project, alone, "mixed")
    assert read_samples(project.folder / "resumed") == samples
    assert_one_message(
        project.compile(*job, *layout_settings({"pipeline": 2}), status=1), "samples its answers"
    )


def test_own_answers_need_prompts_but_no_room_for_the_datas_answers(taught):
    project, _ = taught
    write_rows(project.folder / "long.jsonl", [{"input_ids": [7] * 90, "labels": [-100] * 4 + [7] * 86}] * 2)
    job = (JOB[0], "data.files=long.jsonl", "loss.on_policy=1", "loss.max_new_tokens=1", "train.steps=1")
    assert project.train(*job, name="own").series("tokens").tolist() == [10]
    write_rows(project.folder / "long.jsonl", [{"input_ids": [7] * 90}])
    assert_one_message(project.compile(*job, name="own", status=1), "on_policy has the student answer")


def test_a_large_teacher_is_streamed_so_that_the_sampling_student_need_not_be():
    loss = (
        f'loss=distill {{ teacher = model {{ "{ROOT}/recipes/bench/llama-3.1-70b", weights = "random" }} }}'
    )
    plan = explain(ROOT / "recipes/bench/fast.lua", loss, "loss.on_policy=1", 'hardware=gpus "RTX 4090"')
    assert plan["fits"] and re.fullmatch(r"teacher:[\d-]+", plan["choices"]["streamed_layers"])


def test_the_settings_of_an_idle_sampler_change_nothing(taught):
    project, _ = taught
    assert (
        "idle while on_policy is 0" in project.compile(*JOB, *PLAIN, "loss.temperature=2", name="idle").stderr
    )
    qlc("diff", "plain.bin", "idle.bin", "--learning-only", cwd=project.folder)


def test_reviews_name_the_teacher(taught):
    project, _ = taught
    project.compile(*JOB, *THRIFTY, "loss.teacher_quant=int8{}", name="int8")
    text = qlc("explain", "int8.bin", cwd=project.folder).stdout
    size = sum(values.size for values in make_weights(project.config | TEACHER).values())
    assert f"teacher, {size:,} parameters, int8" in text and "in layers teacher:0-1 + 0-2" in text
    difference = qlc("diff", "plain.bin", "int8.bin", cwd=project.folder, status=1).stdout
    assert difference.startswith("Learning changed") and "loss.teacher_quant" in difference


def test_unsuitable_teachers_are_refused(tmp_path):
    project, _ = taught_project(tmp_path, teacher=TEACHER | {"max_position_embeddings": 32})

    def assert_refused(*settings, saying):
        assert_one_message(project.compile(*JOB, *settings, status=1), saying)

    assert_refused(saying="but the teacher's context is 32")
    assert_refused("loss.teacher.chat_template=chatml", saying="set model.chat_template")
    assert_refused("loss.teacher=./absent", saying="./absent does not exist")
    write_tokenizer(project.folder / "teacher", extra_tokens=["<think>"])
    assert_refused(saying='is no token to the student and "<think>" to the teacher')
