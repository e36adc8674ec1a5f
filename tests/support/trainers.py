"""Runs transformers' Trainer, or one of TRL's, as a tiny project's job."""

import numpy as np
from datasets import Dataset
from support import reference
from torch.utils.data import SequentialSampler
from transformers import AutoTokenizer

EVAL_EVERY = 10


class TrainerRun:
    """It has the members of a tiny_model.Result that comparisons read."""

    def __init__(self, project, base, trainer_class, config_class, rows, held_out, **settings):
        """`settings` add to the config, or replace what the job gives it."""
        model, training = reference.load_adapter(base, project.folder / "start"), reference.Training()
        job = dict(
            output_dir=project.folder / "theirs",
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            max_steps=training.steps,
            per_device_train_batch_size=training.global_batch,
            per_device_eval_batch_size=len(held_out),
            learning_rate=training.lr,
            adam_epsilon=training.eps,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=EVAL_EVERY,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        self.trainer = trainer_class(
            model=model,
            args=config_class(**job | settings),
            train_dataset=Dataset.from_list(rows),
            eval_dataset=Dataset.from_list(held_out),
            processing_class=AutoTokenizer.from_pretrained(project.folder / "model"),
        )
        if "num_generations" not in settings:  # GRPO needs its own sampler, which repeats each prompt
            self.trainer._get_train_sampler = SequentialSampler
        self.trainer.train()
        self.steps = [line for line in self.trainer.state.log_history if "loss" in line]
        self.evaluations = [line for line in self.trainer.state.log_history if "eval_loss" in line]
        self.adapter = reference.adapter_tensors(model)

    def series(self, key):
        return np.array([line[key] for line in self.steps])
