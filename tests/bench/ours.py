"""Runs a case through qlc and qlrun as a user would, and reads the steps from metrics.jsonl."""

import json
import subprocess

from bench.cases import RECIPES, MeasurementError
from support.programs import BUILD, ROOT


def execute(command, log, card, timeout_s):
    """Gives the samples of the program's device memory."""
    with log.open("a") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            with card.sampling(process.pid) as samples:
                status = process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            raise MeasurementError(f"{command[0].name} did not end in {timeout_s:g} s") from None
        finally:
            process.kill()
    if status != 0:
        prefix = f"{command[0].name}: "
        messages = [line for line in log.read_text().splitlines() if line.startswith(prefix)]
        explained = messages and status > 0
        raise MeasurementError(
            messages[-1].replace(f"{ROOT}/", "") if explained else f"{prefix}ended with status {status}"
        )
    return samples


def read_steps(path, case):
    steps = [json.loads(line) for line in path.read_text().splitlines()]
    if [step["tokens"] for step in steps] != case.step_tokens:
        raise MeasurementError(f"the recipe's steps are not {case.rows} x {case.length} tokens")
    return {
        "steps_s": [step["tokens"] / step["tokens_per_s"] for step in steps],
        "losses": [step["loss"] for step in steps],
        **{key: steps[-1][key] for key in steps[-1].keys() & {"busiest_expert"}},
    }


def measure(case, card, options):
    folder, log = options.scratch / f"qlc-{case.name}", options.output / f"qlc-{case.name}.log"
    plan = folder / "plan.bin"
    log.write_text("")
    recipe, steps = RECIPES / f"{case.name}.lua", f"train.steps={case.steps}"
    execute([BUILD / "qlc", "compile", recipe, "-o", plan, "--set", steps], log, card, options.timeout)
    samples = execute([BUILD / "qlrun", plan, "--output", folder / "out"], log, card, options.timeout)
    return {**read_steps(folder / "out/metrics.jsonl", case), "peak_bytes": max(samples, default=None)}
