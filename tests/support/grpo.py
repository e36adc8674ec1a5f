"""A tiny project that samples answers and judges them, and what its runs leave behind."""

import json
import re
import shlex
import sys

from support.tiny_model import Project
from support.tiny_tokenizer import EOS, TURN_END, write_tokenizer

GROUP, MAX_NEW_TOKENS = 4, 6
GAP = "sampling/sampling_logp_difference/mean"
ENDINGS = [f"<|end{number}|>" for number in range(30)]  # so that a random model's answers end at any length

RECIPE = f"""
local letters = lpeg.Ct((lpeg.C(lpeg.R "az") + 1) ^ 0)
return recipe {{
  model = model "./model",
  adapters = {{ lora {{ from = "start" }} }},
  loss = grpo {{ group = {GROUP}, max_new_tokens = {MAX_NEW_TOKENS}, rewards = {{
    reward {{ "letters", score = function(answer, row) return #letters:match(answer) * row.worth end }},
    reward {{ "size", weight = -0.25,
             score = function(answer) return #answer % 3 > 0 and #answer or nil end }},
  }} }},
  data = dataset {{ "rows.jsonl", shuffle = false }},
  train = {{ global_batch = 3, steps = 3, optimizer = adamw {{ lr = 1e-3, eps = 1e-5 }} }},
  hardware = cpu {{}},
}}
"""


def letters(completions, worth, **_):
    return [len(re.findall("[a-z]", text)) * each for text, each in zip(completions, worth, strict=True)]


def size(completions, **_):
    return [length if (length := len(text.encode())) % 3 else None for text in completions]


def make_prompts(count, first=0):
    """Some are long enough for their answers to share them."""
    numbers = range(first, first + count)
    return [{"prompt": f"{n} " + "say it again, " * (n % 4), "worth": 1 + n % 2} for n in numbers]


def grpo_project(folder, rows=None, endings=ENDINGS, **model):
    project = Project(folder, rows or make_prompts(9), **{"num_hidden_layers": 2, **model})
    project.ids = write_tokenizer(project.folder / "model", extra_tokens=endings)
    project.stops = [project.ids[token] for token in (EOS, TURN_END, *endings)]
    (project.folder / "model/generation_config.json").write_text(json.dumps({"eos_token_id": project.stops}))
    (project.folder / "recipe.lua").write_text(RECIPE)
    return project


def read_samples(output, name="samples.jsonl"):
    return [json.loads(line) for line in (output / name).read_bytes().splitlines()]


def python_reward(name, *words):
    """The flags that name a Python program."""
    return "--reward", f"{name}={shlex.join([sys.executable, *map(str, words)])}"
