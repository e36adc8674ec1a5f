"""Rows as other tools write them give the examples that the standard columns give."""

import json
import math

import pytest
from support.examples import DataProject, assistant, user

SYSTEM = {"role": "system", "content": "S"}
CALL = {"name": "f", "arguments": {"x": 1}}
WHOLE_MESSAGES = 'chat_template = "{% for m in messages %}{{ m | tojson }}</s>{% endfor %}"'
DPO = "loss = dpo {}"


def turn(speaker, value):
    return {"from": speaker, "value": value}


@pytest.fixture
def project(tmp_path):
    return DataProject(tmp_path).with_tokenizer()


@pytest.mark.parametrize(
    ("row", "standard"),
    [
        ({"instruction": "Q", "input": "", "output": "A"}, {"messages": [user("Q"), assistant("A")]}),
        ({"Instruction": "Q", "INPUT": "x", "Output": "A"}, {"messages": [user("Q\nx"), assistant("A")]}),
        (
            {"instruction": "Q", "output": "A", "system": "S", "history": [["q", "a"]]},
            {"prompt": [SYSTEM, user("q"), assistant("a"), user("Q")], "completion": "A"},
        ),
        ({"instruction": "Q", "output": "A", "text": "T"}, {"text": "T"}),
        (
            {"conversations": [turn("human", "Q"), turn("GPT", "A")], "system": "S"},
            {"messages": [SYSTEM, user("Q"), assistant("A")]},
        ),
        (
            {"Messages": [{"role": "User", "content": "Q"}, {"role": "Assistant", "content": "A"}]},
            {"messages": [user("Q"), assistant("A")]},
        ),
        (
            {"messages": [{"role": " user", "content": "Q"}, {"role": "assistant: ", "content": "A"}]},
            {"messages": [user("Q"), assistant("A")]},
        ),
        (
            {"messages": [user("Q"), {"role": "model", "content": "A"}]},
            {"messages": [user("Q"), assistant("A")]},
        ),
        ({"instruction": "Q", "input": math.nan, "output": "A"}, {"messages": [user("Q"), assistant("A")]}),
        ({"Prompt": "Q", "Completion": "A"}, {"prompt": "Q", "completion": "A"}),
        ({"text": "T", "Prompt": "Q", "Completion": "A"}, {"prompt": "Q", "completion": "A"}),
        (
            {"input_ids": [1, 2, 3], "Labels": [-100, -100, 3]},
            {"input_ids": [1, 2, 3], "labels": [-100, -100, 3]},
        ),
    ],
)
def test_examples(project, row, standard):
    ours, theirs = project.examples([row, standard])
    assert ours == theirs


def test_sharegpt_tool_calls(project):
    row = {"conversations": [turn("function_call", json.dumps(CALL)), turn("observation", "2")]}
    calls = [{"type": "function", "function": CALL}]
    standard = {"messages": [assistant("", tool_calls=calls), {"role": "tool", "content": "2"}]}
    ours, theirs = project.examples([row, standard], model=WHOLE_MESSAGES, recipe='loss = sft { on = "all" }')
    assert ours == theirs


def test_alpaca_without_a_chat_template(tmp_path):
    project = DataProject(tmp_path).with_tokenizer(chat_template=None)
    expected = "<s>### Instruction:\nQ\n\n### Input:\nx\n\n### Response:\n«A</s>»"
    assert project.marked({"instruction": "Q", "input": "x", "output": "A"}) == expected


def test_pairs(project):
    rows = [
        {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]},
        {"prompt": [user("Q")], "chosen": "A", "Rejected": "B"},
        {"instruction": "Q", "input": "", "output": "C", "chosen": "A", "rejected": "B"},
        {"conversations": [turn("human", "Q")], "chosen": turn("gpt", "A"), "rejected": turn("gpt", "B")},
        {
            "input": {"messages": [user("Q")]},
            "preferred_output": [assistant("A")],
            "non_preferred_output": [assistant("B")],
        },
    ]
    examples = project.examples(rows, recipe=DPO)
    assert examples == [examples[0]] * len(rows)


def test_unknown_columns_of_pairs_get_a_line_that_works(project):
    rows = [{"question": "Q", "rejected_response": "B", "chosen_response": "A"}]
    line = project.refuses(rows, ", ".join(rows[0]), recipe=DPO).stderr.splitlines()[-1]
    standard = [{"prompt": "Q", "chosen": "A", "rejected": "B"}]
    assert project.examples(rows, data=line, recipe=DPO) == project.examples(standard, recipe=DPO)


def test_the_guess_takes_the_user_for_the_prompt_and_not_the_system(project):
    refusal = project.refuses([{"system": "S", "user": "Q", "assistant": "A"}], "system, user, assistant")
    assert 'columns = { prompt = "user", completion = "assistant" } --[[ leaves out system' in refusal.stderr


def test_the_guess_does_not_take_a_humans_answer_for_the_prompt(project):
    project.refuses(
        [{"problem": "Q", "human_response": "A"}], 'prompt = "problem", completion = "human_response"'
    )


def test_a_misspelt_assistant_is_refused(project):
    rows = [{"messages": [user("Q"), {"role": "assistent", "content": "A"}, user("R"), assistant("B")]}]
    project.refuses(rows, "message 2 of messages", "did you mean 'assistant'?")
    rows[0]["messages"][1]["role"] = "consultant"
    assert len(project.examples(rows)) == 1
