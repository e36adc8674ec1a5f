"""`make bench-compile`: the CPU time and peak memory of `qlc compile`, for some of the cases."""

import os
import subprocess
import tempfile

from bench.cases import RECIPES
from support.programs import BUILD, set_flags

RUNS, LIMIT_S, MIB = 3, 3, 1 << 20
STACK = ", ".join(f'lora {{ name = "a{number}" }}' for number in range(1, 65))
CASES = {name: (name, []) for name in ("fast", "tight", "70b", "moe")}
CASES["64 adapters"] = ("fast", [f"adapters={{ {STACK} }}", 'hardware=gpus { "H100" }'])


def measure(recipe, settings):
    with tempfile.TemporaryDirectory() as folder:
        command = [BUILD / "qlc", "compile", RECIPES / f"{recipe}.lua", "-o", f"{folder}/plan.bin"]
        process = subprocess.Popen([*command, *set_flags(settings)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss


def main():
    for name, case in CASES.items():
        seconds, peak_bytes = min(measure(*case) for _ in range(RUNS))
        print(f"{name}: {seconds:.2f} s, {peak_bytes / MIB:.0f} MiB", flush=True)
        assert seconds < LIMIT_S


if __name__ == "__main__":
    main()
