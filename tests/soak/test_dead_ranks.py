"""A rank that dies or freezes amid the messages of `context` and `expert` ends the job."""

import signal

import pytest
from support.contexts import GRID
from support.layouts import layout_settings
from support.ranks import QLRUN, Job


@pytest.mark.parametrize("name", ["qwen3_5 text, sft, context 3", "qwen3_moe, sft, expert 2 x context 2"])
@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "been frozen")])
def test_it_gives_one_message_and_leaves_no_process(tmp_path, name, number, cause):
    project, job = GRID[name].project(tmp_path)
    project.compile(*job, *layout_settings(GRID[name].layout), "train.steps=1000000")
    with Job(QLRUN, "plan.bin", "--timeout", 10, cwd=tmp_path) as ranks:
        ranks.wait_until_training()
        ranks.signal_rank(1, number)
        ranks.finish(1)
        (message,) = ranks.messages()
        assert message.startswith("qlrun: rank 1 on ") and cause in message and not ranks.processes()
