"""`parallel.expert` on CPU ranks. tests/layouts has it beside every axis, choice and family."""

import pytest
from support.expert_layouts import mixture_for
from support.layouts import JOB, assert_same_training, layout_settings, train
from support.programs import assert_one_message
from support.tiny_model import Result

SHORT = ("train.steps=4", "train.eval_every=2")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return mixture_for(tmp_path_factory.mktemp("project"), "sft")


def test_a_run_passes_between_layouts_and_learns_what_one_device_does(project):
    for step, layout in enumerate([{"expert": 4}, {"data": 1}, {"shard": 2, "expert": 2}], 1):
        project.compile(*JOB, *SHORT, *layout_settings(layout), name="passed")
        flags = ("--stop-after", step) if step < 3 else ()
        project.run(*flags, name="passed", status=75 if flags else 0, env={"QLC_DELAY_ASYNC": "1"})
    assert_same_training(
        Result(project.folder / "out/passed"), train(project, "alone", *SHORT), project.start
    )


def test_a_rank_holds_its_share_of_the_experts_and_their_optimizer(project):
    def peak(axis):
        settings = ("quant=none", "adapters={lora{rank=8,targets={'mlp.experts.*'}}}")
        return project.explain(*settings, *layout_settings({axis: 4}))["devices"][0]["peak_bytes"]

    whole, divided = peak("data"), peak("expert")
    stacks_bytes = 2 * 8 * 3 * 64 * 64 * 4
    assert whole["weights"] - divided["weights"] == pytest.approx(stacks_bytes * 3 / 4, abs=256)
    assert divided["optimizer"] * 4 == whole["optimizer"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (layout_settings({"expert": 3}), "must divide the 8 experts"),
        ((*layout_settings({"expert": 2}), "train.optimizer.bits=8"), "optimizer.bits = 8"),
    ],
)
def test_what_cannot_be_divided_is_refused(project, settings, message):
    assert_one_message(project.compile(*settings, status=1), "parallel.expert", message)
