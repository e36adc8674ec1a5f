"""A family in a user's file: model { architecture = "mine.lua" }."""

import json

import pytest
from support.programs import ROOT, assert_one_message
from support.tiny_model import Project, assert_gradients_match, first_step

MINE = "model.architecture=mine.lua"
SMALL = """
return function(g, config)
  local embeddings = g:weight("model.embed_tokens", 320, 64)
  return g:layers(3, g:embed(embeddings), function(x, layer)
    local path = "model.layers." .. layer .. ".mlp"
    local y = g:linear(path .. ".up_proj", x, 176)
    %s
  end), embeddings
end
"""
FRESH = "adapters={ lora {} }"


def edit_config(project, **changes):
    (project.folder / "model/config.json").write_text(json.dumps(project.config | changes))


@pytest.mark.parametrize("family", ["phi3", "gemma3"])
def test_a_copy_of_a_built_in_family_trains_an_unknown_architecture(tmp_path, family):
    project = Project(tmp_path, family=family)
    built_in = project.train("train.steps=2", name="built_in")
    (tmp_path / "mine.lua").write_text((ROOT / f"compiler/models/{family}.lua").read_text())
    edit_config(project, model_type="novel", architectures=["NovelForCausalLM"])
    assert (
        project.train("train.steps=2", MINE).adapter_file.read_bytes() == built_in.adapter_file.read_bytes()
    )


def test_the_file_and_what_it_reads_are_in_the_learning_fingerprint(project):
    def fingerprint(body, **changes):
        (project.folder / "mine.lua").write_text(SMALL % body)
        edit_config(project, **changes)
        return project.explain(MINE, FRESH)["fingerprints"]["learning"]

    body = 'return g:scale(g:split(y, 64), config:get "gain")'
    first = fingerprint(body, gain=2)
    assert fingerprint(body, gain=2, unread=1) == first
    assert (
        len({first, fingerprint(body, gain=3), fingerprint(body.replace("(y,", "(g:scale(y, 2),"), gain=2)})
        == 3
    )


@pytest.mark.parametrize(
    "body",
    [
        "local a, _, c = g:split(y, 64, 48, 64) return g:add(x, g:mul(a, c))",
        "local a, b = g:split(g:split(y, 128), 64, 64) return g:add(a, b)",
        'return g:add(g:linear(path .. ".down_proj", y, 64), (g:split(y, 64)))',
    ],
    ids=["a part unused", "parts of a part", "whole and part"],
)
def test_any_use_of_split_has_one_gradient_fused_or_not(tmp_path, body):
    project = Project(tmp_path, adapter={"modules": ("up_proj",)})
    (tmp_path / "mine.lua").write_text(SMALL % body)
    assert_gradients_match(first_step(project, MINE)[1], first_step(project, MINE, "execution.fuse=false")[1])


@pytest.mark.parametrize(
    ("body", "parts"),
    [
        ("return g:add(x, y)", ["mine.lua:7", "one shape"]),
        ("return g:liner(path, y, 64)", ["mine.lua:7", "did you mean 'linear'"]),
        ("return g.linear(path, y, 64)", ["mine.lua:7", "colon"]),
        ("return g:linear(path, y, 6.5)", ["mine.lua:7", "integer"]),
        ("return g:split(y, 170, 64)", ["mine.lua:7", "176 columns"]),
        ('return g:activation("relu", x)', ["mine.lua:7", "relu", "silu"]),
        ('return g:linear(path .. ".up_proj", x, 64)', ["mine.lua:7", "already has", "up_proj.weight"]),
        ("return g:linear(path, y, 64, { bais = true })", ["mine.lua:7", "did you mean 'bias'"]),
        (
            "return g:attention(x, x, x, { softcap = 2 })",
            ["mine.lua:7", "no option 'softcap'", "cap, dropout"],
        ),
        ("return g:head(embeddings, { bais = true })", ["mine.lua:7", "did you mean 'bias'"]),
        (
            "return require('models.decoder').attention(g, {}, path, x, { sliding_window = 8 })",
            ["mine.lua:7", "decoder.attention has no option 'sliding_window'"],
        ),
        (
            "return require('models.decoder').llama(g, config, {}, { rope = { thetha = 5 } })",
            ["mine.lua:7", "did you mean 'theta'"],
        ),
        ('return g:scale(x, config:number "gain")', ["config.json", "gain is missing"]),
        ("", ["mine.lua", "must return its output"]),
        ("return y", ["mine.lua"]),
        (
            "kept = layer == 0 and x or kept return g:add(kept, (g:split(y, 64)))",
            ["mine.lua:7", "another layer"],
        ),
        ("return io.open 'rows.jsonl'", ["mine.lua:7", "'io' is not available"]),
        ("return require 'native.files'", ["mine.lua:7", "only models.decoder"]),
        ("return g.graph", ["mine.lua:7", "no method 'graph'"]),
        ("while true do x = g:scale(x, 2) end", ["mine.lua:7", "too many ops"]),
        ("return )", ["mine.lua:7"]),
    ],
)
def test_a_mistake_in_the_file_is_one_message(project, body, parts):
    (project.folder / "mine.lua").write_text(SMALL % body)
    assert_one_message(project.compile(MINE, FRESH, status=1), *parts)


def test_a_missing_file_is_placed_in_the_recipe(project):
    assert_one_message(project.compile(MINE, status=1), "--set model.architecture", "mine.lua")
