"""device_bytes counts only what the run took, even where the driver cannot tell which process is ours."""

import subprocess
import sys

import pytest
from support.programs import HAS_GPU
from support.ranks import QLRUN, Job, run_job
from support.tiny_model import Project, Result, make_rows

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU and qlc-cuda.so")

DESKTOP = (
    "import signal, torch; x = torch.ones(1 << 29, device='cuda'); print('ready', flush=True); signal.pause()"
)
OWN_PIDS = ("unshare", "--map-root-user", "--pid", "--fork", "--mount-proc")


def test_another_programs_memory_is_not_ours(tmp_path):
    """Where no namespace can be made, this is a container already."""
    hidden = OWN_PIDS if subprocess.run([*OWN_PIDS, "true"]).returncode == 0 else ()
    project = Project(tmp_path)
    project.compile("hardware=local", "parallel={data=1}")
    with Job(sys.executable, "-c", DESKTOP, cwd=tmp_path) as desktop:
        desktop.wait_for(lambda: "ready" in desktop.text())
        (message,) = run_job(*hidden, QLRUN, "plan.bin", cwd=tmp_path)
    assert "finished" in message
    step = Result(tmp_path / "out/plan").steps[-1]
    assert 100 << 20 < step["device_bytes"] <= step["planned_bytes"]


def test_a_long_run_of_uneven_steps_loads_its_kernels_first(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 2}
    project = Project(tmp_path, make_rows(40, shortest=20, longest=450), **sizes)
    settings = ("hardware=local", "precision=bf16", "train.steps=20")
    whole = project.train(*settings, name="whole")
    project.compile(*settings)
    project.run("--stop-after", 10, status=75)  # neither half is long enough to preload
    project.run()
    assert Result(tmp_path / "out/plan").adapter_file.read_bytes() == whole.adapter_file.read_bytes()
    assert len({step["device_bytes"] for step in whole.steps}) == 1
