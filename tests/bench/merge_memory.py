"""Merges an adapter into a model of real shape, as a folder and as GGUF, and reports qlc's peak memory.

PYTHONPATH=tests .venv/test/bin/python -m bench.merge_memory [--model NAME] [--set KEY=NUMBER]... [EXPORT]...

The whole 8B shape needs 32 GB under TMPDIR for the folder, and 25 GB for the other exports.
"""

import argparse
import itertools
import json
import os
import string
import subprocess
import tempfile
import time
from pathlib import Path

from bench import checkpoint
from bench.cases import RECIPES
from support.programs import BUILD
from support.serving import START
from support.tiny_model import RECIPE, write_adapter
from support.tiny_tokenizer import BOS, EOS, PAD, byte_alphabet, write_tokenizer

GIB = 1 << 30
LIMIT_BYTES = 2 * GIB
GGUF = ["--format", "merged", "--dtype"]
EXPORTS = {
    "folder": ["merged", *START],
    "q8_0": ["model.gguf", *GGUF, "q8_0", *START],
    "q4_k_m": ["model.gguf", *GGUF, "q4_k_m", *START],
    "more-tokens": ["model.gguf", *GGUF, "q8_0", "--base", "--set", "model.chat_template=chatml"],
}


def write_full_tokenizer(folder, size):
    """Byte-level BPE with that many tokens and, like Llama 3's, about two merges for each."""
    spellings = (itertools.product(string.ascii_letters, repeat=length) for length in (2, 3))
    words = ["".join(letters) for letters in itertools.chain(*spellings)][: size - 256 - 3]
    merges = [f"{word[:cut]} {word[cut:]}" for word in words for cut in range(1, len(word))]
    vocabulary = {text: id for id, text in enumerate([*byte_alphabet(), *words, BOS, EOS, PAD])}
    write_tokenizer(
        folder,
        add_bos=False,
        stages={"model": {"type": "BPE", "vocab": vocabulary, "merges": merges}, "added_tokens": []},
    )


def measure(folder, name):
    started, (destination, *flags) = time.monotonic(), EXPORTS[name]
    with tempfile.TemporaryDirectory() as scratch:
        command = [BUILD / "qlc", "export", "recipe.lua", f"{scratch}/{destination}", *flags]
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder).pid, 0)
    peak, seconds = 1024 * usage.ru_maxrss, time.monotonic() - started
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(f"{name}: {seconds:.0f} s, {cpu_seconds:.0f} s of CPU, with at most {peak / GIB:.2f} GiB resident")
    assert status == 0 and peak < LIMIT_BYTES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", nargs="*", help=f"of {', '.join(EXPORTS)}")
    parser.add_argument("--model", default="llama-3.1-8b", help="a folder of recipes/bench")
    parser.add_argument("--set", action="append", default=[], help="a size in its config.json")
    options = parser.parse_args()
    config = json.loads((RECIPES / options.model / "config.json").read_text())
    config |= {key: int(value) for key, value in (pair.split("=") for pair in options.set)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(config))
        checkpoint.write(folder / "model", folder / "config.json")
        write_full_tokenizer(folder / "model", config["vocab_size"])
        write_adapter(folder / "start", config, rank=16, alpha=32)
        (folder / "recipe.lua").write_text(RECIPE)
        for export in options.exports or EXPORTS:
            measure(folder, export)


if __name__ == "__main__":
    main()
