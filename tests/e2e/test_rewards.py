"""Rewards: a recipe's functions as a plan carries them, and programs, however they behave."""

import json
import shutil
import signal

import pytest
from support.grpo import GROUP, RECIPE, grpo_project, make_prompts, python_reward, read_samples
from support.kills import newest_checkpoint
from support.programs import ROOT, assert_one_message, qlc, qlrun
from support.ranks import QLRUN, Job, count_lines, wait_until
from support.tiny_model import write_rows
from support.tiny_tokenizer import BOS, byte_alphabet

ANSWERS = 3 * GROUP  # of a step
PROGRAM = 'loss.rewards={ reward "judge" }'
# It counts its questions in a file, and never gives the same reward twice.
COUNTING = r"""while read -r line; do echo >>asked; id=${line#*:}
    echo "{\"id\": ${id%%,*}, \"reward\": $(wc -l <asked)}"; done"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    rows = [{**row, "filler": "x" * 40000} for row in make_prompts(9)]  # a step's lines overfill a pipe
    project = grpo_project(tmp_path_factory.mktemp("rewards"), rows, num_hidden_layers=1)
    (project.folder / "rows.jsonl").chmod(0o600)
    project.compile(PROGRAM)
    return project


def after_step_1(then):
    """A command that serves one step well, and then does that."""
    return f"""for id in $(seq {ANSWERS}); do echo "{{\\"id\\": $id, \\"reward\\": $id}}"; done; {then}"""


def test_trl_s_functions_give_what_their_lua_twins_do(project):
    functions = project.train("train.steps=2", name="functions")
    project.compile(
        "train.steps=2", 'loss.rewards={ reward "letters", reward { "size", weight = -0.25 } }', name="served"
    )
    (project.folder / "theirs.py").write_text("print('loading')\nfrom support.grpo import letters, size\n")
    server = ROOT / "recipes/trl-reward.py"
    flags = [flag for name in ("letters", "size") for flag in python_reward(name, server, "theirs.py", name)]
    project.run(*flags, name="served", env={"PYTHONPATH": ROOT / "tests"})
    samples = read_samples(project.folder / "out/served")
    assert samples == read_samples(functions.folder) and len(samples) == 2 * ANSWERS
    spelled = {
        id: bytes(map(byte_alphabet().index, token))
        for token, id in project.ids.items()
        if id < project.ids[BOS]
    }
    raw = [b"".join(spelled.get(id, b"") for id in each["answer_ids"]) for each in samples]
    assert [each["answer"] for each in samples] == [each.decode(errors="replace") for each in raw]
    assert any("\ufffd" in each["answer"] for each in samples)
    assert any(each["rewards"]["size"] is None for each in samples)


def test_replies_come_in_any_order_and_before_all_is_read(project, tmp_path):
    padding = "$(head -c 20000 /dev/zero | tr '\\0' x)"
    reply = f"""echo "{{\\"id\\": $id, \\"reward\\": $id, \\"log\\": \\"{padding}\\"}}" """
    command = f"for id in $(seq {ANSWERS} -1 1); do {reply}; done; cat >{tmp_path}/lines"
    project.run("--reward", f"judge={command}", "--output", tmp_path / "out", "--stop-after", 1, status=75)
    samples = read_samples(tmp_path / "out")
    assert [each["rewards"] for each in samples] == [{"judge": id} for id in range(1, ANSWERS + 1)]
    assert (tmp_path / "out/samples.jsonl").stat().st_mode & 0o777 == 0o600
    row = project.rows[0]
    first = json.loads((tmp_path / "lines").read_bytes().splitlines()[0])
    answer = {key: samples[0][key] for key in ("answer", "answer_ids")}
    assert first == {"id": 1, "prompt": row["prompt"], "row": row, **answer}


def test_an_async_function_gets_its_ids_and_no_reward_at_all_is_worth_one_warning(project, tmp_path):
    (tmp_path / "late.py").write_text(
        "import os\n"
        "async def judge(completion_ids, prompts, **_):\n"
        "    os.system('cat')  # as an answer's code might, it reads its input\n"
        "    return [len(completion_ids[0]) if prompts[0][0] < '3' else None]\n"
    )
    flags = python_reward("judge", ROOT / "recipes/trl-reward.py", tmp_path / "late.py", "judge")
    result = project.run(*flags, "--output", tmp_path / "out")
    assert all(
        each["rewards"]["judge"] == (len(each["answer_ids"]) if each["step"] == 1 else None)
        for each in read_samples(tmp_path / "out")
    )
    assert result.stderr.count("all rewards are nil") == 1 and "step 2: warning" in result.stderr


def test_a_reward_that_never_tells_answers_apart_is_worth_one_warning(project):
    """A digit is text, and so never equals the row's number."""
    score = "function(answer, row) return answer:match '%d' == row.worth and 1 or 0 end"
    job = (f"loss.rewards={{ reward {{ 'exact', score = {score} }} }}", "train.global_batch=1")
    project.compile(*job, "train.steps=6", name="alike")
    warnings = [line for line in project.run(name="alike").stderr.splitlines() if "warning" in line]
    assert len(warnings) == 1 and "step 5: warning: for 5 steps, each prompt's answers" in warnings[0]


def test_answers_that_are_all_masked_are_worth_one_warning(tmp_path):
    project = grpo_project(tmp_path, endings=[], num_hidden_layers=1)
    project.compile(
        "loss.max_new_tokens=1", "loss.mask_truncated=true", "train.global_batch=1", "train.steps=6"
    )
    warnings = [line for line in project.run().stderr.splitlines() if "warning" in line]
    assert len(warnings) == 1 and "for 5 steps, answers are cut off at max_new_tokens" in warnings[0]


def test_a_column_that_a_row_lacks_is_none_to_trl_s_functions(tmp_path):
    rows = [{"prompt": "a"}, {"prompt": "b", "solution": 2}, {"prompt": "c", "solution": 0}]
    project = grpo_project(tmp_path, rows, num_hidden_layers=1)
    (tmp_path / "theirs.py").write_text("def judge(solution, **_):\n    return solution\n")
    project.compile(PROGRAM, "train.steps=1")
    project.run(*python_reward("judge", ROOT / "recipes/trl-reward.py", "theirs.py", "judge"))
    assert [each["rewards"]["judge"] for each in read_samples(tmp_path / "out/plan")[::GROUP]] == [None, 2, 0]
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", f"key{index}": 1} for index in range(4096)])
    assert_one_message(project.compile(PROGRAM, status=1), "4097 different columns")


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        ("sleep 100 & exit 3", "its program ended with status 3"),
        ("kill -9 $$", "was killed by signal 9"),
        ("sleep 100", "gave no reply for 1 seconds"),
        ("printf 'all \\033[2Jgood\\n'; sleep 100", "wrote 'all ?[2Jgood', but it is no JSON"),
        ("""echo '{"id": 1, "reward": 1}'; sleep 100""", "no answer with that id"),
        ("""echo '{"id": 13, "reward": "1"}'; sleep 100""", "must be null or a number"),
        ("""echo '{"id": 13, "reward": NaN}'; sleep 100""", """wrote '{"id": 13, "reward": NaN}'"""),
        ("cat /dev/zero", "a line of more than"),
    ],
)
def test_a_program_that_fails_ends_the_run_with_its_cause_and_loses_no_step(project, tmp_path, then, cause):
    flags = (
        "--reward",
        f"judge={after_step_1(then)}",
        "--output",
        tmp_path,
        "--timeout",
        1 if "reply" in cause else 60,
    )
    with Job(QLRUN, "plan.bin", *flags, cwd=project.folder) as job:
        assert job.process.wait() == 1
        wait_until(lambda: not job.processes())
        (message,) = job.messages()
    assert message.startswith("qlrun: step 2: the reward judge: ") and cause in message
    assert newest_checkpoint(tmp_path) == 1


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 75), (signal.SIGKILL, -9)])
def test_a_run_that_waits_for_rewards_can_be_ended_and_leaves_no_process(project, tmp_path, number, status):
    command = after_step_1(
        f"head -n {ANSWERS + 1} >/dev/null; touch {tmp_path}/stuck; trap '' TERM; sleep 100"
    )
    output = tmp_path / "out"
    with Job(
        QLRUN, "plan.bin", "--reward", f"judge={command}", "--output", output, cwd=project.folder
    ) as job:
        job.wait_for((tmp_path / "stuck").exists)
        job.process.send_signal(number)
        assert job.process.wait() == status
        wait_until(lambda: not job.processes(), 20)
    assert newest_checkpoint(output) == (status == 75)


def test_a_resumed_run_asks_only_for_the_rewards_that_it_lacks(project, tmp_path):
    flags, output = (
        (project.folder / "plan.bin", "--reward", f"judge={COUNTING}", "--output", "out"),
        tmp_path / "out",
    )
    qlrun(*flags, "--stop-after", 2, cwd=tmp_path, status=75)
    held = (output / "samples.jsonl").read_bytes()
    shutil.rmtree(output / "checkpoints")
    (output / "samples.jsonl").write_bytes(held[:-10])
    qlrun(*flags, cwd=tmp_path)
    assert count_lines(tmp_path / "asked") == 3 * ANSWERS + 1
    rewards = [each["rewards"]["judge"] for each in read_samples(output)]
    assert rewards == [number for number in range(1, 3 * ANSWERS + 2) if number != 2 * ANSWERS]


def test_programs_must_be_just_those_that_the_plan_needs(project, tmp_path):
    assert_one_message(project.run(status=2), "--reward judge=COMMAND")
    assert_one_message(project.run("--reward", "judge=true", "--reward", "jduge=true", status=2), "jduge")
    (tmp_path / "samples.jsonl").write_text("mine\n")
    refused = project.run("--reward", "judge=true", "--output", tmp_path, status=1)
    assert_one_message(refused, "samples.jsonl: it exists and is not this run's")


def test_a_sweep_passes_programs_on_and_ranks_by_reward(project, tmp_path):
    flags = ("--set", PROGRAM, "--set", "train.steps=1", "--reward", f"judge={COUNTING}", "--output", "out")
    table = qlc(
        "sweep", project.folder / "recipe.lua", *flags, "--vary", "loss.group=2,3", cwd=tmp_path
    ).stdout
    heading, best, _ = (line.split() for line in table.splitlines()[-3:])
    assert heading[0] == "reward" and best[-1] == "out/loss.group=3"


def test_a_plan_carries_its_functions_and_their_includes(project):
    folder = project.folder
    (folder / "helper.lua").write_text("return { twice = function(x) return 2 * x end }")
    (folder / "outer.lua").write_text(
        'local helper = include "helper.lua"\n'
        'local first = reward { "a", score = function(a, row) return helper.twice(#a) + row.worth end }\n'
        'return include("recipe.lua"):with { loss = { rewards = { first, reward "b" } } }'
    )
    score = "loss.rewards.b.score=function(answer) return answer:find '%d' and 1 or nil end"
    qlc("compile", "outer.lua", "-o", "carried.bin", "--set", score, cwd=folder)
    for name in ("helper.lua", "outer.lua"):
        (folder / name).unlink()
    tried = json.loads(qlc("explain", "carried.bin", "--answer", "abc", "--json", cwd=folder).stdout)
    assert tried == {"row": project.rows[0], "answer": "abc", "rewards": {"a": 7, "b": None}}
    shown = qlc("explain", "recipe.lua", "--answer", "ab\x1b1", "--row", '{"worth": 5}', cwd=folder).stdout
    assert "letters = 10\n" in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("local letters", "-- A remark.\nlocal other = function() end\nlocal letters", True),
        ("return #answer %", "return --[[ odd ]]\n  #answer  %", True),
        ("% 3 > 0", "% 4 > 0", False),
        ('R "az"', 'R "ay"', False),
        ("+ 1) ^ 0", "+ 1) ^ 1", False),
    ],
)
def test_the_learning_fingerprint_follows_what_a_function_does(project, old, new, is_same):
    (project.folder / "changed.lua").write_text(RECIPE.replace(old, new))
    assert old in RECIPE
    shown = qlc("diff", "recipe.lua", "changed.lua", cwd=project.folder, status=0 if is_same else 1).stdout
    assert ("loss.rewards." in shown) != is_same


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return row.absent.x", "the reward size, on example 0: changed.lua:9: attempt to index a nil value"),
        ("return #answer > 0", "returned a boolean"),
        ("error(('é'):sub(1, 1) .. '\\27[2J')", "changed.lua:9: ?"),
        ("return 0 / 0", "must return nil or a number"),
        ("return os.execute 'true'", "'os' is not available"),
    ],
)
def test_a_function_that_fails_is_named(project, body, cause):
    recipe = RECIPE.replace("function(answer) return", f"function(answer, row) do {body} end return")
    (project.folder / "changed.lua").write_text(recipe)
    assert_one_message(qlc("train", "changed.lua", "--restart", cwd=project.folder, status=1), cause)


def test_endless_recursion_outside_any_file_is_reported(project):
    score = "loss.rewards.size.score=function() local function f() return 1 + f() end return f() end"
    tried = qlc("explain", "recipe.lua", "--answer", "a", "--set", score, cwd=project.folder, status=1)
    assert_one_message(tried, "stack overflow")
