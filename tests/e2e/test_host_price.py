"""What host memory must gain to be taken, and what taking it adds to the start."""

import re

import pytest
from support.programs import ROOT, explain, qlc, set_flags

GIB = 1 << 30
BENCH = ROOT / "recipes/bench"
SPARE = "hardware.host_memory=8GiB"


def job(card, examples, length, count=1):
    return (
        f'hardware=gpus{{"{card}",count={count}}}',
        f"data=synthetic{{examples={examples},length={length}}}",
        f"train.global_batch={examples}",
    )


def host_bytes(summary):
    return max(device["host_bytes"] for device in summary["devices"])


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("qwen3", job("RTX 4090", 32, 4096)),
        ("phi4", job("T4", 64, 2048, count=2)),
    ],
    ids=str,
)
def test_a_slight_gain_does_not_buy_host_memory(recipe, settings):
    assert host_bytes(explain(BENCH / f"{recipe}.lua", *settings)) <= 8 * GIB


def test_a_large_gain_does():
    settings = *job("RTX 3090", 1, 32768), "hardware.memory=16GiB"
    chosen, spared = (explain(BENCH / "fast.lua", *settings, *limit) for limit in ((), (SPARE,)))
    assert host_bytes(chosen) > 8 * GIB
    assert chosen["predicted_tokens_per_s"] > 1.05 * spared["predicted_tokens_per_s"]


def test_a_70b_takes_no_more_than_a_plan_nearly_as_fast():
    card = 'hardware=gpus{"RTX 4090"}'
    chosen = explain(BENCH / "70b.lua", card)
    assert host_bytes(chosen) < 100 * GIB  # the fastest takes 138, and gains 2%
    capped = explain(BENCH / "70b.lua", card, "hardware.host_memory=40GiB")
    assert chosen["predicted_tokens_per_s"] > 1.05 * capped["predicted_tokens_per_s"]


def test_a_job_takes_what_it_needs_to_fit(tmp_path):
    (tmp_path / "cards.json").write_text('{"RTX 4090": {"spare_host_mib": 1024}}')
    settings = (*job("RTX 4090", 1, 512), "hardware.memory=3GiB", f"hardware.catalogue={tmp_path}/cards.json")
    chosen = explain(BENCH / "phi4.lua", *settings)
    assert chosen["choices"]["streamed_layers"] != "none" and host_bytes(chosen) > GIB


def test_explain_adds_up_a_node_and_shows_the_rate_and_the_start():
    settings = ('hardware=gpus{"RTX 4090",count=4,per_node=2}', "parallel={data=4}")
    text = qlc("explain", BENCH / "phi4.lua", *set_flags(settings)).stdout
    rank, node = (
        float(re.search(rf"^  {row} +([\d.]+) GiB", text, re.M)[1]) for row in ("host", "host memory")
    )
    snapshot = explain(BENCH / "phi4.lua", *settings)["snapshot_bytes"] / GIB  # rank 0 alone makes one
    assert node == pytest.approx(2 * rank - snapshot, abs=0.02)
    assert re.search(r"^  learning rate +2e-05  \(linear", text, re.M)
    assert re.search(r"^  predicted .*\(with \d+ s to start\)$", text, re.M)


def test_the_predicted_time_includes_pinning():
    summary = explain(BENCH / "streamed.lua")
    steps_s = summary["data"]["tokens"] / summary["predicted_tokens_per_s"]
    assert summary["predicted_start_seconds"] >= 0.073 * host_bytes(summary) / GIB  # the best measured
    assert summary["predicted_seconds"] == pytest.approx(summary["predicted_start_seconds"] + steps_s, abs=1)
