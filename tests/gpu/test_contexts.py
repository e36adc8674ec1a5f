"""Tokens divided among ranks, rehearsed over NCCL on one GPU, teach what they do on that GPU alone."""

import pytest
from support.contexts import TRIALS, assert_matches_one_device, train
from support.programs import BUILD, HAS_GPU
from support.tiny_model import flatten

pytestmark = pytest.mark.skipif(
    not (HAS_GPU and (BUILD / "qlc-nccl.so").exists()), reason="needs a GPU, qlc-cuda.so and qlc-nccl.so"
)

# NCCL takes seconds to start, so these cover each size, neighbour, family and loss once or twice.
CHOSEN = [
    "llama, sft, context 4",
    "llama, dpo, context 2 x shard 2",
    "qwen3_moe, dpo, context 2 x data 2",
    "router loss",
    "shared prefixes of pairs",
    "frugal",
]


@pytest.mark.parametrize("name", CHOSEN)
def test_a_context_matches_one_gpu(tmp_path, name):
    assert_matches_one_device(tmp_path, TRIALS[name], gpu=True)


def test_bf16_repeats_and_stays_near_one_gpu(tmp_path):
    """Only 16-bit types reach the tensor cores."""
    trial = TRIALS["several chunks"]
    project, job = trial.project(tmp_path)
    layouts = {"alone": {"data": 1}, "first": trial.layout, "second": trial.layout}
    alone, first, second = (
        flatten(train(project, name, (*job, "precision=bf16"), layout, gpu=True).adapter)
        - flatten(project.start)
        for name, layout in layouts.items()
    )
    distance = ((first - alone) ** 2).sum() ** 0.5 / (alone**2).sum() ** 0.5
    print(f"update distance {distance:.1e}")
    assert (first == second).all() and distance < 0.1
