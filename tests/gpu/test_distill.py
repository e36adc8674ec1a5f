"""Distillation on the GPU against the CPU. QLC_TEST_ON_CPU=1 rehearses on the CPU."""

import os

import numpy as np
import pytest
from support.distilling import JOB, taught_project
from support.losses import assert_resumes, assert_same_run
from support.programs import HAS_GPU
from support.tiny_model import first_step, flatten

ON_CPU = os.environ.get("QLC_TEST_ON_CPU") == "1"
pytestmark = pytest.mark.skipif(not (HAS_GPU or ON_CPU), reason="needs a GPU and qlc-cuda.so")
HARDWARE = "hardware=cpu" if ON_CPU else "hardware=local"


def test_fp32_with_a_streamed_teacher_matches_the_cpu(tmp_path):
    project, _ = taught_project(tmp_path)
    job = (*JOB, "train.steps=20")
    ours = project.train(*job, HARDWARE, "execution.stream_weights=true", "execution.head_rows=40")
    assert_same_run(ours, project.train(*job, name="cpu"), project.start)
    assert_resumes(project, ours, "plan")


def test_the_students_own_answers_match_the_cpus(tmp_path):
    project, _ = taught_project(tmp_path)
    job = (*JOB, "loss.on_policy=0.5", "loss.max_new_tokens=6")
    assert_same_run(project.train(*job, HARDWARE), project.train(*job, name="cpu"), project.start)


@pytest.mark.parametrize(("precision", "beta", "tolerance"), [("bf16", 0, 0.05), ("fp16", 1, 0.01)])
def test_a_16_bit_gradient_is_near_the_cpus(tmp_path, precision, beta, tolerance):
    project, _ = taught_project(tmp_path, teacher={"family": "gemma2", "vocab_size": 333})
    job = (*JOB[:2], f"loss.beta={beta}")
    exact = flatten(first_step(project, *job, name="cpu")[1])
    ours = flatten(first_step(project, *job, f"precision={precision}", HARDWARE)[1])
    assert np.linalg.norm(ours - exact) < tolerance * np.linalg.norm(exact)
