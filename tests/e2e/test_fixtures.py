"""Plans, token files, checkpoints and adapters that earlier builds wrote still give what they gave."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.grpo import read_samples
from support.programs import ROOT, explain, qlc, qlrun
from support.tiny_model import Result, contents_of, flatten

FIXTURES = ROOT / "tests/fixtures"
JOBS = sorted(
    f"{plan.relative_to(FIXTURES).parts[0]}/{plan.stem}" for plan in FIXTURES.glob("[0-9]*/**/*.bin")
)
RUNS = [job for job in JOBS if (FIXTURES / job).is_dir()]  # the others are for a GPU
OF_THE_MACHINE = ("_per_s", "_bytes")
assert RUNS


@pytest.fixture
def job(request, tmp_path):
    version, name = request.param.split("/")
    folder = shutil.copytree(FIXTURES / version, tmp_path / "stored")
    (plan,) = folder.rglob(f"{name}.bin")
    runs = {run: folder / name / run for run in ("stopped", "finished")}
    return SimpleNamespace(plan=plan, recipe=folder / f"{name}.lua", **runs)


def tensors_in(adapter):
    return flatten(load_file(adapter / "adapter_model.safetensors"))


def assert_finishes_as_stored(job, output):
    """Processors round differently, so the bounds are those of the manual, times 10 in fp16."""
    result = qlrun(job.plan, "--output", output)
    ours, stored = Result(output), Result(job.finished)
    slack = 10 if "loss_scale" in stored.steps[0] else 1
    np.testing.assert_allclose(ours.series("loss"), stored.series("loss"), rtol=1e-4 * slack)
    for line, stored_line in zip(
        ours.steps + ours.evaluations, stored.steps + stored.evaluations, strict=True
    ):
        expected = {key: value for key, value in stored_line.items() if not key.endswith(OF_THE_MACHINE)}
        assert {key: line[key] for key in expected} == pytest.approx(expected, 1e-4 * slack, 1e-4 * slack)
    (checkpoint,) = job.stopped.glob("checkpoints/step-2")
    trained = tensors_in(job.finished / "adapter")
    update = np.linalg.norm(trained - tensors_in(checkpoint / "adapter"))
    assert update > 0 and np.linalg.norm(tensors_in(output / "adapter") - trained) <= 1e-3 * slack * update
    for path in job.finished.glob("*samples.jsonl"):
        answers = (
            [each["answer_ids"] for each in read_samples(run, path.name)] for run in (output, job.finished)
        )
        assert next(answers) == next(answers)
    assert "warning" not in result.stderr
    return result


@pytest.mark.parametrize("job", JOBS, indirect=True)
def test_a_stored_plan_is_listed_and_explained(job):
    assert "adamw" in qlc("dump", job.plan).stdout and explain(job.plan)["fits"]


@pytest.mark.parametrize("job", RUNS, indirect=True)
def test_a_stored_plan_trains(job, tmp_path):
    assert_finishes_as_stored(job, tmp_path / "out")


@pytest.mark.parametrize("compiled_again", [False, True])
@pytest.mark.parametrize("job", RUNS, indirect=True)
def test_a_stored_checkpoint_resumes(job, tmp_path, compiled_again):
    output = shutil.copytree(job.stopped, tmp_path / "out")
    if compiled_again:
        qlc("compile", job.recipe, "-o", job.plan)
    assert "resuming after step" in assert_finishes_as_stored(job, output).stderr


@pytest.mark.parametrize("job", RUNS, indirect=True)
def test_a_stored_run_stays_finished_and_is_reported(job, tmp_path):
    before = contents_of(job.finished / "adapter")
    assert "already finished" in qlrun(job.plan, "--output", job.finished).stderr
    assert contents_of(job.finished / "adapter") == before
    qlc("report", job.finished, "-o", tmp_path / "page.html")
    assert "<svg" in (tmp_path / "page.html").read_text()
