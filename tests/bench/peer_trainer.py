"""What the peers' runs of TRL's trainers share. Libraries are imported late."""

import itertools
import math
import time

SPECIAL_WORDS = ("t0", "t1", "t2", "t3")  # a word that starts with one is split in two


def plain_words(vocabulary_size):
    return [f" t{index}" for index in range(vocabulary_size) if not f"t{index}".startswith(SPECIAL_WORDS)]


def settings(model, output):
    return {
        "output_dir": output,
        "learning_rate": 2e-5,
        "weight_decay": 0,
        "optim": "adamw_torch_fused",
        "bf16": True,
        "use_cpu": model.device.type == "cpu",
        "gradient_checkpointing": model.is_gradient_checkpointing,
        "logging_steps": 1,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "remove_unused_columns": False,
    }


def time_steps(trainer, model):
    import torch
    import transformers

    marks_s, skipped = [], []
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]

    class Clock(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, _, state, *__, **___):
            # Unsloth's gradient is sometimes NaN here, and NaN weights would time other arithmetic.
            # Clipping has spread it to every tensor.
            if trained[0].grad.isnan().any():
                model.zero_grad()
                skipped.append(state.global_step + 1)

        def on_step_end(self, *_, **__):
            if model.device.type == "cuda":
                torch.cuda.synchronize()
            marks_s.append(time.perf_counter())

        on_train_begin = on_step_end

    trainer.add_callback(Clock())
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    if not all(map(math.isfinite, losses)):
        raise ArithmeticError(f"the losses are {losses}")
    return {
        "steps_s": [end - start for start, end in itertools.pairwise(marks_s)],
        "losses": losses,
        "trainable": sum(tensor.numel() for tensor in trained),
        "skipped_updates": skipped,
    }
