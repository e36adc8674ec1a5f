"""The GPUs that a recipe can name, and a user's own catalogue."""

import json

import pytest
from support.programs import assert_one_message, qlc, set_flags
from support.tiny_model import Project

MIB, GIB = 1 << 20, 1 << 30
NOMINAL_GIB = {
    **{"T4": 16, "V100-16GB": 16, "V100-32GB": 32, "A10": 24, "L4": 24, "L40S": 48, "A6000": 48},
    **{"A100-40GB": 40, "A100-80GB": 80, "H100": 80, "H200": 141},
    **{"RTX 3090": 24, "RTX 4090": 24, "RTX 5090": 32},
    **{"A10G": 24, "H100-PCIe": 80, "B200": 180, "RTX 3060": 12, "RTX 4080": 16, "RTX PRO 6000": 96},
}
NEW_CARD = {
    **{"capability": 89, "memory_mib": 10000},
    **{"tflops": 100, "fp32_tflops": 25, "gb_per_s": 500, "link_gb_per_s": 12.5},
}
OWN = "hardware.catalogue=cards.json"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"), num_hidden_layers=1)


def on(name):
    return f'hardware=gpus "{name}"'


def device(project, name, *settings):
    return project.explain(on(name), *settings)["devices"][0]


def write_cards(project, cards):
    (project.folder / "cards.json").write_text(cards if isinstance(cards, str) else json.dumps(cards))


@pytest.mark.parametrize("name", NOMINAL_GIB)
def test_each_card_has_a_little_less_than_its_nominal_memory(project, name):
    found, measured = device(project, name), device(project, "H100")
    assert found["name"] == name and 0.9 < found["capacity_bytes"] / (NOMINAL_GIB[name] * GIB) < 1
    assert found["measured"] or found["reserve_bytes"] > measured["reserve_bytes"]


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("h100", "H100"), ("rtx4090", "RTX 4090"), ("RTX_3090", "RTX 3090"), ("a100 80gb", "A100-80GB")]
    + [("A100", "A100-40GB"), ("v100", "V100-16GB")],
)
def test_spellings(project, spelling, name):
    assert device(project, spelling)["name"] == name


def test_an_unknown_card_gets_the_list_and_the_nearest(project):
    refused = project.compile(on("H10O"), status=1)
    assert_one_message(refused, "'H10O'", "did you mean 'H100'", 'catalogue = "gpus.json"', *NOMINAL_GIB)


@pytest.mark.parametrize(
    ("name", "reported_gib"), [("A6000", 44.427), ("RTX 4090", 23.41), ("RTX 5090", 31.31)]
)
def test_a_card_is_no_larger_than_its_users_report(project, name, reported_gib):
    assert device(project, name)["capacity_bytes"] <= reported_gib * GIB


def test_a_cap_above_the_card_is_the_card(project):
    assert device(project, "L4", "hardware.memory=1TiB") == device(project, "L4")


@pytest.mark.parametrize("name", ["T4", "V100", "V100-32GB"])
def test_cards_before_ampere_take_fp16_and_refuse_bf16(project, name):
    assert project.explain(on(name))["choices"]["precision"] == "fp16"
    project.compile(on(name), name="old")
    flags = set_flags((on(name), "output=out/old"))
    qlc("compile", "recipe.lua", "--check", "-o", "old.bin", *flags, cwd=project.folder)
    assert_one_message(project.compile(on(name), "precision=bf16", status=1), name, "no bf16", '"fp16"')


def test_a_users_file_adds_cards_and_corrects_ours(project):
    write_cards(project, {"H100-NVL": NEW_CARD, "a100": {"reserve_mib": 2000}})
    added = device(project, "h100 nvl", OWN)
    assert (added["name"], added["capacity_bytes"], added["measured"]) == ("H100-NVL", 10000 * MIB, False)
    assert added["reserve_bytes"] == device(project, "L4")["reserve_bytes"]
    assert device(project, "H100", OWN) == device(project, "H100")
    corrected = device(project, "A100-40GB", OWN)
    assert corrected["reserve_bytes"] // MIB == 2000
    assert corrected["capacity_bytes"] == device(project, "A100-40GB")["capacity_bytes"]
    project.compile(on("H100-NVL"), OWN, name="own")


@pytest.mark.parametrize(
    ("cards", "part"),
    [
        ('{"H100": {', "cards.json"),
        ("[1]", "object"),
        ({"H100": 80}, "H100 is 80"),
        ({"H100": [80]}, "H100 is [80]"),
        ({"H100": {"reserve_mb": 900}}, "did you mean 'reserve_mib'"),
        ({"H100": {"name": "mine"}}, "unknown field 'name'"),
        ({"H100": {"memory_mib": "80GiB"}}, "H100.memory_mib"),
        ({"H100": {"capability": 9.0}}, "90 for 9.0"),
        ({"H100": {"tflops": 0}}, "H100.tflops"),
        ({"H100": {"peer_gb_per_s": 1e-300}}, "H100.peer_gb_per_s"),
        ('{"H100": {"message_us": 1e400}}', "from 0.0001 to 10000000"),
        ({"Mine": {"capability": 86}}, "Mine.memory_mib is missing"),
    ],
    ids=str,
)
def test_mistakes_in_a_users_file(project, cards, part):
    write_cards(project, cards)
    assert_one_message(project.compile(on("H100"), OWN, status=1), "cards.json", part)


def test_a_missing_file_names_the_setting(project):
    refused = project.compile(on("H100"), "hardware.catalogue=absent.json", status=1)
    assert_one_message(refused, "hardware.catalogue", "absent.json")
