"""Experts divided among ranks, rehearsed over NCCL on one GPU, learn what one GPU does."""

import functools

import pytest
from support.expert_layouts import EXPERT_LAYOUTS, mixture_for
from support.layouts import LOSSES, assert_same_training, layout_settings, train
from support.programs import BUILD, HAS_GPU

pytestmark = pytest.mark.skipif(
    not (HAS_GPU and (BUILD / "qlc-nccl.so").exists()), reason="needs a GPU, qlc-cuda.so and qlc-nccl.so"
)
SHORT = ("train.steps=4", "train.eval_every=4")


def rehearse(project, name, layout, *settings):
    return train(project, name, *SHORT, *settings, *layout_settings(layout, gpu=True), flags=["--rehearse"])


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @functools.cache
    def on_one_gpu(loss, *settings):
        project = mixture_for(tmp_path_factory.mktemp(loss), loss)
        return project, rehearse(project, "alone", {"data": 1}, LOSSES[loss][0], *settings)

    return on_one_gpu


@pytest.mark.parametrize("layout", EXPERT_LAYOUTS)
@pytest.mark.parametrize("loss", ["sft", "dpo"])
def test_a_layout_matches_one_gpu(alone, loss, layout):
    (project, expected), (setting, metrics) = alone(loss), LOSSES[loss]
    result = rehearse(project, layout.replace(" ", ""), EXPERT_LAYOUTS[layout], setting)
    assert_same_training(result, expected, project.start, metrics)


def test_bf16_is_close_to_one_gpu_and_repeats(alone):
    project, expected = alone("sft", "precision=bf16")
    first, second = (rehearse(project, name, {"expert": 4}, "precision=bf16") for name in ("first", "second"))
    assert first.series("loss") == pytest.approx(expected.series("loss"), rel=5e-3)
    assert first.series("grad_norm") == pytest.approx(expected.series("grad_norm"), rel=5e-2)
    assert first.adapter_file.read_bytes() == second.adapter_file.read_bytes()


def test_slices_are_streamed_from_the_host(alone):
    (project, expected), pins = alone("sft"), ("execution.stream_weights=true", "execution.offload=true")
    result = rehearse(project, "streamed", EXPERT_LAYOUTS["shard 2 x expert 2"], *pins)
    assert_same_training(result, expected, project.start)


def test_a_rehearsed_probe_times_every_collective_and_writes_nothing(tmp_path):
    project = mixture_for(tmp_path, "sft")
    project.compile(*layout_settings(EXPERT_LAYOUTS["expert 2 x pipeline 2"], gpu=True))
    table = project.run("--probe", "--rehearse").stdout
    print(table)
    assert {line.split()[0] for line in table.splitlines()[1:]} == {
        "all_gather",
        "reduce_scatter",
        "all_reduce",
        "send",
    }
    assert not (tmp_path / "out/plan").exists()
