"""In bf16, a loss that scores its own samples keeps the logits and the residual stream in fp32."""

import re

import numpy as np
import pytest
from support.grpo import GAP, grpo_project, read_samples
from support.programs import qlc
from support.tiny_model import first_step, flatten

EVERYTHING = 'lora { dora = true, dropout = 0.1, train_tokens = { 97, 98 }, modules_to_save = { "norm" } }'


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", ["loss.beta=0.1", "execution.recompute=all"]),
        ("llama", [f"adapters={{ {EVERYTHING} }}", "execution.fuse=false"]),
        ("llama", ['adapters={ lora { modules_to_save = { "lm_head" } } }']),
        ("gemma4 text", []),  # norms and a factor write the stream
        ("phi", []),  # biases, and a LayerNorm
        ("qwen3_moe", []),
    ],
)
def test_the_gradient_stays_near_fp32_s(tmp_path, family, settings):
    """So short an answer is drawn alike in both precisions."""
    project, job = grpo_project(tmp_path, family=family), ("loss.max_new_tokens=2", *settings)
    line, gradient = first_step(project, *job, "precision=bf16")
    _, exact = first_step(project, *job, name="exact")
    assert read_samples(tmp_path / "out/plan") == read_samples(tmp_path / "out/exact")
    assert np.linalg.norm(flatten(gradient) - flatten(exact)) < 0.05 * np.linalg.norm(flatten(exact))
    assert line[GAP] < 0.005 and line.get("kl", 0) == 0
