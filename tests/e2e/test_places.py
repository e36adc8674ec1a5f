"""Sampling inside a training program: its places, its cache, and the choices that it must live with."""

import json

import pytest
from support.grpo import GAP, GROUP, grpo_project, read_samples
from support.programs import ROOT, qlc, set_flags
from support.tiny_model import assert_runs_match

ON_THE_HOST = ("stream_weights=true", "offload=true", "host_embeddings=true", "decode_ahead=true")


def explain_bench(*settings):
    return json.loads(qlc("explain", ROOT / "recipes/bench/grpo.lua", "--json", *set_flags(settings)).stdout)


@pytest.mark.parametrize(
    ("family", "pins"),
    [
        ("qwen3_5 text", [f"places={2 * GROUP}", *ON_THE_HOST]),
        ("lfm2", [f"places={GROUP - 1}", "recompute=all"]),
        ("gemma4 text", [f"places={GROUP + 1}", "fuse=false"]),
    ],
)
def test_waves_and_memory_choices_draw_what_the_trainer_would(tmp_path, family, pins):
    project = grpo_project(tmp_path, family=family, num_hidden_layers=4)
    whole = project.train("train.steps=2")
    waves = project.train("train.steps=2", *(f"execution.{pin}" for pin in pins), name="waves")
    assert max(waves.series(GAP)) < 1e-4 and read_samples(waves.folder) == read_samples(whole.folder)
    assert_runs_match(waves, whole, project.start)


def test_each_step_samples_with_its_own_magnitudes_rows_and_norms(tmp_path):
    adapter = 'lora { dora = true, train_tokens = { 97, 98 }, modules_to_save = { "norm" } }'
    run = grpo_project(tmp_path).train(f"adapters={{ {adapter} }}", "train.optimizer.lr=0.02")
    assert max(run.series(GAP)) < 1e-4


def test_the_cache_takes_the_activations_bytes():
    one, every = (explain_bench(f"execution.places={places}") for places in (1, 256))
    grown = every["devices"][0]["arena_bytes"] - one["devices"][0]["arena_bytes"]
    assert grown < every["choices"]["sampling"]["cache_bytes"] / 100


def test_a_small_card_streams_its_weights_and_samples_in_waves():
    summary, row_bytes = explain_bench("hardware.memory=4GiB"), 32 * 2 * 1024 * 2
    sampling = summary["choices"]["sampling"]
    places = sampling["places"]
    assert summary["fits"] and 8 <= places <= 64 and sampling["waves"] == -(-256 // places)
    assert sampling["cache_bytes"] == (places // 8 * 511 + places * 257) * row_bytes
