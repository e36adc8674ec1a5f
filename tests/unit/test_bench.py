"""The benchmark's harness, with no GPU: scripts stand in for the peers and a stub for the card."""

import contextlib
import json
import math
import sys
from types import SimpleNamespace

import pytest
from bench import cases, checkpoint, ours, parts, peers, report
from safetensors import safe_open

GIB = 2**30


class StubCard:
    @contextlib.contextmanager
    def sampling(self, pid):
        yield [GIB, 3 * GIB, 2 * GIB]


@pytest.fixture
def options(tmp_path):
    return SimpleNamespace(scratch=tmp_path, output=tmp_path, timeout=60, python={}, pythonpath={})


def test_cases_and_stacks_are_chosen_by_name():
    chosen = cases.select(["fast", "long:unsloth", "70b", "fast:qlc"], ["qlc", "liger"])
    assert chosen == [("fast", "qlc"), ("fast", "liger"), ("long", "unsloth"), ("70b", "qlc")]


@pytest.mark.parametrize(
    ("words", "stacks", "message"),
    [
        (["fsat"], cases.STACKS, "'fsat' is not a case"),
        (["70b:liger"], cases.STACKS, "'liger' is not a stack of 70b"),
        (["fast"], ["hf"], "'hf' is not a stack"),
        (["70b"], ["liger"], "none of these stacks"),
    ],
)
def test_bad_choices_are_refused(words, stacks, message):
    with pytest.raises(ValueError, match=message):
        cases.select(words, stacks)


def test_every_case_has_a_recipe():
    assert {path.stem for path in cases.RECIPES.glob("*.lua")} == {
        case.recipe for case in cases.CASES.values()
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("padding-free-1", [[7, 2, 9, 3]]),
        ("padding-free-2", [[7, 2], [9, 3]]),
        ("padded-2", [[2, 3], [7, 9]]),
    ],
)
def test_a_batching_keeps_the_steps_rows_and_sorts_those_that_it_pads(name, expected):
    assert cases.BATCHINGS[name].split([7, 2, 9, 3]) == expected


def test_equal_workloads_are_measured_once_and_the_hungriest_last():
    selection = cases.select(["dropout", "fast", "tight"])
    assert [names for _, names in peers.workloads("plain", selection)] == [["fast", "tight"], ["dropout"]]
    assert [names for _, names in peers.workloads("liger", selection)] == [["tight"], ["fast"], ["dropout"]]


def test_only_a_few_workers_of_one_peer_share_the_card():
    workers = [SimpleNamespace(peer=peer) for peer in ["unsloth"] * 7 + ["plain"] * 2]
    groups = list(peers.groups(workers))
    assert [len(group) for group in groups] == [5, 2, 2] and groups[2] == workers[7:]


def measure_script(options, body):
    """Runs a worker whose interpreter is a shell script."""
    script = options.scratch / "python"
    if body:
        script.write_text(f"#!/bin/sh\n{body}\n")
        script.chmod(0o755)
    options.python["plain"] = script
    worker = peers.Worker("plain", {"model": "llama-3.1-8b"}, ["fast"], options)
    peers.finish_imports([worker])
    peers.load_together([worker])
    return worker.versions, worker.measure(StubCard())


def test_a_worker_goes_through_its_stages(options):
    body = """echo '{"torch": "2"}'; read go; echo '{}'; read go; echo '{"steps_s": [1]}'"""
    assert measure_script(options, body) == ({"torch": "2"}, {"steps_s": [1], "peak_bytes": 3 * GIB})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (None, "No such file"),
        ("echo '{}'; exit 7", "ended with status 7"),
        ("""echo '{}'; read go; echo '{"error": "out of memory"}'""", "out of memory"),
        (f'exec {sys.executable} -S "$@"', "No module named 'peft'"),
    ],
)
def test_a_failed_peer_gives_its_cause(options, body, message):
    with pytest.raises(cases.MeasurementError, match=message):
        measure_script(options, body)


def test_a_silent_peer_is_given_up(options):
    options.timeout = 0.1
    with pytest.raises(cases.MeasurementError, match="no answer in 0.1 s"):
        measure_script(options, "sleep 600")


def test_a_case_that_does_not_compile_gives_the_compilers_message(options):
    with pytest.raises(cases.MeasurementError, match="^qlc: recipes/bench/absent.lua"):
        ours.measure(cases.Case("absent", 1, 1, 1), StubCard(), options)


def test_our_steps_must_hold_the_tokens_that_the_peers_are_given(tmp_path):
    metrics = tmp_path / "metrics.jsonl"
    metrics.write_text('{"tokens": 8192, "tokens_per_s": 16384, "loss": 12}\n' * 9)
    assert ours.read_steps(metrics, cases.CASES["fast"])["steps_s"] == [0.5] * 9
    with pytest.raises(cases.MeasurementError, match="not 1 x 2048 tokens"):
        ours.read_steps(metrics, cases.CASES["small"])


def test_the_checkpoint_has_as_many_parameters_as_llama():
    shards = checkpoint.shard_shapes(cases.RECIPES / "llama-3.1-8b")
    shapes = [shape for shard in shards for shape in shard.values()]
    assert sum(map(math.prod, shapes)) == 8_030_261_248


def test_the_checkpoint_holds_what_its_index_says(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "POOL_VALUES", 101)
    config = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
    config.update(model_type="llama", num_attention_heads=4, num_key_value_heads=2)
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint.write(tmp_path / "model", tmp_path / "config.json")
    places = json.loads((tmp_path / "model/model.safetensors.index.json").read_text())["weight_map"]
    shapes = {}
    for name, file in places.items():
        with safe_open(tmp_path / "model" / file, "numpy") as shard:
            shapes[name] = shard.get_slice(name).get_shape()
    assert len(shapes) == 21 and shapes["model.layers.1.self_attn.k_proj.weight"] == [16, 32]


def sample_run(*outcomes):
    case = {"case": "fast", "rows": 4, "length": 2048, "limit_gib": 38}
    return {
        "date": "2030-01-02",
        "card": {"name": "Card", "power_limit_w": 700, "driver": "580"},
        "versions": {"liger": {"liger-kernel": "0.8", "numpy": "2"}},
        "results": [case | outcome for outcome in outcomes],
    }


def test_the_table_gives_medians_ratios_failures_and_omissions():
    text = report.render(
        sample_run(
            {"stack": "qlc", "steps_s": [9, 9, 9, 0.1, 0.2, 0.4, 0.6, 0.7, 5], "peak_bytes": None},
            {"stack": "liger", "recompute": "off", "steps_s": [1] * 9, "peak_bytes": 43 * GIB},
            {"stack": "plain", "recompute": "on", "error": "a | b"},
        )
    )
    assert "| `fast` | 4 x 2,048 | 38 | qlc | planned | 16,384 | not measured |  |\n" in text
    assert "| liger | off | 8,192 | 43.00 (over) | 2.00x |\n" in text
    assert "| plain | on | failed: `a \\| b` |" in text
    assert "Not part of this run: `fast` (unsloth), `dropout`," in text
    assert text.endswith("- liger: liger-kernel 0.8")


def test_the_table_gives_no_ratio_for_one_batching_of_uneven_rows():
    timed = {"case": "uneven", "steps_s": [1] * 9, "peak_bytes": None}
    text = report.render(sample_run(timed | {"stack": "qlc"}, timed | {"stack": "unsloth"}))
    assert "| [see below](#unsloth-on-uneven-rows) |" in text and "1.00x" not in text


def test_the_parts_hold_every_case_once():
    divided = parts.divide()
    assert len(divided) > 1 and [name for part in divided for name in part] == list(cases.CASES)


def test_merging_takes_a_case_whole_from_the_last_part_that_has_it():
    first = sample_run({"stack": "qlc"}, {"stack": "liger"}, {"case": "tight", "stack": "qlc"})
    again = sample_run({"stack": "qlc", "error": "no GPU"}) | {"date": "2030-01-03"}
    merged = parts.merge([first, again])
    assert merged["results"] == [*again["results"], first["results"][2]]
    assert report.render(merged | {"results": []}).startswith(
        "One run in 2 parts, ending on 2030-01-03: Card"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [({"card": {"name": "Other"}}, "unlike cards"), ({"versions": {"liger": {}}}, "liger with different")],
)
def test_unlike_parts_are_not_merged(change, message):
    with pytest.raises(ValueError, match=message):
        parts.merge([sample_run(), sample_run() | change])


def test_publishing_replaces_the_whole_table_and_nothing_else(tmp_path):
    page, run = tmp_path / "page.md", sample_run({"stack": "qlc", "error": "no GPU"})
    page.write_text(f"above\n{report.BEGIN}\nan older run\n{report.END}\nbelow\n")
    report.publish(run, page)
    assert page.read_text() == f"above\n{report.BEGIN}\n{report.render(run)}\n{report.END}\nbelow\n"
    page.write_text(f"above\n{report.BEGIN}\n")
    with pytest.raises(ValueError, match="has no"):
        report.publish(run, page)
    assert page.read_text() == f"above\n{report.BEGIN}\n"
