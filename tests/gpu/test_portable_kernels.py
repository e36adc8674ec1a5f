"""The kernels' tests again on those of other cards, which a Hopper would never choose."""

import os
import subprocess

import pytest
from conftest import EXIT_SKIPPED
from support.programs import BUILD


@pytest.mark.parametrize(
    "command",
    [
        "test_twins attention",
        "test_twins attention_backward",
        "test_large_attention",
        "test_twins matmul_fp8",
        "test_twins matmul_nf4",
    ],
)
def test_portable_kernels(command):
    program, *cases = command.split()
    result = subprocess.run(
        [BUILD / "tests/gpu" / program, *cases],
        env={**os.environ, "QLC_PORTABLE_KERNELS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    if result.returncode == EXIT_SKIPPED:
        pytest.skip(result.stdout.strip())
    assert result.returncode == 0, result.stderr
