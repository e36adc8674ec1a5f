"""`qlrun --probe` for a plan of several nodes. CPU ranks are planned as one node, so the plan is edited."""

import json

import pytest
from support.layouts import layout_settings
from support.programs import lua
from support.tiny_model import Project

AS_TWO_NODES = """
require "native.json"
local graphs = require "native.graph"
local manifest, programs = graphs.read_plan(...)
manifest.layout.per_node, manifest.device.name, manifest.device.given = 2, "H100", { reserve_mib = 900 }
local file = assert(io.open(..., "wb"))
file:write(graphs.encode_plan(manifest, programs))
file:close()
"""


def test_links_between_nodes_are_told_apart_and_the_cards_entry_is_kept(tmp_path):
    project = Project(tmp_path)
    project.compile(*layout_settings({"data": 2, "shard": 2}))
    lua("/dev/stdin", tmp_path / "plan.bin", stdin=AS_TWO_NODES)
    rows = {line.split()[0]: line for line in project.run("--probe").stdout.splitlines()}
    assert "in a node" in rows["all_gather"] and "between nodes" in rows["all_reduce"]
    entry = json.loads((tmp_path / "out/plan/catalogue.json").read_text())["H100"]
    rates = {op: float(rows[op].split()[-1]) for op in ("all_gather", "all_reduce")}
    assert entry["peer_gb_per_s"] == pytest.approx(rates["all_gather"], rel=0.01, abs=0.006)
    assert 2 * entry["network_gb_per_s"] == pytest.approx(rates["all_reduce"], rel=0.01, abs=0.006)
    assert entry["reserve_mib"] == 900

    cards = 'hardware=gpus{"H100",count=4,per_node=2,catalogue="out/plan/catalogue.json"}'
    corrected, usual = project.explain(cards), project.explain(cards, "hardware.catalogue=nil")
    assert corrected["predicted_tokens_per_s"] != usual["predicted_tokens_per_s"]
