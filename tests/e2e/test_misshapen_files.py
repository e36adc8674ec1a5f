"""A tensor or a JSON value that has the right contents in another shape is refused, and never misread."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.layouts import layout_settings
from support.programs import assert_one_message, qlc
from support.quantized_model import convert_to_mxfp4, quantize_folder
from support.tiny_model import Project


@pytest.mark.parametrize(
    ("family", "convert", "name", "axes", "settings"),
    [
        ("gemma4 moe", None, "experts.gate_up_proj", (0, 1), ()),
        ("gpt_oss", None, "experts.down_proj", (0, 1), ("quant=none", *layout_settings({"shard": 2}))),
        ("granitemoe", None, "input_linear.weight", (0, 1), layout_settings({"expert": 5})),
        ("gpt_oss", convert_to_mxfp4, "gate_up_proj_blocks", (0, 1), ()),
        ("gpt_oss", convert_to_mxfp4, "down_proj_scales", (1, 2), ()),
        ("llama", lambda folder: quantize_folder(folder, "int8"), "up_proj.weight", (0, 1), ()),
    ],
)
def test_swapped_axes(tmp_path, family, convert, name, axes, settings):
    project, path = Project(tmp_path, family=family), tmp_path / "model/model.safetensors"
    if convert:
        convert(path.parent)
    tensors = load_file(path)
    key = next(key for key in tensors if key.endswith(name))
    save_file(tensors | {key: np.ascontiguousarray(tensors[key].swapaxes(*axes))}, path)
    project.compile(*settings)
    assert_one_message(project.run("--check", status=1), name, "axes")


@pytest.mark.parametrize(
    ("family", "file", "key", "value"),
    [
        ("qwen3_moe", "model/config.json", "mlp_only_layers", {"0": 1}),
        ("qwen3_moe", "model/config.json", "mlp_only_layers", ["1"]),
        ("lfm2", "model/config.json", "full_attn_idxs", {"1": True}),
        ("llama", "model/config.json", "architectures", {"0": "LlamaForTokenClassification"}),
        ("llama", "model/config.json", "rope_scaling", ["linear", 4]),
        ("llama", "model/config.json", "quantization_config", [{"quant_method": "fp8"}]),
        ("llama", "start/adapter_config.json", "alpha_pattern", [["q_proj", 64]]),
        ("llama", "model/tokenizer.json", "added_tokens", {"<s>": 1}),
        ("llama", "model/tokenizer_config.json", "added_tokens_decoder", [{"content": "<s>"}]),
    ],
)
def test_another_kind_of_json_value(tmp_path, family, file, key, value):
    Project(tmp_path, [{"text": "one two"}] * 4, family=family)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | {key: value}))
    assert_one_message(qlc("explain", "recipe.lua", cwd=tmp_path, status=1), file, key)
