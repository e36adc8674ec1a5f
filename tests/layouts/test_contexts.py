"""`parallel.context` with every feature, on CPU ranks, learns what one device does."""

import pytest
from support.contexts import FEATURES, GRID, assert_matches_one_device, train
from support.layouts import layout_settings
from support.losses import assert_resumes, assert_same_run
from support.programs import ROOT, explain
from support.random_families import SMALL_BATCHES, RandomFamilyJob, assert_same_update
from support.random_jobs import PLAIN
from support.tiny_model import Result

THREE = layout_settings({"context": 3})


@pytest.mark.parametrize("name", FEATURES)
def test_a_context_matches_one_device(tmp_path, name):
    assert_matches_one_device(tmp_path, FEATURES[name])


@pytest.mark.parametrize("seed", range(12))
def test_a_random_family_gives_the_plain_update(tmp_path, seed):
    job = RandomFamilyJob(tmp_path, seed)
    pins = (SMALL_BATCHES, f"execution.recompute={'all' if seed % 2 else 'none'}")
    assert_same_update(job.train(*THREE, *pins), job.train(PLAIN), job.start)


def test_a_stop_changes_no_bit(tmp_path):
    trial = FEATURES["router loss"]
    project, job = trial.project(tmp_path)
    assert_resumes(project, train(project, "whole", job, trial.layout), "whole")


def test_a_checkpoint_resumes_in_any_layout(tmp_path):
    project, job = GRID["qwen3_5 text, dpo, context 3"].project(tmp_path)
    job += ("train.steps=6",)
    layouts = [{"context": 3}, {"data": 1}, {"context": 2, "pipeline": 2}, {"shard": 2}, {"context": 4}]
    for step, layout in enumerate(layouts, 1):
        project.compile(*job, *layout_settings(layout))
        project.run("--stop-after", step, status=75)
    assert "resuming after step 5" in project.run().stderr
    assert_same_run(Result(tmp_path / "out/plan"), project.train(*job, name="alone"), project.start)


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/long/*.lua")), ids=lambda path: path.stem)
def test_a_long_recipe_fits(path):
    assert all(device["total_bytes"] <= device["capacity_bytes"] for device in explain(path)["devices"])
