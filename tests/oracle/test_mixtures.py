"""Mixtures of experts against transformers and PEFT on the CPU. `pytest -s` shows the distances."""

import json

import numpy as np
import pytest
import torch
from peft import PeftModel
from support import reference
from support.pairs import make_pairs
from support.quantized_model import convert_to_mxfp4
from support.reference import UNQUANTIZED, Reference, Training, show_and_assert_match
from support.serving import START, evaluate, export, generate
from support.tiny_families import MIXTURES, ROUTERS, layer_paths, stack_shapes
from support.tiny_model import (
    Project,
    assert_gradients_match,
    first_step,
    make_rows,
    save_tensors,
    write_adapter,
)
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

ATTENTION = {"modules": ("q_proj", "k_proj", "v_proj", "o_proj")}
EVALUATED = "data.eval=rows.jsonl"


def peft_model(project, adapter, quant=reference.DOUBLE_NF4):
    return reference.load_adapter(
        reference.load_base(project.folder / "model", quant), project.folder / adapter
    )


@pytest.mark.parametrize("adapter", [ATTENTION, {}], ids=["attention", "experts too"])
@pytest.mark.parametrize("family", MIXTURES)
def test_a_tiny_mixture_matches(tmp_path, family, adapter):
    project, training = Project(tmp_path, adapter=adapter, family=family), Training(steps=8)
    theirs = Reference(peft_model(project, "start"), project.rows, training)
    show_and_assert_match(family, project.train(*training.settings()), theirs, project.start)


def imbalance(model, sequences):
    """transformers' own, pooled over the sequences of one example."""
    logits = [
        model(input_ids=torch.tensor([ids]), output_router_logits=True).router_logits for ids in sequences
    ]
    pooled = tuple(torch.cat(layer) for layer in zip(*logits, strict=True))
    return load_balancing_loss_func(pooled, model.config.num_local_experts, model.config.num_experts_per_tok)


def test_router_loss_is_transformers_for_each_example(tmp_path):
    project = Project(tmp_path, make_rows(4), family="mixtral")
    line, ours = first_step(project, "loss=sft { router_loss = 0.5 }", "execution.micro_batch_tokens=100")
    model = peft_model(project, "start")
    extra = sum(imbalance(model, [row["input_ids"]]) for row in project.rows) / 4
    loss = reference.mean_loss(model, project.rows) + 0.5 * extra
    loss.backward()
    assert (line["loss"], line["router_loss"]) == pytest.approx((loss.item(), extra.item()), rel=1e-5)
    gradients = {name: value.grad for name, value in model.named_parameters() if value.requires_grad}
    assert_gradients_match(ours, reference.adapter_tensors(model, gradients))


def test_router_loss_counts_a_pairs_prompt_for_each_answer(tmp_path):
    project = Project(tmp_path, make_pairs(4), family="mixtral")
    line, model = first_step(project, "loss=dpo { router_loss = 0.5 }")[0], peft_model(project, "start")
    sides = [
        [pair["prompt_ids"] + pair[f"{side}_ids"] for side in ("chosen", "rejected")] for pair in project.rows
    ]
    extra = np.mean([imbalance(model, both).item() for both in sides])
    assert line["loss"] == pytest.approx(np.log(2) + 0.5 * extra, rel=1e-5)


NEW = {
    "the README's": "lora { dropout = 0.05 }",
    "routers and one stack": 'lora { targets = { "%s", "layers[0].*.gate_up_proj" }, rank = 3 }',
}


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("adapter", NEW)
@pytest.mark.parametrize("family", MIXTURES)
def test_peft_loads_a_new_adapter_and_evaluates_it_as_we_do(tmp_path, family, adapter):
    project, lora = Project(tmp_path, family=family), NEW[adapter].replace("%s", ROUTERS.get(family, "gate"))
    lora = lora.replace("layers[0].*.", "layers[0]." + ("experts." if "gemma" in family else "*.experts."))
    ours = project.train(f"adapters={{ {lora} }}", EVALUATED, *Training(steps=4, lr=1e-2).settings())
    before, after = (ours.evaluations[index]["eval_loss"] for index in (0, -1))
    assert after != pytest.approx(before, rel=1e-3)
    model = peft_model(project, ours.folder / "adapter")
    assert after == pytest.approx(reference.evaluate(model.eval(), project.rows), rel=1e-5)


@pytest.mark.parametrize("original", [True, False], ids=["its original layout", "its modules' names"])
@pytest.mark.parametrize("family", MIXTURES)
def test_a_model_that_transformers_saved_again_trains_alike(tmp_path, family, original):
    project = Project(tmp_path, family=family)
    model = reference.load_named_class(tmp_path / "model")
    model.save_pretrained(tmp_path / "again", save_original_format=original)
    first, again = (
        project.train("train.steps=2", f"model=./{name}", name=name) for name in ("model", "again")
    )
    assert again.adapter_file.read_bytes() == first.adapter_file.read_bytes()


@pytest.mark.parametrize("family", [*MIXTURES, "gpt_oss in MXFP4"])
def test_a_merged_mixture_scores_and_answers_alike_in_transformers(tmp_path, family):
    project = Project(tmp_path, family=family.removesuffix(" in MXFP4"))
    if "MXFP4" in family:
        convert_to_mxfp4(tmp_path / "model")
    model, report = reference.load_named_class(
        export(project, "merged", *START, "--dtype", "fp32"), output_loading_info=True
    )
    assert (
        not [key for key in report["missing_keys"] if "visual" not in key] and not report["unexpected_keys"]
    )
    ours = evaluate(project, *START, settings=[EVALUATED])["eval_loss"]
    assert ours == pytest.approx(reference.evaluate(model, project.rows), rel=1e-5)
    (line,) = generate(project, *START, "--prompt", "the tide", "--max-new-tokens", 16)
    theirs = model.generate(torch.tensor([line["prompt_ids"]]), max_new_tokens=16, do_sample=False)[
        0
    ].tolist()
    assert theirs[len(line["prompt_ids"]) :][: len(line["answer_ids"])] == line["answer_ids"]


def test_mxfp4_is_read_as_transformers_dequantizes_it(tmp_path):
    project, training = Project(tmp_path, family="gpt_oss"), Training(steps=8)
    convert_to_mxfp4(tmp_path / "model")
    model = reference.load_adapter(
        reference.load_base(tmp_path / "model", UNQUANTIZED).float(), tmp_path / "start"
    )
    theirs = Reference(model, project.rows, training)
    show_and_assert_match("MXFP4", project.train(*training.settings()), theirs, project.start)


PIECES = {
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
}


@pytest.mark.parametrize("family", PIECES)
def test_keys_for_each_expert_load_as_in_peft(tmp_path, family):
    project = Project(tmp_path, family=family, mlp_only_layers=[])
    (block, *names), random, tensors = PIECES[family], np.random.default_rng(5), {}
    experts, width, inner = stack_shapes(project.config)["down_proj"]
    shapes = {"gate": (experts, width)}
    for name, shape in zip(names, [(inner, width), (inner, width), (width, inner)], strict=True):
        shapes |= {f"experts.{expert}.{name}": shape for expert in range(experts)}
    for layer in layer_paths(project.config):
        for name, (outputs, inputs) in shapes.items():
            key = f"base_model.model.{layer}.{block}.{name}.lora_"
            tensors[key + "A.weight"] = random.normal(0, 0.2, (3, inputs)).astype(np.float32)
            tensors[key + "B.weight"] = random.normal(0, 0.1, (outputs, 3)).astype(np.float32)
    (tmp_path / "old").mkdir()
    save_tensors(tmp_path / "old/adapter_model.safetensors", tensors)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": 3,
        "lora_alpha": 5,
        "target_modules": [*names, "gate"],
    }
    (tmp_path / "old/adapter_config.json").write_text(json.dumps(config))
    theirs = PeftModel.from_pretrained(reference.load_base(tmp_path / "model"), tmp_path / "old")
    ours = project.train("adapters.adapter.from=old", EVALUATED, "train.steps=2")
    before, after = (ours.evaluations[index]["eval_loss"] for index in (0, -1))
    assert before == pytest.approx(reference.evaluate(theirs, project.rows), rel=1e-5)
    trained = peft_model(project, ours.folder / "adapter")
    assert after == pytest.approx(reference.evaluate(trained, project.rows), rel=1e-5)
    merged = export(
        project,
        "merged",
        "--adapter",
        "adapter=old",
        "--dtype",
        "fp32",
        settings=["adapters.adapter.from=old"],
    )
    assert before == pytest.approx(
        reference.evaluate(reference.load_named_class(merged), project.rows), rel=1e-5
    )


def test_a_stacks_folder_equals_its_adapters_together(tmp_path):
    project = Project(tmp_path, family="mixtral")
    write_adapter(tmp_path / "below", project.config, rank=3, modules=("q_proj", "gate_up_proj"), seed=7)
    below = 'lora { name = "below", from = "below", trainable = false, scale = 3 }'
    stack = f'adapters={{ {below}, lora {{ from = "start" }} }}'
    ours = project.train(stack, EVALUATED, "train.steps=2")
    theirs = reference.evaluate(peft_model(project, ours.folder / "stack"), project.rows)
    assert ours.evaluations[-1]["eval_loss"] == pytest.approx(theirs, rel=1e-5)
