"""Exports of mixtures, whose stacks are merged an expert at a time."""

import pytest
from support.gguf_files import read_gguf
from support.programs import assert_one_message, qlc
from support.serving import START, evaluate, export
from support.tiny_model import Project, make_rows

EVALUATED = "data.eval=rows.jsonl"
GGUF = ("--format", "merged")


@pytest.mark.parametrize(
    ("model", "quant"),
    [
        ({"family": "mixtral"}, "nf4"),  # groups of scales end only after every few experts
        ({"family": "granitemoe", "intermediate_size": 256}, "nf4"),
        ({"family": "gpt_oss"}, "fp4{double_quant=false}"),
        ({"family": "gemma4 moe"}, "int8"),
    ],
)
def test_experts_are_merged_into_the_weights_that_training_saw(tmp_path, model, quant):
    project, settings = Project(tmp_path, make_rows(4), **model), [EVALUATED, f"quant={quant}"]
    export(project, "merged", *START, "--dtype", "fp32", settings=settings)
    merged = evaluate(project, "--base", settings=[EVALUATED, "model=./merged", "quant=none"])
    assert merged["eval_loss"] == pytest.approx(
        evaluate(project, *START, settings=settings)["eval_loss"], rel=2e-6
    )


def test_gpt_oss_is_written_with_a_word_on_its_yarn(tmp_path):
    Project(tmp_path, family="gpt_oss", swiglu_limit=7)
    result = qlc("export", "recipe.lua", "a.gguf", *GGUF, *START, cwd=tmp_path)
    assert "rounds the ends of YaRN's ramp" in result.stderr
    keys = read_gguf(tmp_path / "a.gguf")[0]
    assert (keys["gpt-oss.expert_count"], keys["gpt-oss.rope.scaling.type"]) == (5, "yarn")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"family": "qwen3_moe", "mlp_only_layers": []}, "norm_topk_prob"),
        ({"family": "qwen3_moe", "norm_topk_prob": True}, "layers without experts"),
        ({"family": "gpt_oss", "rope_scaling": {"rope_type": "default"}}, "swiglu_limit"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, model, cause):
    Project(tmp_path, **model)
    assert_one_message(qlc("export", "recipe.lua", "a.gguf", *GGUF, *START, cwd=tmp_path, status=1), cause)
