"""What the compiler makes of fixed jobs, against tests/golden.

Fingerprints never change, or stored checkpoints would not resume. After changing plans on purpose, run this
file with QLC_REWRITE_GOLDEN=1 and read the diff.
"""

import json
import os
import re
from collections import Counter

import pytest
from support.layouts import layout_settings
from support.programs import ROOT, explain, qlc, set_flags
from support.tiny_families import FAMILIES
from support.tiny_model import write_rows

GOLDEN = ROOT / "tests/golden"
FINGERPRINTS = json.loads((GOLDEN / "fingerprints.json").read_text())
BENCH = ROOT / "recipes/bench"


def pins(tokens, head_rows=2048, mlp_rows=None, saving=()):
    """Every choice of the planner, so that a change to its prices changes nothing here."""
    choices = {
        name: name in saving for name in ("offload", "stream_weights", "host_embeddings", "fuse_dequantizing")
    }
    choices["host_optimizer"] = choices["keep_dequantized"] = False
    choices |= {"recompute": "all" if "recompute" in saving else "none", "decode_ahead": True}
    choices |= {"micro_batch_tokens": tokens, "head_rows": head_rows, "mlp_rows": mlp_rows or tokens}
    return tuple(f"execution.{name}={json.dumps(value)}" for name, value in choices.items())


RECOMPUTED = ("host_embeddings", "recompute", "offload")
STREAMED = (*RECOMPUTED, "stream_weights")
# Near to what the planner chooses. A recipe that is not listed has the pins of "fast".
BENCH_PINS = {
    "fast": pins(8192),
    "70b": pins(8192, saving=STREAMED),
    "batch-10": pins(2048, 1024, saving=["host_embeddings"]),
    "gemma4-small": pins(8192, 512, saving=STREAMED),
    "gemma4-tight": pins(4096, 512, saving=RECOMPUTED),
    "gpt-oss-tight": pins(8192, 512, saving=RECOMPUTED),
    "grpo": pins(5120),
    "grpo-tight": pins(2560, 1024),
    "long": pins(32768, saving=STREAMED),
    "moe-12": pins(8192, saving=STREAMED),
    "moe-small": pins(8192, saving=STREAMED),
    "moe-tight": pins(8192, saving=RECOMPUTED),
    "pairs": pins(6144),
    "qwen3.5-tight": pins(2048, 512, saving=RECOMPUTED),
    "shared": pins(9728),
    "single": pins(2048),
    "small": pins(2048, 512, saving=RECOMPUTED),
    "small-pairs": pins(3072, 1536, saving=RECOMPUTED),
    "streamed": pins(8192, 1024, 4096, STREAMED),
    "tight": pins(2048, 1024, saving=["host_embeddings", "fuse_dequantizing"]),
    "uneven": pins(9165, 1833),
}

TINY_RECIPE = """
return recipe {
  model = model { "./model", weights = "random" },
  data = dataset "rows.jsonl",
  train = { global_batch = 2 },
  hardware = gpus { "H100" },
}
"""
TINY_PINS = pins(64, 64)
PAIRS = "data=synthetic { examples = 4, length = 16, prompt_length = 8 }"
ONE_MODULE = 'adapters={ lora { targets = { "up_proj" }, dropout = 0.1 } }'
# Each has a config and settings.
SHALLOW = FAMILIES["llama"] | {"num_hidden_layers": 2}
TINY_JOBS = {name.replace(" ", "-"): (config, *TINY_PINS) for name, config in FAMILIES.items()} | {
    "dpo": (SHALLOW, *TINY_PINS, PAIRS, "loss=dpo {}"),
    "dora": (SHALLOW, *TINY_PINS, "adapters={ lora { dora = true, rslora = true } }", "quant=int8 {}"),
    "tables": (
        SHALLOW,
        *TINY_PINS,
        'adapters={ lora { train_tokens = { 5 }, modules_to_save = { "norm" } } }',
    ),
    "stack": (SHALLOW, *TINY_PINS, 'adapters={ lora {}, lora { name = "b", rank = 8 } }', "quant=none"),
    "narrow": (SHALLOW, *TINY_PINS, "precision=fp16", "train.optimizer.bits=8"),
    "sft": (SHALLOW | {"num_hidden_layers": 1}, *TINY_PINS),
    "recomputed": (SHALLOW, *pins(64, 32, 32, STREAMED), ONE_MODULE, "quant=none"),
    "pipeline": (SHALLOW, *TINY_PINS, ONE_MODULE, "quant=none", *layout_settings({"pipeline": 2}, gpu=True)),
}
DUMPED = ("sft", "recomputed", "pipeline")


def assert_golden(name, text):
    path = GOLDEN / name
    if os.environ.get("QLC_REWRITE_GOLDEN") == "1":
        path.write_text(text)
    assert text == path.read_text(), f"if {name} should change, run this test with QLC_REWRITE_GOLDEN=1"


def check_plan(name, recipe, settings, plan):
    qlc("compile", recipe, "-o", plan, *set_flags(settings))
    summary = explain(plan)
    assert summary["fingerprints"]["learning"] == FINGERPRINTS.get(name)
    instructions = re.findall(r"^ +\d+    (?:.*? = )?(\w+)", qlc("dump", "--full", plan).stdout, re.MULTILINE)
    lines = [f"arena_bytes {device['arena_bytes']}" for device in summary["devices"]]
    lines += [f"{op} {count}" for op, count in sorted(Counter(instructions).items())]
    assert_golden(f"launches/{name}.txt", "\n".join(lines) + "\n")


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCH.glob("*.lua")))
def test_a_benchmark(tmp_path, name):
    settings = BENCH_PINS.get(name, BENCH_PINS["fast"])
    check_plan(f"bench-{name}", BENCH / f"{name}.lua", settings, tmp_path / "plan.bin")


@pytest.mark.parametrize("name", TINY_JOBS)
def test_a_tiny_job(tmp_path, name):
    (config, *settings), plan = TINY_JOBS[name], tmp_path / "plan.bin"
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(first, first + 32))} for first in range(4)])
    (tmp_path / "recipe.lua").write_text(TINY_RECIPE)
    check_plan(name, tmp_path / "recipe.lua", settings, plan)
    if name in DUMPED:
        listing = qlc("dump", plan).stdout  # less its settings and the card's figures
        programs = re.findall(r"^capacity: .*?(?=^memory$)", listing, re.MULTILINE | re.DOTALL)
        assert_golden(f"dumps/{name}.txt", "".join(programs))
