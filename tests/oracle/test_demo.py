"""`make demo`, and its adapter as a PEFT user loads it: on the unquantized model."""

import json
import subprocess

import pytest
from support import reference
from support.programs import BUILD, DEMO_MODEL, ROOT, qlc
from support.tiny_model import Result
from transformers import AutoTokenizer

ROWS_SCORED = 12


def make_demo(folder):
    command = ["make", "--assume-old=all", "demo", f"BUILD={BUILD}", f"DEMO={folder}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    print(make_demo(folder).stdout)
    return Result(folder)


@pytest.fixture(scope="module")
def model(demo):
    base = reference.load_base(DEMO_MODEL, reference.UNQUANTIZED)
    return reference.load_adapter(base, demo.folder / "adapter")


def test_the_loss_falls(demo):
    losses = demo.series("loss")
    assert losses[-5:].mean() < 0.75 * losses[:5].mean()
    assert demo.evaluations[-1]["eval_loss"] < 0.75 * demo.evaluations[0]["eval_loss"]


def test_a_second_run_reports_the_first(demo):
    adapter = demo.adapter_file.read_bytes()
    again = make_demo(demo.folder)
    before, after = demo.evaluations[0]["eval_loss"], demo.evaluations[-1]["eval_loss"]
    assert "already finished" in again.stderr
    assert f"{before:.3f} before, {after:.3f} after" in again.stdout
    assert str(demo.adapter_file.parent) in again.stdout
    assert demo.adapter_file.read_bytes() == adapter


@pytest.mark.parametrize("split", ["train", "eval"])
def test_pefts_loss_on_the_same_rows_falls(model, split):
    examples = map(json.loads, qlc("data", ROOT / "recipes/demo.lua", "--json").stdout.splitlines())
    rows = [row for row in examples if row["split"] == split][:ROWS_SCORED]
    with model.disable_adapter():
        before = reference.evaluate(model, rows)
    after = reference.evaluate(model, rows)
    print(f"\nPEFT's loss on {len(rows)} {split} rows: {before:.3f} before, {after:.3f} after")
    assert after < 0.75 * before


def test_a_new_question_is_answered_in_the_taught_form(model):
    tokenizer = AutoTokenizer.from_pretrained(DEMO_MODEL)
    chat = [{"role": "user", "content": "Can I change the rank of an adapter?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=80, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    answer = tokenizer.decode(ids, skip_special_tokens=True)
    print(f"\n{answer}")
    assert [line.split(":")[0] for line in answer.splitlines()] == ["Short answer", "Longer answer", "Manual"]
