"""`make bench-fp8`: the held-out loss after training real weights in FP8 and in bf16.

The model is the demo's first layers, with its vocabulary cut to the tokens of the text, which is this manual.
`cut` needs the model; `train` needs only the folder that `cut` wrote. `whole` writes a job for the uncut
model instead, with rows that are short enough for a CPU.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from support.programs import DEMO_MODEL, ROOT, qlc, qlrun, set_flags
from support.tiny_model import Result, write_rows

ROW_TOKENS, SHORT_ROW_TOKENS = 128, 32
EMBEDDINGS, MOST_DIFFERENCE = "model.embed_tokens.weight", 0.01
RECIPE = """return recipe {
  model = model "%s",
  data = dataset { "rows.jsonl", holdout = %s },
  train = { global_batch = 4, steps = 200, eval_every = 200, optimizer = adamw { lr = 1e-3 } },
}
"""


def manual_ids():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    text = "\n".join(path.read_text() for path in sorted((ROOT / "docs").rglob("*.md")))
    return Tokenizer.from_file(hf_hub_download(DEMO_MODEL, "tokenizer.json")).encode(text).ids


def write_job(folder, ids, length, model, holdout):
    rows = [{"input_ids": ids[at : at + length]} for at in range(0, len(ids) - length, length)]
    folder.mkdir(parents=True, exist_ok=True)
    write_rows(folder / "rows.jsonl", rows)
    (folder / "recipe.lua").write_text(RECIPE % (model, holdout))
    print(f"{len(rows)} rows of {length} tokens")


def whole(options):
    write_job(options.folder, manual_ids(), SHORT_ROW_TOKENS, DEMO_MODEL, 128)


def cut(options):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file, save_file

    ids = manual_ids()
    vocabulary = {token: index for index, token in enumerate(sorted(set(ids)))}
    weights = load_file(hf_hub_download(DEMO_MODEL, "model.safetensors"))
    config = json.loads(Path(hf_hub_download(DEMO_MODEL, "config.json")).read_text())
    kept = {
        EMBEDDINGS: weights[EMBEDDINGS][list(vocabulary)],
        "model.norm.weight": weights["model.norm.weight"],
    }
    layers = 0
    while layers < config["num_hidden_layers"]:
        more = kept | {name: values for name, values in weights.items() if f".layers.{layers}." in name}
        if sum(values.nbytes for values in more.values()) > options.mib * 2**20:
            break
        kept, layers = more, layers + 1
    if not layers:
        sys.exit(f"not one layer fits in {options.mib:g} MiB")
    model = options.folder / "model"
    model.mkdir(parents=True, exist_ok=True)
    save_file(kept, model / "model.safetensors")
    config.update(num_hidden_layers=layers, vocab_size=len(vocabulary))
    (model / "config.json").write_text(json.dumps(config))
    print(f"{layers} layers, {len(vocabulary):,} tokens")
    write_job(options.folder, [vocabulary[token] for token in ids], ROW_TOKENS, "./model", 0.1)


def train(options):
    losses = {}
    for precision in ("bf16", "fp8"):
        with tempfile.TemporaryDirectory() as folder:
            plan, output = Path(folder, "plan.bin"), Path(folder, "out")
            flags = set_flags([f"precision={precision}", *options.set])
            qlc("compile", options.folder / "recipe.lua", "-o", plan, *flags)
            qlrun(plan, "--output", output, timeout=None)
            before, *_, losses[precision] = (line["eval_loss"] for line in Result(output).evaluations)
        print(f"{precision}: held-out loss {before:.4f} before, {losses[precision]:.4f} after", flush=True)
    difference = losses["fp8"] / losses["bf16"] - 1
    print(f"FP8 against bf16: {difference:+.2%}")
    sys.exit(abs(difference) > MOST_DIFFERENCE)


def main():
    parser = argparse.ArgumentParser(prog="bench.fp8_accuracy", description=__doc__)
    parser.add_argument("stage", choices=["cut", "whole", "train"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mib", type=float, default=48, help="the most that the weights may take (48)")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for qlc")
    options = parser.parse_args()
    {"cut": cut, "whole": whole, "train": train}[options.stage](options)


if __name__ == "__main__":
    main()
