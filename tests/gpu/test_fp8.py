"""precision = "fp8" on a GPU. QLC_TEST_ON_CPU=1 rehearses on the CPU."""

import os
import subprocess

import pytest
from support import fp8_runs
from support.fp8_runs import FP8_DISTANCE, MODEL, check_gradient_is_near_fp32s
from support.programs import HAS_GPU
from support.tiny_model import Project, make_rows

ON_CPU = os.environ.get("QLC_TEST_ON_CPU") == "1"
QUERY = ["nvidia-smi", "--id=0", "--query-gpu=compute_cap", "--format=csv,noheader"]
HAS_FP8 = HAS_GPU and float(subprocess.check_output(QUERY, text=True)) >= 8.9
pytestmark = pytest.mark.skipif(not (HAS_FP8 or ON_CPU), reason="needs a GPU with FP8 and qlc-cuda.so")

HERE = "hardware=cpu" if ON_CPU else "hardware=local"


@pytest.mark.parametrize("settings", fp8_runs.VARIANTS, ids=str)
def test_the_gradient_is_near_fp32s(tmp_path, settings):
    check_gradient_is_near_fp32s(Project(tmp_path, **MODEL), HERE, *settings)


@pytest.mark.skipif(os.environ.get("QLC_TEST_PRECISION") == "fp16", reason="needs code built for bf16")
@pytest.mark.parametrize("portable", "01")
def test_cublaslt_takes_biases_and_any_number_of_tokens(tmp_path, monkeypatch, portable):
    """These matmuls are too large for the plain kernel, which would refuse them."""
    monkeypatch.setenv("QLC_PORTABLE_KERNELS", portable)
    rows = make_rows(1, 601, 601) + make_rows(3, 700, 700)
    model = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 1, "num_attention_heads": 8}
    project = Project(tmp_path, rows, {"rank": 16}, family="qwen2", max_position_embeddings=1024, **model)
    check_gradient_is_near_fp32s(project, HERE, "execution.micro_batch_tokens=2800")


def test_adapters_keep_bf16s_precision(tmp_path):
    fp8_runs.check_adapters_keep_bf16s_precision(tmp_path, HERE)


def test_packing_changes_no_scale(tmp_path):
    """Attention's tiles move with the packing, and a last bit of bf16 can move a code."""
    assert fp8_runs.distance_between_packings(tmp_path, HERE) < FP8_DISTANCE / 3


def test_a_resumed_run_repeats(tmp_path):
    fp8_runs.check_a_resumed_run_repeats(tmp_path, HERE)
