"""A test of sampled tokens against numpy's distribution for each of their prefixes."""

import numpy as np
from support.reference_llama import ReferenceLlama
from support.serving import START, generate
from support.tiny_model import Project, make_weights

ROWS, NEW_TOKENS, TEMPERATURE = 150, 16, 0.7


def quantiles(logits, tokens, random):
    """Where each token lies among all, from the likeliest on. True draws give independent uniform numbers."""
    shares = np.exp((logits - logits.max(1, keepdims=True)) / TEMPERATURE)
    shares /= shares.sum(1, keepdims=True)
    own = shares[np.arange(len(tokens)), tokens]
    return (shares * (shares > own[:, None])).sum(1) + own * random.random(len(tokens))


def assert_draws_are_fair(folder, *flags):
    """Each bound is exceeded by chance once in a thousand seeds or fewer."""
    project = Project(folder, [{"input_ids": [5, 6, 7, 8], "labels": [-100] * 3 + [8]}] * ROWS)
    sampling = ("--split", "train", "--temperature", TEMPERATURE, "--max-new-tokens", NEW_TOKENS)
    lines = generate(project, *START, *sampling, *flags, settings=["quant=none"])
    model, random = ReferenceLlama(project.config, make_weights(project.config), 2), np.random.default_rng(0)
    rows = []
    for line in lines:
        logits = model.logits(line["prompt_ids"] + line["answer_ids"], project.start)
        rows.append(quantiles(logits[len(line["prompt_ids"]) - 1 : -1], line["answer_ids"], random))
    drawn = np.sort(np.concatenate(rows))
    assert len(drawn) > ROWS * NEW_TOKENS * 0.8
    assert np.abs(drawn - np.linspace(0, 1, len(drawn))).max() < 1.95 / len(drawn) ** 0.5  # Kolmogorov's
    neighbours = np.concatenate([(row[1:] - 0.5) * (row[:-1] - 0.5) * 12 for row in rows])
    assert abs(neighbours.mean()) < 3.3 / len(neighbours) ** 0.5
