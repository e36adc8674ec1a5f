"""The benchmark's cases. qlc runs recipes/bench/NAME.lua; each peer runs the workload listed here."""

from dataclasses import dataclass, field
from pathlib import Path

WARMUP_STEPS, TIMED_STEPS = 3, 6
GRPO_GROUP, GRPO_NEW_TOKENS, GRPO_STEPS = 8, 256, 3  # its steps are long, and only the first warms up
GENERATION_WAVES = 4  # likewise
LONG_WARMUP_STEPS, LONG_STEPS = 2, 5
RECIPES = Path(__file__).resolve().parents[2] / "recipes/bench"
OURS = "qlc"
PEERS = ("unsloth", "liger", "plain")
STACKS = (OURS, *PEERS)


@dataclass(frozen=True)
class Case:
    name: str
    rows: int
    length: int
    limit_gib: float
    dropout: float = 0.0
    # With "orpo" a row is a pair, and each side has `length` tokens, half of them prompt. With "grpo" it is a
    # prompt, which has that many with each answer.
    loss: str = "sft"
    model: str = "llama-3.1-8b"  # a folder of recipes/bench
    uneven: bool = False  # rows have the lengths in uneven.csv, and `length` is their limit
    shared: int = 0  # leading tokens that all rows have in common, and that are not trained
    prompt: int = 0  # with any, the case times the decoding of `length` tokens after so many
    long_steps: bool = False  # of several seconds, for some stack, so that fewer do
    # For each peer that takes part: "off", "on" or "offloaded".
    recompute: dict = field(default_factory=dict, compare=False)

    @property
    def warmup_steps(self):
        return (
            1
            if self.loss == "grpo" or self.prompt
            else LONG_WARMUP_STEPS
            if self.long_steps
            else WARMUP_STEPS
        )

    @property
    def steps(self):
        if self.prompt:
            return GENERATION_WAVES
        if self.long_steps:
            return LONG_STEPS
        return GRPO_STEPS if self.loss == "grpo" else WARMUP_STEPS + TIMED_STEPS

    @property
    def step_tokens(self):
        sides = {"orpo": 2, "grpo": GRPO_GROUP}.get(self.loss, 1)
        return [sides * sum(row_lengths(self, step)) for step in range(self.steps)]

    @property
    def recipe(self):
        return "fast" if self.prompt else self.name

    @property
    def stacks(self):
        return [OURS, *self.recompute]


def row_lengths(work, step):
    """Of a step, counted from 0, of a case or a peer's workload."""
    if not work.uneven:
        return [work.length] * work.rows
    lengths = [int(word) for word in (RECIPES / "uneven.csv").read_text().split()[1:]]
    start = step * work.rows % len(lengths)
    return lengths[start : start + work.rows]


@dataclass(frozen=True)
class Batching:
    """How a peer takes a step of uneven rows."""

    padded: bool  # or else end to end in one row, which is Unsloth's default
    micro_batches: int

    def split(self, lengths):
        """Rows are sorted where that saves padding, as `group_by_length` would have them."""
        ordered, size = sorted(lengths) if self.padded else lengths, len(lengths) // self.micro_batches
        return [ordered[start : start + size] for start in range(0, len(ordered), size)]


BATCHINGS = {
    f"{'padded' if padded else 'padding-free'}-{count}": Batching(padded, count)
    for padded in (False, True)
    for count in (1, 2, 4)
}
PEER_ROWS = 4  # of equal length in a peer's micro-batch, as in "fast"
FASTEST_BATCHING = "padding-free-2"  # `padded-2` ties with it, in far more memory

# The plain stack always recomputes: its activations would take most of an 80 GB card, or more.
FASTEST = {"unsloth": "off", "liger": "off", "plain": "on"}
LEANEST = {"unsloth": "offloaded", "liger": "on", "plain": "on"}
UNSLOTH_ALONE = {"unsloth": "off"}
# Liger has nothing to add to TRL's ORPO trainer, which asks the model for its logits.
FASTEST_ON_PAIRS = {"unsloth": "off", "plain": "on"}
LEANEST_ON_PAIRS = {"unsloth": "offloaded", "plain": "on"}

CASES = {
    case.name: case
    for case in (
        Case("fast", rows=4, length=2048, limit_gib=38, recompute=FASTEST),
        Case("dropout", rows=4, length=2048, limit_gib=38, dropout=0.1, recompute=FASTEST),
        Case("fp8", rows=4, length=2048, limit_gib=38, recompute=FASTEST),
        Case("tight", rows=4, length=2048, limit_gib=11.7, recompute=LEANEST),
        Case("long", rows=1, length=32768, limit_gib=15.8, long_steps=True, recompute=LEANEST),
        Case("small", rows=1, length=2048, limit_gib=6.1, recompute=LEANEST),
        Case("pairs", rows=4, length=1024, limit_gib=38, loss="orpo", recompute=FASTEST_ON_PAIRS),
        Case("small-pairs", rows=2, length=1024, limit_gib=7, loss="orpo", recompute=LEANEST_ON_PAIRS),
        Case("uneven", rows=16, length=2048, limit_gib=42, uneven=True, recompute=UNSLOTH_ALONE),
        Case(
            "shared",
            rows=32,
            length=2048,
            limit_gib=38,
            shared=1536,
            long_steps=True,
            recompute=UNSLOTH_ALONE,
        ),
        Case("qwen3", rows=4, length=2048, limit_gib=38, model="qwen3-8b", recompute=UNSLOTH_ALONE),
        Case("phi4", rows=4, length=2048, limit_gib=38, model="phi-4-mini", recompute=UNSLOTH_ALONE),
        Case("qwen3.5", rows=4, length=2048, limit_gib=53),
        Case("qwen3.5-tight", rows=4, length=2048, limit_gib=11),
        Case("gemma4", rows=4, length=2048, limit_gib=49),
        Case("gemma4-tight", rows=4, length=2048, limit_gib=13.8),
        Case("gemma4-small", rows=4, length=2048, limit_gib=7.5),
        Case("moe", rows=4, length=2048, limit_gib=67),
        Case("moe-skewed", rows=4, length=2048, limit_gib=67),
        Case("moe-tight", rows=4, length=2048, limit_gib=28.5),
        Case("moe-small", rows=4, length=2048, limit_gib=23),
        Case("moe-12", rows=4, length=2048, limit_gib=12),
        Case("gpt-oss", rows=4, length=2048, limit_gib=78),
        Case("gpt-oss-tight", rows=4, length=2048, limit_gib=14.5),
        Case("grpo", rows=32, length=768, limit_gib=78, loss="grpo", recompute={"plain": "on"}),
        Case("grpo-tight", rows=32, length=768, limit_gib=16, loss="grpo", recompute={"plain": "on"}),
        Case("single", rows=1, length=2048, limit_gib=38),
        Case("batch-10", rows=10, length=1024, limit_gib=12, dropout=0.1),
        Case("streamed", rows=4, length=2048, limit_gib=4),
        Case("70b", rows=4, length=2048, limit_gib=12, long_steps=True),
        *(Case(f"generate-{rows}", rows, length=256, limit_gib=38, prompt=512) for rows in (1, 64, 256)),
    )
}


class MeasurementError(Exception):
    """One stack could not run one case. The message goes into that row."""


def require_known(kind, name, known):
    if name not in known:
        raise ValueError(f"'{name}' is not a {kind}; choose from {', '.join(known)}")


def select(words, stacks=STACKS):
    """Gives the (case name, stack) pairs that words such as `fast` and `long:qlc,unsloth` ask for."""
    for stack in stacks:
        require_known("stack", stack, STACKS)
    chosen = []
    for word in words or CASES:
        name, colon, listed = word.partition(":")
        require_known("case", name, CASES)
        possible = CASES[name].stacks
        for stack in listed.split(",") if colon else [stack for stack in possible if stack in stacks]:
            require_known(f"stack of {name}", stack, possible)
            chosen.append((name, stack))
    if not chosen:
        raise ValueError("none of these stacks takes part in these cases")
    return list(dict.fromkeys(chosen))
