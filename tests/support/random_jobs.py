"""Seeded random jobs, with pins and a memory cap, to compare the planner's choices with the plain plan."""

import json
import math
import random

import numpy as np
from support.programs import explain
from support.tiny_model import Project, Result, assert_runs_match, make_rows

MIB = 1 << 20
MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
LAYER_CHOICES = ("recomputed_layers", "offloaded_layers", "streamed_layers")
SWITCHES = ("host_embeddings", "decode_ahead", "fused", "unfused")
KINDS = {*LAYER_CHOICES, *SWITCHES, "head_rows", "mlp_rows", "micro_batches"}
MIXED_KINDS = {f"some {kind}" for kind in LAYER_CHOICES}
PLAIN = (
    'execution={ fuse = false, recompute = "none", offload = false, stream_weights = false,'
    " host_embeddings = false, micro_batch_tokens = 16384, head_rows = 16384, mlp_rows = 16384,"
    " decode_ahead = false }"
)


def draw_project(draw, folder, width, longest):
    heads = draw.choice([2, 4])
    modules = MODULES if draw.random() < 0.5 else tuple(draw.sample(MODULES, draw.randint(1, 4)))
    return Project(
        folder,
        make_rows(draw.randint(9, 14), longest // draw.choice([2, 8]), longest, seed=draw.getrandbits(16)),
        {"rank": draw.choice([1, 4, 16]), "dropout": draw.choice([0, 0.1]), "modules": modules},
        hidden_size=width,
        intermediate_size=width * draw.choice([2, 3, 4]),
        num_hidden_layers=draw.randint(3, 5),
        num_attention_heads=heads,
        num_key_value_heads=heads // draw.choice([1, 2]),
        tie_word_embeddings=draw.random() < 0.25,
    )


def draw_pins(draw, longest, share):
    pins = {
        "recompute": draw.choice(["all", "all", "none"]),
        "offload": draw.choice(["true", "true", "false"]),
        "stream_weights": draw.choice(["true", "true", "false"]),
        "host_embeddings": draw.choice(["true", "true", "false"]),
        "head_rows": draw.randint(longest // 4, longest),
        "mlp_rows": draw.randint(longest // 4, longest),
        "fuse": "false",
    }
    pins = {key: value for key, value in pins.items() if draw.random() < share}
    if draw.random() < 0.7:  # a search that cannot shrink the micro-batch has to change layers
        pins["micro_batch_tokens"] = draw.randint(longest, 4 * longest)
    return [f"execution.{key}={value}" for key, value in pins.items()]


class RandomJob:
    """A GPU job is planned for a card with a random link, whatever card it then runs on."""

    def __init__(self, folder, seed, on_gpu):
        draw = random.Random(seed)
        width, longest = (256, draw.choice([100, 400, 400])) if on_gpu else (32, draw.choice([24, 48, 160]))
        self.project = draw_project(draw, folder, width, longest)
        self.flags = ["--rehearse"] if on_gpu else []
        card = {"link_gb_per_s": draw.choice([0.25, 1, 4, 39])}
        (folder / "cards.json").write_text(json.dumps({"H100": card}))
        self.settings = [
            'hardware=gpus { "H100", catalogue = "cards.json" }' if on_gpu else "hardware=cpu",
            "precision=fp32",
            "train.steps=20",
            "data.holdout=2",
            f"train.global_batch={draw.randint(2, 6)}",
            "quant=" + draw.choice(["nf4{}", "nf4{double_quant=false}", "none"]),
        ]
        # On a CPU only a pin moves anything to the host.
        self.pins = draw_pins(draw, longest, 0.1 if on_gpu else 0.5)
        self.slack = draw.random()
        if not on_gpu and draw.random() < 0.5:
            self.pins.append("execution.decode_ahead=true")

    def compile(self):
        """Compiles chosen.bin, under a cap between the least and the uncapped total."""
        uncapped = self.project.explain(*self.settings, *self.pins)
        least, most = uncapped["least"]["total_bytes"], uncapped["devices"][0]["total_bytes"]
        cap = math.ceil((least + (most - least) * self.slack) / 1024) * 1024
        self.project.compile(*self.settings, *self.pins, f"hardware.memory={cap / MIB}MiB", name="chosen")
        summary = explain(self.project.folder / "chosen.bin")
        assert summary["devices"][0]["total_bytes"] <= cap
        self.choices = summary["choices"]
        return self

    def kinds(self):
        """Which of KINDS and MIXED_KINDS the chosen plan has."""
        choices = self.choices
        taken = {kind: choices[kind] != "none" for kind in LAYER_CHOICES}
        taken |= {kind: choices[kind] < choices["micro_batch_tokens"] for kind in ("head_rows", "mlp_rows")}
        taken |= {
            "host_embeddings": choices["host_embeddings"],
            "decode_ahead": choices["decode_ahead"],
            "micro_batches": choices["micro_batches"] > 1,
        }
        taken |= {"fused": choices["fuse"], "unfused": not choices["fuse"]}
        uniform = ("none", f"0-{self.project.config['num_hidden_layers'] - 1}")
        taken |= {f"some {kind}": choices[kind] not in uniform for kind in LAYER_CHOICES}
        return {kind for kind, is_taken in taken.items() if is_taken}

    def run(self, name):
        self.project.run(*self.flags, name=name, env={"OMP_NUM_THREADS": 1, "QLC_DELAY_ASYNC": 1})
        return Result(self.project.folder / "out" / name)

    def assert_matches_plain_plan(self):
        self.project.compile(*self.settings, PLAIN, name="plain")
        chosen, plain = self.run("chosen"), self.run("plain")
        assert_runs_match(chosen, plain, self.project.start)
        ours, theirs = ([line["eval_loss"] for line in run.evaluations] for run in (chosen, plain))
        assert len(theirs) >= 2
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)
