"""In bf16 the sampler stays near the trainer on real weights. `pytest -s` shows the gaps."""

import json

from support.grpo import GAP
from support.programs import DEMO_MODEL, qlc
from support.tiny_model import Result, write_rows

PROMPTS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "What is 17 times 23? Explain your steps.",
    "Write a Python function that reverses a string.",
    "Give me three tips for a job interview.",
    "Suggest a dinner that uses rice and eggs.",
    "Summarize the causes of the French Revolution.",
    "Draft a polite email that asks for a day off.",
]
RECIPE = f"""
return recipe {{
  model = model {json.dumps(DEMO_MODEL)},
  loss = grpo {{ group = 4, max_new_tokens = 64,
                rewards = {{ reward {{ "length", score = function(answer) return #answer end }} }} }},
  data = dataset "rows.jsonl",
  train = {{ global_batch = 4, optimizer = adamw {{ lr = 3e-4 }} }},
  precision = "bf16",
  hardware = cpu {{}},
}}
"""


def test_the_gap_is_under_a_fiftieth_before_and_after_an_update(tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": [{"role": "user", "content": text}]} for text in PROMPTS])
    (tmp_path / "recipe.lua").write_text(RECIPE)
    qlc("train", tmp_path / "recipe.lua", "--output", tmp_path / "out", timeout=3600)
    gaps = Result(tmp_path / "out").series(GAP)
    print(f"\ngap by step: {gaps}")
    assert len(gaps) == 2 and max(gaps) < 0.02
