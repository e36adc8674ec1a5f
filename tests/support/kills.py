"""Kills runs at random moments, and compares what they end with to a run that was left alone."""

import json
import os
import random
import re
import shutil
import signal
import struct
import time
from collections import Counter
from contextlib import suppress

from support.pairs import make_pairs
from support.ranks import PATIENCE_S, QLRUN, Job, wait_until
from support.tiny_model import Project, contents_of, make_rows

JOB = ("train.steps=30", "data.shuffle=true", "data.holdout=3", "train.eval_every=4", "train.save_every=3")
TIMINGS = ("tokens_per_s", "device_bytes", "rank_device_bytes")
MOMENTS = ("training", "saving", "training", "starting", "saving")


def project_for(folder, pairs=False):
    rows = make_pairs(22, longest=8) if pairs else make_rows(22, longest=20)
    return Project(folder, rows, adapter={"dropout": 0.1}, num_hidden_layers=2)


def history(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in TIMINGS} for line in lines]


def event_files(folder):
    return sorted(folder.glob("tensorboard/*"))


def summary_events(folder):
    """The step and time of each. qlrun starts an event with the time and the step, here below 128."""
    data, events = b"".join(path.read_bytes() for path in event_files(folder)), []
    while data:
        length, seconds, step, key = struct.unpack_from("<Q5xdxBB", data)
        events += [(step, seconds)] if key >> 3 == 5 else []
        data = data[length + 16 :]
    return events


def assert_same_run(output, whole):
    """Both are output folders."""
    assert contents_of(output / "adapter") == contents_of(whole / "adapter")
    assert history(output) == history(whole)
    assert [step for step, _ in summary_events(output)] == [line["step"] for line in history(whole)]
    assert not list(output.glob(".*"))
    for samples in whole.glob("*samples.jsonl"):
        assert (output / samples.name).read_bytes() == samples.read_bytes()


def newest_checkpoint(output):
    return max((int(path.name.removeprefix("step-")) for path in output.glob("checkpoints/*")), default=0)


class Attempt(Job):
    """One start of plan.bin."""

    def __init__(self, project, output, flags):
        self.output, self.earlier_starts = output, len(event_files(output))
        scratch = {"TMPDIR": project.folder, "OMPI_MCA_btl_vader_backing_directory": project.folder}
        super().__init__(QLRUN, "plan.bin", "--output", output, *flags, cwd=project.folder, env=scratch)

    def watch_for(self, condition):
        """Or for the run's end. A save takes only milliseconds, so this looks often."""
        deadline = time.monotonic() + PATIENCE_S
        while not condition() and self.process.poll() is None:
            assert time.monotonic() < deadline, self.text()
            time.sleep(0.0002)

    def began_training(self):
        return len(event_files(self.output)) > self.earlier_starts

    def kill_at(self, moment, chance, start_s, training_s):
        """Kills the launcher, one rank or every process. Gives whether that cut the run short."""
        if moment == "starting":
            time.sleep(chance.uniform(0, start_s))
        else:
            self.watch_for(self.began_training)
        ranks = [[pid] for pid, _ in self.ranks().values()]
        victims = chance.choice([[self.process.pid], list(self.processes()), *ranks])
        if moment != "starting":
            time.sleep(chance.uniform(0, training_s / 3))
        if moment == "saving":
            self.watch_for((self.output / ".draft").exists)
            time.sleep(chance.uniform(0, 0.002))
        for pid in victims if self.process.poll() is None else ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        status = self.process.wait(PATIENCE_S)
        wait_until(lambda: not self.processes())
        assert status in (0, -signal.SIGKILL) or re.search("died|killed by", self.text()), self.text()
        return status != 0


def check_kills(project, kills, *settings, flags=(), seed=0):
    """A run that finishes is compared and begun again, until so many kills have landed."""
    whole, output = project.folder / "whole", project.folder / "killed"
    project.compile(*JOB, *settings)
    began = time.monotonic()
    with Attempt(project, whole, flags) as attempt:
        attempt.watch_for(attempt.began_training)
        loaded = time.monotonic()
        attempt.finish(0)
    durations_s = loaded - began, time.monotonic() - loaded

    chance, counts = random.Random(seed), Counter()
    while counts["kills"] < kills or output.exists():
        saved_step = newest_checkpoint(output)
        with Attempt(project, output, flags) as attempt:
            if counts["kills"] < kills:
                killed = attempt.kill_at(MOMENTS[counts["kills"] % len(MOMENTS)], chance, *durations_s)
            else:
                killed = attempt.finish(0)
            assert "damaged" not in attempt.text() and newest_checkpoint(output) >= saved_step
            if "tokens/s" in attempt.text() and saved_step:
                assert f"resuming after step {saved_step}\n" in attempt.text()
        if killed:
            counts.update(
                {"kills": 1, "during saves": int(attempt.began_training() and any(output.glob(".*")))}
            )
            continue
        assert_same_run(output, whole)
        assert contents_of(output / "checkpoints") == contents_of(whole / "checkpoints")
        shutil.rmtree(output)
        counts["runs compared"] += 1
    print(f"\n{dict(counts)}")
    return counts
