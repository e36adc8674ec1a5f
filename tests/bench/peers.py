"""Runs the peers, each workload in a fresh process so that none inherits another's memory.

All processes import at once. Then a few of one peer's load and compile together, and are timed one after
another while the rest wait.
"""

import contextlib
import itertools
import json
import os
import select
import signal
import subprocess
import time
from pathlib import Path

from bench.cases import CASES, FASTEST_BATCHING, MeasurementError

TESTS = Path(__file__).resolve().parents[1]
OFFLINE = {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_DISABLE_AUTO_UPDATES": "1"}
MOST_LOADED = 5  # each holds 7 to 9 GiB of the card while it waits


class Worker:
    """A peer_worker process. Once a stage has failed, every later one fails with the same message."""

    def __init__(self, peer, workload, case_names, options):
        self.peer, self.workload, self.case_names = peer, workload, case_names
        self.timeout_s = options.timeout
        self.process = self.failure = None
        self.versions = {}
        name = f"{peer}-{case_names[0]}"
        self.log = options.output / f"{name}.log"
        try:
            self.start(options, options.scratch / name)
        except OSError as error:
            self.failure = f"{error.filename}: {error.strerror}"

    def start(self, options, folder):
        folder.mkdir()  # Unsloth writes generated code into the current folder
        arguments = [self.peer, options.scratch / self.workload["model"], json.dumps(self.workload)]
        search_path = os.pathsep.join([*options.pythonpath.get(self.peer, []), str(TESTS)])
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [options.python[self.peer], "-m", "bench.peer_worker", *arguments],
                cwd=folder,
                env={**os.environ, **OFFLINE, "PYTHONPATH": search_path},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )
        self.deadline_s = time.monotonic() + self.timeout_s

    def proceed(self):
        self.deadline_s = time.monotonic() + self.timeout_s
        if not self.failure:
            with contextlib.suppress(BrokenPipeError):  # `answer` will find that it has ended
                self.process.stdin.write(b"\n")

    def read_answer(self):
        if not select.select([self.process.stdout], [], [], max(self.deadline_s - time.monotonic(), 0))[0]:
            return {"error": f"no answer in {self.timeout_s:g} s"}
        line = self.process.stdout.readline()
        return json.loads(line) if line else {"error": f"ended with status {self.process.wait()}"}

    def answer(self):
        """Gives the current stage's result, or nothing if the worker has failed."""
        answer = {} if self.failure else self.read_answer()
        if "error" in answer:
            self.failure = answer["error"]
            self.stop()
            return {}
        return answer

    def measure(self, card):
        if not self.failure:
            with card.sampling(self.process.pid) as samples:
                self.proceed()
                timed = self.answer()
            self.stop()
        if self.failure:
            raise MeasurementError(self.failure)
        return {**timed, "peak_bytes": max(samples, default=None)}

    def stop(self):
        """Ends the process, and the compilers that it started."""
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None


def hunger(workload):
    tokens = workload["rows"] * workload["length"]
    return workload["recompute"] == "off", tokens, workload["dropout"], workload["model"]


def workloads(peer, selection, batching=FASTEST_BATCHING):
    """Gives (workload, case names), one for all cases that ask the same of the peer."""
    sharing = {}
    for case in (CASES[name] for name, stack in selection if stack == peer):
        workload = {
            key: getattr(case, key)
            for key in ("model", "rows", "length", "uneven", "dropout", "loss", "shared", "steps")
        }
        workload |= {"recompute": case.recompute[peer], "batching": batching}
        sharing.setdefault(json.dumps(workload), (workload, []))[1].append(case.name)
    # The hungriest go last, when the others have given their memory back.
    return sorted(sharing.values(), key=lambda entry: hunger(entry[0]))


def finish_imports(workers):
    for worker in workers:
        worker.versions = worker.answer()


def groups(workers):
    """Gives the lists of workers that share the card."""
    for _, of_one_peer in itertools.groupby(workers, lambda worker: worker.peer):
        waiting = list(of_one_peer)
        yield from (waiting[start : start + MOST_LOADED] for start in range(0, len(waiting), MOST_LOADED))


def load_together(workers):
    for worker in workers:
        worker.proceed()
    for worker in workers:
        worker.answer()
