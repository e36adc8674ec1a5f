"""One peer's process for one workload, run by that peer's interpreter: peer_worker PEER MODEL WORKLOAD_JSON.

It has three stages: import, load, time. It answers each with a line of JSON on standard output and waits for
a line on standard input before the next, so that peers.py decides who uses the GPU.
"""

import contextlib
import importlib
import importlib.metadata
import json
import os
import platform
import sys
import time
import traceback
from types import SimpleNamespace

from bench import peer_grpo, peer_pairs
from bench.cases import BATCHINGS, PEER_ROWS, TIMED_STEPS, row_lengths

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
FUSED_TARGETS = {"phi-4-mini": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]}
# Libraries are imported late, because Unsloth must come before those that it patches.
LIBRARIES = {
    "unsloth": ["unsloth"],
    "liger": ["peft", "bitsandbytes", "liger_kernel.transformers"],
    "plain": ["peft", "bitsandbytes"],
}


def import_libraries(peer):
    for name in LIBRARIES[peer]:
        importlib.import_module(name)
    # Reversed, so that of two copies of a package the one that is imported wins.
    installed = reversed(list(importlib.metadata.distributions()))
    versions = {package.name.lower().replace("_", "-"): package.version for package in installed}
    return {"python": platform.python_version(), **dict(sorted(versions.items()))}


def load_unsloth(folder, work):
    import torch
    from unsloth import FastLanguageModel

    longest = max(sum(row_lengths(work, step)) for step in range(TIMED_STEPS)) if work.uneven else work.length
    recompute = {
        "use_gradient_checkpointing": {"off": False, "on": True, "offloaded": "unsloth"}[work.recompute]
    }
    model, _ = FastLanguageModel.from_pretrained(
        folder, max_seq_length=longest, dtype=torch.bfloat16, load_in_4bit=True, **recompute
    )
    targets = FUSED_TARGETS.get(work.model, TARGETS)
    return FastLanguageModel.get_peft_model(
        model, r=16, lora_alpha=32, lora_dropout=work.dropout, target_modules=targets, **recompute
    )


def load_transformers(folder, work, with_liger):
    import peft
    import torch
    import transformers

    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, dtype=torch.bfloat16, device_map={"": 0}
    )
    model.config.use_cache = False
    if with_liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
    elif (
        work.loss != "grpo"
    ):  # the usual way; it widens the unquantized weights, and so a sampler's cache, to fp32
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    if work.recompute == "on":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    adapter = peft.LoraConfig(
        r=16, lora_alpha=32, lora_dropout=work.dropout, target_modules=TARGETS, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, adapter)


def padding_free_batch(ids, lengths):
    """What Unsloth's collator makes by default: one row, with each example's positions and length."""
    import torch

    positions = torch.cat([torch.arange(length) for length in lengths])[None].cuda()
    labels = ids.masked_fill(positions == 0, -100)
    packed = torch.tensor(lengths, dtype=torch.int32, device="cuda")
    return {"input_ids": ids, "labels": labels, "position_ids": positions, "packed_seq_lengths": packed}


def padded_batch(ids, lengths):
    import torch

    mask = (torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]).cuda()
    return {"input_ids": ids, "labels": ids.masked_fill(~mask, -100), "attention_mask": mask.long()}


def random_batch(work, lengths, vocabulary):
    import torch

    padding_free = work.uneven and not BATCHINGS[work.batching].padded
    shape = (1, sum(lengths)) if padding_free else (len(lengths), max(lengths))
    ids = torch.randint(10, vocabulary, shape, device="cuda")
    if not work.uneven:
        ids[:, : work.shared] = ids[0, : work.shared].clone()
        labels = ids.clone()
        labels[:, : work.shared] = -100
        return {"input_ids": ids, "labels": labels}
    return padding_free_batch(ids, lengths) if padding_free else padded_batch(ids, lengths)


def forward_and_backward(model, work, step):
    import torch

    lengths, total = row_lengths(work, step), 0
    even_parts = [lengths[first : first + PEER_ROWS] for first in range(0, len(lengths), PEER_ROWS)]
    for part in BATCHINGS[work.batching].split(lengths) if work.uneven else even_parts:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**random_batch(work, part, model.config.vocab_size), use_cache=False).loss
        loss = loss * (sum(part) / sum(lengths))
        loss.backward()
        total += loss.detach()
    return total


def compile_kernels(model, work):
    """One pass makes the peer compile its kernels, while the other workers compile theirs.

    With every activation kept, there is room beside those workers for only a few layers' worth.
    """
    import torch

    body = model.get_base_model().model
    layers = body.layers
    if work.recompute == "off":
        body.layers = layers[:3]
    with contextlib.suppress(torch.OutOfMemoryError):  # the warm-up steps will compile instead
        forward_and_backward(model, work, 0)
    body.layers = layers
    model.zero_grad()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def time_steps(model, work):
    import torch

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-5, weight_decay=0, fused=True)
    steps_s, losses = [], []
    for step in range(1, work.steps + 1):
        started_s = time.perf_counter()
        loss = forward_and_backward(model, work, step - 1)
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        steps_s.append(time.perf_counter() - started_s)
        if not (loss.isfinite() and norm.isfinite() and norm > 0):
            raise ArithmeticError(f"step {step} has loss {loss.item()} and gradient norm {norm.item()}")
        losses.append(loss.item())
    return {"steps_s": steps_s, "losses": losses, "trainable": sum(tensor.numel() for tensor in trained)}


def stages(peer, folder, work):
    yield import_libraries(peer)
    model = (
        load_unsloth(folder, work) if peer == "unsloth" else load_transformers(folder, work, peer == "liger")
    )
    model.train()
    if peer != "plain":  # it compiles nothing, and its pass would take the memory that others load into
        compile_kernels(model, work)
    yield {}
    trainer = {"orpo": peer_pairs, "grpo": peer_grpo}.get(work.loss)
    yield trainer.time_steps(model, folder, work) if trainer else time_steps(model, work)


def main(peer, folder, workload):
    # The libraries print freely, so standard output is set aside for the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        for answer in stages(peer, folder, SimpleNamespace(**json.loads(workload))):
            print(json.dumps(answer), file=answers)
            if not sys.stdin.readline():
                return
    except Exception as error:
        traceback.print_exc()
        name, cause = type(error).__name__, str(error).strip().partition("\n")[0]
        message = "out of memory" if name == "OutOfMemoryError" else f"{name}: {cause}"
        print(json.dumps({"error": message}), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
