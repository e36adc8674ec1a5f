"""GRPO against TRL's GRPOTrainer, given the answers that qlc sampled. `pytest -s` shows distances."""

from functools import partial
from itertools import groupby

import numpy as np
import pytest
from support import reference
from support.examples import user
from support.grpo import GAP, GROUP, MAX_NEW_TOKENS, grpo_project, letters, make_prompts, read_samples, size
from support.pairs import assert_metrics_match
from support.tiny_model import write_rows
from support.trainers import TrainerRun
from trl import GRPOConfig, GRPOTrainer

STEPS, PROMPTS = 20, 4
LENGTHS = [
    f"completions/{key}_{kind}length" for key in ("mean", "min", "max") for kind in ("", "terminated_")
]
REWARDS = [f"rewards/{name}/{key}" for name in ("letters", "size") for key in ("mean", "std")]
METRICS = ("reward", "reward_std", "frac_reward_zero_std", "entropy", "completions/clipped_ratio")
THEIR_NAMES = {
    "variant": "loss_type",
    "scale": "scale_rewards",
    "mask_truncated": "mask_truncated_completions",
}


def as_text(function):
    def adapted(completions, **columns):
        return function(
            [each if isinstance(each, str) else each[0]["content"] for each in completions], **columns
        )

    adapted.__name__ = function.__name__
    return adapted


class Replaying(GRPOTrainer):
    """It tokenizes the prompts, reads the answers and calls the rewards itself."""

    def __init__(self, ours, **arguments):
        super().__init__(reward_funcs=[as_text(letters), as_text(size)], **arguments)
        last = [each for each in read_samples(ours.folder, "eval_samples.jsonl") if each["step"] == STEPS]
        self.batches = {True: batches_of(read_samples(ours.folder)), False: batches_of(last)}

    def _get_eval_sampler(self, held_out):
        return np.repeat(range(len(held_out)), GROUP).tolist()

    def _generate_single_turn(self, prompt_ids, *_):
        samples = next(self.batches[self.model.training])
        assert [list(ids) for ids in prompt_ids] == [each["prompt_ids"] for each in samples]
        return [each["answer_ids"] for each in samples], None, None


def batches_of(samples):
    return (list(step) for _, step in groupby(samples, lambda each: each["step"]))


def their_run(project, ours, held_out, settings):
    return TrainerRun(
        project,
        reference.load_base(project.folder / "model"),
        partial(Replaying, ours),
        GRPOConfig,
        project.rows,
        held_out,
        per_device_train_batch_size=PROMPTS * GROUP,
        per_device_eval_batch_size=len(held_out) * GROUP,
        eval_steps=STEPS,
        num_generations=GROUP,
        max_completion_length=MAX_NEW_TOKENS,
        reward_weights=[1, -0.25],
        shuffle_dataset=False,
        use_bias_correction_kl=False,
        **{THEIR_NAMES.get(key, key): value for key, value in settings.items()},
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"variant": "grpo", "beta": 0.1, "temperature": 0.7}),
        ("llama", {"variant": "dr_grpo", "scale": "none", "mask_truncated": True}),
        ("llama", {"scale": "batch", "beta": 0.5, "mask_truncated": True}),
        ("llama", {"variant": "grpo", "mask_truncated": True}),
        ("gemma2", {"temperature": 1.5, "beta": 0.1}),  # its logits are capped
        ("phi", {"temperature": 0.6}),  # its head has a bias
    ],
)
def test_the_same_answers_give_trl_s_losses_metrics_and_update(tmp_path, family, settings):
    rows, held_out = make_prompts(12), make_prompts(3, 50)
    for row in (*rows, *held_out) if "scale" in settings else ():
        row["prompt"] = [user(row["prompt"])]
    project = grpo_project(tmp_path, rows, family=family)
    write_rows(tmp_path / "held.jsonl", held_out)
    changes = [f"loss.{key}={str(value).lower()}" for key, value in settings.items()]
    ours = project.train(
        *reference.Training().settings(),
        *changes,
        "data.eval=held.jsonl",
        f"train.eval_every={STEPS}",
        "execution.micro_batch_tokens=100",
    )
    theirs = their_run(project, ours, held_out, settings)
    # The loss is a sum of terms of either sign, each about 1, and is 0 for "grpo" without a divergence.
    loss = max(abs(ours.series("loss") - theirs.series("loss")))
    update = reference.distance(ours.adapter, theirs.adapter, project.start)
    print(
        f"\n{family} {settings}: loss within {loss:.1e}, update {update:.1e}, gap {max(ours.series(GAP)):.1e}"
    )
    assert loss < 1e-5 and update < 1e-3
    names = ("grad_norm", *METRICS, *LENGTHS, *REWARDS, *["kl"] * ("beta" in settings))
    assert_metrics_match(ours.steps, theirs.steps, names)
    evaluated = [f"eval_{name}" for name in ("loss", *names[1:])]
    assert_metrics_match(ours.evaluations[-1:], theirs.evaluations, evaluated)
