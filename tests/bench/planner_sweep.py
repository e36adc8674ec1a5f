"""Holds plans to their promises: runs varied recipes, and compares memory and speed with what was planned."""

import argparse
import fnmatch
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import sweep_recipes
from support.programs import BUILD, explain, qlc

MIB = 1 << 20
SPARE_BYTES = 256 * MIB
ARENA_SHARE, ARENA_BYTES = 0.02, 128 * MIB
SPEED_SHARE = 0.07
SAMPLE_INTERVAL_S = 0.01
COLUMNS = (
    "Recipe | Planned MiB | Peak MiB | Spare MiB | Arena over bound, MiB | Host planned MiB | Host peak MiB"
    " | Predicted tokens/s | Measured | Error | Seconds | Misses"
)


def compile_recipe(recipe, folder, on_cpu):
    row = {"name": recipe.name}
    try:
        recipe.write(folder, on_cpu)
        qlc("compile", "recipe.lua", cwd=folder)
        row["plan"] = explain(folder / "plan.bin")
    except Exception as error:  # one failure must not cost the other rows
        row["error"] = str(error)
    return row


def host_memory(pid):
    """Resident bytes: all of them, and those that no file backs."""
    _, resident, from_files, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    page_bytes = os.sysconf("SC_PAGESIZE")
    return {"resident": resident * page_bytes, "anonymous": (resident - from_files) * page_bytes}


def run_sampled(folder, card, timeout_s):
    """Gives the peak of each kind of memory, from the start of qlrun to its exit."""
    peaks, log, deadline = {}, folder / "qlrun.log", time.monotonic() + timeout_s
    idle_bytes = card.used_bytes() if card else 0
    with log.open("w") as file, subprocess.Popen([BUILD / "qlrun", folder / "plan.bin"], stderr=file) as run:
        try:
            while run.poll() is None and time.monotonic() < deadline:
                sample = host_memory(run.pid)
                if card:
                    sample["process"] = card.bytes_by_process().get(run.pid) or 0
                    sample["card"] = card.used_bytes() - idle_bytes
                peaks = {kind: max(size, peaks.get(kind, 0)) for kind, size in sample.items()}
                time.sleep(SAMPLE_INTERVAL_S)
        finally:
            run.kill()
    if run.returncode != 0:
        raise RuntimeError(f"qlrun ended with status {run.returncode}: {log.read_text()[-400:]}")
    return peaks


def measure(folder, timed_steps, card, timeout_s):
    started_s = time.monotonic()
    peaks = run_sampled(folder, card, timeout_s)
    lines = [json.loads(line) for line in (folder / "out/metrics.jsonl").read_text().splitlines()]
    steps = [line for line in lines if "loss" in line]
    return {
        "peaks": peaks,
        # In some containers NVML knows a process by another id, and only the card's growth shows.
        "peak_bytes": (peaks["process"] or peaks["card"]) if card else peaks["anonymous"],
        "host_peak_bytes": peaks["resident" if card else "anonymous"],
        "tokens_per_s": statistics.median(step["tokens_per_s"] for step in steps[-timed_steps:]),
        "steps": steps,
        "seconds": time.monotonic() - started_s,
    }


def speed_error(row):
    return row["plan"]["predicted_tokens_per_s"] / row["tokens_per_s"] - 1


def misses(row, on_cpu):
    """The promises that a row breaks. On a CPU, pages count once touched, and the rates are nominal."""
    if "error" in row:
        return ["failed"]
    device = row["plan"]["devices"][0]
    bound = device["lower_bound_bytes"]
    kept = {"arena": device["arena_bytes"] - bound <= max(ARENA_SHARE * bound, ARENA_BYTES)}
    if "peak_bytes" in row:
        kept["over"] = row["peak_bytes"] <= device["total_bytes"]
        kept["loose"] = device["total_bytes"] - row["peak_bytes"] <= SPARE_BYTES
        kept["host"] = row["host_peak_bytes"] <= device["host_bytes"]
        kept["speed"] = on_cpu or abs(speed_error(row)) <= SPEED_SHARE
        kept["growth"] = on_cpu or len({step["device_bytes"] for step in row["steps"]}) == 1
    return [promise for promise, is_kept in kept.items() if not is_kept]


def table_line(row):
    def mib(size):
        return f"{size / MIB:,.0f}"

    cells = [row["name"], *[""] * 10, ", ".join(row["misses"]) or "none"]
    if "plan" in row:
        device = row["plan"]["devices"][0]
        cells[1], cells[5] = mib(device["total_bytes"]), mib(device["host_bytes"])
        cells[4] = mib(device["arena_bytes"] - device["lower_bound_bytes"])
        cells[7] = f"{row['plan']['predicted_tokens_per_s']:,}"
    if "peak_bytes" in row:
        cells[2:4] = mib(row["peak_bytes"]), mib(device["total_bytes"] - row["peak_bytes"])
        cells[6] = mib(row["host_peak_bytes"])
        cells[8:11] = f"{row['tokens_per_s']:,.0f}", f"{speed_error(row):+.1%}", f"{row['seconds']:.1f}"
    return f"| {' | '.join(cells)} |"


def verdict(rows):
    broken = [row for row in rows if row["misses"]]
    ran = sum("peak_bytes" in row for row in rows)
    lines = [f"{len(rows)} recipes, of which {ran} ran and {len(broken)} missed a promise."]
    lines += [f"- {row['name']}: {row.get('error') or ', '.join(row['misses'])}" for row in broken]
    return "\n".join(lines)


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m bench.planner_sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="recipes to run, such as '7B-*'")
    parser.add_argument("--cpu", action="store_true", help="run the CPU recipes instead")
    parser.add_argument("--compile-only", action="store_true", help="check only the arenas; needs no GPU")
    parser.add_argument("--output", type=Path, default=BUILD / "bench/planner.json", help="the JSON file")
    parser.add_argument("--timeout", type=float, help="seconds for one run (30, or 600 with --cpu)")
    options = parser.parse_args()
    options.timeout = options.timeout or (600 if options.cpu else 30)
    options.recipes = [
        recipe
        for recipe in (sweep_recipes.ON_CPU if options.cpu else sweep_recipes.ON_GPU)
        if any(fnmatch.fnmatch(recipe.name, pattern) for pattern in options.patterns)
    ]
    if not options.recipes:
        parser.error("no recipe has such a name")
    return options


def open_card():
    from bench.card import Card  # the other modes need no NVML

    card = Card(0)
    os.environ["CUDA_VISIBLE_DEVICES"] = card.uuid
    return card


def sweep(options, scratch):
    card = None if options.cpu or options.compile_only else open_card()
    machine = card.describe() if card else None
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rows = list(
            pool.map(lambda each: compile_recipe(each, scratch / each.name, options.cpu), options.recipes)
        )
    print(f"| {COLUMNS} |\n|{'---|' * (COLUMNS.count('|') + 1)}")
    for recipe, row in zip(options.recipes, rows, strict=True):
        if "plan" in row and not options.compile_only:
            try:
                row |= measure(scratch / row["name"], recipe.timed_steps, card, options.timeout)
            except Exception as error:
                row["error"] = str(error)
            shutil.rmtree(scratch / row["name"], ignore_errors=True)
        row["misses"] = misses(row, options.cpu)
        options.output.write_text(json.dumps({"card": machine, "rows": rows}, indent=1))
        print(table_line(row), flush=True)
    return rows


def main():
    options = parse_options()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        rows = sweep(options, Path(scratch))
    print(f"\n{verdict(rows)}")
    return any(row["misses"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
