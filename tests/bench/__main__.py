"""`make bench`: times qlc and its peers on one GPU. docs/reference/performance.md describes the method."""

import argparse
import contextlib
import datetime
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pynvml
from bench import cases, checkpoint, generation, ours, parts, peers, report
from bench.card import Card
from support.programs import BUILD, ROOT

ENVIRONMENTS = {"unsloth": "unsloth", "liger": "bench", "plain": "bench"}
PARTS = parts.divide()


def peer_and_path(word):
    peer, _, path = word.partition("=")
    if peer not in cases.PEERS or not path:
        raise argparse.ArgumentTypeError(f"expected PEER=PATH, with PEER one of {', '.join(cases.PEERS)}")
    return peer, os.path.abspath(path)


def parse_options():
    parser = argparse.ArgumentParser(
        prog="bench",
        description="Time qlc beside the Python QLoRA stacks.",
        epilog="\n".join(f"part {number}: {' '.join(names)}" for number, names in enumerate(PARTS, 1)),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    for_peer = {"type": peer_and_path, "action": "append", "default": [], "metavar": "PEER=PATH"}
    add("cases", nargs="*", metavar="CASE[:STACKS]", help=f"any of {', '.join(cases.CASES)}; all by default")
    numbers = range(1, len(PARTS) + 1)
    add(
        "--part",
        type=int,
        choices=numbers,
        help="one part's cases, in under ten minutes; they are listed below",
    )
    add("--stacks", default=",".join(cases.STACKS), help="for cases that name none (%(default)s)")
    batchings = {"choices": cases.BATCHINGS, "default": cases.FASTEST_BATCHING}
    add("--batching", **batchings, help="how a peer takes a step of `uneven` (%(default)s)")
    add("--gpu", type=int, default=0, help="the card's index in nvidia-smi (0)")
    add("--output", type=Path, default=BUILD / "bench", help="the folder for results.json and logs")
    add("--temporary", type=Path, help="where the peers' 40 GB of checkpoints go, instead of TMPDIR")
    add("--python", **for_peer, help="a peer's interpreter, instead of the one in .venv")
    add("--pythonpath", **for_peer, help="a folder of packages for a peer; may be repeated")
    add("--timeout", type=float, default=600, help="the most seconds for one stage of one measurement (600)")
    add("--commit", help="qlc's version, where git cannot tell it")
    options = parser.parse_intermixed_args()
    if options.part and options.cases:
        parser.error("give a part or cases, not both")
    options.results = options.output / (f"part-{options.part}.json" if options.part else "results.json")
    options.cases = PARTS[options.part - 1] if options.part else options.cases
    try:
        options.selection = cases.select(options.cases, options.stacks.split(","))
    except ValueError as error:
        parser.error(str(error))
    defaults = {peer: ROOT / ".venv" / name / "bin/python" for peer, name in ENVIRONMENTS.items()}
    options.python = defaults | dict(options.python)
    options.pythonpath = {
        peer: [path for owner, path in options.pythonpath if owner == peer] for peer in cases.PEERS
    }
    return options


def current_commit():
    command = ["git", "-C", ROOT, "describe", "--always", "--dirty"]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return "unknown"


class Results:
    """One run's record. It is saved after every measurement, so an interrupted run keeps what it has."""

    def __init__(self, card, options):
        self.path, self.started_s = options.results, time.monotonic()
        self.run = {
            "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
            "card": card.describe(),
            "versions": {cases.OURS: {"commit": options.commit or current_commit()}},
            "results": [],
        }
        self.save()

    def save(self):
        self.path.write_text(json.dumps(self.run, indent=1) + "\n")

    def note(self, text):
        print(f"{time.monotonic() - self.started_s:4.0f} s  {text}", file=sys.stderr)

    def add(self, stack, case_names, measure, *arguments):
        try:
            outcome = measure(*arguments)
        except (cases.MeasurementError, OSError) as error:
            outcome = {"error": str(error)}
        for case in (cases.CASES[name] for name in case_names):
            result = {"case": case.name, "stack": stack, "rows": case.rows, "length": case.length}
            result.update(limit_gib=case.limit_gib, **outcome)
            if stack in case.recompute:
                result["recompute"] = case.recompute[stack]
            self.run["results"].append(result)
            summary = result.get("error") or f"{report.tokens_per_s(result):,.0f} tokens/s"
            self.note(f"{case.name}, {stack}: {summary}")
        self.save()


def start_workers(options, cleanup, note):
    workers = []
    for peer in cases.PEERS:
        for workload, case_names in peers.workloads(peer, options.selection, options.batching):
            workers.append(peers.Worker(peer, workload, case_names, options))
            cleanup.callback(workers[-1].stop)
    for model in {worker.workload["model"] for worker in workers if not worker.failure}:
        checkpoint.write(options.scratch / model, cases.RECIPES / model / "config.json")
        note(f"wrote the peers' checkpoint of {model}")
    peers.finish_imports(workers)
    return workers


def measure_all(card, options):
    results = Results(card, options)
    with contextlib.ExitStack() as cleanup:
        scratch = tempfile.TemporaryDirectory(prefix="qlc-bench-", dir=options.temporary)
        options.scratch = Path(cleanup.enter_context(scratch)).resolve()
        for name, stack in options.selection:
            if stack == cases.OURS:
                case = cases.CASES[name]
                results.add(stack, [name], (generation if case.prompt else ours).measure, case, card, options)
        # Only now, because `70b` pins 81 GiB of the host's memory.
        workers = start_workers(options, cleanup, results.note)
        for group in peers.groups(workers):
            peer = group[0].peer
            results.note(f"loading {peer}")
            peers.load_together(group)
            results.note(f"timing {peer}")
            for worker in group:
                results.run["versions"].setdefault(peer, {}).update(worker.versions)
                results.add(peer, worker.case_names, worker.measure, card)
    return results


def main():
    options = parse_options()
    # The workers have sessions of their own, so only our clean-up ends them.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    card = Card(options.gpu)
    if busy := card.bytes_by_process():
        sys.exit(f"bench: GPU {options.gpu} is in use by process {min(busy)}; timing needs an idle card")
    os.environ["CUDA_VISIBLE_DEVICES"] = card.uuid
    options.output.mkdir(parents=True, exist_ok=True)
    results = measure_all(card, options)
    print(f"\n{report.render(results.run)}\n")
    if set(options.selection) == set(cases.select([])):
        report.publish(results.run, report.PAGE)
        print(f"Wrote {results.path} and the table in {report.PAGE}.")
    else:
        print(f"Wrote {results.path}. The run was partial: `python -m bench.report` merges and publishes.")


if __name__ == "__main__":
    try:
        main()
    except pynvml.NVMLError as error:
        sys.exit(f"bench: cannot use the NVIDIA GPU: {error}")
    except OSError as error:
        sys.exit(f"bench: {error}")
