"""`make rehearse`: runs the example recipes at true size on one GPU, and holds each rank to its plan."""

import argparse
import fnmatch
import json
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.card import Card
from support.programs import ROOT, explain, qlc, qlrun, set_flags
from support.ranks import QLRUN, Job

MIB = 1 << 20
SAMPLE_INTERVAL_S = 0.02
TIMEOUT_S = 240
PREDICTED_WITHIN = 0.1
EXIT_RESUMABLE = 75
# What a rank has beside its arena varies with the kernels and connections that it has used.
EQUAL_WITHIN_BYTES = 16 * MIB
COLUMNS = "Recipe | Settings | Layout | Limit, MiB | Planned, MiB | Peak, MiB | Misses"


@dataclass(frozen=True)
class Rehearsal:
    recipe: str
    settings: tuple = ()
    steps: int = 2
    after: str = ""  # the recipe whose adapter it continues
    least_tokens_per_s: int | None = None  # with one, the plan is for this card and must predict its speed


REHEARSALS = {
    "continue": Rehearsal("continue", ("hardware.memory=9GiB",), after="continue-start"),
    "orpo-t4": Rehearsal("orpo-t4"),
    "phi4-v100": Rehearsal("phi4-v100"),
    "phi4-v100-alone": Rehearsal("phi4-v100", ("hardware.count=1",)),
    "batch-10": Rehearsal("batch-10"),
    "batch-10-capped": Rehearsal("batch-10", ("hardware.memory=12GiB",)),
    "phi-2": Rehearsal("phi-2"),
    "phi-2-capped": Rehearsal("phi-2", ("hardware.memory=4GiB",)),
    "qwen3.5-27b": Rehearsal("qwen3.5-27b", steps=1),
    "gemma-4-31b": Rehearsal("gemma-4-31b", steps=1),
    "70b-two-cards": Rehearsal("clusters/70b-two-cards", steps=1),
    "235b": Rehearsal("clusters/235b-small"),
    "235b-experts": Rehearsal("clusters/235b-small", ("parallel={shard=1,expert=8}",)),
    "235b-streamed": Rehearsal("clusters/235b-small", ("execution.stream_weights=true",)),
    "128k": Rehearsal("long/128k", steps=1, least_tokens_per_s=3000),
    "million": Rehearsal("long/million", steps=1, least_tokens_per_s=0),
    "million-on-8": Rehearsal("long/million-on-8-small", steps=1),
    "mixture-on-64": Rehearsal("long/mixture-on-64-small", steps=1),
    "mixture-on-64-experts": Rehearsal("long/mixture-on-64-small", ("parallel={data=1,expert=2}",), steps=1),
}


def compile_plans(rehearsal, folder):
    if rehearsal.after:
        qlc("compile", ROOT / f"recipes/{rehearsal.after}.lua", "-o", folder / "first.bin")
    recipe = ROOT / f"recipes/{rehearsal.recipe}.lua"
    qlc("compile", recipe, "-o", folder / "plan.bin", *set_flags(rehearsal.settings))
    return explain(folder / "plan.bin")


def sample_peaks(job, count, card):
    """Gives each rank's most device bytes, as NVML saw them, from its start to its exit."""
    peaks, pids, deadline = [0] * count, {}, time.monotonic() + TIMEOUT_S
    while job.process.poll() is None and time.monotonic() < deadline:
        if len(pids) < count:
            pids = (
                {rank: pid for rank, (pid, _) in job.ranks().items()} if count > 1 else {0: job.process.pid}
            )
        used = card.bytes_by_process()
        for rank, pid in pids.items():
            peaks[rank] = max(peaks[rank], used.get(pid) or 0)
        time.sleep(SAMPLE_INTERVAL_S)
    return peaks


def run(rehearsal, folder, count, card):
    flags = ["--rehearse", "--output", "out", "--stop-after", rehearsal.steps]
    if rehearsal.after:
        qlrun("first.bin", "--rehearse", "--output", "first", cwd=folder)
        flags += ["--adapter", "adapter=first/adapter"]
    with Job(QLRUN, "plan.bin", *flags, cwd=folder) as job:
        peaks = sample_peaks(job, count, card)
        assert job.process.poll() is not None, f"no end in {TIMEOUT_S} s: {job.text()}"
        job.finish(EXIT_RESUMABLE)
    lines = [json.loads(line) for line in (folder / "out/metrics.jsonl").read_text().splitlines()]
    speeds = [line["tokens_per_s"] for line in lines if "loss" in line]
    assert len(speeds) == rehearsal.steps
    return peaks, speeds[-1]


def misses(plan, peaks):
    by_stage = {}
    for device, peak in zip(plan["devices"], peaks, strict=True):
        by_stage.setdefault(device.get("stage"), []).append(peak)
    kept = {
        "unmeasured": all(peaks),
        "over": all(
            peak <= device["total_bytes"] for device, peak in zip(plan["devices"], peaks, strict=True)
        ),
        "unequal": all(max(stage) - min(stage) <= EQUAL_WITHIN_BYTES for stage in by_stage.values()),
    }
    return [promise for promise, is_kept in kept.items() if not is_kept]


def speed_misses(rehearsal, plan, tokens_per_s):
    if rehearsal.least_tokens_per_s is None:
        return []
    predicted = plan["predicted_tokens_per_s"]
    print(f"{rehearsal.recipe}: {tokens_per_s:,.0f} tokens/s, and {predicted:,} predicted", file=sys.stderr)
    kept = {
        "slow": tokens_per_s >= rehearsal.least_tokens_per_s,
        "mispredicted": abs(predicted - tokens_per_s) <= PREDICTED_WITHIN * tokens_per_s,
    }
    return [promise for promise, is_kept in kept.items() if not is_kept]


def span(sizes):
    least, most = (f"{size / MIB:,.0f}" for size in (min(sizes), max(sizes)))
    return least if least == most else f"{least} to {most}"


def table_line(rehearsal, plan, peaks, missed):
    settings = ", ".join(f"`{setting}`" for setting in rehearsal.settings)
    layout = " x ".join(
        f"{axis} {size}" for axis, size in plan["layout"].items() if size > 1 and axis != "per_node"
    )
    planned = (span([device[key] for device in plan["devices"]]) for key in ("capacity_bytes", "total_bytes"))
    cells = [
        f"`{rehearsal.recipe}`",
        settings,
        layout or "one device",
        *planned,
        span(peaks),
        ", ".join(missed) or "none",
    ]
    return f"| {' | '.join(cells)} |"


def rehearse(names, scratch, card):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        plans = list(pool.map(lambda name: compile_plans(REHEARSALS[name], scratch / name), names))
    print(f"| {COLUMNS} |\n|{'---|' * (COLUMNS.count('|') + 1)}")
    failures = 0
    for name, plan in zip(names, plans, strict=True):
        try:
            peaks, tokens_per_s = run(REHEARSALS[name], scratch / name, len(plan["devices"]), card)
            missed = misses(plan, peaks) + speed_misses(REHEARSALS[name], plan, tokens_per_s)
            print(table_line(REHEARSALS[name], plan, peaks, missed), flush=True)
        except AssertionError as error:  # one failure must not cost the other rows
            missed = ["failed"]
            print(f"{name} failed: {error}", flush=True)
        failures += bool(missed)
        shutil.rmtree(scratch / name)
    return failures


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.rehearsals", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"any of {', '.join(REHEARSALS)}")
    patterns = parser.parse_args().patterns
    names = [name for name in REHEARSALS if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
    if not names:
        parser.error("no rehearsal has such a name")
    card = Card(0)
    os.environ["CUDA_VISIBLE_DEVICES"] = card.uuid
    with tempfile.TemporaryDirectory() as scratch:
        return rehearse(names, Path(scratch), card) > 0


if __name__ == "__main__":
    sys.exit(main())
