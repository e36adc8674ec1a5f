"""Which layout the planner chooses, what it reports, and what it refuses. Nothing here runs a plan."""

import json

import pytest
from support.programs import ROOT, assert_one_message, explain, qlc, set_flags
from support.tiny_model import Project

GIB = 1 << 30
EIGHT_B = ROOT / "recipes/bench/fast.lua"
ON_HOST_NOTHING = "execution={offload=false,stream_weights=false}"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"), num_hidden_layers=8)


def axes(layout):
    return layout["data"], layout["shard"], layout["pipeline"]


def test_the_layout_is_no_part_of_what_is_learned(project):
    layouts = ("auto", "{data=4}", "{shard=4}", "{pipeline=2,shard=2}")
    plans = [project.explain("hardware.count=4", f"parallel={layout}") for layout in layouts]
    assert {plan["fingerprints"]["learning"] for plan in plans} == {
        project.explain()["fingerprints"]["learning"]
    }
    assert len({plan["fingerprints"]["execution"] for plan in plans[1:]}) == 3
    assert all(len(plan["devices"]) == 4 for plan in plans)


def test_auto_is_within_a_percent_of_the_fastest_pinned_layout(project):
    hardware = (
        'hardware=gpus{"T4",count=4}',
        "data=synthetic{examples=64,length=512}",
        "train.global_batch=32",
    )
    chosen = project.explain(*hardware)
    pinned = ("{data=4}", "{shard=4}", "{pipeline=4}", "{data=2,pipeline=2}", "{data=2,shard=2}")
    best = max(project.explain(*hardware, f"parallel={each}")["predicted_tokens_per_s"] for each in pinned)
    assert chosen["predicted_tokens_per_s"] * 1.01 >= best
    others = [axes(other) for other in chosen["runners_up"]]
    assert len(set(others)) == 3 and axes(chosen["layout"]) not in others


def test_a_model_too_large_for_one_card_is_split():
    cards = ('hardware=gpus{"H100",count=2,memory="7GiB"}', "data.length=256", ON_HOST_NOTHING)
    assert not explain(EIGHT_B, *cards, "parallel={data=2}", "execution.host_embeddings=false", status=3)[
        "fits"
    ]
    plan = explain(EIGHT_B, *cards, "execution.host_embeddings=false")
    assert plan["layout"]["data"] == 1
    assert all(device["total_bytes"] <= 7 * GIB for device in plan["devices"])
    assert ((2, 1, 1), False) in [(axes(other), other["fits"]) for other in plan["runners_up"]]


def test_a_shard_holds_its_share_of_the_layers_weights(project):
    def weights(*settings):
        return project.explain("quant=none", *settings)["devices"][0]["peak_bytes"]["weights"]

    layer_bytes = 4 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 64 * 176)
    in_flight = 2 * layer_bytes
    assert (
        weights("hardware.count=4", "parallel={shard=4}") <= weights() - 8 * layer_bytes * 3 / 4 + in_flight
    )


def test_the_head_counts_when_stages_are_balanced(tmp_path):
    heavy = Project(tmp_path, num_hidden_layers=1)
    sizes = {"num_hidden_layers": 8, "vocab_size": 32000, "hidden_size": 256, "intermediate_size": 4096}
    (tmp_path / "model/config.json").write_text(json.dumps(heavy.config | sizes))
    job = ("adapters={lora{}}", "data=synthetic{examples=8,length=256}")
    plan = heavy.explain(*job, "hardware.count=2", "parallel={pipeline=2}")
    assert [device["layers"] for device in plan["devices"]] == ["0-4", "5-7"]


def test_seventy_billion_parameters_fit_two_cards_with_only_embeddings_on_the_host():
    plan = explain(ROOT / "recipes/clusters/70b-two-cards.lua")
    assert axes(plan["layout"]) == (1, 1, 2)
    assert (plan["choices"]["offloaded_layers"], plan["choices"]["streamed_layers"]) == ("none", "none")


def test_the_dump_shows_each_stages_program_and_a_diff_names_the_layout(project):
    project.compile("hardware.count=4", "parallel={data=2,pipeline=2}", name="spread")
    project.compile(name="alone")
    listing = qlc("dump", "spread.bin", cwd=project.folder).stdout
    first, second = listing.split("==== program 0, for ranks 0-1")[1].split("==== program 1, for ranks 2-3")
    assert "backward (lag 1)" in first and "embed_tokens" in first and "lm_head" not in first
    assert "lm_head" in second and "embed_tokens" not in second
    assert "all_reduce group=replicas last=1 on collective" in first.split("block backward")[1]
    result = qlc("diff", "alone.bin", "spread.bin", "--json", cwd=project.folder, status=1)
    assert json.loads(result.stdout)["verdict"] == "execution" and "data 2 x pipeline 2" in result.stdout
    page = qlc("explain", "spread.bin", "--html", cwd=project.folder).stdout
    assert page.count("<svg") == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (("hardware.count=4", "parallel.data=2"), "data 2 takes 2, but the hardware's count is 4"),
        (("hardware.count=2", "parallel.expert=2"), "divides routed experts, and the model has none"),
        (("hardware.count=9", "parallel.pipeline=9"), "each stage needs a layer, and the model has 8"),
        (('hardware=gpus{"H100",count=12,per_node=8}',), "12 GPUs do not fill whole nodes of 8"),
        (("hardware.count=5000",), "hardware.count"),
    ],
)
def test_an_impossible_layout_is_refused(project, settings, message):
    assert_one_message(
        qlc("explain", "recipe.lua", *set_flags(settings), cwd=project.folder, status=1), message
    )


def test_a_cluster_that_does_not_fit_gets_advice_that_does(project):
    small = ('hardware=gpus{"H100",count=2,memory="1GiB"}',)
    plan = project.explain(*small, status=3)
    assert project.explain(*small, *plan["advice"][0]["set"])["fits"]
