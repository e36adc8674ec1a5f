"""Jobs whose tokens or experts ranks divide, each to be compared with the same job on one device."""

import functools
from dataclasses import dataclass, field

from support.layouts import layout_settings
from support.losses import assert_same_run
from support.pairs import make_judged, make_pairs
from support.prefixes import LOSSES, SHARED, related_rows
from support.scores import HEADS, scoring_project
from support.tiny_families import DROPOUTS, MIXTURES
from support.tiny_model import Project, Result, make_long_rows, make_rows

# An epoch of 13 rows ends with a step of one example, which leaves some replicas with none.
JOB = ("precision=fp32", "data.holdout=1", "train.global_batch=6", "train.steps=4", "train.eval_every=2")
ROWS = {
    "sft": lambda: make_rows(14, longest=40),
    "dpo": lambda: make_pairs(14, longest=14),
    "orpo": lambda: make_pairs(14, longest=14),
    "kto": lambda: make_judged(14, longest=14),
}
PACKED = "execution.micro_batch_tokens=60"
FRUGAL = tuple(f"execution.{pin}" for pin in ("recompute=all", "mlp_rows=8", "head_rows=7", "offload=true"))
DENSE, RECURRENT, MIXTURE = "llama", "qwen3_5 text", "qwen3_moe"


@dataclass(frozen=True)
class Trial:
    family: str
    loss: str
    layout: dict
    settings: tuple = (PACKED,)
    rows: object = None
    config: dict = field(default_factory=dict)
    dropout: float = 0.1

    def project(self, folder):
        """Also gives the job's settings."""
        if self.loss in HEADS:
            setting, make, labels, _ = HEADS[self.loss]
            return scoring_project(folder, make(14), labels), (*JOB, setting, *self.settings)
        rows = (self.rows or ROWS[self.loss])()
        project = Project(folder, rows, {"dropout": self.dropout}, family=self.family, **self.config)
        return project, (*JOB, LOSSES[self.loss], *self.settings)


def sharing(family, loss, layout):
    settings = (SHARED, "execution.micro_batch_tokens=130")
    return Trial(family, loss, layout, settings, functools.partial(related_rows, loss), dropout=0)


def alone_and_paired(axis, sizes, others=()):
    beside = [{}, {"data": 2}, {"shard": 2}, {"pipeline": 2}, *others]
    return [{axis: size} | other for size in sizes for other in beside]


# The tiny models have two key heads, so three ranks divide no heads and four outnumber them.
TWO, THREE, FOUR = ({"context": ranks} for ranks in (2, 3, 4))
CONTEXTS = alone_and_paired("context", (2, 3, 4))
EXPERTS = alone_and_paired("expert", (2, 4), (TWO, THREE, FOUR))
EIGHT = {"num_experts": 8, "moe_intermediate_size": 64}
RECURRENT_EIGHT = {"text_config": MIXTURES["qwen3_5_moe"]["text_config"] | EIGHT}
GRID = {
    f"{family}, {loss}, {' x '.join(f'{axis} {size}' for axis, size in layout.items())}": Trial(
        family, loss, layout, config=config
    )
    for family, config, layouts in [
        *((family, {}, CONTEXTS) for family in (DENSE, RECURRENT, MIXTURE)),
        (MIXTURE, EIGHT, EXPERTS),
        ("qwen3_5_moe", RECURRENT_EIGHT, EXPERTS),
    ]
    for loss in ("sft", "dpo")
    for layout in layouts
}
FEATURES = {
    "dropout in attention": Trial("phi3", "sft", THREE, config=DROPOUTS["phi3"]),
    "learned positions": Trial("gpt2", "sft", TWO, config=DROPOUTS["gpt2"]),
    "windows and caps": Trial("gemma2", "orpo", THREE),
    "sinks": Trial("gpt_oss", "sft", THREE),
    "shared keys": Trial("gemma4 text", "sft", {"context": 2, "pipeline": 2}),
    "convolutions": Trial("lfm2", "dpo", THREE),
    "several chunks": Trial(RECURRENT, "sft", THREE, (), make_long_rows),
    "router loss": Trial("qwen3_5_moe", "sft", THREE, (PACKED, "loss.router_loss=0.5")),
    "a survey": Trial(DENSE, "kto", {"context": 3, "data": 2}),
    "a classifier": Trial(DENSE, "classify", THREE, ()),
    "a reward model": Trial(DENSE, "reward", TWO, ()),
    "shared prefixes": sharing(DENSE, "sft", THREE),
    "shared prefixes of pairs": sharing(RECURRENT, "dpo", TWO),
    "frugal": Trial(RECURRENT, "sft", {"context": 2, "pipeline": 2}, (PACKED, *FRUGAL)),
    "streamed": Trial(RECURRENT, "sft", TWO, (PACKED, "execution.stream_weights=true")),
    "unfused": Trial(RECURRENT, "dpo", THREE, (PACKED, "execution.fuse=false")),
    "fewer tokens than ranks": Trial(RECURRENT, "sft", FOUR, (), lambda: make_rows(14, 2, 3)),
}
TRIALS = GRID | FEATURES


def train(project, name, settings, layout, gpu=False):
    """Asynchronous work on a CPU waits until it is awaited, so a missing event changes the result."""
    project.compile(*settings, *layout_settings(layout, gpu), name=name)
    project.run(*["--rehearse"] * gpu, name=name, env={"QLC_DELAY_ASYNC": "1"})
    return Result(project.folder / "out" / name)


def assert_matches_one_device(folder, trial, gpu=False):
    project, settings = trial.project(folder)
    alone = train(project, "alone", settings, {"data": 1}, gpu)
    assert_same_run(train(project, "divided", settings, trial.layout, gpu), alone, project.start)
