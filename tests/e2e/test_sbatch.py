"""The #SBATCH lines of `qlc explain`."""

import pytest
from support.programs import explain, qlc
from support.tiny_model import Project

GIB = 1 << 30
NODES = ('hardware=gpus{"H100",count=8,per_node=4}', "parallel={data=8}", "train.global_batch=8")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, num_hidden_layers=2)


def test_explain_says_what_to_ask_slurm_for(project):
    project.compile(*NODES, "train.steps=1000000")
    plan = explain(project.folder / "plan.bin")
    slurm, node_bytes = plan["slurm"], 4 * plan["devices"][0]["host_bytes"]
    assert node_bytes < slurm["mem_gib"] * GIB < 1.1 * node_bytes + GIB
    assert plan["predicted_seconds"] < 60 * slurm["time_minutes"] < 1.25 * plan["predicted_seconds"] + 660
    hours, minutes = divmod(slurm["time_minutes"], 60)
    flags = f"nodes=2 ntasks-per-node=4 gpus-per-node=4 mem={slurm['mem_gib']}G time={hours}:{minutes:02}:00"
    assert slurm["lines"] == [f"#SBATCH --{flag}" for flag in flags.split()]
    assert qlc("explain", "plan.bin", cwd=project.folder).stdout.splitlines()[-5:] == slurm["lines"]


def test_no_gpus_are_asked_for_a_cpu_and_no_time_without_the_data(project):
    (project.folder / "rows.jsonl").unlink()
    lines = project.explain("train.steps=nil")["slurm"]["lines"]
    assert [line.split("=")[0] for line in lines] == [
        "#SBATCH --nodes",
        "#SBATCH --ntasks-per-node",
        "#SBATCH --mem",
    ]
