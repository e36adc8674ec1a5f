"""A peer's ORPO steps, taken by TRL's own trainer, which Unsloth patches. Libraries are imported late."""

import random
import tempfile

from bench import peer_trainer
from bench.cases import TIMED_STEPS, WARMUP_STEPS

STEPS = WARMUP_STEPS + TIMED_STEPS


def make_pairs(work, vocabulary_size):
    """With the BOS and EOS that TRL adds, the prompt and each answer take half of the length."""
    generator = random.Random(0)
    words = peer_trainer.plain_words(vocabulary_size)

    def text():
        return "".join(generator.choices(words, k=work.length // 2 - 1))

    return [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(work.rows * STEPS)]


def make_trainer(model, folder, work, output):
    import datasets
    import transformers

    try:  # where the TRL that Unsloth patches has it
        from trl import ORPOConfig, ORPOTrainer
    except ImportError:
        from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    settings = ORPOConfig(
        **peer_trainer.settings(model, output),
        per_device_train_batch_size=work.rows,
        gradient_accumulation_steps=1,
        max_steps=STEPS,
        max_length=work.length,
    )
    return ORPOTrainer(
        model=model,
        args=settings,
        train_dataset=datasets.Dataset.from_list(make_pairs(work, model.config.vocab_size)),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )


def time_steps(model, folder, work):
    with tempfile.TemporaryDirectory() as output:
        trainer = make_trainer(model, folder, work, output)
        lengths = {len(trainer.train_dataset[0][f"{side}_input_ids"]) for side in ("chosen", "rejected")}
        if lengths != {work.length}:
            raise ValueError(f"TRL made sides of {lengths} tokens, not {work.length}")
        return peer_trainer.time_steps(trainer, model)
