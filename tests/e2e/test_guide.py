"""The guide's recipes and commands run as written. docs/internals/testing.md has the conventions."""

import json
import os
import re
import shutil
import subprocess

import pytest
from support.mock_hub import COMMIT, MockHub
from support.programs import BUILD, ROOT, qlc
from support.tiny_model import contents_of, write_model

INDEX = ROOT / "docs/guide/README.md"
TASKS = sorted(set(INDEX.parent.glob("*.md")) - {INDEX})
PAGES = [ROOT / "README.md", *TASKS]
TINY = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 2048}
DEMO_ROWS = 20


def named_in_pages(pattern):
    return sorted({name for page in PAGES for name in re.findall(pattern, page.read_text())})


def brief(rows):
    """The last words of each message, which the tiny tokenizer spells a byte at a time."""
    for row in map(json.loads, rows[:DEMO_ROWS]):
        for message in (message for messages in row.values() for message in messages):
            message["content"] = message["content"].partition("\nManual:")[0][-30:]
        yield json.dumps(row) + "\n"


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Variables that lead to short demo files, and to a cache of all that the pages name on the hub."""
    folder = tmp_path_factory.mktemp("stand-ins")
    (folder / "recipes").mkdir()
    for path in ROOT.glob("recipes/demo*.jsonl"):
        (folder / "recipes" / path.name).write_text("".join(brief(path.read_text().splitlines())))
    shutil.copy(ROOT / "recipes/trl-reward.py", folder / "recipes")
    write_model(folder / "tiny", **TINY)
    (folder / "fetch.lua").write_text('return recipe { model = model "./tiny", data = dataset { "none" } }')

    with MockHub({}) as hub:
        environment = hub.environment(folder / "home")

        def fetch(repository, files, setting):
            hub.repository, hub.commits = repository, {COMMIT: files}
            qlc("fetch", "fetch.lua", "--set", setting, cwd=folder, env=environment)

        for name in named_in_pages(r'= model[ {]+"([^"]+)"'):
            shape = ROOT / "recipes/bench" / name.split("/")[1].lower()
            files = contents_of(folder / "tiny") | (contents_of(shape) if shape.exists() else {})
            fetch(name, files, f"model.source={name}")
        for name in named_in_pages(r'hub = "([^"]+)"'):
            files = {"train.jsonl": (folder / "recipes/demo.jsonl").read_bytes()}
            fetch(f"datasets/{name}", files, f'data=dataset {{ hub = "{name}" }}')
    path = f"{BUILD}:{os.environ['PATH']}"
    return environment | {"HF_HUB_OFFLINE": "1", "QLC": str(folder), "PATH": path}


def blocks_of(page):
    """Each block of code, as its language, the name of its file if it is one, and its text."""
    for language, name, text in re.findall(r"^```(\w*) ?(\S*)\n(.*?)^```", page.read_text(), re.M | re.S):
        yield language, re.match(r"-- (\S+\.lua)\n", text)[1] if language == "lua" else name, text


def run_line(line, folder, variables):
    """Returns the standard output. A line that needs more than this machine has is only checked."""

    def shell(*arguments, status=0):
        options = {"cwd": folder, "env": os.environ | variables, "timeout": 600}
        result = subprocess.run(["sh", *arguments], capture_output=True, text=True, **options)
        assert result.returncode == status, f"{line}\n{result.stdout}{result.stderr}"
        return result.stdout

    command, _, remark = line.partition("  # ")
    if remark.startswith("needs ") or command.startswith("make "):
        shell("-nc", command)
        if trained := re.match(r"(\S*)qlc train (\S+)(.*)", command):
            programs, recipe, flags = trained.groups()
            shell("-c", f"{programs}qlc compile {recipe} -o checked.bin")
            command = f"qlrun checked.bin {flags}"
        launched = re.search(r"\bqlrun .*", command)
        return launched and shell("-c", f"{launched[0]} --check")
    return shell("-c", command, status=int(remark.split()[-1]) if remark.startswith("exits with ") else 0)


def follow(page, folder, variables):
    """Returns what each line printed."""
    printed, recipes = {}, []
    for language, name, text in blocks_of(page):
        if name:
            (folder / name).write_text(text)
            recipes += [name] * (language == "lua")
        elif language == "python":
            compile(text, page.name, "exec")
        elif language == "sh":
            printed |= {line: run_line(line, folder, variables) for line in text.splitlines()}
        else:
            assert language == "text", f"{page.name} has a block that nothing checks:\n{text}"
    assert set(recipes) <= {word for line in printed for word in line.split()}, "a recipe is never used"
    return printed


def check_tutorial(printed, folder):
    """Its DPO stage derives from a supervised recipe, and must not inherit that rate."""
    assert re.search(r"learning rate +0\.001\b", printed["qlc explain chat.lua"])
    assert re.search(r"learning rate +5e-05\b", printed["qlc explain prefs.lua"])
    lines = map(json.loads, (folder / "out/prefs/metrics.jsonl").read_text().splitlines())
    assert max(line.get("learning_rate", 0) for line in lines) == pytest.approx(5e-5)


def check_data(printed, _):
    shown = printed["qlc data faq-chat.lua"]
    assert "⟦At nine.<|im_end|>⟧" in shown and "small shop" in shown and "TODO" not in shown


def check_reviewing(printed, _):
    verdicts = [text.splitlines()[0] for line, text in printed.items() if line.startswith("qlc diff")]
    assert verdicts[:3] == ["Nothing changed.", "Only execution changed.", "Learning changed."]


CLAIMS = {"tutorial": check_tutorial, "data": check_data, "reviewing": check_reviewing}


@pytest.mark.parametrize("page", TASKS, ids=lambda page: page.stem)
def test_a_task_opens_with_a_recipe_and_runs(page, stand_ins, tmp_path):
    assert next(blocks_of(page))[0] == "lua"
    follow(INDEX, tmp_path, stand_ins)
    printed = follow(page, tmp_path, stand_ins)
    if page.stem in CLAIMS:
        CLAIMS[page.stem](printed, tmp_path)


def test_the_readme_runs_in_the_sources(stand_ins, tmp_path):
    (tmp_path / "build").symlink_to(BUILD)
    (tmp_path / "recipes").symlink_to(f"{stand_ins['QLC']}/recipes")
    follow(ROOT / "README.md", tmp_path, stand_ins)
    assert (tmp_path / "plan.bin").exists()
