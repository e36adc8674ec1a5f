"""In bf16, a loss that scores its own samples keeps the logits and the residual stream in fp32."""

import re

import numpy as np
import pytest
from support.grpo import grpo_project, read_samples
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
    """So short and hot an answer is drawn alike in both precisions."""
    project = grpo_project(tmp_path, family=family, num_hidden_layers=4)
    job = ("loss.max_new_tokens=2", "loss.temperature=50", *settings)
    line, gradient = first_step(project, *job, "precision=bf16")
    _, exact = first_step(project, *job, name="exact")
    assert read_samples(tmp_path / "out/plan") == read_samples(tmp_path / "out/exact")
    assert np.linalg.norm(flatten(gradient) - flatten(exact)) < 0.05 * np.linalg.norm(flatten(exact))
    assert line.get("kl", 0) == 0


def test_both_routines_have_wide_logits_a_wide_stream_and_the_same_weights(tmp_path):
    project = grpo_project(tmp_path)

    def listing(*settings):
        project.compile("precision=bf16", *settings)
        return qlc("dump", tmp_path / "plan.bin", "--full").stdout

    def types(text, operand):
        """As each value was last written."""
        reads = re.finditer(rf" = {operand}=(?:\S+\.)?(\w+)", text)
        return {re.findall(rf"\b{read[1]}\[(f32|bf16) ", text[: read.start()])[-1] for read in reads}

    text = listing()
    for operand in ("logprob logits", "sample logits", "rmsnorm x"):
        assert types(text, operand) == {"f32"}, operand
    assert text.count("= dequantize_nf4") == text.count("round_factors=1") > 0 and "decode_linear" in text
    text = listing("loss=sft {}", "data=synthetic { examples = 9, length = 8 }")
    assert (
        types(text, "logprob logits") | types(text, "rmsnorm x") == {"bf16"} and "round_factors" not in text
    )
