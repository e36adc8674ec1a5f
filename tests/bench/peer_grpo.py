"""A peer's GRPO step, taken by TRL's own trainer. Libraries are imported late.

One step is enough: it takes about a minute, and nothing is compiled.
"""

import random
import tempfile

from bench import peer_trainer
from bench.cases import GRPO_GROUP, GRPO_NEW_TOKENS, PEER_ROWS


def odd(completions, **_):
    return [len(text) % 2 for text in completions]


def make_trainer(model, folder, work, output):
    import datasets
    import transformers
    from trl import GRPOConfig, GRPOTrainer

    tokenizer, generator = transformers.AutoTokenizer.from_pretrained(folder), random.Random(0)
    words = peer_trainer.plain_words(model.config.vocab_size)
    count = work.length - GRPO_NEW_TOKENS - len(tokenizer("")["input_ids"])
    rows = [{"prompt": "".join(generator.choices(words, k=count))} for _ in range(work.rows)]
    micro_batch = 2 * PEER_ROWS
    settings = GRPOConfig(
        **peer_trainer.settings(model, output),
        max_steps=1,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=work.rows * GRPO_GROUP // micro_batch,
        num_generations=GRPO_GROUP,
        max_completion_length=GRPO_NEW_TOKENS,
        generation_kwargs={"min_new_tokens": GRPO_NEW_TOKENS, "use_cache": True},
    )
    dataset = datasets.Dataset.from_list(rows)
    return GRPOTrainer(model, odd, settings, train_dataset=dataset, processing_class=tokenizer)


def time_steps(model, folder, work):
    with tempfile.TemporaryDirectory() as output:
        trainer = make_trainer(model, folder, work, output)
        timed = peer_trainer.time_steps(trainer, model)
    tokens = [line["num_tokens"] for line in trainer.state.log_history if "loss" in line][0]
    if tokens != work.rows * GRPO_GROUP * work.length:
        raise ValueError(f"TRL's step had {tokens:g} tokens, not {work.rows} x {GRPO_GROUP} x {work.length}")
    return timed | {"sampler": "vLLM" if trainer.use_vllm else "transformers' generate"}
