"""Times decoding through generate_tool. A step is a wave of answers, without the reading of their prompts."""

import json
from pathlib import Path

from bench.cases import RECIPES
from bench.ours import execute
from support.programs import BUILD

SCRIPT = Path(__file__).with_name("generate.lua")


def measure(case, card, options):
    log = options.output / f"qlc-{case.name}.log"
    log.write_text("")
    sizes = map(str, (case.rows, case.prompt, case.length, case.steps))
    command = [BUILD / "tests/bench/generate_tool", SCRIPT, RECIPES / f"{case.recipe}.lua", *sizes]
    samples = execute(command, log, card, options.timeout)
    waves = [json.loads(line) for line in log.read_text().splitlines() if line.startswith("{")]
    return {"steps_s": [wave["seconds"] for wave in waves], "peak_bytes": max(samples, default=None)}
