"""Dequantizing on a stream of its own changes neither a bit of the result nor the peak of memory."""

import pytest
from support.layouts import LAYOUTS, layout_settings, project_for, train
from support.programs import ROOT, explain, qlc

AHEAD, SHORT = "execution.decode_ahead=true", "train.steps=3"
LATE = {"QLC_DELAY_ASYNC": "1"}
JOBS = {
    "fused": (),
    "unfused": ("execution.fuse=false",),
    "int8 and DoRA": ("quant=int8{}", "adapters={lora{dora=true}}"),
    "fp8": ("precision=fp8",),
    "recomputed in chunks": ("execution.recompute=all", "execution.mlp_rows=16"),
    "streamed": ("execution.stream_weights=true",),  # the last layer fetches none
    "sharded stages": layout_settings(LAYOUTS["shard 2 x pipeline 2"]),
}


def lower_bounds(plan):
    return [device["lower_bound_bytes"] for device in explain(plan)["devices"]]


@pytest.mark.parametrize("name", JOBS)
def test_the_result_and_the_peak_stay(tmp_path, name):
    project = project_for(tmp_path, "sft")
    expected = train(project, "in-line", SHORT, *JOBS[name])
    result = train(project, "ahead", SHORT, *JOBS[name], AHEAD, env=LATE)
    assert "on dequantize" in qlc("dump", tmp_path / "ahead.bin").stdout
    assert "on dequantize" not in qlc("dump", tmp_path / "in-line.bin").stdout
    assert result.adapter_file.read_bytes() == expected.adapter_file.read_bytes()
    assert result.evaluations[-1]["eval_loss"] == expected.evaluations[-1]["eval_loss"]
    assert lower_bounds(tmp_path / "ahead.bin") == lower_bounds(tmp_path / "in-line.bin")


def test_a_gpu_dequantizes_nearly_all_weights_ahead_unless_pinned_or_streaming(tmp_path):
    def share_ahead(*flags):
        flags += ("--set", "execution.fuse_dequantizing=false")
        qlc("compile", ROOT / "recipes/bench/tight.lua", "-o", tmp_path / "plan.bin", *flags)
        lines = qlc("dump", "--full", tmp_path / "plan.bin").stdout.splitlines()
        dequantizes = [line for line in lines if "dequantize" in line]
        return sum("on dequantize" in line for line in dequantizes) / len(dequantizes)

    assert share_ahead() > 0.95
    assert share_ahead("--set", "execution.decode_ahead=false") == 0
    assert share_ahead("--set", "execution.stream_weights=true", "--set", "execution.offload=true") < 0.1


def test_pinning_it_off_is_predicted_to_cost_time():
    recipe = ROOT / "recipes/bench/single.lua"
    ahead, in_line = explain(recipe), explain(recipe, "execution.decode_ahead=false")
    assert in_line["predicted_tokens_per_s"] < ahead["predicted_tokens_per_s"]


def test_the_profile_shows_the_stream(tmp_path):
    project = project_for(tmp_path, "sft")
    project.compile(AHEAD)
    assert "dequantize, beside the above" in project.run("--profile").stdout
