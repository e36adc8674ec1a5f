"""`qlrun --probe`, on CPU ranks."""

import json
import shutil

import pytest
from support.layouts import layout_settings
from support.programs import assert_one_message
from support.tiny_model import Project, contents_of


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, num_hidden_layers=2)


def test_a_probe_needs_no_inputs_and_its_catalogue_corrects_the_prediction(project):
    layout = layout_settings({"shard": 2, "pipeline": 2})
    project.compile(*layout)
    shutil.move(project.folder / "model", project.folder / "away")
    (project.folder / "plan.bin.tokens").unlink()
    rows = [line.split()[:3] for line in project.run("--probe").stdout.splitlines()[1:]]
    assert ["all_gather", "replicas", "2"] in rows and ["send", "stages", "2"] in rows
    (text,) = contents_of(project.folder / "out/plan").values()
    measured = json.loads(text)["CPU"]
    assert sorted(measured) == ["message_us", "peer_gb_per_s"]

    def predicted(entry):
        (project.folder / "links.json").write_text(json.dumps({"CPU": entry}))
        return project.explain(*layout, "hardware.catalogue=links.json")["predicted_tokens_per_s"]

    shutil.move(project.folder / "away", project.folder / "model")
    slower = (
        {"message_us": 10 * measured["message_us"]},
        {"peer_gb_per_s": measured["peer_gb_per_s"] / 1000},
    )
    assert all(predicted(measured | change) < predicted(measured) for change in slower)


def test_a_probe_replaces_no_file(project):
    project.compile(*layout_settings({"data": 2}))
    output = project.folder / "out/plan"
    output.mkdir(parents=True)
    (output / "catalogue.json").write_text("mine")
    (output / "catalogue-2.json").symlink_to("elsewhere.json")
    assert "catalogue-3.json" in project.run("--probe").stderr
    assert (output / "catalogue.json").read_text() == "mine" and (output / "catalogue-2.json").is_symlink()
    assert "CPU" in json.loads((output / "catalogue-3.json").read_text())


def test_one_rank_has_nothing_to_probe(project):
    project.compile()
    assert_one_message(project.run("--probe", status=1), "one rank")
