"""Quantized weights, fp16 and 8-bit moments on the GPU. QLC_TEST_ON_CPU=1 rehearses on the CPU."""

import os

import numpy as np
import pytest
from support import narrow_runs, wide_stream
from support.narrow_runs import EIGHT_BITS, stopped, update_distance
from support.programs import HAS_GPU, qlc
from support.quantized_model import convert_to_fp8, quantize_folder
from support.tiny_model import Project, Result, assert_gradients_match, first_step, flatten, make_rows

ON_CPU = os.environ.get("QLC_TEST_ON_CPU") == "1"
pytestmark = pytest.mark.skipif(not (HAS_GPU or ON_CPU), reason="needs a GPU and qlc-cuda.so")

HERE, FP32 = "hardware=cpu" if ON_CPU else "hardware=local", "precision=fp32"


def test_the_fp16_loss_follows_fp32(tmp_path):
    narrow_runs.check_fp16_follows_fp32(tmp_path, HERE)


@pytest.mark.parametrize("family", wide_stream.GEMMAS)
def test_a_stream_past_fp16s_range_follows_fp32(tmp_path, family):
    wide_stream.check_a_wide_stream_follows_fp32(tmp_path, family, HERE)


@pytest.mark.parametrize("settings", [(), (EIGHT_BITS,)], ids=str)
def test_a_run_recovers_from_a_forced_overflow(tmp_path, settings):
    narrow_runs.check_recovery_from_overflow(tmp_path, HERE, *settings)


def test_a_nan_loss_stops_the_run(tmp_path):
    narrow_runs.check_a_nan_loss_stops_the_run(tmp_path, HERE)


def test_the_fp16_gradient_of_the_tensor_core_kernels_is_close_to_fp32s(tmp_path):
    rows, adapter = make_rows(4, shortest=150, longest=450), {"rank": 16, "alpha": 32, "dropout": 0.1}
    project = Project(tmp_path, rows, adapter, hidden_size=256, intermediate_size=704, num_hidden_layers=2)
    half, full = (flatten(first_step(project, HERE, f"precision={name}")[1]) for name in ("fp16", "fp32"))
    distance = np.linalg.norm(half - full) / np.linalg.norm(full)
    print(f"\nfp16 gradient against fp32: {distance:.1e}")
    assert distance < 5e-3


@pytest.mark.parametrize(
    ("stored", "settings"),
    [
        (None, ("quant=fp4 {}",)),
        (None, ("quant=int8 {}", "execution.stream_weights=true")),
        ("nf4", ("execution.stream_weights=true",)),
        ("fp4", ()),
        ("int8", ()),
    ],
    ids=str,
)
def test_each_format_gives_the_cpus_gradient(tmp_path, stored, settings):
    project = Project(tmp_path)
    if stored:
        quantize_folder(project.folder / "model", stored, nested=stored == "nf4", skipped=["k_proj"])
    ours, cpu = (first_step(project, where, FP32, *settings)[1] for where in (HERE, "hardware=cpu"))
    assert_gradients_match(ours, cpu)


@pytest.mark.parametrize(
    ("block", "settings"), [((32, 48), ()), (None, ()), (None, ("model.weights=random",))], ids=str
)
def test_an_fp8_checkpoint_gives_the_cpus_gradient(tmp_path, block, settings):
    project = Project(tmp_path)
    convert_to_fp8(project.folder / "model", block)
    ours, cpu = (first_step(project, where, FP32, *settings)[1] for where in (HERE, "hardware=cpu"))
    assert_gradients_match(ours, cpu)


def test_8_bit_moments_follow_the_cpus_and_repeat_when_resumed(tmp_path):
    project, settings = Project(tmp_path, adapter={"rank": 68}), (FP32, EIGHT_BITS, "train.steps=20")
    ours, cpu = project.train(HERE, *settings, name="whole"), project.train(*settings, name="cpu")
    distance = update_distance(ours, cpu, project.start)
    print(f"\n8-bit moments against the CPU's: update {distance:.1e}")
    assert distance < 0.01
    stopped(project, 10, HERE, *settings)
    project.run()
    assert Result(project.folder / "out/plan").adapter_file.read_bytes() == ours.adapter_file.read_bytes()


@pytest.mark.parametrize(
    "settings", [("precision=bf16",), ("precision=fp16", "execution.stream_weights=true")], ids=str
)
def test_matmuls_that_read_codes_are_as_close_to_fp32_as_those_that_do_not(tmp_path, settings):
    sizes = {"hidden_size": 512, "intermediate_size": 1088, "head_dim": 128, "num_hidden_layers": 2}
    project = Project(tmp_path, make_rows(4, shortest=100, longest=250), **sizes)
    full = flatten(first_step(project, HERE, FP32)[1])
    staged, fused = (
        np.linalg.norm(
            flatten(first_step(project, HERE, *settings, f"execution.fuse_dequantizing={pin}")[1]) - full
        )
        for pin in ("false", "true")
    )
    assert "matmul_nf4" in qlc("dump", tmp_path / "plan.bin").stdout
    assert fused < 1.2 * staged
