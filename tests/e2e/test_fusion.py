"""Fusions that change a step's instructions: each happens where it should, and keeps the gradient."""

import pytest
from support.programs import ROOT, qlc, set_flags
from support.tiny_model import Project, assert_gradients_match, first_step, make_rows

PLAIN = "execution.fuse=false"


def instructions(project, *ops):
    lines = qlc("dump", "--full", project.folder / "plan.bin").stdout.splitlines()
    return [line for line in lines if any(f" = {op} " in line for op in ops)]


def assert_trains_plainly(project, *settings):
    """Leaves the plan that has the settings."""
    expected_line, expected = first_step(project, PLAIN)
    line, gradient = first_step(project, *settings)
    assert line["loss"] == pytest.approx(expected_line["loss"], rel=1e-5)
    assert_gradients_match(gradient, expected)


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_gates_norms_and_rope_hold_their_narrow_matmuls(tmp_path, family):
    project = Project(tmp_path, family=family, num_hidden_layers=2)
    assert_trains_plainly(project)
    gradients = instructions(project, "gated_narrow_backward")
    assert len(gradients) == len(instructions(project, "gated_narrow", "matmul_gated")) == 2
    assert all(" b=" in line and " dnext=" in line for line in gradients)
    norms = instructions(project, "rmsnorm_narrow_backward")  # the first norm needs no gradient
    assert [(" b=" in line, " dnext=" in line) for line in norms] == [
        (True, True),
        (False, True),
        (True, True),
    ]
    assert len(instructions(project, "rmsnorm_narrow")) == 2 * 2
    assert len(instructions(project, "rope_narrow_backward")) == 2
    assert len(instructions(project, "narrow_backward")) == 2  # down's


def test_the_largest_matmuls_can_stage_half_of_their_weights_at_a_time(tmp_path):
    project = Project(tmp_path, family="qwen2", num_hidden_layers=2)
    project.compile()
    whole = sum("layers.1." in line for line in instructions(project, "matmul", "matmul_gated"))
    assert_trains_plainly(project, "execution.halve_weights=true")
    halved = sum("layers.1." in line for line in instructions(project, "matmul"))
    assert halved == whole + 2  # gate and up, in both directions


@pytest.mark.parametrize(("trained", "skips"), [("end", True), ("all", False)])
def test_the_last_layer_leaves_out_rows_that_predict_nothing(tmp_path, trained, skips):
    rows = [row | {"labels": row["input_ids"]} if trained == "all" else row for row in make_rows(8, 30)]
    project = Project(tmp_path, rows, num_hidden_layers=2)
    assert_trains_plainly(project, "execution.recompute=all", "execution.mlp_rows=32")
    gates = instructions(project, "gated_narrow", "matmul_gated")
    assert {"targets" in line for line in gates if "layers.1." in line} == {skips}
    assert {"targets" in line for line in gates if "layers.0." in line} == {False}


@pytest.mark.parametrize(
    "settings", [(), ("execution.recompute=all", "execution.mlp_rows=32"), ("data.holdout=2",)], ids=str
)
def test_weights_that_are_kept_dequantized_give_the_same_bits(tmp_path, settings):
    project = Project(tmp_path, num_hidden_layers=2)
    expected = project.train("train.steps=2", *settings, name="packed")
    result = project.train("train.steps=2", "execution.keep_dequantized=true", *settings)
    assert result.adapter_file.read_bytes() == expected.adapter_file.read_bytes()
    after_loading = qlc("dump", tmp_path / "plan.bin").stdout.partition("block forward")[2]
    assert "= pads" in after_loading
    assert "= matmul" in after_loading and "dequantize_nf4" not in after_loading


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", ()),
        ("qwen2", ("quant=fp4 {}", "execution.recompute=all", "execution.mlp_rows=32")),
        ("qwen3", ("execution.stream_weights=true", "execution.decode_ahead=true")),
    ],
)
def test_matmuls_can_read_their_weights_as_they_are_stored(tmp_path, family, settings):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
    project = Project(tmp_path, family=family, num_hidden_layers=2, **sizes, head_dim=64)
    expected_line, expected = first_step(project, *settings)
    line, gradient = first_step(project, *settings, "execution.fuse_dequantizing=true")
    assert line["loss"] == pytest.approx(expected_line["loss"], rel=1e-5)
    assert_gradients_match(gradient, expected)
    assert instructions(project, "matmul_nf4")
    assert not instructions(project, "dequantize_nf4") + instructions(project, "dequantize_fp4")


@pytest.mark.parametrize(("rank", "holds_narrow"), [(16, True), (32, False)])
def test_a_matmul_ends_with_its_gate(tmp_path, rank, holds_narrow):
    project = Project(tmp_path, adapter={"rank": rank}, num_hidden_layers=2)
    assert_trains_plainly(project)
    assert [" next=" in line for line in instructions(project, "matmul_gated")] == [holds_narrow] * 2


def test_a_gate_stays_apart_where_it_would_raise_the_peak(tmp_path):
    """With so few rows, the peak is where the last layer's widest weights are staged."""
    project = Project(tmp_path, num_hidden_layers=2, hidden_size=256, intermediate_size=1024)
    project.compile("quant=nf4", "execution.micro_batch_tokens=64", "execution.keep_dequantized=false")
    assert ["layers.0." in line for line in instructions(project, "matmul_gated")] == [True]


@pytest.mark.parametrize(
    "settings", [("hardware.memory=14GiB",), ("hardware.memory=16GiB", "adapters={lora{dora=true}}")], ids=str
)
def test_dpos_reference_has_the_forward_blocks_kernels(tmp_path, settings):
    flags = set_flags(["loss=dpo {}", *settings])
    qlc("compile", ROOT / "recipes/bench/pairs.lua", "-o", tmp_path / "plan.bin", *flags)
    blocks = qlc("dump", "--full", tmp_path / "plan.bin").stdout.split("\nblock ")
    forward, reference = (
        next(text for text in blocks if text.startswith(name)) for name in ("forward", "reference")
    )
    for op in ("matmul_nf4", "matmul_gated"):
        assert forward.count(f" = {op} ") == reference.count(f" = {op} ")
